"""Finds where each token starts in a text, for `text_offset`.

Adding up the tokens' lengths would be wrong for special tokens that the text leaves out, for
characters that span several tokens, and for a tokenizer that normalises its input.
"""

import codecs
from collections.abc import Iterable, Iterator

from nanoserve.sampling_params import SamplingParams
from nanoserve.server.limits import MAX_BODY
from nanoserve.text.codec import is_shown
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.token_bytes import token_bytes
from nanoserve.text.tokenizer import Tokenizer

_CONTEXT = 256  # tokens; more than decoding ever looks back


def prompt_offsets(
    tokenizer: Tokenizer, ids: list[int], text: str, skip_special: bool
) -> list[int]:
    """The text is either what the ids were encoded from, or what they were decoded to."""
    # No request could have sent a longer text, and tokenising it would take gigabytes.
    for add_special_tokens in (True, False) if len(text) <= MAX_BODY else ():
        (encoding,) = tokenizer._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        if encoding.ids == ids:
            return list(_starts(tokenizer, ids, encoding.offsets))
    return list(DecodedOffsets(tokenizer, [], skip_special).of(ids))


def _starts(tokenizer: Tokenizer, ids: list[int], spans: list[tuple[int, int]]) -> Iterator[int]:
    reached = 0
    for token, (start, end) in zip(ids, spans, strict=True):
        if end == 0:  # the tokenizer added it, as it does BOS
            yield reached
        else:  # some tokenizers leave a token's leading spaces out of its span
            raw = token_bytes(tokenizer, token)
            spaces = len(raw) - len(raw.lstrip(b" "))
            yield max(start - spaces, min(start, reached))
            reached = end


class DecodedOffsets:
    """For tokens as they are generated. A token inside a character has that character's offset."""

    def __init__(
        self, tokenizer: Tokenizer, before: list[int], skip_special: bool, start: int = 0
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        params = SamplingParams(skip_special_tokens=skip_special)
        self._text = Detokenizer(tokenizer, before[-_CONTEXT:], params)
        # The detokenizer has the true length, but holds text back while it ends in a broken
        # character. Until it catches up, characters are counted from the bytes.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._released = start
        self._counted = start

    def of(self, tokens: Iterable[int]) -> Iterator[int]:
        return map(self._add, tokens)

    def _add(self, token: int) -> int:
        if not is_shown(self._tokenizer, token, skip_special_tokens=self._skip_special):
            return self._counted
        self._text.add(token, may_stop=False)
        self._released += sum(map(len, self._text.pieces))
        self._text.pieces.clear()

        raw = token_bytes(self._tokenizer, token)
        text = self._utf8.decode(raw[:1])
        # The first byte belongs to the character that is still open, or else to the last one.
        offset = self._counted + len(text) - bool(text and not self._is_open())
        text += self._utf8.decode(raw[1:])
        whole = text[-1:] not in ("", "\N{REPLACEMENT CHARACTER}") and not self._is_open()
        self._counted = self._released if whole else self._counted + len(text)
        return offset

    def _is_open(self) -> bool:
        return bool(self._utf8.getstate()[0])
