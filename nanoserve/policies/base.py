"""The contracts of KV policies. A policy says what to read, keep or pack; the engine does it.

Every request has a boundary, by default its prompt's end. Positions before it follow the rule of
prefill, the cache is compressed when they are all computed, and later ones follow the rule of
decode. Policies keep no state, and are never asked about layers that have a window of their own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from nanoserve.backends.paged_attention import adjust_scores
from nanoserve.support import checks

if TYPE_CHECKING:
    from nanoserve.policies.runtime.stored import Stored


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """One layer of one request, as some consecutive queries see it. It may gain fields."""

    layer: int  # among the layers with full attention
    queries: Tensor  # [queries, heads, head size], after RoPE
    first_slot: int  # the first query's. Slots are positions until an evictor has run
    _stored: "Stored" = field(repr=False)

    @property
    def length(self) -> int:
        """The slots up to the last query's own."""
        return self.first_slot + self.queries.shape[0]

    @property
    def slots(self) -> Tensor:
        return torch.arange(self.length, device=self.queries.device)

    @property
    def scale(self) -> float:
        return self._stored.layer.pages.spec.scale

    def keys(self) -> Tensor:
        """[length, KV heads, head size] in float32, after RoPE. Each call reads the cache."""
        return self._stored.read(0, 0, self.length)

    def values(self) -> Tensor:
        return self._stored.read(1, 0, self.length)

    def attention(self, last: int) -> Tensor:
        """The weights of the last queries, [KV heads, heads of each, queries, length]."""
        spec, queries = self._stored.layer.pages.spec, self.queries[-last:].float()
        grouped = queries.unflatten(1, (spec.kv_heads, -1)) * spec.scale
        scores = torch.einsum("qhgd,khd->hgqk", grouped, self.keys())
        return adjust_scores(scores, spec, None, self.slots[-len(queries) :], self.slots).softmax(
            -1
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerSize:
    """What an evictor may base a count on. It may gain fields."""

    layer: int  # among the layers with full attention
    layers: int
    tokens: int  # before the boundary


class Policy:
    """An engine takes at most one policy for each task."""

    task: ClassVar[str]
    # Whether it chooses for each KV head by that head alone. Tensor parallelism needs that, since a
    # view then has one rank's heads.
    by_kv_head: ClassVar[bool] = False

    def _require(self, **least: int) -> None:
        for name, low in least.items():
            checks.integer(name, getattr(self, name), low, 2**30)


class Reader(Policy, ABC):
    page: int = 1  # slots that are picked together
    dense_layers: int = 0  # the first layers read everything

    @abstractmethod
    def select(self, view: View) -> Tensor:
        """A bool mask of what the queries read: [queries, 1 or KV heads or heads, pages].

        A query always reads its own page up to itself, and never beyond. Its row of the mask must
        not depend on which other queries are in the view, or answers will depend on the batch.
        """


class PrefillReader(Reader):
    """Picks what the queries before the boundary read.

    With a `span`, a view is always that many queries from a multiple of it, or fewer at the
    boundary. Rows may then depend on all of them, and `tile` queries may share a row of the mask.
    """

    task = "sparse prefill"
    span: int = 1
    tile: int = 1


class DecodeReader(Reader):
    """Picks what the queries from the boundary on read."""

    task = "sparse decode"


class Evictor(Policy, ABC):
    """Picks the tokens that stay in the cache at the boundary. Each KV head keeps its own."""

    task = "eviction"
    per_layer: ClassVar[bool] = False  # whether `keep` differs from layer to layer

    @property
    def observed(self) -> int:
        """How many of the last queries `score` gets."""
        return 1

    @abstractmethod
    def keep(self, size: LayerSize) -> int:
        """How many tokens stay. It is asked before any is computed, to plan the blocks."""

    @abstractmethod
    def score(self, view: View) -> Tensor:
        """[1 or KV heads, length]. The highest stay, and the earlier wins a tie."""
