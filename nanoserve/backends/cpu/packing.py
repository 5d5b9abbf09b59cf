"""Takes a linear layer's weights into the panels that `products.py` reads."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.products import DEPTH_BLOCK, MAX_PANELS, QuantizedKernel, Weights
from nanoserve.backends.cpu.rounding import round_weights
from nanoserve.backends.cpu.rows import Array, raw
from nanoserve.backends.cpu.simd import LANES
from nanoserve.model.formats import (
    Affine,
    BuiltInMatrix,
    FloatMatrix,
    Int8Matrix,
    warn_of_unpacking,
)
from nanoserve.model.ops import Norm

NOTHING = np.empty((0, 0), np.float32)
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
_NO_REMAINDERS = np.empty((0, 0, 0, 0), np.int64)
_NO_PRODUCT = QuantizedKernel(0, 0, np.empty(0, np.uint8), 0)


class PackedCodes(Protocol):
    """What `Matrix.kernel_for("cpu")(layers, integers, allocate)` makes of a gate and its layer.

    It may also get a layer alone, and may return None to have them packed as floats.
    """

    product: QuantizedKernel

    def read_rows(self, ids: Array, out: Array) -> None:
        """out = weight[ids]."""


def floats(*rows: Tensor | None) -> Array:
    """A copy of those that exist, stacked."""
    return torch.stack([row.float() for row in rows if row is not None]).numpy()


def norm_rows(norm: Norm | None) -> Array:
    return NOTHING if norm is None else floats(norm.weight, norm.bias)


def _fill(panels: Tensor, weight: Tensor) -> None:
    """Copy `weight` [out, in] to `panels` [..., in, 16], with zeros after its last row."""
    rows = math.prod(panels.shape[:-2]) * LANES
    weight = F.pad(weight, (0, 0, 0, rows - len(weight))) if len(weight) < rows else weight
    pairs = 2 if weight.dtype == torch.bfloat16 else 1  # lanes i and i + 8 share a word
    source = weight.reshape(*panels.shape[:-2], pairs, LANES // pairs, weight.shape[1])
    panels.unflatten(-1, (-1, pairs)).copy_(source.transpose(-1, -3))


def pack(
    layers: list[Affine], integers: bool, allocate: Allocate
) -> tuple[Weights, PackedCodes | None]:
    """One layer, or a gate and its layer. The kernel, if there is one, must be kept alive."""
    given = [layer.matrix for layer in layers]
    make_kernel = layers[0].matrix.kernel_for("cpu")
    own: PackedCodes | None = make_kernel(given, integers, allocate) if make_kernel else None
    (outputs, inputs) = given[0].shape
    per_unit = MAX_PANELS if integers or own else 2

    def in_panels(*parts: Tensor, across: int = WIDTH if integers else 1) -> Tensor:
        """From [outputs, n] to [unit, strip, n, 16 * across], with the parts' panels in turn."""
        units = math.ceil(outputs * len(parts) / (per_unit * LANES))
        count = len(parts)
        dtype = parts[0].dtype if parts[0].dtype == parts[-1].dtype else torch.float32
        out = allocate((units, per_unit // across, parts[0].shape[1], across, LANES), dtype)
        panels = out.transpose(2, 3)  # [unit, strip, panel in the strip, n, 16]
        for i, part in enumerate(parts):
            _fill(panels[:, :, i::count] if across > 1 else panels[:, i::count], part.to(dtype))
        return out.flatten(3)

    biases = [(torch.zeros(outputs) if x.bias is None else x.bias.float())[:, None] for x in layers]
    bias = in_panels(*biases, across=1)[:, :, 0].numpy()
    if own:  # these have the usual types, so that the kernels need not be compiled again
        empty = np.empty((len(bias), 0, 0, 0), np.float32)
        no_panels = empty.view(np.int32) if integers else empty
        no_scales = empty if integers else empty.astype(np.int16)
        return Weights(
            no_panels, no_scales, 0, bias, empty.ravel(), _NO_REMAINDERS, own.product
        ), own
    if not all(isinstance(matrix, BuiltInMatrix) for matrix in given):
        warn_of_unpacking()
    matrices = [m if isinstance(m, BuiltInMatrix) else FloatMatrix(m.dense()) for m in given]
    balance = np.ones(inputs if integers else 0, np.float32)
    remainders = _NO_REMAINDERS
    if not integers:
        panels, scales, group_size = matrices[0].pack(in_panels, *matrices[1:])
    elif all(isinstance(matrix, Int8Matrix) for matrix in matrices):
        paired = [
            replace(m, values=F.pad(m.values, (0, inputs % 2)).view(torch.int16)) for m in matrices
        ]
        panels, scales, group_size = paired[0].pack(in_panels, *paired[1:])
        panels = panels.view(torch.int64)
        group_size = group_size // 2
    else:
        rounded = round_weights([matrix.dense() for matrix in matrices])
        panels = in_panels(*rounded.pairs)
        scales = in_panels(*rounded.scales)
        group_size = DEPTH_BLOCK
        balance = rounded.balance
        if rounded.remainders is not None:
            remainders = in_panels(*rounded.remainders).view(torch.int64).numpy()
    stored = raw(panels).view(np.uint32) if panels.dtype == torch.bfloat16 else raw(panels)
    return Weights(stored, raw(scales), group_size, bias, balance, remainders, _NO_PRODUCT), None
