"""Finds which of the engine's linear layers each of an adapter's tensors belongs to.

Families stack and reorder a checkpoint's matrices, and tensor parallelism cuts them. An adapter's
must go the same way. So the layers are loaded once more, from weights that are the adapter's, into
a back end that only notes what it is given. No family needs a line for that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nanoserve.backends.formats import Affine, Matrix, Rows
from nanoserve.families.llama import Llama
from nanoserve.loading.checkpoint import find_name
from nanoserve.loading.layers import load_layer
from nanoserve.loading.parts import Parts, WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.lora.files import Adapter, Factors
from nanoserve.models.weights import Weights
from nanoserve.seams.adapters import Site
from nanoserve.seams.layers import LayerKinds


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
        return LowRank({name: Factors(*map(function, own)) for name, own in self.terms.items()})

    def take_outputs(self, rows: Rows) -> Matrix:
        return LowRank({name: Factors(a, b[rows]) for name, (a, b) in self.terms.items()})

    def take_inputs(self, span: slice) -> Matrix:
        return LowRank({name: Factors(a[:, span], b) for name, (a, b) in self.terms.items()})

    def dense(self) -> Tensor:
        """The terms are lost, so an adapter that has any for this matrix is refused."""
        return _zeros(*self.shape)

    def stack(self, *others: Any) -> Matrix:
        parts, terms = [self, *others], {}
        for name, (a, _) in {name: own for x in parts for name, own in x.terms.items()}.items():
            bs = (x.terms[name].b if name in x.terms else _zeros(x.shape[0], len(a)) for x in parts)
            terms[name] = Factors(a, torch.cat(list(bs)))
        return LowRank(terms)

    def joined(self) -> Factors:
        """All terms as one, whose b is zero outside a block for each."""
        a, b = zip(*self.terms.values(), strict=True)
        return Factors(torch.cat(a), torch.cat(b, 1))


class _AdapterWeights(Weights):
    def __init__(self, modules: dict[str, Factors], names: dict[str, str]) -> None:
        self._modules, self._names = modules, names  # from the family's names to the adapter's

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Tensor:
        return _zeros(*shape)

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix:
        if (found := find_name(name, self._names)) is None:
            return LowRank({name: Factors(_zeros(0, inputs), _zeros(outputs, 0))})
        matrix = LowRank({(module := self._names[found]): self._modules[module]})
        if matrix.shape != (outputs, inputs):
            raise ValueError(
                f"{module} is for a layer of shape {list(matrix.shape)}, and this model's is "
                f"{[outputs, inputs]}; was it trained on another model?"
            )
        return matrix


def find_sites(
    adapter: Adapter | None, r: Resolved, family: Llama, transforms: Sequence[WeightTransform]
) -> dict[Site, LowRank]:
    """What the adapter adds to each layer, with a gate's outputs before those of its layer."""
    sites: dict[Site, LowRank] = {}

    def linear(layer: Affine, gate: Affine | None = None, **_: Any) -> Matrix:
        return gate.matrix.stack(layer.matrix) if gate else layer.matrix

    def note(matrix: Any, site: Site) -> Any:
        sites[site] = matrix

    def nothing(*_: Any) -> Any:
        return nothing

    modules = adapter.modules if adapter else {}
    # A family has no name for what a text model does not run, such as a vision tower.
    names = {own: module for module in modules if (own := family.rename(f"{module}.weight"))}
    backend: Any = SimpleNamespace(device="cpu", linear=linear, norm=nothing, attention=nothing)
    parts = Parts(replace(r, backend=backend), transforms, LayerKinds(nothing, nothing), note)
    for index in range(len(r.model.layers)):
        load_layer(family, _AdapterWeights(modules, names), parts, index)
    placed = {name for matrix in sites.values() for name in matrix.terms}
    if unmatched := set(names.values() or modules) - placed:
        raise ValueError(
            f"{min(unmatched)} matches no linear layer of this model's attention or dense MLPs; "
            "if it is of this model, merge the adapter with peft's merge_and_unload()"
        )
    return sites
