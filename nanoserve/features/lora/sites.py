"""Finds which of the engine's linear layers each of an adapter's tensors belongs to.

Families stack and reorder a checkpoint's matrices, and tensor parallelism cuts them. An adapter's
must go the same way. So the family reads its layers once more, from weights that are the adapter's.
No family needs a line for that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasLayerEnds, layer_weights
from nanoserve.features.lora.files import Adapter, Factors
from nanoserve.features.lora.settings import MERGE
from nanoserve.loading.checkpoint import find_name
from nanoserve.loading.linears import (
    Site,
    Transforms,
    each_expert,
    layer_linears,
    outer_linears,
)
from nanoserve.loading.resolved import Resolved
from nanoserve.model.formats import Affine, Matrix, Rows
from nanoserve.model.weights import ExpertWeights, Weights

BACKENDS_THAT_ADAPT_EXPERTS = ("cpu", "reference")


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(()).expand(shape)  # it takes no memory


@dataclass(frozen=True)
class LowRank(Matrix):
    """A sum with a term for each module that went into it. One with no adapter has rank 0."""

    terms: dict[str, Factors]

    @property
    def shape(self) -> tuple[int, int]:
        a, b = next(iter(self.terms.values()))
        return len(b), a.shape[1]

    def map(self, function: Callable[[Tensor], Any]) -> Matrix:
        return LowRank(
            {name: Factors(*map(function, factors)) for name, factors in self.terms.items()}
        )

    def take_outputs(self, rows: Rows) -> Matrix:
        return LowRank({name: Factors(a, b[rows]) for name, (a, b) in self.terms.items()})

    def take_inputs(self, span: slice) -> Matrix:
        return LowRank({name: Factors(a[:, span], b) for name, (a, b) in self.terms.items()})

    def dense(self) -> Any:
        """A family may turn matrices into floats to join them. The terms must survive that."""
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.cat or len(args) > 1 or kwargs:
            return NotImplemented
        first, *others = args[0]
        return first.stack(*others)

    def stack(self, *others: Any) -> Matrix:
        parts = [self, *others]
        terms = {}
        for name, (a, _) in {
            name: factors for x in parts for name, factors in x.terms.items()
        }.items():
            bs = (x.terms[name].b if name in x.terms else _zeros(x.shape[0], len(a)) for x in parts)
            terms[name] = Factors(a, torch.cat(list(bs)))
        return LowRank(terms)

    def joined(self) -> Factors:
        """All terms as one, whose b is zero outside a block for each."""
        a, b = zip(*self.terms.values(), strict=True)
        return Factors(torch.cat(a), torch.cat(b, 1))


class _AdapterWeights(Weights):
    def __init__(self, adapter: Adapter | None, family: Llama) -> None:
        self._modules = adapter.modules if adapter else {}
        self._gate_and_up_alternate = family.model_type == "gpt_oss"
        self.names: dict[str, str] = {}  # from the family's names to the adapter's
        for module in self._modules:
            # A family has no name for what a text model does not run, such as a vision tower.
            name = family.rename(f"{module}.weight")
            if name and self.names.setdefault(name, module) != module:
                raise ValueError(f"{module} and {self.names[name]} are the same layer")

    def __contains__(self, name: str) -> bool:
        return name.endswith(".experts.0.gate_proj.weight")  # so experts are read one by one

    def tensor(self, name: str, *shape: int) -> Tensor:
        return _zeros(*shape)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix:
        if matrix := self._find(name, outputs, inputs) or self._half(name, outputs, inputs):
            return matrix
        return LowRank({name: Factors(_zeros(0, inputs), _zeros(outputs, 0))})

    def _find(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        if (found := find_name(name, self.names)) is None:
            return None
        module = self.names[found]
        matrix = LowRank({module: self._modules[module]})
        if matrix.shape != (outputs, inputs):
            raise ValueError(
                f"{module} is for a layer of shape {list(matrix.shape)}, and this model's is "
                f"{[outputs, inputs]}; was it trained on another model?"
            )
        return matrix

    def _half(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        """An expert's gate or up projection, if the adapter has the two as one matrix."""
        found = re.fullmatch(r"(.+\.experts\.\d+)\.(gate|up)_proj\.weight", name)
        both = found and self._find(f"{found[1]}.gate_up_proj.weight", 2 * outputs, inputs)
        if not found or not both:
            return None
        half = ("gate", "up").index(found[2])
        if self._gate_and_up_alternate:
            return both.take_outputs(slice(half, None, 2))
        return both.take_outputs(slice(half * outputs, (half + 1) * outputs))


def find_sites(
    resolved: Resolved, transforms: Transforms, adapter: Adapter | None
) -> dict[Site, list[LowRank]]:
    """What the adapter adds to each layer, with a gate's outputs before those of its layer.

    A site has one matrix. One of the experts has a matrix for each, if the adapter changes any.
    """
    family = resolved.family
    model = resolved.model
    weights = _AdapterWeights(adapter, family)
    for_experts = [module for module in weights.names.values() if ".experts." in module]
    if adapter and for_experts and model.experts:
        _check_experts(adapter, for_experts[0], model.experts.count, resolved.backend.name)
    sites: dict[Site, list[LowRank]] = {}

    def note(site: Site, layer: Affine, gate: Affine | None = None) -> None:
        matrix = gate.matrix.stack(layer.matrix) if gate else layer.matrix
        sites.setdefault(site, []).append(cast(LowRank, matrix))

    for index, spec in enumerate(model.layers):
        layer = layer_weights(family, weights, index)
        for role, projection in layer_linears(layer, spec, index, transforms).items():
            note(Site(index, role), *projection)
        if not isinstance(layer.mlp, ExpertWeights):
            continue
        note(Site(index, "router"), layer.mlp.router)
        if resolved.backend.name in BACKENDS_THAT_ADAPT_EXPERTS:
            experts = each_expert(layer.mlp, index, transforms)
            for expert in experts if for_experts else islice(experts, 1):
                note(Site(index, "expert_up"), expert.up, expert.gate)
                note(Site(index, "expert_down"), expert.down)
    if isinstance(family, HasLayerEnds):
        for site, projection in outer_linears(family.outer(weights), transforms).items():
            note(site, *projection)

    placed = {name for matrices in sites.values() for matrix in matrices for name in matrix.terms}
    if adapter and (unmatched := set(weights.names.values() or adapter.modules) - placed):
        raise ValueError(
            f"{min(unmatched)} matches no linear layer that an adapter can change in this model; "
            f"if it is of this model, {MERGE}"
        )
    return sites


def _check_experts(adapter: Adapter, module: str, count: int, backend: str) -> None:
    if backend not in BACKENDS_THAT_ADAPT_EXPERTS:
        raise ValueError(
            f"{module} is an expert's layer, which backend='{backend}' cannot adapt; {MERGE}, or "
            "use backend='reference'"
        )
    if others := adapter.expert_counts - {count}:
        raise ValueError(
            f"it is for {min(others)} experts in a layer, and this model has {count}; was it "
            "trained on another model?"
        )
