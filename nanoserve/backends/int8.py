"""`quantization="int8"`: weights become 8-bit codes as they load. Activations stay as they are.

Each 32 inputs of an output share a float16 scale, which maps the largest of them to 127.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Affine, Linear, Wrapper

GROUP = 32
BYTES_PER_WEIGHT = 1 + 2 / GROUP
# Weights that are rounded at a time. Larger copies would leave the host's heap full of holes.
_ON_CPU, _ON_GPU = 1 << 16, 1 << 24


def quantize(layer: Affine, device: torch.device) -> Affine:
    (width, depth), groups = layer.weight.shape, -(-layer.weight.shape[1] // GROUP)
    codes = torch.empty((width, depth), dtype=torch.int8, device=device)
    scales = torch.empty((width, groups), dtype=torch.float16, device=device)
    step = max((_ON_CPU if device.type == "cpu" else _ON_GPU) // depth, 1)
    for rows in (slice(first, first + step) for first in range(0, width, step)):
        part = F.pad(layer.weight[rows].to(device).float(), (0, -depth % GROUP))
        part = part.view(-1, groups, GROUP)
        scales[rows] = (part.abs().amax(2) / 127).clamp(2**-24, 65504)
        codes[rows] = (part / scales[rows, :, None]).round().clamp(-127, 127).flatten(1)[:, :depth]
    return replace(layer, weight=codes, scales=scales)


def widen(codes: Tensor, scales: Tensor | None) -> Tensor:
    """Rows of weights, in float32 if they were quantised."""
    if scales is None:
        return codes
    return codes * scales.float().repeat_interleave(GROUP, 1)[:, : codes.shape[1]]


@dataclass(frozen=True)
class _InType:
    """A GPU computes in the type of the embedding's rows, which the codes no longer tell."""

    inner: Linear
    dtype: torch.dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.inner(x, residual)

    def rows(self, ids: Tensor) -> Tensor:
        return self.inner.rows(ids).to(self.dtype)


class Int8Backend(Wrapper):
    """A back end whose linear layers, the embedding among them, get quantised weights."""

    def linear(self, layer: Affine, *, gate: Affine | None = None, **fused: Any) -> Linear:
        device = self.inner.device
        gate = gate and quantize(gate, device)
        linear = self.inner.linear(quantize(layer, device), gate=gate, **fused)
        return linear if device.type == "cpu" else _InType(linear, layer.weight.dtype)
