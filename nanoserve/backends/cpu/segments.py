"""The float32 arithmetic of paged attention, which reads blocks where they lie.

A layer's cache is [block, KV head, 2, page]: a page of keys, then a page of values. Both are laid
out so that the micro-kernel of a matrix product reads them in address order:

    keys    [block size / w, head size, w]     w = min(block size, 16) slots side by side
    values  [head size / 16, block size, 16]   the head size is padded to a multiple of 16

A query meets its keys in segments of 256 slots that start at fixed slots. Each segment yields a
part (weighted values, largest score, sum of weights), and the parts merge in order. One query or
many, one thread or several, any block size: the arithmetic is the same, and so are the bits.
"""

from typing import Any, NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array, ceil_div, largest, padded, soft_cap
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS, Tile
from nanoserve.model.config import AttentionSpec

SEGMENT = 256  # a multiple of every block size
AHEAD = 2  # blocks that are fetched before their turn
KEYS = 0
VALUES = 1
NO_WINDOW = 2**40  # longer than any context

Ranges = tuple[tuple[int, int], tuple[int, int]]  # the range of the sinks, and that of the window


class Segment(NamedTuple):
    """The pages that one KV head of one request holds in one segment."""

    cache: Array
    blocks: Array
    head: int
    head_size: int
    block_size: int
    is_first: bool  # whether it is the first segment of its job
    upcoming: Array  # the blocks that this thread reads next, to prefetch
    upcoming_head: int


class Room(NamedTuple):
    """One thread's scratch memory."""

    scores: Array  # [row, slot]
    offsets: Array  # for an int16 cache: where each run of keys starts
    line: Array  # for one key or value


class ScoreRule(NamedTuple):
    """How a layer turns products into scores."""

    scale: float
    window: int
    sinks: int
    soft_cap: float  # or zero
    slopes: Array  # ALiBi's, [KV head, query head that shares it], or empty
    balance: Array  # for an int16 cache: see `rounding.attention_balance`
    sink_scores: Array  # learned scores of attention sinks, shaped like the slopes
    block_size: int  # or zero, if the size of a page tells it
    causal: bool


def score_rule(spec: AttentionSpec, balance: Array | None = None, sinks: Any = ()) -> ScoreRule:
    if balance is None:
        balance = np.ones((4, spec.kv_heads, padded(spec.head_size)), np.float32)
    return ScoreRule(
        scale=float(spec.scale),
        window=int(spec.window or NO_WINDOW),
        sinks=int(spec.sinks),
        soft_cap=float(spec.soft_cap or 0),
        slopes=np.array(spec.alibi_slopes, np.float32).reshape(spec.kv_heads, -1),
        balance=balance,
        sink_scores=np.array(sinks, np.float32).reshape(spec.kv_heads, -1),
        block_size=spec.block_size,
        causal=spec.causal,
    )


@helper
def prepare_query(_: Array, query: Array, head: int, rule: ScoreRule, out: Array) -> None:
    for d in range(0, len(query), LANES):
        lanes = simd.load_within(query, d, len(query), simd.splat(0)) * simd.splat(rule.scale)
        simd.store(lanes, out, d)


@simd.tiled(TILE_ROWS)
@helper
def _score(zeros: Tile, queries: Array, pages: Segment, low: int, high: int, scores: Array) -> None:
    """scores = queries @ keys for the slots from `low` to `high`. Lanes beside them get junk."""
    size = pages.head_size
    width = min(pages.block_size, LANES)
    for i in range(low // pages.block_size, ceil_div(high, pages.block_size)):
        page = pages.cache[pages.blocks[i], pages.head]
        upcoming = pages.cache[pages.blocks[min(i + AHEAD, len(pages.blocks) - 1)], pages.head]
        first = i * pages.block_size
        for slot in range(0, min(pages.block_size, high - first), width):
            tile = zeros
            for d in range(size):
                at = slot * size + d * width
                simd.prefetch(upcoming, VALUES, at)
                simd.prefetch(upcoming, KEYS, at)
                tile = simd.add_outer(tile, queries, d, simd.load(page, KEYS, at))
            simd.store_tile(tile, scores, first + slot)


@helper
def adjust(scores: Array, query_slot: int, sinks: int, rule: ScoreRule, slope: float) -> None:
    """Cap, bias and mask the scores of the query that stands at `query_slot`."""
    if rule.soft_cap:
        soft_cap(scores, rule.soft_cap)
    if slope:
        for slot in range(len(scores)):
            scores[slot] -= np.float32(slope) * np.float32(query_slot - slot)
    for slot in range(sinks, min(query_slot - rule.window + 1, len(scores))):
        scores[slot] = -np.inf
    for slot in range(max(query_slot + 1, 0), len(scores)):
        scores[slot] = -np.inf


@helper
def exponentiate(scores: Array, part: Array) -> None:
    """Turn scores into weights. `part` ends with the largest score and the sum of the weights."""
    peak = largest(scores)
    total = simd.splat(0)
    for slot in range(0, len(scores), LANES):
        weights = simd.exp(simd.load(scores, slot) - simd.splat(peak))
        simd.store(weights, scores, slot)
        total = total + weights
    part[-2] = peak
    part[-1] = simd.lane_sum(total)


@simd.tiled(TILE_ROWS)
@helper
def _weigh(zeros: Tile, weights: Array, pages: Segment, seen: Ranges, parts: Array) -> None:
    """parts = weights @ values, over the slots in `seen` exactly: others may hold anything."""
    for d in range(0, parts.shape[1] - LANES, LANES):
        tile = zeros
        for low, high in seen:
            for i in range(low // pages.block_size, ceil_div(high, pages.block_size)):
                page = pages.cache[pages.blocks[i], pages.head]
                first = i * pages.block_size
                for slot in range(max(low - first, 0), min(pages.block_size, high - first)):
                    values = simd.load(page, VALUES, d * pages.block_size + slot * LANES)
                    tile = simd.add_outer(tile, weights, first + slot, values)
        simd.store_tile(tile, parts, d)


@helper
def attend_segment(
    _: Array, queries: Array, query_slots: Array, base: int, rule: ScoreRule, pages: Segment,
    room: Room, parts: Array,
) -> None:  # fmt: skip
    """Write each query's part for one segment, which starts at slot `base`.

    `queries` has a row for each query head of each token, and the tokens stand at `query_slots`.
    The first argument is the cache, whose type chooses between this function and its integer twin.
    """
    scores = room.scores
    if pages.is_first:
        _fetch(pages)
    q_per_kv = len(queries) // len(query_slots)
    for top in range(0, len(queries), TILE_ROWS):
        rows = min(TILE_ROWS, len(queries) - top)
        high = min(query_slots[(top + rows - 1) // q_per_kv] - base + 1, SEGMENT)
        low = min(max(query_slots[top // q_per_kv] - base - rule.window + 1, 0), high)
        sinks_end = max(min(rule.sinks - base, low), 0)
        seen = (0, sinks_end), (low, high)
        if sinks_end > 0 or low < high:
            for start, end in seen:
                if start < end:
                    _score(rows, queries[top:], pages, start, end, scores)
            first = 0 if sinks_end else low - low % LANES
            sinks = max(rule.sinks - base - first, 0)
            for row in range(top, top + rows):
                slope = rule.slopes[pages.head, row % q_per_kv] if rule.slopes.size else 0.0
                lanes = scores[row - top, first : padded(high)]
                slot = query_slots[row // q_per_kv] - base - first
                adjust(lanes, slot, sinks, rule, slope)
                exponentiate(lanes, parts[row])
            _weigh(rows, scores, pages, seen, parts[top:])


@helper
def segments_seen(first_slot: int, last_slot: int, rule: ScoreRule) -> Ranges:
    """The segments that the queries at these slots can see: those of the sinks, then the rest."""
    first = max(first_slot - rule.window + 1, 0) // SEGMENT
    return (0, min(ceil_div(rule.sinks, SEGMENT), first)), (first, last_slot // SEGMENT + 1)


@helper
def merge(
    query_slots: Array, head: int, q_per_kv: int, size: int, rule: ScoreRule, parts: Array,
    out: Array,
) -> None:  # fmt: skip
    """Combine each query's parts, in the order of their segments."""
    for row in range(len(query_slots) * q_per_kv):
        token, member = divmod(row, q_per_kv)
        head_out = out[token, (head * q_per_kv + member) * size :]
        has_sink = rule.sink_scores.size > 0
        if query_slots[token] < SEGMENT and not has_sink:  # a short cut to the same bits
            total = simd.splat(parts[0, row, -1])
            for d in range(0, size, LANES):
                weighted = simd.load(parts, 0, row, d) + simd.splat(0)
                simd.store_within(weighted / total, head_out, d, size)
            continue
        seen = segments_seen(query_slots[token], query_slots[token], rule)
        sink = rule.sink_scores[head, member] if has_sink else np.float32(-np.inf)
        peak = sink
        for first, end in seen:
            for segment in range(first, end):
                peak = max(peak, parts[segment, row, -2])
        total = simd.exp(simd.splat(sink - peak)) if has_sink else simd.splat(0)
        for first, end in seen:
            for segment in range(first, end):
                share = simd.exp(simd.splat(parts[segment, row, -2] - peak))
                total = simd.fma(share, simd.splat(parts[segment, row, -1]), total)
                parts[segment, row, -2] = simd.lane_max(share)
        for d in range(0, size, LANES):
            weighted = simd.splat(0)
            for first, end in seen:
                for segment in range(first, end):
                    weight = simd.splat(parts[segment, row, -2])
                    weighted = simd.fma(weight, simd.load(parts, segment, row, d), weighted)
            simd.store_within(weighted / total, head_out, d, size)


@helper
def _fetch(pages: Segment) -> None:
    """Prefetch the first blocks. `_score` prefetches only the blocks that come after those."""
    for block in pages.blocks[:AHEAD]:
        page = pages.cache[block, pages.head]
        for at in range(0, min(page.size, 8192 // page.itemsize), 64 // page.itemsize):
            simd.prefetch(page, 0, at)
