"""Grouped products: one launch multiplies each expert's rows by its matrix, in a stack of them.

A *pair* is a token and one of its experts, numbered token * active + rank. The result has a row for
each pair. The kernel here is for floats, and a quantised format brings another.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.elementwise import ActivationForm, activated, load_floats
from nanoserve.model.formats import Affine, FloatMatrix

FEW_PAIRS = 32  # for each expert on average. So few wait for memory, and take a decode's tile


class Groups(NamedTuple):
    pairs: Tensor  # [experts, tokens] int32: each expert's pairs, and then unused entries
    counts: Tensor  # [experts] int32
    active: int  # experts for each token

    @property
    def num_pairs(self) -> int:
        return self.pairs.shape[1] * self.active

    @property
    def are_few(self) -> bool:
        return self.num_pairs <= FEW_PAIRS * len(self.counts)

    def most_tiles(self, rows: int) -> int:
        return min(self.num_pairs, self.num_pairs // rows + len(self.counts))


@triton.jit
def find_tile(
    pairs: tl.tensor, counts: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's expert, its pairs, and which of those exist.

    Tiles are numbered by expert. A program beyond the last tile gets an expert beyond the last.
    """
    every = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + every, mask=every < EXPERTS, other=0), ROWS)
    before = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(before.to(tl.int64), 0)
    tile = tl.program_id(1) - tl.sum(tl.where(before, tiles, 0), 0)
    place = tile * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(counts + expert, mask=expert < EXPERTS, other=0)
    pair = tl.load(pairs + expert * tokens + place, mask=live, other=0)
    return expert, pair.to(tl.int64), live


@triton.jit
def store_product(
    total: tl.tensor, out: tl.tensor, at: tl.tensor, wanted: tl.tensor, gates: tl.tensor,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """With `gates`, which are shaped like `out`, it stores activation(gate) * total."""
    if gates is not None:
        total = activated(load_floats(gates + at, wanted), total, LINEAR, CUBIC, LIMIT, 1)
    tl.store(out + at, total, mask=wanted)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, gates: tl.tensor, out: tl.tensor,
    pairs: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, pair, live = find_tile(pairs, counts, tokens, EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    output = expert * WIDTH + column
    inputs = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        part = tl.load(inputs + k, mask=live[:, None] & (k < INPUTS), other=0.0)
        inside = (column < WIDTH) & (k[:, None] < INPUTS)
        weight = tl.load(weights + output * INPUTS + k[:, None], mask=inside, other=0.0)
        total = tl.dot(part, weight.to(part.dtype), total, input_precision="ieee")
    if bias is not None:
        total += load_floats(bias + output, column < WIDTH)
    at = pair[:, None] * WIDTH + column
    store_product(total, out, at, live[:, None] & (column < WIDTH), gates, LINEAR, CUBIC, LIMIT)


def product(
    gpu: Gpu, x: Tensor, stack: Affine, groups: Groups, gates: Tensor | None, form: ActivationForm
) -> Tensor:
    """x has a row for each token, or for each pair. See `store_product` for `gates`."""
    assert isinstance(stack.matrix, FloatMatrix)
    tiles = gpu.tiles(x.dtype)
    tile = tiles.decode_product if groups.are_few else tiles.prefill_experts
    if gpu.invariant:
        tile = tiles.invariant_product
    experts, tokens = groups.pairs.shape
    width = stack.matrix.shape[0] // experts
    out = x.new_empty((groups.num_pairs, width))
    _grouped_product[triton.cdiv(width, tile.columns), groups.most_tiles(tile.rows)](
        x, stack.matrix.values, stack.bias, gates, out, groups.pairs, groups.counts, tokens,
        experts, len(out) // len(x), width, x.shape[1], *form, tile.rows, tile.columns, tile.depth,
        **tile.options,
    )  # fmt: skip
    return out
