"""Takes each weight through the transforms, and to the back end."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol, cast

import torch

from nanoserve.loading.resolved import Resolved
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Linear, Norm, TokenOp
from nanoserve.model.weights import Expert, ExpertWeights
from nanoserve.seams.adapters import MakeAdaptedExperts, Site
from nanoserve.seams.layers import LayerKinds, MakeExperts

# A gate counts as "up". A "whole" layer is not divided, or has been divided by `share` already.
Role = Literal["vocabulary", "positions", "qkv", "out", "up", "down", "whole"]


class WeightTransform(Protocol):
    """Changes linear layers as they load. `index` is that of the decoder layer, if it is in one."""

    def transform(self, layer: Affine, role: Role, index: int) -> Affine: ...

    def wrap(self, linear: Linear, role: Role) -> Linear:
        """The operation to use, given the one that the back end made of the new weights."""
        return linear

    def share(self, heads: int) -> range:
        """Which of a layer's heads this process computes."""
        return range(heads)


class Parts:
    def __init__(
        self,
        r: Resolved,
        transforms: Sequence[WeightTransform],
        kinds: LayerKinds,
        attach: Callable[[Linear, Site], Linear] | None = None,
    ) -> None:
        self.config = r.local_model
        self.whole = r.model
        self.backend = r.backend
        self.places = r.geometry.places
        self.kinds = kinds
        self._transforms = transforms
        self._attach = attach
        self._made = Counter[int | None]()

    def linear(
        self,
        layer: Affine,
        role: Role,
        index: int | None = None,
        gate: Affine | None = None,
        **fused: Any,
    ) -> Linear:
        gate = gate and self.transformed(gate, role, index or 0)
        layer = self.transformed(layer, role, index or 0)
        return self.product(layer, role, index, gate=gate, **fused)

    def product(self, layer: Affine, role: Role, index: int | None, **fused: Any) -> Linear:
        """For a layer that has been through the transforms."""
        linear: Linear = self.backend.linear(layer, **fused)
        if role not in ("vocabulary", "positions"):
            linear = self.adapted(linear, index)
        wrapped: Linear = self.wrapped(linear, role)
        return wrapped

    def adapted(self, linear: Linear, index: int | None) -> Linear:
        """With adapters, if there are any. A layer's site is its place in the order of loading."""
        if self._attach is None:
            return linear
        self._made[index] += 1
        return self._attach(linear, (index, self._made[index]))

    @property
    def has_adapters(self) -> bool:
        return self._attach is not None

    def transformed(self, layer: Affine, role: Role, index: int) -> Affine:
        for step in self._transforms:
            layer = step.transform(layer, role, index)
        return layer

    def wrapped(self, operation: Any, role: Role) -> Any:
        for step in self._transforms:
            operation = step.wrap(operation, role)
        return operation

    def norm(self, norm: Norm | None) -> TokenOp | None:
        return self.backend.norm(norm) if norm else None

    def own_rows(self, *runs: tuple[int, int]) -> torch.Tensor:
        """This process's outputs, of a layer that has runs of heads. Each is a count and a size."""
        rows = []
        start = 0
        for heads, size in runs:
            own = min(
                (step.share(heads) for step in self._transforms), key=len, default=range(heads)
            )
            rows.append(start + torch.arange(own.start * size, own.stop * size))
            start += heads * size
        return torch.cat(rows)

    def experts(self, w: ExpertWeights, each: Iterable[Expert], index: int) -> TokenOp:
        if (attach := self._attach) is None:
            return self._make_experts(w, each)
        make = cast(MakeAdaptedExperts, self._make_experts)
        return make(w, each, lambda linear, part: attach(linear, (index, part)))

    @cached_property
    def _make_experts(self) -> MakeExperts:
        assert self.config.experts
        return self.kinds.experts(self.backend, self.config.experts, self.config.activation)
