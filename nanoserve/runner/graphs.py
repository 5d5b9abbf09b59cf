"""CUDA graphs: a decode step's hundreds of launches, recorded once and replayed as one.

A graph fixes addresses and shapes. So each batch is copied into static buffers, and padded up to a
recorded size with empty chunks, whose rows have no slot and are read by nobody.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from nanoserve.backends.base import NO_SLOT, Batch

MAX_TOKENS = 512  # in a graph with drafts. Beyond this, padding costs more than launching eagerly


def buckets(max_batch: int) -> list[int]:
    """Batch sizes to record, up to exactly `max_batch`. The gaps grow with the size."""
    sizes = [1]
    while sizes[-1] < max_batch:
        size = sizes[-1]
        sizes.append(min(max_batch, size + min(size, max(16, size // 128 * 16))))
    return sizes


class Graphs:
    """Replays `forward` for batches whose chunks are all short: up to one of `chunk_sizes`."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        tables: Tensor,
        max_context: int,
        chunk_sizes: Collection[int] = (1,),
    ) -> None:
        """`tables` is zeros of the largest shape that a batch's tables can have."""
        groups, max_batch, _ = tables.shape
        tokens = max_batch * max(chunk_sizes)
        token_ids, positions = tables.new_zeros(tokens), tables.new_zeros(tokens)
        slot_mapping = tables.new_full((groups, tokens), NO_SLOT)
        starts, lengths = tables.new_zeros(max_batch + 1), tables.new_zeros((groups, max_batch))

        drafts = tables.new_zeros(max_batch)
        self._forward, self._buckets, self._sizes = forward, buckets(max_batch), sorted(chunk_sizes)
        self._recorded: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            for chunks in reversed(self._buckets):
                rows = chunks * size
                if size > 1 and rows > MAX_TOKENS:
                    continue
                static = Batch(
                    token_ids[:rows],
                    positions[:rows],
                    slot_mapping[:, :rows],
                    starts[: chunks + 1],
                    lengths[:, :chunks],
                    tables[:, :chunks],
                    drafts[:chunks],
                    longest_chunk=size,
                    longest_context=max_context,
                )
                forward(static)  # compiles the kernels, which cannot happen while recording
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    self._recorded[chunks, size] = graph, static, forward(static)

    def discard(self) -> None:
        """Free the graphs now. Later batches run eagerly."""
        while self._recorded:
            self._recorded.popitem()[1][0].reset()

    def __call__(self, batch: Batch) -> Tensor:
        """The result is good until the next call."""
        rows, (_, chunks, width) = len(batch.token_ids), batch.tables.shape
        bucket = next((n for n in self._buckets if n >= chunks), 0)
        size = next((n for n in self._sizes if n >= batch.longest_chunk), 0)
        recorded = self._recorded.get((bucket, size))
        if recorded is None:
            return self._forward(batch)
        graph, static, hidden = recorded
        if rows < len(static.token_ids):
            static.slot_mapping.fill_(NO_SLOT)
            static.starts.fill_(rows)
            static.lengths.zero_()
        static.token_ids[:rows] = batch.token_ids
        static.positions[:rows] = batch.positions
        static.slot_mapping[:, :rows] = batch.slot_mapping
        static.starts[: chunks + 1] = batch.starts
        static.lengths[:, :chunks] = batch.lengths
        static.tables[:, :chunks, :width] = batch.tables
        static.drafts[:chunks] = batch.drafts
        graph.replay()
        return hidden[:rows]
