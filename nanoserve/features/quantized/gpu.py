"""Products with quantised weights in Triton. Codes become floats in registers."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.grouped import ROWS, tile_of
from nanoserve.features.quantized.codes import Codes
from nanoserve.features.quantized.matrix import QuantizedMatrix

MOST_ROWS = 64  # beyond this arithmetic counts, so cuBLAS gets a widened copy of the layer
COLUMNS = 32
STEP = 128


@triton.jit
def _plane(
    run: tl.tensor, k: tl.tensor, inside: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The bits that one plane gives the codes of inputs `k`. `run` points at their words."""
    BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)
    position = k % 32 // 4 * WIDTH
    word = tl.load(run + BELOW + position // 8, mask=inside, other=0)
    return (word >> (k % 4 * 8 + position % 8) & ((1 << WIDTH) - 1)) << BELOW


@triton.jit
def _factor(
    by_block: tl.tensor, by_group: tl.tensor, row: tl.tensor, k: tl.tensor, inside: tl.tensor,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = row * ((DEPTH + BLOCK - 1) // BLOCK) + k // BLOCK
    factor = tl.load(by_block + at, mask=inside, other=0).to(tl.float32)
    if by_group is not None:
        at = row * ((DEPTH + GROUP - 1) // GROUP) + k // GROUP
        factor *= tl.load(by_group + at, mask=inside, other=0).to(tl.float32)
    return factor


@triton.jit(do_not_specialize=["rows"])
def _quantized_product(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, tiles: tl.tensor,
    words: tl.tensor, table: tl.tensor, scales: tl.tensor, group_scales: tl.tensor,
    offsets: tl.tensor, group_offsets: tl.tensor,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr,
    FP8: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """out = x @ weights.T; or without an x, out = weights."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    matrix, top, rows = tile_of(tiles, rows, ROWS)
    if top >= rows:
        return
    row = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    output = matrix * OUTPUTS + column[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, DEPTH, STEP):
        k = (first + tl.arange(0, STEP))[None, :]
        inside = (column[:, None] < OUTPUTS) & (k < DEPTH)
        run = words + (output * (DEPTH // 32) + k // 32) * BITS
        code = tl.zeros([COLUMNS, STEP], tl.int32)
        for power in tl.static_range(4):
            if BITS & (1 << power):
                code |= _plane(run, k, inside, BITS, 1 << power)
        if table is not None:
            level = tl.load(table + code).to(tl.float32)
        elif FP8:  # with a zero bit after the sign, it is a float16 that is 256 times too small
            half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16)
            level = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            level = (code - ZERO).to(tl.float32)
        weights = level * _factor(scales, group_scales, output, k, inside, DEPTH, BLOCK, GROUP)
        if offsets is not None:
            weights += _factor(offsets, group_offsets, output, k, inside, DEPTH, BLOCK, GROUP)
        if x is None:
            tl.store(out + output * OUT_STRIDE + k, weights, mask=inside)
        else:
            part = tl.load(x + row * DEPTH + k, mask=(row < rows) & (k < DEPTH), other=0.0)
            total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
    if x is not None:
        tl.store(out + row * OUT_STRIDE + column, total, mask=(row < rows) & (column < OUTPUTS))


def _launch(x: Tensor | None, codes: Codes, out: Tensor, tiles: Tensor | None = None) -> None:
    rows, outputs = (1, len(codes)) if x is None else out.shape
    grid = triton.cdiv(outputs, COLUMNS), triton.cdiv(rows, ROWS) if tiles is None else len(tiles)
    factors = codes.scales, codes.group_scales, codes.offsets, codes.group_offsets
    form = codes.depth, codes.bits, codes.zero, codes.fp8, codes.block, codes.group
    _quantized_product[grid](
        x, out, rows, tiles, codes.words, codes.table, *factors, outputs, *form, out.stride(0),
        ROWS, COLUMNS, STEP,
    )  # fmt: skip


def _as_stored(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    if matrix.order is not None:
        return F.pad(x, (0, 1)).index_select(1, matrix.order)
    return F.pad(x, (0, matrix.depth - matrix.inputs)) if matrix.depth > matrix.inputs else x


def grouped_product(x: Tensor, matrix: QuantizedMatrix, width: int, tiles: Tensor) -> Tensor:
    """As `grouped.product` is for floats."""
    if len(matrix.parts) > 1:
        raise ValueError(
            "the experts of one layer are stored in different types; use backend='reference'"
        )
    y: Tensor = x.new_empty((len(x), width))
    _launch(_as_stored(x, matrix), matrix.parts[0], y, tiles)
    return y


def product(gpu: Gpu, x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    x = _as_stored(x, matrix)
    outputs = matrix.shape[0]
    sizes = list(map(len, matrix.parts))
    if len(x) > MOST_ROWS and not gpu.invariant:
        weight = x.new_empty((outputs, matrix.depth))
        for codes, rows in zip(matrix.parts, weight.split(sizes), strict=True):
            _launch(None, codes, rows)
        return F.linear(x, weight, bias)
    y: Tensor = x.new_empty((len(x), outputs))
    for codes, columns in zip(matrix.parts, y.split(sizes, 1), strict=True):
        _launch(x.contiguous(), codes, columns)
    return y if bias is None else torch.add(y, bias, out=y)
