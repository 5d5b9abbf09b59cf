"""CUDA graphs: a step's hundreds of launches, recorded once and replayed as two.

One graph runs the layers, and is chosen by the number of tokens. The other runs the head and
samples, and is chosen by the number of sampled rows, which is far smaller in a prefill.

A graph fixes addresses and shapes. So its inputs are copied into static buffers, and padded up to a
recorded size. Padding belongs to no chunk, has no slot and is read by nobody.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.backends.base import Backend, Planner, SamplingBatch
from nanoserve.cache.layout import Limits
from nanoserve.config import MAX_DRAFTS
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import NO_SLOT, Batch
from nanoserve.runner.tables import zero_tables
from nanoserve.support.guard import collector_paused

FEW_DECODES = 32  # so few fill a GPU only if attention divides each one's context among programs
SHORTEST_CONTEXT = 512  # of those that have graphs of their own


class Graphs:
    """All that one worker records."""

    @torch.inference_mode()
    @collector_paused()  # one pass of the garbage collector takes as long as recording many graphs
    def __init__(
        self,
        resolved: Resolved,
        limits: Limits,
        model: Decoder,
        caches: Sequence[Tensor],
        planner: Planner | None,
    ) -> None:
        backend = resolved.backend
        length = limits.max_model_len
        tokens = min(limits.token_budget, resolved.max_chunks * length)
        # Each draft adds a sampled row. Adaptive drafts occur only in small batches.
        samples = max(resolved.max_chunks * resolved.samples_per_chunk, 1 + MAX_DRAFTS)
        tables = zero_tables(resolved, limits)
        forward = partial(model.forward, caches=caches)
        with backend.running():
            self.layers = LayerGraphs(
                forward, planner, tables, tokens, length, backend.traits.splits_by_bounds
            )
            self.head = HeadGraphs(model, backend, min(samples, tokens))

    def discard(self) -> None:
        self.layers.discard()
        self.head.discard()


def buckets(most: int) -> list[int]:
    """Sizes to record, up to exactly `most`. The gaps grow with the size."""
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(min(most, size + min(size, max(16, size // 128 * 16))))
    return sizes


class _Graphs:
    """Record the largest first, so that the others fit in the memory that it leaves in the pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def _record(self, key: Hashable, run: Callable[[], object]) -> None:
        run()  # compiles the kernels, which cannot happen while recording
        graph = torch.cuda.CUDAGraph()
        self._graphs[key] = graph
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()

    def discard(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].reset()


class _Bounds(NamedTuple):
    """The largest batch that a graph of the layers can run."""

    only_decodes: bool
    rows: int
    context: int


class LayerGraphs(_Graphs):
    """Replays `forward`. Batches of decodes alone have graphs of their own, with smaller tiles."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        planner: Planner | None,
        tables: Tensor,
        max_tokens: int,
        max_context: int,
        splits_by_bounds: bool = False,
    ) -> None:
        """`tables` is zeros of the largest shape that a batch's tables can have.

        With `splits_by_bounds`, loose bounds would leave most of a GPU idle. So only decodes are
        recorded, and small batches of them once for each length of context, in powers of two.
        """
        super().__init__()
        self._forward = forward
        self._planner = planner
        groups, max_chunks, _ = tables.shape
        token_ids = tables.new_zeros(max_tokens)
        positions = tables.new_zeros(max_tokens)
        slot_mapping = tables.new_full((groups, max_tokens), NO_SLOT)
        starts = tables.new_zeros(max_chunks + 1)
        lengths = tables.new_zeros((groups, max_chunks))
        drafts = tables.new_zeros(max_chunks)

        mixed = [] if splits_by_bounds else buckets(max_tokens)[1:]
        self._buckets = {False: mixed, True: buckets(max_chunks)}
        self._contexts = [max_context]
        while splits_by_bounds and self._contexts[0] > SHORTEST_CONTEXT:
            self._contexts.insert(0, 2 ** ((self._contexts[0] - 1).bit_length() - 1))
        self._static: dict[_Bounds, Batch] = {}
        self._hidden: Tensor | None = None
        for key in self._all_bounds():
            chunks = min(key.rows, max_chunks)
            self._static[key] = Batch(
                token_ids[: key.rows],
                positions[: key.rows],
                slot_mapping[:, : key.rows],
                starts[: chunks + 1],
                lengths[:, :chunks],
                drafts[:chunks],
                tables[:, :chunks],
                longest_chunk=1 if key.only_decodes else key.rows,
                longest_context=key.context,
            )
            self._record(key, partial(self._run, self._planned(key, [0], [[]] * groups)))

    def _all_bounds(self) -> Iterator[_Bounds]:
        for only_decodes, sizes in self._buckets.items():
            for rows in reversed(sizes):
                for context in reversed(self._contexts_for(rows)):
                    yield _Bounds(only_decodes, rows, context)

    def _contexts_for(self, rows: int) -> list[int]:
        return self._contexts if rows <= FEW_DECODES else self._contexts[-1:]

    def _run(self, static: Batch) -> None:
        hidden = self._forward(static)
        if self._hidden is None:  # one buffer for the results of all graphs
            self._hidden = torch.empty_like(hidden)
        self._hidden[: len(hidden)] = hidden

    def _planned(
        self, key: _Bounds, starts: Sequence[int], lengths: Sequence[Sequence[int]]
    ) -> Batch:
        static = self._static[key]
        if not self._planner:
            return static
        empty = len(static.starts) - len(starts)
        starts = [*starts, *[starts[-1]] * empty]
        lengths = [[*of_group, *[0] * empty] for of_group in lengths]
        static = replace(static, host_starts=starts, host_lengths=lengths)
        return replace(static, attention_plans=self._planner(static, key))

    def __call__(self, batch: Batch) -> Tensor | None:
        """The result is good until the next call. It is None if no graph fits."""
        rows = len(batch.token_ids)
        chunks = batch.tables.shape[1]
        only_decodes = rows == chunks
        padded_rows = _bucket(self._buckets[only_decodes], rows)
        contexts = self._contexts_for(padded_rows)
        context = _bucket(contexts, min(batch.longest_context, contexts[-1]))
        key = _Bounds(only_decodes, padded_rows, context)
        if key not in self._graphs:
            return None
        static = self._static[key]
        if chunks > len(static.drafts):
            return None
        _copy_in(batch, static)
        self._planned(key, batch.host_starts, batch.host_lengths)
        self._graphs[key].replay()
        assert self._hidden is not None
        return self._hidden[:rows]


def _copy_in(batch: Batch, static: Batch) -> None:
    """Copy a batch into a graph's buffers. Spare rows get NO_SLOT, and spare chunks are empty."""
    rows = len(batch.token_ids)
    (_, chunks, width) = batch.tables.shape
    if rows < len(static.token_ids):
        static.slot_mapping.fill_(NO_SLOT)
    if chunks < len(static.drafts):
        static.starts.fill_(rows)
        static.lengths.zero_()
    static.token_ids[:rows] = batch.token_ids
    static.positions[:rows] = batch.positions
    static.slot_mapping[:, :rows] = batch.slot_mapping
    static.starts[: chunks + 1] = batch.starts
    static.lengths[:, :chunks] = batch.lengths
    static.tables[:, :chunks, :width] = batch.tables
    static.drafts[:chunks] = batch.drafts


class HeadGraphs(_Graphs):
    """Replays the head, and the sampling of its logits as they are."""

    def __init__(self, model: Decoder, backend: Backend, max_rows: int) -> None:
        super().__init__()
        self._model = model
        self._buckets = buckets(max_rows)
        self._backend = backend
        tokens = torch.zeros(max_rows, dtype=torch.int64, device=backend.device)
        self._tokens = tokens
        self._hidden = torch.zeros_like(model.embedding.rows(tokens.int()))
        self._logits = tokens.new_empty((max_rows, model.config.vocab_size), dtype=torch.float32)
        self._settings = [self._logits.new_zeros(max_rows) for _ in range(3)]
        self._settings += [tokens.new_zeros(max_rows), tokens.new_zeros((max_rows, 2))]
        for rows in reversed(self._buckets):
            self._record(rows, partial(self._run, rows))

    def _run(self, rows: int) -> None:
        logits = self._model.logits(self._hidden[:rows], out=self._logits[:rows])
        settings = SamplingBatch(*(column[:rows] for column in self._settings))
        self._tokens[:rows] = self._backend.sample(logits, settings)

    def __call__(self, hidden: Tensor, settings: SamplingBatch) -> tuple[Tensor, Tensor] | None:
        """The logits, which are good until the next call, and the tokens. None if no graph fits."""
        rows = len(hidden)
        graph = self._graphs.get(_bucket(self._buckets, rows))
        if graph is None:
            return None
        self._hidden[:rows] = hidden
        for static, column in zip(self._settings, fields(settings), strict=True):
            static[:rows] = getattr(settings, column.name)
        graph.replay()
        return self._logits[:rows], self._tokens[:rows].clone()


def _bucket(sizes: list[int], size: int) -> int:
    """The least of these that holds `size`, or else 0."""
    return sizes[bisect_left(sizes, size)] if sizes and size <= sizes[-1] else 0
