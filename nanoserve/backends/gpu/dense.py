"""Products with floating-point weights, fused with the bias and the activation or residual.

It serves where cuBLAS cannot: for a layer with an activation, which would take a second kernel, and
with `batch_invariant`, since cuBLAS chooses its order of summing by the number of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.elementwise import activated, load_floats
from nanoserve.model.ops import SIGMOID_FORMS, SWIGLU_LIMITS, Activation

# The sizes of a program's tile: rows, outputs and inputs.
SMALL = (16, 32, 32)
SHORT = (16, 32, 128)
MEDIUM = (64, 64, 64)
TALL = (128, 64, 64)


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
) -> Tensor:
    if gpu.old or x.dtype == torch.float32:  # without tensor cores, a larger tile would spill
        tile = SMALL
    elif gpu.invariant:
        tile = MEDIUM
    elif len(x) <= 32:
        tile = SHORT
    else:
        tile = TALL
    rows, columns, depth = tile
    width = len(weight) // 2 if gated else len(weight)
    linear, cubic = SIGMOID_FORMS[activation] if activation else (None, 0)
    if residual is not None:
        residual = residual.contiguous()
    out = x.new_empty((len(x), width))
    _dense[triton.cdiv(width, columns), triton.cdiv(len(x), rows)](
        x.contiguous(), weight, bias, added, residual, out, len(x), width, x.shape[1],
        linear, cubic, SWIGLU_LIMITS.get(activation), int(gated), rows, columns, depth,
        num_warps=8 if tile == TALL else 4,
        num_stages=4 if gpu.capability in ((8, 0), (9, 0)) else 3,  # those have more shared memory
        maxnreg=255,  # or the assembler spills a few values, to fit more programs on a core
    )  # fmt: skip
    return out
