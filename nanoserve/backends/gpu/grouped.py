"""Grouped products: one launch multiplies each tile of rows by one matrix of a stack.

Experts need them. The kernel here is for floats, and a quantised format brings another.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.model.formats import FloatMatrix

ROWS = 16  # in a tile
COLUMNS = 32
DEPTH = 128


@triton.jit
def tile_of(tiles: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which of several stacked matrices this program uses, its first row, and the end of its rows.

    Those are the columns of `tiles`. Without them there is one matrix, for all rows.
    """
    matrix = tl.full([], 0, tl.int32)
    first = tl.program_id(1) * ROWS
    if tiles is not None:
        tile = tiles + 3 * tl.program_id(1)
        matrix = tl.load(tile)
        first = tl.load(tile + 1)
        rows = tl.load(tile + 2)
    return matrix.to(tl.int64), first, rows


@triton.jit
def _grouped_product(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    matrix, top, end = tile_of(tiles, 0, ROWS)
    if top >= end:
        return
    weights += matrix * (WIDTH * INPUTS)
    row = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    output = column.to(tl.int64)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        part = tl.load(x + row * INPUTS + k, mask=(row < end) & (k < INPUTS), other=0.0)
        inside = (output < WIDTH) & (k < INPUTS)
        weight = tl.load(weights + output * INPUTS + k, mask=inside, other=0.0)
        total = tl.dot(part, tl.trans(weight.to(part.dtype)), total, input_precision="ieee")
    tl.store(out + row * WIDTH + column, total, mask=(row < end) & (column < WIDTH))


def product(x: Tensor, matrix: FloatMatrix, width: int, tiles: Tensor) -> Tensor:
    """`matrix` is a stack of matrices with `width` outputs each. `tile_of` describes the tiles."""
    y = x.new_empty((len(x), width))
    grid = triton.cdiv(width, COLUMNS), len(tiles)
    _grouped_product[grid](x, matrix.values, y, tiles, width, x.shape[1], ROWS, COLUMNS, DEPTH)
    return y
