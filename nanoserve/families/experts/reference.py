"""Experts in plain PyTorch: the oracle of the kernels. Its router serves on a GPU too."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.model.config import ExpertSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation, Linear
from nanoserve.model.weights import Expert, ExpertWeights
from nanoserve.seams.adapters import AttachToExperts


def router_update(
    backend: Backend, w: ExpertWeights, attach: AttachToExperts | None
) -> Linear | None:
    """What adapters add to the router's scores: a layer of zeros, to which they are attached."""
    if attach is None:
        return None
    zeros = Affine(torch.zeros_like(w.router.matrix.dense()))
    return attach(backend.linear(zeros, norm=w.router_norm or w.norm), "router")


class Router:
    def __init__(
        self,
        backend: Backend,
        spec: ExpertSpec,
        w: ExpertWeights,
        product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear,
        attach: AttachToExperts | None = None,
    ) -> None:
        def own(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(backend.device, torch.float32, copy=True)

        self._spec = spec
        self._norm = backend.norm(w.router_norm) if w.router_norm else None
        self._weight = w.router.matrix.dense().to(backend.device, torch.float32, copy=True)
        self._bias = own(w.router.bias)
        self._scales = own(w.scales)
        self._product = product
        self._update = router_update(backend, w, attach)

    def __call__(self, x: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, active]. The first wins a tie."""
        scores = self._product(
            (self._norm(x) if self._norm else normed).float(), self._weight, self._bias
        )
        if self._update:
            scores = scores + self._update(x)
        best, chosen = (
            t[:, : self._spec.active] for t in scores.sort(descending=True, stable=True)
        )
        weights = best.softmax(1) if self._spec.renormalize else scores.softmax(1).gather(1, chosen)
        return chosen, weights if self._scales is None else weights * self._scales[chosen]


def combined(
    outputs: Tensor, weights: Tensor, residual: Tensor | None, ordered: bool = False
) -> Tensor:
    """`outputs` is [tokens, active, hidden]. PyTorch's own order of summing depends on that."""
    terms = outputs * weights[..., None]
    y = (reduce(Tensor.add, terms.unbind(1)) if ordered else terms.sum(1)).to(outputs.dtype)
    return y if residual is None else y + residual


class ReferenceExperts:
    def __init__(
        self,
        backend: Backend,
        spec: ExpertSpec,
        activation: Activation,
        w: ExpertWeights,
        experts: Iterable[Expert],
        attach: AttachToExperts | None = None,
    ) -> None:
        self._norm = backend.norm(w.norm)
        self._router = Router(backend, spec, w, attach=attach)
        self._experts = [
            (backend.linear(up, gate=gate, activation=activation), backend.linear(down))
            for gate, up, down in experts
        ]
        if attach:
            self._experts = [(attach(up, "up"), attach(down, "down")) for up, down in self._experts]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        chosen, weights = self._router(x, normed := self._norm(x))
        outputs = x.new_empty((*chosen.shape, x.shape[1]))
        for number in chosen.unique().tolist():
            (up, down) = self._experts[number]
            (tokens, ranks) = torch.where(chosen == number)
            pair_numbers = tokens * len(self._experts) + number
            inner = _for_pairs(up, pair_numbers)(normed[tokens])
            outputs[tokens, ranks] = _for_pairs(down, pair_numbers)(inner)
        return combined(outputs, weights, residual)


def _for_pairs(linear: Any, pair_numbers: Tensor) -> Any:
    """Adapters must be told whose rows an expert is given."""
    if linear.addend is None:
        return linear
    return replace(linear, addend=partial(linear.addend, pair_numbers=pair_numbers))
