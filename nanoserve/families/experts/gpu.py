"""Experts in Triton. A *pair* is a token and one of its experts.

The pairs are sorted by expert and cut into tiles, and one launch multiplies each tile by its
expert's matrix. All sizes follow from the number of tokens, and the host reads nothing from the
device, so a CUDA graph can record it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.gpu import dense, elementwise, grouped
from nanoserve.backends.gpu.backend import TritonBackend
from nanoserve.backends.gpu.grouped import ROWS
from nanoserve.families.experts import AttachToExperts
from nanoserve.families.experts.reference import Router, combined
from nanoserve.model.config import ExpertSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation
from nanoserve.model.weights import Expert, ExpertWeights


class _Stack:
    """The same layer of every expert."""

    def __init__(self, layers: Sequence[Affine]) -> None:
        # With GPTQ's desc_act, each expert reads its inputs in a different order.
        matrices, orders = zip(*(layer.matrix.without_order() for layer in layers), strict=True)
        self._orders: Tensor | None = None
        if all(order is not None and order.shape == orders[0].shape for order in orders):
            self._orders = torch.stack(orders).long()
            layers = [Affine(matrix, x.bias) for matrix, x in zip(matrices, layers, strict=True)]
        self._width = layers[0].matrix.shape[0]
        stacked = layers[0].stack(*layers[1:])
        self._matrix = stacked.matrix.map(Tensor.contiguous)
        self._bias = None if stacked.bias is None else stacked.bias.view(len(layers), -1)
        self._product: Any = self._matrix.kernel_for("triton, grouped") or grouped.product

    def __call__(self, x: Tensor, experts: Tensor, tiles: Tensor) -> Tensor:
        if self._orders is not None:  # an order may also name the column after the last
            x = F.pad(x, (0, 1)).gather(1, self._orders[experts])
        y: Tensor = self._product(x, self._matrix, self._width, tiles)
        return y if self._bias is None else y.add_(self._bias[experts])


class TritonExperts:
    def __init__(
        self,
        backend: TritonBackend,
        spec: ExpertSpec,
        activation: Activation,
        w: ExpertWeights,
        experts: Iterable[Expert],
        attach: AttachToExperts | None = None,  # only the router takes adapters here
    ) -> None:
        self._invariant = backend.gpu.invariant
        product = partial(dense.product, backend.gpu) if self._invariant else F.linear
        self._norm = backend.norm(w.norm)
        self._router = Router(backend, spec, w, product, attach)
        moved = ([layer.map(lambda x: x.to(backend.device)) for layer in e] for e in experts)
        self._gate, self._up, self._down = map(_Stack, zip(*moved, strict=True))
        self._activation = activation
        self._count = spec.count

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        chosen, weights = self._router(x, normed := self._norm(x))
        experts, pairs = chosen.flatten().sort(stable=True)
        where = (experts, self._tiles(experts))
        inputs = normed[pairs // chosen.shape[1]]
        both = torch.cat([self._gate(inputs, *where), self._up(inputs, *where)], 1)
        outputs = self._down(elementwise.activate(both, self._activation, gated=True), *where)
        outputs = torch.empty_like(outputs).index_copy_(0, pairs, outputs)
        return combined(outputs.view(*chosen.shape, -1), weights, residual, self._invariant)

    def _tiles(self, experts: Tensor) -> Tensor:
        """[tiles, 3], as `grouped.tile_of` reads them. Those that are not needed have no rows."""
        pairs = len(experts)
        device = experts.device
        starts = torch.searchsorted(experts, torch.arange(self._count + 1, device=device))
        counts = (starts.diff() + ROWS - 1) // ROWS
        ends = counts.cumsum(0)
        tiles = torch.arange(min(pairs, pairs // ROWS + self._count), device=device)
        owners = torch.searchsorted(ends, tiles, right=True).clamp_(max=self._count - 1)
        firsts = starts[owners] + (tiles - (ends - counts)[owners]) * ROWS
        return torch.stack([owners, firsts, starts[owners + 1]], 1).int()
