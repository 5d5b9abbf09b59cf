"""Products with floating-point weights, fused with the bias and the activation or residual.

It serves for a few rows of a layer with an activation, for which cuBLAS would need a second kernel;
and with `batch_invariant`, since cuBLAS chooses its order of summing by the number of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.elementwise import activated, form_of, load_floats
from nanoserve.model.ops import Activation

FEW_ROWS = 32


@triton.jit(do_not_specialize=["rows"])
def _dense(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, added: tl.tensor, residual: tl.tensor,
    out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A gated layer's `weight` has the gate's WIDTH rows, and then the value's."""
    # Programs that run together take a patch of the result, and share its inputs in the L2 cache.
    across = tl.num_programs(0)
    down = tl.num_programs(1)
    i, j = tl.swizzle2d(tl.program_id(1), tl.program_id(0), down, across, 8)
    row = (i * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = j * COLUMNS + tl.arange(0, COLUMNS)
    output = column.to(tl.int64)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    value = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        part = tl.load(x + row * INPUTS + k, mask=(row < rows) & (k < INPUTS), other=0.0)
        at = weight + output * INPUTS + k[:, None]
        inside = (output < WIDTH) & (k[:, None] < INPUTS)
        total = tl.dot(part, tl.load(at, mask=inside, other=0.0), total, input_precision="ieee")
        if GATED:
            second = tl.load(at + WIDTH * INPUTS, mask=inside, other=0.0)
            value = tl.dot(part, second, value, input_precision="ieee")
    if bias is not None:
        total += load_floats(bias + output, output < WIDTH)
        if GATED:
            value += load_floats(bias + WIDTH + output, output < WIDTH)
    wanted = (row < rows) & (output < WIDTH)
    if added is not None:
        update_at = added + row * (WIDTH + GATED * WIDTH) + output
        total += load_floats(update_at, wanted)
        if GATED:
            value += load_floats(update_at + WIDTH, wanted)
    if LINEAR is not None:
        total = activated(total, value, LINEAR, CUBIC, LIMIT, GATED)
    if residual is not None:
        total += load_floats(residual + row * WIDTH + output, wanted)
    tl.store(out + row * WIDTH + output, total, mask=wanted)


def product(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    added: Tensor | None = None,  # a LoRA update, which is added before the activation
    dtype: torch.dtype | None = None,  # of the result, if not that of x
) -> Tensor:
    tiles = gpu.tiles(x.dtype)
    is_decode = len(x) <= FEW_ROWS and not gpu.invariant
    tile = tiles.decode_product if is_decode else tiles.invariant_product
    width = len(weight) // 2 if gated else len(weight)
    if residual is not None:
        residual = residual.contiguous()
    out = x.new_empty((len(x), width), dtype=dtype)
    _dense[triton.cdiv(width, tile.columns), triton.cdiv(len(x), tile.rows)](
        x.contiguous(), weight, bias, added, residual, out, len(x), width, x.shape[1],
        *form_of(activation), int(gated), tile.rows, tile.columns, tile.depth, **tile.options,
    )  # fmt: skip
    return out
