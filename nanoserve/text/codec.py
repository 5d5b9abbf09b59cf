"""From text to token ids and back: all that a plain prompt and its output need of a tokenizer.

The `tokenizers` library does the work. `Tokenizer`, in tokenizer.py, adds chat templates and the
other calls that transformers users know. Users get that object, so the engine's own needs are
functions here, and not methods.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from nanoserve.support import checks

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_SLICE = 2**16  # a text that may be far too long is tokenised in slices of this many characters


class Codec:
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self._inner = inner
        added = inner.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._is_byte_level = isinstance(inner.decoder, tokenizers.decoders.ByteLevel)
        self._standalone_texts: dict[int, str] = {}
        self.model_max_length = int(1e30)  # what transformers says when the files state none

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        batch = [checks.text("text", text)]  # the library lets other threads run only for a batch
        if truncation is None:
            truncation = bool(max_length)
        if not truncation:
            (encoding,) = self._inner.encode_batch_fast(
                batch, add_special_tokens=add_special_tokens
            )
            return list(encoding.ids)
        (encoding,) = self._inner.encode_batch_fast(batch, add_special_tokens=False)
        room = max_length or self.model_max_length
        if add_special_tokens:
            room -= self._inner.num_special_tokens_to_add(False)
        encoding.truncate(max(0, min(len(encoding), room)))
        return list(self._inner.post_process(encoding, None, add_special_tokens).ids)

    def decode(
        self,
        token_ids: int | Sequence[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        if clean_up_tokenization_spaces:
            raise TypeError("clean_up_tokenization_spaces is not supported: text stays as written")
        ids: Any = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = list(ids) if isinstance(ids, Iterable) else [ids]
        try:
            return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))
        except OverflowError:
            raise ValueError(f"{checks.brief(ids)} holds a number that is no token id") from None

    @cached_property
    def _longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._inner.get_vocab()))


def encode_within(
    codec: Codec, text: str, max_tokens: int, *, add_special_tokens: bool
) -> list[int] | None:
    """A prompt's ids, or None if it is far too long. An empty text stays empty, to be refused."""
    if not text:
        return []
    if _cannot_fit(codec, text, max_tokens):
        return None
    return codec.encode(text, add_special_tokens=add_special_tokens)


def _cannot_fit(codec: Codec, text: str, max_tokens: int) -> bool:
    """True if the text is far too long. At most its start is tokenised to find that out."""
    if len(text) <= max_tokens:
        return False
    if len(text) > max_tokens * codec._longest_token:
        return True
    if len(text) <= 8 * max_tokens:  # it may well fit, and would then be tokenised twice
        return False
    # The end of a slice may break a token into its bytes, which gives up to this many extra tokens.
    excess = 4 * codec._longest_token
    total = 0
    for start in range(0, len(text), _SLICE):
        ids = codec.encode(text[start : start + _SLICE], add_special_tokens=False)
        total += len(ids) - excess
        if total > max_tokens:
            return True
    return False


def encode_end(codec: Codec, text: str, count: int, *, add_special_tokens: bool) -> list[int]:
    """A text's last `count` ids. Of a huge text, only an end that is long enough is tokenised."""
    if not text:
        return []
    end = text[-(count + 16) * codec._longest_token :]
    return codec.encode(end, add_special_tokens=add_special_tokens)[-count:]


def is_shown(codec: Codec, token: int, *, skip_special_tokens: bool) -> bool:
    """False for a token that decoding leaves out. A model may have more ids than its tokenizer."""
    if skip_special_tokens and token in codec._special:
        return False
    return codec._inner.id_to_token(token) is not None


def special_tokens_in(codec: Codec, text: str) -> list[tuple[int, str]]:
    """The id and spelling of each special token that the text spells."""
    ids = codec.encode(text, add_special_tokens=False)
    return [(token, codec._special[token]) for token in ids if token in codec._special]


def standalone_text(codec: Codec, token: int) -> str:
    """The text that the token adds after any whole character.

    It is empty if the token is special, or if its text depends on the neighbouring tokens.
    """
    text = codec._standalone_texts.get(token)
    if text is None:
        text = codec.decode(token, skip_special_tokens=True) if codec._is_byte_level else ""
        if BROKEN in text:
            text = ""
        codec._standalone_texts[token] = text
    return text
