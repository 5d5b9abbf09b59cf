"""The base classes of KV policies. A policy says what to read, keep or pack; the engine does it.

Every request has a boundary, which by default is the end of its prompt. The prefill policy applies
to positions before the boundary. Once those are all computed, the cache is compressed, and the
decode policy applies to the later positions. Policies keep no state, and are never asked about
layers that have a sliding window of their own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from nanoserve.backends.paged_attention import adjust_scores
from nanoserve.policies.stored import Stored
from nanoserve.support import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """Some consecutive queries of a request, and its KV, in one layer. Fields may be added."""

    layer: int  # its index among the layers with full attention
    queries: Tensor  # [queries, heads, head size], after RoPE
    first_slot: int  # the first query's slot, which is its position unless tokens were evicted
    _stored: Stored = field(repr=False)

    @property
    def length(self) -> int:
        """The number of slots, up to and including the last query's own."""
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
        """The last queries' attention weights, [KV heads, heads per KV head, queries, length]."""
        spec, queries = self._stored.layer.pages.spec, self.queries[-last:].float()
        grouped = queries.unflatten(1, (spec.kv_heads, -1)) * spec.scale
        scores = torch.einsum("qhgd,khd->hgqk", grouped, self.keys())
        return adjust_scores(scores, spec, None, self.slots[-len(queries) :], self.slots).softmax(
            -1
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerSize:
    """The sizes from which `Evictor.keep` computes its count. Fields may be added."""

    layer: int  # its index among the layers with full attention
    layers: int
    tokens: int  # the number of tokens before the boundary


class Policy:
    """An engine takes at most one policy for each task."""

    task: ClassVar[str]
    # Whether its choice for each KV head depends on that head alone. Tensor parallelism requires
    # this, because a view then holds only one rank's heads.
    by_kv_head: ClassVar[bool] = False

    def _require(self, **least: int) -> None:
        for name, low in least.items():
            checks.integer(name, getattr(self, name), low, 2**30)


class Reader(Policy, ABC):
    page: int = 1  # how many consecutive slots are selected together
    dense_layers: int = 0  # this many of the first layers read everything

    @abstractmethod
    def select(self, view: View) -> Tensor:
        """A bool mask of what the queries read: [queries, 1 or KV heads or heads, pages].

        A query always reads its own page up to itself, and never beyond. Its row of the mask must
        not depend on which other queries are in the view, or answers will depend on the batch.
        """


class PrefillReader(Reader):
    """Selects the KV that the queries before the boundary read.

    With a `span`, a view always holds that many queries and starts at a multiple of `span`; the
    last view before the boundary may hold fewer. The mask's rows may then depend on all the view's
    queries, and each `tile` consecutive queries share one row.
    """

    task = "sparse prefill"
    span: int = 1
    tile: int = 1


class DecodeReader(Reader):
    """Selects the KV that the queries at and after the boundary read."""

    task = "sparse decode"


class Evictor(Policy, ABC):
    """Selects the tokens that stay in the cache at the boundary. Each KV head keeps its own."""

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
        """Token scores, [1 or KV heads, length]. The highest stay; the earlier wins a tie."""
