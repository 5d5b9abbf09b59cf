"""Cuts a batch's attention into jobs for the threads. `segments.py` has the arithmetic.

A span is a few neighbouring queries, which share each pass over their keys. They are of one
request, or of several that have a prefix in common.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import integer, integer_segments, segments, team
from nanoserve.backends.cpu.jit import allocating, helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, padded, slots_per_page
from nanoserve.backends.cpu.segments import (
    NO_WINDOW,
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

    spans: Array  # [span, 2]: its first token and its end
    table_of: Array  # [token]
    slots: Array  # [layer group, token]
    splits: int  # jobs that share a span's segments
    scaled: Array  # these three are for each thread
    scores: Array
    offsets: Array
    parts: Array


@helper
def _read_together(
    tables: Array, table_of: Array, own: Array, token: int, segment: int, blocks: int, window: int
) -> bool:
    """Whether a token and the one before it are of one request, or read the same whole segment."""
    a = table_of[token - 1]
    b = table_of[token]
    base = segment * SEGMENT
    if a == b:
        return True
    for slot in own[token - 1 : token + 1]:
        if not base + SEGMENT - 1 <= slot < base + window:
            return False
    same = True
    for i in range(segment * blocks, (segment + 1) * blocks):
        same &= tables[a, i] == tables[b, i]
    return same


@helper
def _sees(own: Array, segment: int, rule: ScoreRule) -> bool:
    (_, sinks), (first, end) = segments_seen(own[0], own[-1], rule)
    return segment < sinks or first <= segment < end


@helper
def stage(
    thread: int, queries: Array, rule: ScoreRule, cache: Array, tables: Array, layer_group: int,
    plan: Plan, out: Array, counters: Array,
) -> None:  # fmt: skip
    """One thread's part. A job is one KV head of one span: all its segments, or some if split."""
    kv_heads = cache.shape[1]
    size = queries.shape[2]
    splits = plan.splits
    q_per_kv = queries.shape[1] // kv_heads
    block_size = rule.block_size or slots_per_page(cache, size)
    units = len(plan.spans) * kv_heads
    per_segment = SEGMENT // block_size
    slots = plan.slots[layer_group]
    table_of = plan.table_of
    scaled = plan.scaled[thread]  # it has a row to spare
    room = Room(plan.scores[thread], plan.offsets[thread], scaled[-1])
    done = 0
    job = team.claim(counters[0])
    while job < units * splits:
        # With many jobs, a thread claims its next one early, in order to prefetch for it.
        next_job = team.claim(counters[0]) if splits == 1 else units
        unit, split = divmod(job, splits)
        span = plan.spans[unit // kv_heads]
        head = unit % kv_heads
        start = span[0]
        stop = span[1]
        lowest = slots[span[0]]
        highest = 0
        for token in range(start, stop):
            lowest = min(lowest, slots[token])
            highest = max(highest, slots[token])
            for member in range(q_per_kv):
                query = queries[token, head * q_per_kv + member]
                row = (token - start) * q_per_kv
                _prepare_query(cache, query, head, rule, scaled[row + member])
        mine = plan.parts[unit if splits > 1 else thread]
        for first, end in segments_seen(lowest, highest, rule):
            low = first + (end - first) * split // splits
            high = first + (end - first) * (split + 1) // splits
            for s in range(low, high):
                top = start
                for bottom in range(start + 1, stop + 1):
                    if bottom < stop and _read_together(
                        tables, table_of, slots, bottom, s, per_segment, rule.window
                    ):
                        continue
                    # What this thread reads next: a token's segments, from one of them on.
                    token = bottom
                    later = s
                    next_head = head
                    if bottom == stop:
                        token = stop - 1
                        later = s + 1 if s + 1 < high else highest + 1
                        if s + 1 == high and next_job < units:
                            token = plan.spans[next_job // kv_heads, 1] - 1
                            later = 0
                            next_head = next_job % kv_heads
                    upcoming = tables[table_of[token], : slots[token] // block_size + 1]
                    pages = Segment(
                        cache, tables[table_of[top], s * per_segment :], head, size, block_size,
                        s == low, upcoming[later * per_segment :], next_head,
                    )  # fmt: skip
                    own = slots[top:bottom]
                    row = (top - start) * q_per_kv
                    if _sees(own, s, rule):
                        rows = scaled[row : row + len(own) * q_per_kv]
                        parts = mine[s, row:]
                        _attend_segment(cache, rows, own, s * SEGMENT, rule, pages, room, parts)
                    top = bottom
        if splits == 1:
            merge(slots[start:stop], head, q_per_kv, size, rule, mine, out[start:])
        done = done + 1
        job = next_job if splits == 1 else team.claim(counters[0])
    team.finish(counters[0], done, units * splits)
    if splits > 1:
        done = 0
        while True:
            unit = team.claim(counters[1])
            if unit >= units:
                break
            span = plan.spans[unit // kv_heads]
            head = unit % kv_heads
            own = slots[span[0] : span[1]]
            merge(own, head, q_per_kv, size, rule, plan.parts[unit], out[span[0] :])
            done += 1
        team.finish(counters[1], done, units)


@helper
def _cut_spans(
    tables: Array, table_of: Array, slots: Array, blocks: int, most: int, most_mixed: int,
    spans: Array,
) -> tuple[int, int]:  # fmt: skip
    """Fill `spans`. Returns how many there are, and the most tokens in one.

    Prompts' last tokens, which cost most, come first. Chunks that share one table share spans too.
    """
    count = 0
    tallest = 0
    stop = len(slots)
    for token in range(len(slots) - 1, -1, -1):
        mixed = table_of[token - 1] != table_of[token]
        full = token == 0 or stop - token >= (most_mixed if mixed else most)
        if full or not _read_together(tables, table_of, slots, token, 0, blocks, NO_WINDOW):
            spans[count, 0] = token
            spans[count, 1] = stop
            count = count + 1
            tallest = max(tallest, stop - token)
            stop = token
    return count, tallest


@allocating
def plan(
    queries: Array,
    cache: Array,
    tables: Array,
    starts: Array,
    lengths: Array,
    threads: int,
    block_size: int,
) -> Plan:
    """`lengths` is [layer group, chunk], and `tables` are the first group's."""
    (tokens, heads, size) = queries.shape
    kv_heads = cache.shape[1]
    most = 0
    spans = np.empty((tokens, 2), np.intp)
    slots = np.empty((len(lengths) + 1, tokens), np.intp)
    table_of = slots[-1]
    for g in range(len(lengths)):
        for chunk in range(lengths.shape[1]):
            length = int(np.intp(lengths[g, chunk]))
            most = max(most, ceil_div(length, SEGMENT))
            for token in range(starts[chunk], starts[chunk + 1]):
                slots[g, token] = length - (starts[chunk + 1] - token)
                table_of[token] = min(chunk, len(tables) - 1)
    blocks = SEGMENT // (block_size or slots_per_page(cache, size))
    height = ceil_div(SPAN_ROWS, heads // kv_heads)
    mixed = min(height, ceil_div(tokens * kv_heads, threads))  # so that every thread has a span
    count, tallest = _cut_spans(tables, table_of, slots[0], blocks, height, mixed, spans)
    units = count * kv_heads
    rows = tallest * (heads // kv_heads)
    # With too few jobs to keep the threads busy, several share a span's segments.
    splits = min(most, 2 * threads) if units < 4 * threads and threads > 1 else 1
    width = padded(size) + LANES
    lines = max(TILE_ROWS, 2 * integer.ROWS) + 4
    owners = units if splits > 1 else threads
    return Plan(
        spans[:count],
        table_of,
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
    jobs = plan(queries, cache, tables, starts, lengths, threads, rule.block_size)
    counters = np.zeros((2, team.COUNTER_WORDS), np.intp)
    _together(threads, queries, rule, cache, tables, 0, jobs, out, counters)
