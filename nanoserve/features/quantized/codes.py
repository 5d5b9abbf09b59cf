"""The form that holds every quantised format without loss: weight = scale * level + offset.

A weight is stored as a *code* of 2 to 8 bits, which stands for a level. Consecutive inputs of one
output form a *block*, which has a float scale and may have a float offset. A block may be divided
into *groups*, each of which multiplies those two by small integers.

The codes of 32 inputs fill as many 32-bit words as a code has bits. A code is split into *planes*
of 8, 4, 2 or 1 bits, lowest first. Byte j of a plane's words holds inputs j, j + 4, j + 8 and so
on, from its lowest bits up. So one shift and one mask turn a word into four neighbouring codes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 32  # inputs whose codes share words
# The sizes of groups and blocks are powers of two in this range.
MIN_GROUP = 16
MAX_BLOCK = 256
AT_A_TIME = 1 << 20  # weights that are unpacked while a checkpoint loads
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1's values, doubled


def planes(bits: int) -> Iterator[tuple[int, int]]:
    """Each plane's width, and the bits below it, which is also the number of its first word."""
    below = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, below
            below += width


def low_bits(width: int) -> int:
    """An int32 with that many low bits set in each byte."""
    return -1 if width == 8 else 0x01010101 * (2**width - 1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [outputs, inputs] to words. The inputs are padded to whole runs."""
    padded = F.pad(codes, (0, -codes.shape[1] % RUN)) if codes.shape[1] % RUN else codes
    quads = padded.contiguous().view(torch.int32).unflatten(1, (-1, RUN // 4))
    words = []
    for width, below in planes(bits):
        plane = quads if width == bits else (quads >> below) & low_bits(width)
        word, *higher = plane.unflatten(2, (width, -1)).unbind(3)
        for i, field in enumerate(higher, 1):
            word = word | field << i * width
        words.append(word)
    return torch.cat(words, 2) if len(words) > 1 else words[0].contiguous()


def unpack(words: Tensor) -> Tensor:
    quads = words.new_zeros(*words.shape[:2], RUN // 4)
    for width, below in planes(words.shape[2]):
        plane = words[..., below : below + width]
        fields = [(plane >> shift) & low_bits(width) for shift in range(0, 8, width)]
        quads |= torch.stack(fields, 3).flatten(2) << below
    return quads.flatten(1).view(torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Codes:
    """With offsets, a level equals its code. Without them, the middle code stands for zero."""

    words: Tensor  # [outputs, runs, bits] int32
    block: int
    scales: Tensor  # [outputs, blocks] of float16, bfloat16 or float32
    offsets: Tensor | None = None  # like the scales
    group: int  # equal to `block`, if blocks are not divided
    group_scales: Tensor | None = None  # [outputs, groups] int8
    group_offsets: Tensor | None = None
    table: Tensor | None = None  # [16] int8: the levels of 4-bit codes, if unevenly spaced
    fp8: bool = False  # each code is an E4M3 float

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    @property
    def depth(self) -> int:
        """The inputs that are stored."""
        return self.words.shape[1] * RUN

    @property
    def zero(self) -> int:
        """What is subtracted from a code to give its level."""
        plain = self.table is None and not self.fp8 and self.offsets is None
        return 1 << self.bits - 1 if plain else 0

    def __len__(self) -> int:
        return len(self.words)

    def by_row(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        return {n: x for n, x in vars(self).items() if isinstance(x, Tensor) and n != "table"}

    def map_rows(self, function: Callable[..., Any], *others: "Codes") -> "Codes":
        rows = {n: function(x, *(vars(o)[n] for o in others)) for n, x in self.by_row().items()}
        return replace(self, **rows)

    def has_form_of(self, other: "Codes") -> bool:
        def form(codes: Codes) -> object:
            tensors = {name: (x.shape[1:], x.dtype) for name, x in codes.by_row().items()}
            table = None if codes.table is None else codes.table.tolist()
            return tensors, codes.block, codes.group, codes.fp8, table

        return form(self) == form(other)

    def take_blocks(self, start: int, stop: int) -> "Codes":
        """The inputs from the start of a block and a run, to the end of a run."""
        spans = {"words": RUN, "group_scales": self.group, "group_offsets": self.group}
        taken: dict[str, Any] = {}
        for name, tensor in self.by_row().items():
            span = spans.get(name, self.block)
            taken[name] = tensor[:, start // span : -(-stop // span)].contiguous()
        return replace(self, **taken)

    def take_columns(self, columns: Tensor) -> "Codes":
        """Whole runs of any inputs. A run must not mix groups, unless they are its halves."""
        size = min(self.group, RUN)
        taken = dict[str, Any]()
        for name, tensor in self.by_row().items():
            if name == "words":
                taken[name] = pack(unpack(tensor)[:, columns], self.bits)
            else:
                span = self.group if name.startswith("group") else self.block
                taken[name] = tensor[:, columns[::size] // span]
        return replace(self, block=size, group=size, **taken)

    def dense(self) -> Tensor:
        """[outputs, depth] in float32."""
        codes = unpack(self.words)
        if self.table is not None:
            levels = F.embedding(codes.int(), self.table[:, None].float())[..., 0]
        else:
            levels = codes.view(torch.float8_e4m3fn).float() if self.fp8 else codes.float()
        weights: Tensor = levels.sub_(self.zero).unflatten(1, (-1, MIN_GROUP))
        weights *= self._spread(self.scales, self.group_scales)
        if self.offsets is not None:
            weights += self._spread(self.offsets, self.group_offsets)
        return weights.flatten(1)

    def _spread(self, by_block: Tensor, by_group: Tensor | None) -> Tensor:
        def repeated(factors: Tensor, span: int) -> Tensor:
            return _repeat(factors.float(), span, MIN_GROUP, self.depth)[..., None]

        factors = repeated(by_block, self.block)
        return factors if by_group is None else factors * repeated(by_group, self.group)


def _repeat(factors: Tensor, span: int, new_span: int, depth: int) -> Tensor:
    return (
        factors[..., None].expand(-1, -1, span // new_span).flatten(1)[:, : -(-depth // new_span)]
    )


def from_groups(
    codes: Tensor, bits: int, scales: Tensor, size: int, zeros: Tensor | None = None
) -> Codes:
    """(code - zero) * scale, with a scale and a zero for every `size` inputs of an output."""
    inputs = codes.shape[1]
    size = MAX_BLOCK * -(-inputs // MAX_BLOCK) if size >= inputs else size
    if size % MIN_GROUP:
        raise ValueError(f"groups of {size} weights are not supported, only multiples of 16")
    block = math.gcd(size, MAX_BLOCK)
    words = pack(codes, bits)

    def by_block(factors: Tensor) -> Tensor:
        padded = torch.cat([factors, factors[:, -1:]], 1)  # for the padding of the last run
        return _repeat(padded, size, block, words.shape[1] * RUN).contiguous()

    symmetric = Codes(words=words, block=block, group=block, scales=by_block(scales))
    if zeros is None:
        return symmetric
    if bits == 8:  # the zeros do not fit an int8
        exact = symmetric.scales.float()
        return replace(symmetric, scales=exact, offsets=exact * -by_block(zeros).float())
    return replace(symmetric, offsets=symmetric.scales, group_offsets=-by_block(zeros).char())


def powers_of_two(exponents: Tensor) -> Tensor:
    """The scales for `FP4_LEVELS`, from MXFP4's bytes. bfloat16 holds them all exactly."""
    return torch.exp2(exponents.double() - 128).bfloat16()


def in_pieces(outputs: int, inputs: int, decode: Callable[[slice], Codes]) -> Codes:
    """Decode some outputs at a time, so that only those are ever unpacked."""
    step = max(AT_A_TIME // inputs // RUN, 1) * RUN
    whole = None
    for rows in (slice(first, min(first + step, outputs)) for first in range(0, outputs, step)):
        piece = decode(rows)
        if whole is None:
            whole = piece.map_rows(lambda x: x.new_empty(outputs, *x.shape[1:]))
        for name, tensor in piece.by_row().items():
            vars(whole)[name][rows] = tensor
    assert whole is not None
    return whole
