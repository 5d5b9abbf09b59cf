"""Experts in plain PyTorch: the oracle of the kernels."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.families.experts import AttachToExperts
from nanoserve.model.config import ExpertSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation
from nanoserve.model.weights import Expert, ExpertWeights


def router_update(
    backend: Backend, w: ExpertWeights, attach: AttachToExperts | None
) -> Callable[[Tensor], Tensor] | None:
    """What adapters add to the router's scores: a layer of zeros, to which they are attached."""
    if attach is None:
        return None
    zeros = Affine(torch.zeros_like(w.router.matrix.dense()))
    norm = backend.norm(w.router_norm or w.norm)
    update = attach(backend.linear(zeros), "router")
    return lambda x: update(norm(x))


class Router:
    def __init__(
        self,
        backend: Backend,
        spec: ExpertSpec,
        w: ExpertWeights,
        attach: AttachToExperts | None = None,
    ) -> None:
        def float_copy(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(backend.device, torch.float32, copy=True)

        self._spec = spec
        self._norm = backend.norm(w.router_norm) if w.router_norm else None
        self._weight = w.router.matrix.dense().to(backend.device, torch.float32, copy=True)
        self._bias = float_copy(w.router.bias)
        self._scales = float_copy(w.scales)
        self._update = router_update(backend, w, attach)

    def __call__(self, x: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, active]. The first wins a tie."""
        inputs = self._norm(x) if self._norm else normed
        scores = F.linear(inputs.float(), self._weight, self._bias)
        if self._update:
            scores = scores + self._update(x)
        ranked = scores.sort(descending=True, stable=True)
        chosen = ranked.indices[:, : self._spec.active]
        if self._spec.renormalize:
            weights = ranked.values[:, : self._spec.active].softmax(1)
        else:
            weights = scores.softmax(1).gather(1, chosen)
        if self._scales is not None:
            weights = weights * self._scales[chosen]
        return chosen, weights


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
        normed = self._norm(x)
        chosen, weights = self._router(x, normed)
        outputs = x.new_empty((*chosen.shape, x.shape[1]))
        for number in chosen.unique().tolist():
            up, down = self._experts[number]
            tokens, ranks = torch.where(chosen == number)
            pair_numbers = tokens * len(self._experts) + number
            inner = _for_pairs(up, pair_numbers)(normed[tokens])
            outputs[tokens, ranks] = _for_pairs(down, pair_numbers)(inner)
        y = (outputs * weights[..., None]).sum(1).to(x.dtype)
        return y if residual is None else y + residual


def _for_pairs(linear: Any, pair_numbers: Tensor) -> Any:
    """The expert's linear layer, told which tokens its rows are, which LoRA needs to know."""
    if linear.addend is None:
        return linear
    return replace(linear, addend=partial(linear.addend, pair_numbers=pair_numbers))
