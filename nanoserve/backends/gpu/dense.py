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

SHORT, MEDIUM, TALL = (16, 32, 128), (64, 64, 64), (128, 64, 64)  # rows, outputs and inputs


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
        own = added + row * (WIDTH + GATED * WIDTH) + output
        total += load_floats(own, wanted)
        if GATED:
            value += load_floats(own + WIDTH, wanted)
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
    added: Tensor | None = None,  # what an `Addend` gave
) -> Tensor:
    tile = MEDIUM if gpu.invariant else SHORT if len(x) <= 32 else TALL
    if gpu.old or x.dtype == torch.float32:  # without tensor cores, a larger tile would spill
        tile = 16, 32, 32
    width = len(weight) // (1 + gated)
    form = SIGMOID_FORMS[activation] if activation else (None, 0)
    out = x.new_empty((len(x), width))
    _dense[triton.cdiv(width, tile[1]), triton.cdiv(len(x), tile[0])](
        x.contiguous(), weight, bias, added, None if residual is None else residual.contiguous(),
        out, len(x), width, x.shape[1], *form, SWIGLU_LIMITS.get(activation), int(gated), *tile,
        num_warps=8 if tile == TALL else 4,
        num_stages=4 if gpu.capability in ((8, 0), (9, 0)) else 3,  # those have more shared memory
        maxnreg=255,  # as for attention
    )  # fmt: skip
    return out
