"""Compiles grammars with llguidance, and holds each completion to one.

llguidance raises no error. A matcher that fails just stops allowing tokens, which looks like the
end of its grammar, so each result here is checked.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from os.path import commonprefix

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nanoserve.step import TokenMask
from nanoserve.structured.trial import check_within_limits
from nanoserve.text.tokenizer import Tokenizer

MAX_CHARACTERS = 1_000_000  # of all the grammars of a request, with those for its tools
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
_NO_TOKEN_LEFT = (
    "the structured output cannot go on: allowed_token_ids, bad_words, stop_token_ids or "
    "min_tokens ban every token that its grammar allows"
)


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Requests differ in their stop tokens, so llguidance gets an EOS that no model has."""
        self._tokenizer, (source, self.end) = tokenizer, _for_llguidance(tokenizer)
        try:
            self._vocabulary = LLTokenizer(source, max(vocab_size, self.end + 1), self.end)
        except ValueError as error:
            raise ValueError(
                f"structured output cannot use this model's tokenizer: {error}"
            ) from None
        self._compiled = lru_cache(32)(self._compile)

    def special_id(self, marker: str) -> int | None:
        token = self._tokenizer._inner.token_to_id(marker) if marker else None
        return token if token is not None and self._vocabulary.is_special_token(token) else None

    def matchers(self, grammar: str, stop_ids: frozenset[int]) -> Callable[[], "Matcher"]:
        if len(grammar) > MAX_CHARACTERS:
            raise ValueError(f"the schemas have more than {MAX_CHARACTERS:,} characters in all")
        return partial(Matcher, self._compiled(grammar), stop_ids, self.end)

    def _compile(self, grammar: str) -> LLMatcher:
        """Other threads run meanwhile. A trial of the first token finds the remaining faults."""
        check_within_limits(grammar)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        trial = matcher.deep_copy()
        first = int.from_bytes(trial.compute_bitmask(), "little")
        if (token := (first & -first).bit_length() - 1) not in (
            -1,
            self.end,
        ) and not trial.is_error():
            trial.consume_token(token)
            trial.rollback(1)
        if trial.is_error():
            raise ValueError(
                f"the structured output is not valid or not supported: {_cause(trial)}"
            )
        return matcher


def _for_llguidance(tokenizer: Tokenizer) -> tuple[str, int]:
    """tokenizer.json with one more token to serve as EOS, and that token's id.

    Special tokens get names that no text has. Otherwise a forced text that spells one, such as the
    constant "<filename>", would be turned into that token, which no grammar allows in its place.
    """
    stated, names = json.loads(tokenizer._inner.to_str()), dict[str, str]()
    for token in stated["added_tokens"]:
        text = token["content"]
        if token["special"] or (text.startswith("<") and text.endswith(">")):
            token["content"] = names[text] = f"<\U0010fffd{token['id']}>"
    model = stated["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): i for text, i in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [m for m in model["merges"] if names.keys().isdisjoint((*m, "".join(m)))]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    copy, end = tokenizers.Tokenizer.from_str(json.dumps(stated)), "<\U0010fffdend>"
    copy.add_special_tokens([end])
    return copy.to_str(), int(copy.token_to_id(end) or 0)


def _cause(matcher: LLMatcher) -> str:
    """Without the lines that quote our own Lark grammar."""
    lines = matcher.get_error().replace("<non-verbose/>", "").splitlines()
    lines = [line.replace("NoExtensionBias", "no text can satisfy it") for line in lines]
    return " ".join(line.strip() for line in lines if " | " not in line[:8])[:500]


class Matcher:
    """A `Grammar`. It walks ahead through drafts, and back again if they are rejected."""

    def __init__(self, compiled: LLMatcher, stop_ids: frozenset[int], end: int) -> None:
        self._matcher, self._stop_ids, self._end = compiled.deep_copy(), stop_ids, end
        self._ahead: list[int] = []  # the drafts that llguidance has consumed
        self._dead_ends: dict[tuple[int, ...], str] = {}  # by the drafts that lead to them

    @property
    def error(self) -> str | None:
        return self._dead_ends.get(())

    def mask(self, drafts: Sequence[int], usual: TokenMask | None) -> TokenMask | None:
        if not self._seek(drafts):
            return usual  # that draft will be rejected, and this sample with it
        bits, (allowed, banned, _) = self._bits(), usual or TokenMask((), ())
        may_end = _take(bits, self._end)
        for token in self._stop_ids:
            _take(bits, token)
            bits[token >> 3] |= may_end << (token & 7)
        for token in banned:
            _take(bits, token)
        if self._matcher.is_error():
            self._dead_ends[()] = f"the grammar is too complex: {_cause(self._matcher)}"
            bits = bytearray(len(bits))
        elif bits.count(0) == len(bits) or (
            allowed and not any(bits[t >> 3] >> (t & 7) & 1 for t in allowed)
        ):
            self._dead_ends[tuple(drafts)] = _NO_TOKEN_LEFT
        return TokenMask(allowed, (), bytes(bits))

    def advance(self, token: int) -> bool:
        if self._ahead[:1] != [token]:
            self._seek(())
            self._matcher.consume_token(token)
        del self._ahead[:1]
        self._dead_ends = {k[1:]: why for k, why in self._dead_ends.items() if k[:1] == (token,)}
        if self._ahead or self._matcher.is_error() or not self._matcher.is_accepting():
            return False
        bits = self._bits()
        return (
            _take(bits, self._end) and bits.count(0) == len(bits) and not self._matcher.is_error()
        )

    def forced(self) -> list[int]:
        """The tokens that must come next. No mask allows any others in their place."""
        return self._matcher.compute_ff_tokens() if self._seek(()) else []

    def _bits(self) -> bytearray:
        return bytearray(self._matcher.compute_bitmask())

    def _seek(self, drafts: Sequence[int]) -> bool:
        """Go to the end of these drafts. False if the grammar does not allow them."""
        if (kept := len(commonprefix([self._ahead, list(drafts)]))) < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - kept)
            del self._ahead[kept:]
        for token in drafts[kept:]:
            if token in self._stop_ids or not self._matcher.validate_tokens([token]):
                return self._matcher.is_error()
            self._matcher.consume_token(token)
            self._ahead.append(token)
        return True


def _take(bits: bytearray, token: int) -> bool:
    """Clear a token's bit, and return what it was."""
    was_set = bool(bits[token >> 3] >> (token & 7) & 1)
    bits[token >> 3] &= ~(1 << (token & 7))
    return was_set
