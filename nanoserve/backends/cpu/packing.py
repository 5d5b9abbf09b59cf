"""Takes a linear layer's weights into the panels that `linear.py` reads."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import SIGMOID_FORMS, Activation, Norm
from nanoserve.backends.cpu.linear import Packed
from nanoserve.backends.cpu.rows import Array, raw
from nanoserve.backends.cpu.simd import LANES
from nanoserve.backends.formats import Affine

NOTHING = np.empty((0, 0), np.float32)
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


def floats(*rows: Tensor | None) -> Array:
    """A copy of those that exist, stacked."""
    return torch.stack([row.float() for row in rows if row is not None]).numpy()


def norm_rows(norm: Norm | None) -> Array:
    return NOTHING if norm is None else floats(norm.weight, norm.bias)


def _fill(panels: Tensor, weight: Tensor) -> None:
    """Copy `weight` [out, in] to `panels` [out / 16, in, 16], with zeros after its last row."""
    whole = len(weight) // LANES
    if whole < len(panels):
        tail = weight[whole * LANES :]
        _fill(panels[whole:], F.pad(tail, (0, 0, 0, (len(panels) - whole) * LANES - len(tail))))
    pairs = 2 if weight.dtype == torch.bfloat16 else 1  # lanes i and i + 8 share a word
    source = weight[: whole * LANES].reshape(whole, pairs, LANES // pairs, weight.shape[1])
    panels[:whole].unflatten(2, (-1, pairs)).copy_(source.permute(0, 3, 2, 1))


def pack(
    layer: Affine,
    gate: Affine | None,
    norm: Norm | None,
    activation: Activation | None,
    allocate: Allocate,
) -> Packed:
    both, parts = (gate.stack(layer), 2) if gate else (layer, 1)

    def in_pairs(matrix: Tensor) -> Tensor:
        """[pair, 2, in, 16]. With a gate, a pair is a panel of the gate and one of the layer."""
        count = math.ceil(len(matrix) / (2 * LANES))
        pairs = allocate((count, 2, matrix.shape[1], LANES), matrix.dtype)
        for i, part in enumerate(matrix.chunk(parts)):
            _fill(pairs.flatten(0, 1)[i::parts], part)
        return pairs

    panels, scales, group_size = both.matrix.pack(in_pairs)
    bias = torch.zeros(len(both.matrix.values)) if both.bias is None else both.bias.float()
    return Packed(
        raw(panels).view(np.uint32) if panels.dtype == torch.bfloat16 else raw(panels),
        raw(scales),
        group_size,
        in_pairs(bias[:, None])[:, :, 0].numpy(),
        gate is not None,
        norm_rows(norm),
        float(norm.eps) if norm else 0.0,
        *(SIGMOID_FORMS[activation] if activation else (0.0, 0.0)),
    )
