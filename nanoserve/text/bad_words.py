"""Words that an output must not hold. The token that would complete one is banned."""

from collections.abc import Iterable

from nanoserve.text.tokenizer import Tokenizer


class BadWords:
    """Each word counts at the start of a text, and after a space."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, words: Iterable[str]) -> None:
        # From all but the last token of a word, to the tokens that would complete it.
        self.endings: dict[tuple[int, ...], set[int]] = {}
        for word in words:
            for space in ("", " "):
                ids = tokenizer.encode(space + word.lstrip(), add_special_tokens=False)
                if ids and max(ids) < vocab_size:
                    self.endings.setdefault(tuple(ids[:-1]), set()).add(ids[-1])
        self._lengths = {len(start) for start in self.endings}

    def banned_after(self, output: list[int]) -> list[int]:
        banned: list[int] = []
        for length in self._lengths:
            tail = tuple(output[-length:]) if length else ()
            banned += self.endings.get(tail, ())
        return banned
