"""Tokenises a text, or a pair of texts, for a model that reads it whole and writes nothing.

Unlike a prompt, such an input is cut at its end if it is cut at all, as sentence-transformers does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers.models import Unigram

from nanoserve.text.codec import Codec

_CHARACTERS_PER_TOKEN = 16  # at most, in nearly every text
_WORD_TOKENS = 64  # a text that is cut within a word may differ in so many last tokens


class Segments(NamedTuple):
    ids: NDArray[np.int32]
    first_length: int  # how many of them have the token type 0. The others have the type 1
    was_cut: bool


def start_of(codec: Codec, text: str, tokens: int) -> str:
    """All of the text, or enough of it for more than this many tokens. A huge one costs little."""
    size = _CHARACTERS_PER_TOKEN * (tokens + _WORD_TOKENS)
    while size < len(text):
        if len(codec.encode(text[:size], add_special_tokens=False)) > tokens + _WORD_TOKENS:
            break
        size *= 4
    return text[:size]


def encode_segments(codec: Codec, inputs: Sequence[Sequence[str]], limit: int) -> list[Segments]:
    """Each input is one text or two. It gets its special tokens, and is cut to `limit` in all."""
    inner = codec._inner
    texts = [start_of(codec, text, limit) for parts in inputs for text in parts]
    if isinstance(inner.model, Unigram):  # as SentencePiece does, which some conversions have lost
        texts = [text.strip() for text in texts]
    encodings = iter(inner.encode_batch_fast(texts, add_special_tokens=False))
    results = []
    for parts in inputs:
        pieces = [next(encodings) for _ in parts]
        room = limit - inner.num_special_tokens_to_add(len(parts) == 2)
        lengths = [len(piece) for piece in pieces]
        was_cut = sum(lengths) > room
        if was_cut and room < len(parts):
            raise ValueError(f"truncate_prompt_tokens={limit} leaves no room for the text")
        if was_cut:
            for piece, length in zip(pieces, _shares(lengths, room), strict=True):
                piece.truncate(length)
        whole = inner.post_process(pieces[0], pieces[1] if len(pieces) == 2 else None)
        first_length = whole.type_ids.count(0) if len(parts) == 2 else len(whole)
        results.append(Segments(np.array(whole.ids, np.int32), first_length, was_cut))
    return results


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text loses tokens first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
