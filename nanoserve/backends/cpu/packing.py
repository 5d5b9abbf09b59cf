"""Takes a linear layer's weights into the panels that `products.py` reads."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.cpu.products import MAX_PANELS, PanelWeights, QuantizedKernel
from nanoserve.backends.cpu.rounding import Allocate, round_weights
from nanoserve.backends.cpu.rows import Array, raw
from nanoserve.backends.cpu.simd import LANES
from nanoserve.model.formats import Affine, FloatMatrix, warn_of_unpacking
from nanoserve.model.ops import Norm

NOTHING = np.empty((0, 0), np.float32)
_NO_SCALES = np.empty((0, 0, 0, 0), np.float32)
_NO_BALANCE = np.empty(0, np.float32)
_NO_REMAINDERS = np.empty((0, 0, 0, 0), np.int64)
_NO_PRODUCT = QuantizedKernel(0, 0, np.empty(0, np.uint8), 0)


class PackedCodes(Protocol):
    """What `Matrix.kernel_for("cpu")(layers, integers, allocate, threads)` returns.

    It gets a layer, or a gate and its layer. It may return None to have them packed as floats.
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


def _in_panels(parts: Sequence[Tensor], per_unit: int, allocate: Allocate) -> Tensor:
    """From [outputs, n] to [unit, panel, n, 16], with the parts' panels in turn."""
    outputs, depth = parts[0].shape
    count = len(parts)
    units = math.ceil(outputs * count / (per_unit * LANES))
    dtype = parts[0].dtype if parts[0].dtype == parts[-1].dtype else torch.float32
    panels = allocate((units, per_unit, depth, LANES), dtype)
    for i, part in enumerate(parts):
        _fill(panels[:, i::count], part.to(dtype))
    return panels


def _pack_bias(layers: list[Affine], per_unit: int, allocate: Allocate) -> Array:
    """[unit, panel, 16], with zeros for a layer that has no bias."""
    zeros = torch.zeros(layers[0].matrix.shape[0])
    biases = [zeros if layer.bias is None else layer.bias.float() for layer in layers]
    columns = [bias[:, None] for bias in biases]
    return _in_panels(columns, per_unit, allocate)[:, :, 0].numpy()


def _pack_floats(layers: list[Affine], allocate: Allocate) -> PanelWeights:
    bias = _pack_bias(layers, 2, allocate)
    panels = _in_panels([layer.matrix.dense() for layer in layers], 2, allocate)
    stored = raw(panels).view(np.uint32) if panels.dtype == torch.bfloat16 else raw(panels)
    return PanelWeights(stored, _NO_SCALES, bias, _NO_BALANCE, _NO_REMAINDERS, _NO_PRODUCT)


def _pack_integers(layers: list[Affine], allocate: Allocate, threads: int) -> PanelWeights:
    bias = _pack_bias(layers, MAX_PANELS, allocate)
    matrices = [layer.matrix.dense() for layer in layers]
    panels, scales, remainders, balance = round_weights(matrices, allocate, threads)
    return PanelWeights(panels, scales, bias, balance, remainders.view(np.int64), _NO_PRODUCT)


def pack(
    layers: list[Affine], integers: bool, allocate: Allocate, threads: int = 1
) -> tuple[PanelWeights, PackedCodes | None]:
    """One layer, or a gate and its layer. The codes, if there are any, must be kept alive."""
    matrices = [layer.matrix for layer in layers]
    pack_codes = matrices[0].kernel_for("cpu")
    codes: PackedCodes | None = (
        pack_codes(matrices, integers, allocate, threads) if pack_codes else None
    )
    if codes is None:
        if not all(isinstance(matrix, FloatMatrix) for matrix in matrices):
            warn_of_unpacking()
        if integers:
            return _pack_integers(layers, allocate, threads), None
        return _pack_floats(layers, allocate), None
    bias = _pack_bias(layers, MAX_PANELS, allocate)
    return weights_of_codes(codes, bias, integers=integers), codes


def weights_of_codes(codes: PackedCodes, bias: Array, *, integers: bool) -> PanelWeights:
    # The empty panels have the type of unquantised ones, so that no kernel is compiled again.
    panels = np.empty((len(bias), 0, 0, 0), np.int32 if integers else np.float32)
    return PanelWeights(panels, _NO_SCALES, bias, _NO_BALANCE, _NO_REMAINDERS, codes.product)
