"""Cuts a batch's attention into jobs for the threads. `segments.py` has the arithmetic.

A span is a few neighbouring queries of one request, which share each pass over its keys.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd, team
from nanoserve.backends.cpu.jit import allocating, helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, padded
from nanoserve.backends.cpu.segments import (
    SEGMENT,
    ScoreRule,
    Segment,
    attend_segment,
    fetch,
    merge,
    segments_seen,
)
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS

SPAN_ROWS = 48


class Plan(NamedTuple):
    """How a batch is cut into jobs, which is the same in every layer; and room for them."""

    spans: Array  # [span, 3]: its table, its first token and its end
    slots: Array  # [layer group, token]
    splits: int  # jobs that share a span's segments
    scaled: Array  # these two are for each thread
    scores: Array
    parts: Array


@helper
def stage(
    thread: int, queries: Array, rule: ScoreRule, cache: Array, tables: Array, layer_group: int,
    plan: Plan, out: Array, counters: Array,
) -> None:  # fmt: skip
    """One thread's part. A job is one KV head of one span: all its segments, or some if split."""
    kv_heads, size, splits = cache.shape[1], queries.shape[2], plan.splits
    q_per_kv, block_size = queries.shape[1] // kv_heads, cache.shape[3] // padded(size)
    units = len(plan.spans) * kv_heads
    slots = plan.slots[layer_group]
    scaled = plan.scaled[thread]
    done = 0
    while True:
        job = team.claim(counters[0])
        if job >= units * splits:
            break
        unit, split = divmod(job, splits)
        span, head = plan.spans[unit // kv_heads], unit % kv_heads
        table, first_token, own = tables[span[0]], span[1], slots[span[1] : span[2]]
        for token in range(len(own)):
            for member in range(q_per_kv):
                query = queries[first_token + token, head * q_per_kv + member]
                for d in range(0, size, LANES):
                    lanes = simd.load_within(query, d, size, simd.splat(0)) * simd.splat(rule.scale)
                    simd.store_within(lanes, scaled[token * q_per_kv + member], d, size)
        rows, mine = scaled[: len(own) * q_per_kv], plan.parts[unit if splits > 1 else thread]
        for first, end in segments_seen(own[0], own[-1], rule):
            low = first + (end - first) * split // splits
            high = first + (end - first) * (split + 1) // splits
            for s in range(low, high):
                pages = Segment(cache, table[s * SEGMENT // block_size :], head, block_size)
                if s == low:
                    fetch(pages)
                attend_segment(rows, own, s * SEGMENT, rule, pages, plan.scores[thread], mine[s])
        if splits == 1:
            merge(own, head, q_per_kv, size, rule, mine, out[first_token:])
        done += 1
    team.finish(counters[0], done, units * splits)
    if splits > 1:
        done = 0
        while True:
            unit = team.claim(counters[1])
            if unit >= units:
                break
            span, head = plan.spans[unit // kv_heads], unit % kv_heads
            own = slots[span[1] : span[2]]
            merge(own, head, q_per_kv, size, rule, plan.parts[unit], out[span[1] :])
            done += 1
        team.finish(counters[1], done, units)


@helper
def _cut_spans(starts: Array, tables: int, most: int, spans: Array) -> tuple[int, int]:
    """Fill `spans` with (table, first token, end). Returns how many, and the most tokens in one.

    Prompts' last tokens, which cost most, come first. Chunks that share one table share spans too.
    """
    count = tallest = 0
    for table in range(tables - 1, -1, -1):
        start, end = starts[table], starts[table + 1 if tables > 1 else -1]
        for stop in range(end, start, -most):
            first = max(start, stop - most)
            spans[count, 0], spans[count, 1], spans[count, 2] = table, first, stop
            count, tallest = count + 1, max(tallest, stop - first)
    return count, tallest


@allocating
def plan(
    queries: Array, cache: Array, tables: int, starts: Array, lengths: Array, threads: int
) -> Plan:
    """`lengths` is [layer group, chunk]."""
    (tokens, heads, size), kv_heads, segments = queries.shape, cache.shape[1], 0
    spans, slots = np.empty((tokens, 3), np.intp), np.empty((len(lengths), tokens), np.intp)
    for g in range(len(lengths)):
        for chunk in range(lengths.shape[1]):
            length = int(np.intp(lengths[g, chunk]))
            segments = max(segments, ceil_div(length, SEGMENT))
            for token in range(starts[chunk], starts[chunk + 1]):
                slots[g, token] = length - (starts[chunk + 1] - token)
    count, tallest = _cut_spans(starts, tables, ceil_div(SPAN_ROWS, heads // kv_heads), spans)
    units, rows = count * kv_heads, tallest * (heads // kv_heads)
    # With too few jobs to keep the threads busy, several share a span's segments.
    splits = min(segments, 2 * threads) if units < 4 * threads and threads > 1 else 1
    return Plan(
        spans[:count],
        slots,
        splits,
        np.empty((threads, rows + 1, size), np.float32),
        np.empty((threads, TILE_ROWS + 1, SEGMENT + LANES), np.float32),
        np.empty(
            (units if splits > 1 else threads, segments, rows + 1, padded(size) + LANES), np.float32
        ),
    )


_together = team.together(stage)


@kernel
def attend(
    queries: Array, rule: ScoreRule, cache: Array, tables: Array, starts: Array, lengths: Array,
    out: Array, threads: int,
) -> None:  # fmt: skip
    """Causal attention of `queries` [token, head, size] over each chunk's blocks."""
    jobs = plan(queries, cache, len(tables), starts, lengths, threads)
    counters = np.zeros((2, team.COUNTER_WORDS), np.intp)
    _together(threads, queries, rule, cache, tables, 0, jobs, out, counters)
