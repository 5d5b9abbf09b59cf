"""What the CPU's decode stages for Quest and KIVI share. Each token is a request of its own here.

They cut their keys into the dense kernel's segments, and use its arithmetic where they can.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from nanoserve.backends.cpu import team
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array, padded, slots_per_page
from nanoserve.backends.cpu.segments import (
    SEGMENT,
    Room,
    ScoreRule,
    Segment,
    attend_segment,
    merge,
    prepare_query,
)
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Batch


class Tokens(NamedTuple):
    """A batch's tokens, and room for their work."""

    kv: Array  # the whole pool
    places: Array  # [layer]: its layer group, and its index in a block
    rule: ScoreRule
    tables: Array  # [layer group, chunk, block]
    chunk_of: Array  # [token]
    slots: Array  # [layer group, token]
    parts: Array  # [token, KV head, part, query head that shares it, ...]
    last_parts: Array  # [token, KV head]: this // SEGMENT is the number of the last part to merge
    scaled: Array  # [thread, query head, channel]: the queries, ready to be multiplied
    scores: Array  # [thread, row, slot]


def scratch(*shape: int) -> Array:
    """An empty float32 array from PyTorch, whose memory, unlike NumPy's, starts on a cache line."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def tokens_of(
    batch: Batch, kv: Array, places: Array, rule: ScoreRule, spec: AttentionSpec, parts: int,
    threads: int,
) -> Tokens:  # fmt: skip
    starts = batch.starts.numpy()
    chunk_of = np.repeat(np.arange(len(starts) - 1), starts[1:] - starts[:-1])
    slots = (batch.lengths.numpy() - starts[1:]).take(chunk_of, 1) + np.arange(len(chunk_of))
    units = (len(chunk_of), spec.kv_heads)
    rows = spec.heads // spec.kv_heads
    width = padded(spec.head_size) + LANES
    return Tokens(
        kv, places, rule, batch.tables.numpy(), chunk_of, slots,
        scratch(*units, parts, rows, width),
        np.empty(units, np.intp),
        scratch(threads, rows, width),
        scratch(threads, TILE_ROWS + 4, SEGMENT + LANES),
    )  # fmt: skip


@helper
def scale_queries(queries: Array, head: int, rule: ScoreRule, scaled: Array) -> None:
    """Fill `scaled` with one token's query heads that share this KV head."""
    for member in range(len(scaled)):
        prepare_query(scaled, queries[head * len(scaled) + member], head, rule, scaled[member])


@helper
def attend_plain(
    batch: Tokens, thread: int, scaled: Array, size: int, cache: Array, table: Array, head: int,
    first: int, last: int, segment: int, part: Array,
) -> None:  # fmt: skip
    """One segment's part, over the table's slots from `first` to `last`."""
    block_size = slots_per_page(cache, size)
    dense = batch.rule
    scores = batch.scores[thread]
    blocks = table[segment * SEGMENT // block_size : last // block_size + 1]
    pages = Segment(cache, blocks, head, size, block_size, first == 0, blocks, head)
    window = last - first + 1  # which hides the slots before `first`
    rule = ScoreRule(
        dense.scale, window, 0, dense.soft_cap, dense.slopes, dense.balance, dense.sink_scores, 0,
        True,
    )  # fmt: skip
    slots: Any = (last,)
    room = Room(scores, scores, scores)  # float arithmetic needs only the first
    attend_segment(cache, scaled, slots, segment * SEGMENT, rule, pages, room, part)


@helper
def merge_all(batch: Tokens, queries: Array, out: Array, counters: Array) -> None:
    tokens, heads, size = queries.shape
    kv_heads = batch.parts.shape[1]
    done = 0
    run = team.run_length(tokens * kv_heads, len(batch.scaled))
    job = team.next_job(counters, -1, run)
    while job < tokens * kv_heads:
        token, head = divmod(job, kv_heads)
        last = batch.last_parts[token, head : head + 1]
        parts = batch.parts[token, head]
        merge(last, head, heads // kv_heads, size, batch.rule, parts, out[token:])
        done += 1
        job = team.next_job(counters, job, run)
    team.finish(counters, done, tokens * kv_heads)
