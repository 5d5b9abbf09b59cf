"""Asks llguidance what may follow some tokens.

llguidance can also find the text that a grammar forces, but it follows that text to its end, which
for `a{1000000}` takes seconds in each step. So that is turned off, and a `Walker` looks only a
short way ahead, one byte at a time.
"""

import time
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
NO_FORCING = '%llguidance {"no_forcing": true}\n'
LOOKAHEAD = 128  # bytes of forced text
SPECIAL = b"\xff"  # llguidance starts the text of a special token with this byte, which no text has

Path = bytes  # token ids, packed so that they are quick to compare and to send
_ID_BYTES = array("I").itemsize


def path_of(tokens: Sequence[int]) -> Path:
    return array("I", tokens).tobytes()


class Vocabulary:
    """A set of tokens is an integer here, with one bit for each token."""

    def __init__(self, tokenizer: LLTokenizer, texts: list[bytes]) -> None:
        self.tokenizer = tokenizer
        self.texts = texts
        self.of_byte = {text: token for token, text in enumerate(texts) if len(text) == 1}
        size = len(texts) // 8 + 1
        by_start = [bytearray(size) for _ in range(256)]
        by_length = [bytearray(size) for _ in range(LOOKAHEAD + 2)]
        for token, text in enumerate(texts):
            if text:
                by_start[text[0]][token >> 3] |= 1 << (token & 7)
                by_length[min(len(text), LOOKAHEAD + 1)][token >> 3] |= 1 << (token & 7)
        self.starting_with = [int.from_bytes(bits, "little") for bits in by_start]
        lengths = (int.from_bytes(bits, "little") for bits in by_length)
        self.no_longer_than = list(accumulate(lengths, or_))

    @cached_property
    def in_order(self) -> list[tuple[bytes, int]]:
        """Each token's text and id, so that those with one start stand together."""
        return sorted((text, token) for token, text in enumerate(self.texts))

    @cached_property
    def with_separator(self) -> int:
        return sum(1 << token for token, text in enumerate(self.texts) if b", " in text)


class Look(NamedTuple):
    """What may follow."""

    bits: bytes  # one for each token
    may_end: bool = False
    forced: bytes = b""  # the text that must come next
    settled: int = 0  # how many of those bytes no token can join with what comes after them all
    error: str = ""
    seconds: float = 0  # of the processor's time


def cause_of(matcher: LLMatcher) -> str:
    """Its error, without the lines that quote our own Lark grammar."""
    lines = matcher.get_error().replace("<non-verbose/>", "").splitlines()
    lines = [line.replace("NoExtensionBias", "no text can satisfy it") for line in lines]
    return " ".join(line.strip() for line in lines if " | " not in line[:8])[:500]


class Walker:
    """Follows one completion. llguidance raises no error, so its state is checked at the end."""

    def __init__(self, compiled: LLMatcher, vocabulary: Vocabulary) -> None:
        self._compiled = compiled
        self._matcher = compiled.deep_copy()
        self._vocabulary = vocabulary
        self._path = b""

    def look(self, path: Path) -> Look:
        started = time.thread_time()
        self._go_to(path)
        bits = self._matcher.compute_bitmask()
        may_end = self._matcher.is_accepting()
        forced, settled = self._forced_text(bits)
        error = cause_of(self._matcher) if self._matcher.is_error() else ""
        if error:  # llguidance never leaves that state, but this path may be a rejected draft's
            self._matcher = self._compiled.deep_copy()
            self._path = b""
        return Look(bits, may_end, forced, settled, error, time.thread_time() - started)

    def _go_to(self, path: Path) -> None:
        kept = len(self._path)
        while not path.startswith(self._path[:kept]):
            kept -= _ID_BYTES
        if kept < len(self._path):
            self._matcher.rollback((len(self._path) - kept) // _ID_BYTES)
            # llguidance keeps its last mask, and could take a place on the new path for that one's.
            self._matcher.compute_bitmask()
        if kept < len(path):
            self._matcher.consume_tokens(array("I", path[kept:]).tolist())
        self._path = path

    def _forced_text(self, bits: bytes) -> tuple[bytes, int]:
        vocabulary = self._vocabulary
        text = b""
        masks: list[int] = []  # the tokens that are allowed before each byte of the text
        while len(text) < LOOKAHEAD and not self._matcher.is_accepting():
            allowed = int.from_bytes(bits, "little")
            byte = vocabulary.texts[allowed.bit_length() - 1][:1]
            if not allowed or byte == SPECIAL or byte not in vocabulary.of_byte:
                break
            if allowed & vocabulary.starting_with[byte[0]] != allowed:
                break
            masks.append(allowed)
            text += byte
            self._matcher.consume_token(vocabulary.of_byte[byte])
            bits = self._matcher.compute_bitmask()
        if text:
            self._matcher.rollback(len(text))
        for at, allowed in enumerate(masks):
            if allowed & vocabulary.no_longer_than[len(text) - at] != allowed:
                return text, at
        return text, len(text)
