"""The text of each token, in a form that a terminal or a page can show as it is.

What a reader sees as one character may take several tokens: its bytes may be split, and an emoji or
an accented letter may be several code points. Such a character goes whole to the last of its
tokens. Where a block ends inside one, the blocks on both sides show it, marked as cut.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nanoserve.sampling_params import SamplingParams
from nanoserve.session.snapshot import RequestState
from nanoserve.step import common_length
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanoserve.engine import Engine

CUT = "✂"
CUT_NOTE = f"{CUT} marks a cut character: it takes several tokens, and only some are in this block."
CUT_DRAFT_NOTE = (
    f"{CUT} marks a cut character: it takes several tokens, and this draft is one of them."
)

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_JOINER = "\N{ZERO WIDTH JOINER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_CONTEXT = 32  # tokens on each side of a draft; the longest emoji has about as many bytes
# Control characters, line ends, and the codes that change the direction of the text after them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MODIFIER = re.compile("[\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")  # of an emoji
_FLAG = re.compile("[\U0001f1e6-\U0001f1ff]{2}")


class Spelling(NamedTuple):
    pieces: list[str]  # one for each token
    cuts: dict[int, str]  # if token i starts inside a character: that character, or "" if unknown

    def excerpt(self, start: int, end: int) -> list[str]:
        """Some tokens' pieces, with cuts marked. `excerpt` in page/data.js must do the same."""
        texts = self.pieces[start:end]
        if texts and start in self.cuts:
            texts[0] = CUT + texts[0]
        if texts and end in self.cuts:
            texts[-1] += self.cuts[end] + CUT
        return texts


class Speller:
    def __init__(self, engine: "Engine") -> None:
        try:
            self._tokenizer: Tokenizer | None = engine.get_tokenizer()
        except ValueError:  # the model takes only ids
            self._tokenizer = None

    def request(self, request: RequestState) -> Spelling:
        return _by_character(*self._decode(request.token_ids), request.prompt_length)

    def __call__(self, token_ids: Iterable[int]) -> list[str]:
        """The pieces of tokens whose neighbours are unknown, so that either end may be cut."""
        tokens = tuple(token_ids)
        return self._fragment(tokens).excerpt(0, len(tokens))

    def drafts(self, request: RequestState, start: int, drafts: Sequence[int]) -> list[str]:
        """The text of each draft from position `start` on, once the request has verified them."""
        before = request.token_ids[max(0, start - _CONTEXT) : start]
        after = request.token_ids[start : start + len(drafts) + _CONTEXT]
        accepted = common_length(drafts, after)
        written = self._fragment((*before, *after))
        guessed = self._fragment((*before, *drafts))
        texts: list[str] = []
        for index in range(len(before), len(before) + len(drafts)):
            spelling = written if len(texts) < accepted else guessed
            texts += spelling.excerpt(index, index + 1)
        return texts

    def _fragment(self, tokens: tuple[int, ...]) -> Spelling:
        pieces, unfinished = self._decode(tokens)
        skipped = 0
        if unfinished:  # Bytes left from an earlier character can spoil those after them.
            tries = [self._decode(tokens[skip:]) for skip in range(_LONGEST_CHARACTER)]
            lengths = [len("".join(texts).replace(_BROKEN, "")) for texts, _ in tries]
            skipped = lengths.index(max(lengths))
            pieces = [""] * skipped + tries[skipped][0]
            unfinished = {skipped + edge for edge in tries[skipped][1]}
        first = next((i for i, piece in enumerate(pieces) if piece), None)
        if first is not None:
            if skipped or pieces[first][0] == _BROKEN or _is_modifier(pieces[first][0]):
                unfinished.add(0)
            pieces[first] = pieces[first].lstrip(_BROKEN)
        return _by_character(pieces, unfinished, 0)

    def _decode(self, tokens: Sequence[int]) -> tuple[list[str], set[int]]:
        """The text that each token completes, and the tokens that start inside a code point."""
        if self._tokenizer is None:
            return [f"<{token}>" for token in tokens], set()
        text = Detokenizer(self._tokenizer, (), SamplingParams(skip_special_tokens=False))
        pieces = []
        unfinished = set()
        whole = 0  # the first `whole` tokens end with a code point
        for end, token in enumerate(tokens, 1):
            text.add(token, may_stop=False)
            pieces.append(text.pieces.pop() if text.pieces else f"<{token}>")
            latest = tokens[max(whole, end - _LONGEST_CHARACTER) : end]
            if self._tokenizer.decode(latest).endswith(_BROKEN):
                unfinished.add(end)
            else:
                whole = end
        return pieces, unfinished


def _by_character(pieces: list[str], unfinished: set[int], output_start: int) -> Spelling:
    """Move each character to its last token. The output never takes one from the prompt."""
    characters: list[tuple[str, int, int]] = []  # each with its first token and its last
    first = 0  # the token in which the next code point starts
    for token, piece in enumerate(pieces):
        for point in piece:
            if characters and _continues(characters[-1][0], point):
                text, start, last = characters[-1]
                if not last < output_start <= token:
                    characters[-1] = (text + point, start, token)
                    first = token
                    continue
            characters.append((point, first, token))
            first = token
        if token + 1 not in unfinished:
            first = token + 1

    texts = [""] * len(pieces)
    cuts = dict.fromkeys(range(first + 1, len(pieces) + 1), "")  # the text ends in mid-character
    cuts |= dict.fromkeys(unfinished & {0}, "")
    for text, start, last in characters:
        shown = _UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)
        texts[last] += shown
        if text != _BROKEN:  # which stands for bytes that are no character
            cuts |= dict.fromkeys(range(start + 1, last + 1), shown)
    return Spelling(texts, cuts)


def _continues(character: str, point: str) -> bool:
    """Whether a reader sees this code point as part of the character before it."""
    if point.isascii():
        return False
    joined_emoji = character.endswith(_JOINER) and not point.isalpha()
    return joined_emoji or _is_modifier(point) or bool(_FLAG.fullmatch(character + point))


def _is_modifier(point: str) -> bool:
    return unicodedata.category(point).startswith("M") or bool(_MODIFIER.match(point))
