"""Products with int8 weights, which are widened in registers."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.model.formats import INT8_GROUP_SIZE, BuiltInMatrix, Int8Matrix

MOST_ROWS = 64  # beyond this arithmetic counts, so cuBLAS gets a widened copy of the layer
ROWS = 16
COLUMNS = 32
DEPTH = 256


@triton.jit
def _weights(
    codes: tl.tensor, scales: tl.tensor, column: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COLUMNS, DEPTH] in float32, from input `first` on; zeros beyond the edges."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    k = first + tl.arange(0, DEPTH)
    group = first // GROUP + tl.arange(0, DEPTH // GROUP)
    row = column.to(tl.int64)[:, None]
    inside = column[:, None] < WIDTH
    code = tl.load(codes + row * INPUTS + k, mask=inside & (k < INPUTS), other=0)
    scale = tl.load(scales + row * GROUPS + group, mask=inside & (group < GROUPS), other=0)
    grouped = tl.reshape(code.to(tl.float32), (COLUMNS, DEPTH // GROUP, GROUP))
    return tl.reshape(grouped * scale.to(tl.float32)[:, :, None], (COLUMNS, DEPTH))


@triton.jit
def tile_of(tiles: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which of several stacked matrices this program uses, its first row, and the end of its rows.

    Those are the columns of `tiles`. Without them there is one matrix, for all rows.
    """
    matrix = tl.full([], 0, tl.int32)
    first = tl.program_id(1) * ROWS
    if tiles is not None:
        own = tiles + 3 * tl.program_id(1)
        matrix = tl.load(own)
        first = tl.load(own + 1)
        rows = tl.load(own + 2)
    return matrix.to(tl.int64), first, rows


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor,
    tiles: tl.tensor,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    matrix, top, rows = tile_of(tiles, rows, ROWS)
    if top >= rows:
        return
    codes += matrix * (WIDTH * INPUTS)
    if scales is not None:
        scales += matrix * (WIDTH * ((INPUTS + GROUP - 1) // GROUP))
    row = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        part = tl.load(x + row * INPUTS + k, mask=(row < rows) & (k < INPUTS), other=0.0)
        if scales is None:  # plain floats
            own = column.to(tl.int64)[:, None]
            weights = tl.load(
                codes + own * INPUTS + k, mask=(own < WIDTH) & (k < INPUTS), other=0.0
            )
        else:
            weights = _weights(codes, scales, column, first, WIDTH, INPUTS, GROUP, COLUMNS, DEPTH)
        total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
    tl.store(out + row * WIDTH + column, total, mask=(row < rows) & (column < WIDTH))


@triton.jit
def _widen(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(1) * DEPTH
    weights = _weights(codes, scales, column, first, WIDTH, INPUTS, GROUP, COLUMNS, DEPTH)
    row = column.to(tl.int64)[:, None]
    k = first + tl.arange(0, DEPTH)
    tl.store(out + row * INPUTS + k, weights, mask=(row < WIDTH) & (k < INPUTS))


def product(gpu: Gpu, x: Tensor, matrix: Int8Matrix, bias: Tensor | None) -> Tensor:
    (width, inputs) = matrix.values.shape
    given = (matrix.values, matrix.scales)
    tiles = triton.cdiv(width, COLUMNS)
    sizes = (width, inputs, INT8_GROUP_SIZE)
    if len(x) > MOST_ROWS and not gpu.invariant:
        weight = x.new_empty((width, inputs))
        _widen[tiles, triton.cdiv(inputs, DEPTH)](*given, weight, *sizes, COLUMNS, DEPTH)
        return F.linear(x, weight, bias)
    y: Tensor = x.new_empty((len(x), width))
    grid = tiles, triton.cdiv(len(x), ROWS)
    _product[grid](x.contiguous(), *given, y, len(x), None, *sizes, ROWS, COLUMNS, DEPTH)
    return y if bias is None else torch.add(y, bias, out=y)


def grouped_product(x: Tensor, matrix: BuiltInMatrix, width: int, tiles: Tensor) -> Tensor:
    """`matrix` is a stack of int8 or float matrices with `width` outputs each. See `tile_of`."""
    y = x.new_empty((len(x), width))
    scales = getattr(matrix, "scales", None)
    sizes = width, x.shape[1], INT8_GROUP_SIZE, ROWS, COLUMNS, DEPTH // (1 + (scales is None))
    _product[triton.cdiv(width, COLUMNS), len(tiles)](x, matrix.values, scales, y, 0, tiles, *sizes)
    return y
