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
    """How a batch is cut into jobs, and the scratch memory of those jobs. All layers share it."""

    spans: Array  # [span, 2]: the span's first token, and the token after its last
    table_of: Array  # [token]: which block table the token reads
    slots: Array  # [layer group, token]: the last slot that the token sees, which is its own
    splits: int  # how many jobs share the segments of one span
    scaled: Array  # [thread, row, channel]: the queries, ready to be multiplied
    scores: Array  # [thread, row, slot]
    offsets: Array  # [thread, run]: see `Room`
    parts: Array  # [thread or split span, segment, row, channel]: results that await merging


@helper
def _read_together(
    tables: Array, table_of: Array, slots: Array, token: int, segment: int, blocks: int,
    window: int,
) -> bool:  # fmt: skip
    """Whether a token and the one before it are of one request, or read the same whole segment."""
    previous = table_of[token - 1]
    current = table_of[token]
    base = segment * SEGMENT
    if previous == current:
        return True
    for slot in slots[token - 1 : token + 1]:
        if not base + SEGMENT - 1 <= slot < base + window:
            return False
    same = True
    for i in range(segment * blocks, (segment + 1) * blocks):
        same &= tables[previous, i] == tables[current, i]
    return same


@helper
def _sees(query_slots: Array, segment: int, rule: ScoreRule) -> bool:
    """Whether any of the queries at these slots attends to the segment."""
    (_, sinks), (first, end) = segments_seen(query_slots[0], query_slots[-1], rule)
    return segment < sinks or first <= segment < end


@helper
def stage(
    thread: int, queries: Array, rule: ScoreRule, cache: Array, tables: Array, layer_group: int,
    plan: Plan, out: Array, counters: Array,
) -> None:  # fmt: skip
    """One thread's share of a layer's attention.

    A *unit* is one KV head of one span. A job is all the segments of a unit, or, if the plan splits
    units, some of them.
    """
    kv_heads = cache.shape[1]
    size = queries.shape[2]
    splits = plan.splits
    q_per_kv = queries.shape[1] // kv_heads
    block_size = rule.block_size or slots_per_page(cache, size)
    units = len(plan.spans) * kv_heads
    per_segment = SEGMENT // block_size
    slots = plan.slots[layer_group]
    table_of = plan.table_of
    scaled = plan.scaled[thread]  # its last row is not needed for queries
    room = Room(plan.scores[thread], plan.offsets[thread], scaled[-1])
    done = 0
    run = team.run_length(units * splits, len(plan.scores))
    job = team.next_job(counters[0], -1, run)
    while job < units * splits:
        # With many jobs, a thread claims its next one early, in order to prefetch for it.
        next_job = team.next_job(counters[0], job, run) if splits == 1 else units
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
        unit_parts = plan.parts[unit if splits > 1 else thread]
        for first, end in segments_seen(lowest, highest, rule):
            low = first + (end - first) * split // splits
            high = first + (end - first) * (split + 1) // splits
            for segment in range(low, high):
                top = start
                for bottom in range(start + 1, stop + 1):
                    if bottom < stop and _read_together(
                        tables, table_of, slots, bottom, segment, per_segment, rule.window
                    ):
                        continue
                    # Work out what to prefetch: the blocks of `token`, from segment `later` on.
                    token = bottom
                    later = segment
                    next_head = head
                    if bottom == stop:
                        token = stop - 1
                        later = segment + 1 if segment + 1 < high else highest + 1
                        if segment + 1 == high and next_job < units:
                            token = plan.spans[next_job // kv_heads, 1] - 1
                            later = 0
                            next_head = next_job % kv_heads
                    upcoming = tables[table_of[token], : slots[token] // block_size + 1]
                    blocks = tables[table_of[top], segment * per_segment :]
                    pages = Segment(
                        cache, blocks, head, size, block_size, segment == low,
                        upcoming[later * per_segment :], next_head,
                    )  # fmt: skip
                    query_slots = slots[top:bottom]
                    row = (top - start) * q_per_kv
                    if _sees(query_slots, segment, rule):
                        rows = scaled[row : row + len(query_slots) * q_per_kv]
                        parts = unit_parts[segment, row:]
                        base = segment * SEGMENT
                        _attend_segment(cache, rows, query_slots, base, rule, pages, room, parts)
                    top = bottom
        if splits == 1:
            merge(slots[start:stop], head, q_per_kv, size, rule, unit_parts, out[start:])
        done += 1
        job = next_job if splits == 1 else team.next_job(counters[0], job, run)
    team.finish(counters[0], done, units * splits)
    if splits > 1:
        done = 0
        while True:
            unit = team.claim(counters[1])
            if unit >= units:
                break
            span = plan.spans[unit // kv_heads]
            head = unit % kv_heads
            query_slots = slots[span[0] : span[1]]
            merge(query_slots, head, q_per_kv, size, rule, plan.parts[unit], out[span[0] :])
            done += 1
        team.finish(counters[1], done, units)


@helper
def _cut_spans(
    tables: Array, table_of: Array, slots: Array, blocks: int, most: int, most_mixed: int,
    spans: Array,
) -> tuple[int, int]:  # fmt: skip
    """Fill `spans`. Returns the number of spans, and the number of tokens in the largest.

    A span has at most `most` tokens, or `most_mixed` if they read different tables. The last tokens
    of prompts cost most, so they come first. Chunks that share one table can share a span.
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
            count += 1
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
    rule: ScoreRule,
) -> Plan:
    """`lengths` is [layer group, chunk], and `tables` are the block tables of the first group."""
    tokens, heads, size = queries.shape
    kv_heads = cache.shape[1]
    max_segments = 0
    spans = np.empty((tokens, 2), np.intp)
    slots = np.empty((len(lengths) + 1, tokens), np.intp)
    table_of = slots[-1]
    for group in range(len(lengths)):
        for chunk in range(lengths.shape[1]):
            length = int(np.intp(lengths[group, chunk]))
            max_segments = max(max_segments, ceil_div(length, SEGMENT))
            for token in range(starts[chunk], starts[chunk + 1]):
                # A token that sees in both directions sees what the last token does.
                after = starts[chunk + 1] - 1 - token if rule.causal else 0
                slots[group, token] = length - 1 - after
                table_of[token] = min(chunk, len(tables) - 1)
    blocks = SEGMENT // (rule.block_size or slots_per_page(cache, size))
    height = ceil_div(SPAN_ROWS, heads // kv_heads)
    mixed = min(height, ceil_div(tokens * kv_heads, threads))  # so that every thread has a span
    count, tallest = _cut_spans(tables, table_of, slots[0], blocks, height, mixed, spans)
    units = count * kv_heads
    rows = tallest * (heads // kv_heads)
    # With too few jobs to keep the threads busy, several share a span's segments.
    splits = min(max_segments, 2 * threads) if units < 4 * threads and threads > 1 else 1
    width = padded(size) + LANES
    lines = max(TILE_ROWS, 2 * integer.ROWS) + 4
    owners = units if splits > 1 else threads
    parts = matrix(owners * max_segments * (rows + 1), width)
    return Plan(
        spans[:count],
        table_of,
        slots,
        splits,
        matrix(threads * (rows + 1), width).reshape(threads, rows + 1, width),
        matrix(threads * lines, SEGMENT + LANES).reshape(threads, lines, SEGMENT + LANES),
        np.empty((threads, SEGMENT // 2 + 8), np.intp),
        parts.reshape(owners, max_segments, rows + 1, width),
    )


_together = team.together(stage)


@kernel
def attend(
    queries: Array, rule: ScoreRule, cache: Array, tables: Array, starts: Array, lengths: Array,
    out: Array, threads: int,
) -> None:  # fmt: skip
    """Attention of `queries` [token, head, size] over each chunk's blocks."""
    jobs = plan(queries, cache, tables, starts, lengths, threads, rule)
    counters = np.zeros((2, team.COUNTER_WORDS), np.intp)
    _together(threads, queries, rule, cache, tables, 0, jobs, out, counters)
