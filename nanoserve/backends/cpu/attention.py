"""Cuts a batch's attention into jobs for the threads. `segments.py` has the arithmetic.

A span is a few neighbouring queries of one request, which share each pass over its keys.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import integer, integer_segments, segments, team
from nanoserve.backends.cpu.jit import allocating, helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, padded, slots_per_page
from nanoserve.backends.cpu.segments import (
    SEGMENT,
    Room,
    ScoreRule,
    Segment,
    merge,
    segments_seen,
)
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS

SPAN_ROWS = 96

_prepare_query = integer.either(integer_segments.prepare_query, segments.prepare_query)
_attend_segment = integer.either(integer_segments.attend_segment, segments.attend_segment)


class Plan(NamedTuple):
    """How a batch is cut into jobs, which is the same in every layer; and room for them."""

    spans: Array  # [span, 3]: its table, its first token and its end
    slots: Array  # [layer group, token]
    splits: int  # jobs that share a span's segments
    scaled: Array  # these three are for each thread
    scores: Array
    offsets: Array
    parts: Array


@helper
def stage(
    thread: int, queries: Array, rule: ScoreRule, cache: Array, tables: Array, layer_group: int,
    plan: Plan, out: Array, counters: Array,
) -> None:  # fmt: skip
    """One thread's part. A job is one KV head of one span: all its segments, or some if split."""
    kv_heads, size, splits = cache.shape[1], queries.shape[2], plan.splits
    q_per_kv, block_size = queries.shape[1] // kv_heads, slots_per_page(cache, size)
    units, per_segment = len(plan.spans) * kv_heads, SEGMENT // block_size
    slots = plan.slots[layer_group]
    scaled, room = plan.scaled[thread], Room(plan.scores[thread], plan.offsets[thread])
    done, job = 0, team.claim(counters[0])
    while job < units * splits:
        # With many jobs, a thread claims its next one early, in order to prefetch for it.
        next_job = team.claim(counters[0]) if splits == 1 else -1
        unit, split = divmod(job, splits)
        span, head = plan.spans[unit // kv_heads], unit % kv_heads
        table, first_token, own = tables[span[0]], span[1], slots[span[1] : span[2]]
        for token in range(len(own)):
            for member in range(q_per_kv):
                query = queries[first_token + token, head * q_per_kv + member]
                _prepare_query(cache, query, head, rule, scaled[token * q_per_kv + member])
        rows, mine = scaled[: len(own) * q_per_kv], plan.parts[unit if splits > 1 else thread]
        for first, end in segments_seen(own[0], own[-1], rule):
            low = first + (end - first) * split // splits
            high = first + (end - first) * (split + 1) // splits
            for s in range(low, high):
                blocks, upcoming_head = table[s * per_segment :], head
                upcoming = table[(s + 1) * per_segment : own[-1] // block_size + 1]
                if s == high - 1:
                    upcoming = upcoming[:0]
                    if 0 <= next_job < units:
                        later, upcoming_head = plan.spans[next_job // kv_heads], next_job % kv_heads
                        upcoming = tables[later[0], : slots[later[2] - 1] // block_size + 1]
                pages = Segment(
                    cache, blocks, head, size, block_size, s == low, upcoming, upcoming_head
                )
                _attend_segment(cache, rows, own, s * SEGMENT, rule, pages, room, mine[s])
        if splits == 1:
            merge(own, head, q_per_kv, size, rule, mine, out[first_token:])
        done, job = done + 1, next_job if splits == 1 else team.claim(counters[0])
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
    (tokens, heads, size), kv_heads, most = queries.shape, cache.shape[1], 0
    spans, slots = np.empty((tokens, 3), np.intp), np.empty((len(lengths), tokens), np.intp)
    for g in range(len(lengths)):
        for chunk in range(lengths.shape[1]):
            length = int(np.intp(lengths[g, chunk]))
            most = max(most, ceil_div(length, SEGMENT))
            for token in range(starts[chunk], starts[chunk + 1]):
                slots[g, token] = length - (starts[chunk + 1] - token)
    count, tallest = _cut_spans(starts, tables, ceil_div(SPAN_ROWS, heads // kv_heads), spans)
    units, rows = count * kv_heads, tallest * (heads // kv_heads)
    # With too few jobs to keep the threads busy, several share a span's segments.
    splits = min(most, 2 * threads) if units < 4 * threads and threads > 1 else 1
    width, lines = padded(size) + LANES, max(TILE_ROWS, integer.ROWS) + 4
    owners = units if splits > 1 else threads
    return Plan(
        spans[:count],
        slots,
        splits,
        matrix(threads * (rows + 1), width).reshape(threads, rows + 1, width),
        matrix(threads * lines, SEGMENT + LANES).reshape(threads, lines, SEGMENT + LANES),
        np.empty((threads, SEGMENT // 2 + 8), np.intp),
        matrix(owners * most * (rows + 1), width).reshape(owners, most, rows + 1, width),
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
