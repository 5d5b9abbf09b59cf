"""The loader's seam, for kinds of layer that only some families have."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.model.config import AttentionSpec, ExpertSpec
from nanoserve.model.ops import Activation, Batch, TokenOp
from nanoserve.model.weights import Expert, ExpertWeights, RecurrentWeights

# Makes one layer's experts, with their router and its norms, from the transformed weights.
MakeExperts = Callable[[ExpertWeights, Iterable[Expert]], TokenOp]
Places = tuple[tuple[int, int], ...]  # some of `CacheLayout.places`


class Recurrence(Protocol):
    def __call__(self, qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        """The heads' normed and gated outputs. `memory` is the whole pool."""


class LayerKinds(NamedTuple):
    """Each is called only for a model that needs it."""

    experts: Callable[[Backend, ExpertSpec, Activation], MakeExperts]
    recurrence: Callable[[Backend, AttentionSpec, RecurrentWeights, Places], Recurrence]
