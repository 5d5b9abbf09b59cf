"""Experts in plain PyTorch: the oracle of the kernels. Its router serves on a GPU too."""

from collections.abc import Callable, Iterable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Activation, Backend
from nanoserve.models.config import ExpertSpec
from nanoserve.models.weights import Expert, ExpertWeights


class Router:
    def __init__(
        self,
        backend: Backend,
        spec: ExpertSpec,
        w: ExpertWeights,
        product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear,
    ) -> None:
        def own(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(backend.device, torch.float32, copy=True)

        self._spec, self._norm = spec, backend.norm(w.router_norm) if w.router_norm else None
        self._weight = w.router.matrix.dense().to(backend.device, torch.float32, copy=True)
        self._bias, self._scales, self._product = own(w.router.bias), own(w.scales), product

    def __call__(self, x: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, active]. The first wins a tie."""
        scores = self._product(
            (self._norm(x) if self._norm else normed).float(), self._weight, self._bias
        )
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
    ) -> None:
        self._norm, self._router = backend.norm(w.norm), Router(backend, spec, w)
        self._experts = [
            (backend.linear(up, gate=gate, activation=activation), backend.linear(down))
            for gate, up, down in experts
        ]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        chosen, weights = self._router(x, normed := self._norm(x))
        outputs = x.new_empty((*chosen.shape, x.shape[1]))
        for number in chosen.unique().tolist():
            (up, down), (tokens, ranks) = self._experts[number], torch.where(chosen == number)
            outputs[tokens, ranks] = down(up(normed[tokens]))
        return combined(outputs, weights, residual)
