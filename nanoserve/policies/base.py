"""The base classes of KV policies. A policy says what to read, keep or pack; the engine does it.

Every request has a boundary, which by default is the end of its prompt. The prefill policy applies
to positions before the boundary. Once those are all computed, the cache is compressed, and the
decode policy applies to the later positions. One policy object serves all requests, so an
`Observer` keeps what it learns in `view.state`. Policies are never asked about layers that have a
sliding window of their own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.paged_attention import adjust_scores
from nanoserve.policies.kernels.reference import top_mask
from nanoserve.policies.stored import Stored
from nanoserve.support import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """Some consecutive queries of a request, and its KV, in one layer. Fields may be added."""

    layer: int  # its index among the layers with full attention
    queries: Tensor  # [queries, heads, head size], after RoPE
    first_slot: int  # the first query's slot, which is its position unless tokens were evicted
    first_position: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # kept only for an `Observer`
    kept: Tensor | None = None  # in `after_eviction`: the old slots of what stays, [KV heads, kept]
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

    def summaries(self) -> Tensor:
        """A `PageReader`'s summaries of the earlier pages: [pages, KV heads, vectors, size]."""
        return self._stored.summaries(self.first_slot)

    def attention(self, last: int | None = None) -> Tensor:
        """The last queries' attention weights, [KV heads, heads per KV head, queries, length]."""
        spec = self._stored.layer.pages.spec
        queries = self.queries[-last:] if last else self.queries
        grouped = queries.float().unflatten(1, (spec.kv_heads, -1)) * spec.scale
        scores = torch.einsum("qhgd,khd->hgqk", grouped, self.keys())
        scores = adjust_scores(scores, spec, None, self.slots[-len(queries) :], self.slots)
        return scores.softmax(-1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Page:
    """One full page of a request's KV, in one layer. Fields may be added."""

    layer: int
    keys: Tensor  # [slots, KV heads, head size] in float32, after RoPE
    values: Tensor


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
        """Check that each named option is an integer, and at least the given value."""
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


class PageReader(DecodeReader):
    """Reads the pages that score highest, judged by summaries that the engine keeps beside them."""

    page: int = 16
    budget: int = 1024  # tokens, the query's own page included
    vectors: int = 1  # how many vectors summarise a page, for each KV head

    @abstractmethod
    def summarize(self, page: Page) -> Tensor:
        """[KV heads, vectors, head size]. It must depend on the page alone."""

    @abstractmethod
    def score(self, view: View) -> Tensor:
        """[1 or KV heads or heads, pages], for `view.summaries()`. The view holds one query."""

    def select(self, view: View) -> Tensor:
        count = self.budget // self.page - 1
        earlier = view.first_slot // self.page
        if earlier <= count:
            return view.slots.new_ones((1, 1, earlier + 1), dtype=torch.bool)
        scores = self.score(view)
        spec = view._stored.layer.pages.spec
        shapes = [(heads, earlier) for heads in (1, spec.kv_heads, spec.heads)]
        if not isinstance(scores, Tensor) or scores.shape not in shapes:
            wanted = f"[1 or {spec.kv_heads} or {spec.heads}, {earlier}]"
            raise ValueError(f"{type(self).__name__}.score() must return a tensor of {wanted}")
        return F.pad(top_mask(scores, count), (0, 1))[None]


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


class DecodeEvictor(Evictor):
    """Evicts at the boundary, and again every `interval` tokens, back down to the same count.

    After the boundary, `score` gets only the latest query.
    """

    interval: int = 16


class Observer(Policy, ABC):
    """Gives an evictor or a decode reader a `view.state` for each request and layer.

    The state is a dict that starts empty. The engine copies it with `copy.deepcopy`, to take back
    rejected drafts and to share a compressed context, and builds it again after a preemption.
    """

    span: int = 64
    # A cached prefix has no queries to show. So if this is true, only a whole compressed context
    # counts as a cache hit.
    observes_prompt: ClassVar[bool] = True

    @abstractmethod
    def observe(self, view: View) -> None:
        """Sees every query once, in order, after its attention.

        Before the boundary, a view starts at a multiple of `span` and holds that many queries, or
        the rest. After it, a view holds one query.
        """

    def after_eviction(self, view: View) -> None:
        """The tokens in `view.kept` now have the slots from 0 on."""
        return None
