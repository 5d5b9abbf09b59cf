"""Attention over an int16 cache, in the segments of `segments.py` but with integer products.

Each token's key and value are rounded by `integer.round_row`. A page starts with their scales, one
float32 for each slot, and goes on with pairs:

    keys    [block size / w, head size / 2, w]   two channels of a slot; w = min(block size, 16)
    values  [block size / 2, head size]          one channel of two slots

A *run* is the w slots whose keys lie side by side. A value's scale is multiplied into its softmax
weight, and the weights are then rounded too. A slot that is not read gets the weight 0, so it does
not matter what integers it holds.
"""

import numpy as np

from nanoserve.backends.cpu import integer, simd
from nanoserve.backends.cpu.integer import LENGTH, ROWS, WIDTH
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array, ceil_div, padded
from nanoserve.backends.cpu.segments import KEYS, SEGMENT, VALUES, Room, ScoreRule, Segment, adjust
from nanoserve.backends.cpu.simd import LANES, Tile

# No value exceeds its row's length, so a weighted sum is at most the product of these, and what
# rounding adds: under 2**31.
VALUE_LENGTH, WEIGHT_SUM = 8_190, 261_000
FOR_QUERIES, FOR_KEYS, FOR_VALUES, FOR_OUTPUT = range(4)  # the rows of a rule's balance
# Rows of `Room.scores`, after those of a tile.
KEY_SCALES, VALUE_SCALES, ROW_SCALES = range(ROWS, ROWS + 3)
UPCOMING = SEGMENT // 4  # where the offsets of the next segment's runs start


@helper
def store(
    pages: Array, slot: int, key: Array, value: Array, head: int, rule: ScoreRule, room: Array
) -> None:
    """Write one head's key and value to a slot of its pages."""
    size = padded(len(key))
    block_size = rule.block_size or pages.shape[1] // (size // 2 + 1)
    width, keys, values = min(block_size, LANES), pages[KEYS], pages[VALUES]
    scale = integer.round_row(key, rule.balance[FOR_KEYS, head], LENGTH, room)
    integer.store_float(scale, keys, slot)
    first = block_size + (slot - slot % width) * size // 2 + slot % width
    for pair in range(size // 2):
        integer.copy(room, 2 * pair, keys, 2 * (first + pair * width), 2)
    scale = integer.round_row(value, rule.balance[FOR_VALUES, head], VALUE_LENGTH, room)
    integer.store_float(scale, values, slot)
    first = 2 * (block_size + slot // 2 * size) + slot % 2
    for d in range(size):
        integer.copy(room, d, values, first + 2 * d, 1)


@helper
def prepare_query(_: Array, query: Array, head: int, rule: ScoreRule, out: Array) -> None:
    scale = integer.round_row(query, rule.balance[FOR_QUERIES, head], LENGTH, out)
    out[-1] = scale * np.float32(rule.scale)


@integer.tiled
@helper
def _score(
    zeros: Tile, queries: Array, pages: Segment, first: int, end: int, fetch: bool, room: Room
) -> None:
    """The scores of these runs of slots. With `fetch`, it prefetches their values."""
    width, cache, scores = min(pages.block_size, LANES), pages.cache, room.scores
    for run in range(first, end, WIDTH):
        runs = integer.spaced(run, 1, end - 1)
        at, tile = integer.look_up(room.offsets, runs), zeros
        for pair in range(padded(pages.head_size) // 2):
            if fetch:
                integer.prefetch(cache, at, cache.shape[3] + pair * width)
            tile = integer.add_dots(tile, queries, pair, cache, at, pair * width)
        columns = integer.spaced(run * width, width, (end - 1) * width)
        integer.store_tile(tile, scores[ROW_SCALES], scores[KEY_SCALES], scores, columns)


@helper
def _to_weights(scores: Array, rows: int, first: int, end: int, parts: Array) -> None:
    """Turn a tile's scores into rounded weights, in place, and note their scales.

    Each part ends with the largest score and the sum of the weights. Each pass goes over all rows,
    so that the CPU can start on the next row while it sums up the last.
    """
    for row in range(rows):
        best = simd.load(scores, row, first)
        for slot in range(first + LANES, end, LANES):
            best = simd.maximum(simd.load(scores, row, slot), best)
        parts[row, -2] = simd.lane_max(best)
    for row in range(rows):
        peak = simd.splat(parts[row, -2])
        zero = total = scaled_total = largest = simd.splat(0)
        for slot in range(first, end, LANES):
            weights = simd.fast_exp(simd.load(scores, row, slot) - peak)
            scaled = weights * simd.load(scores, VALUE_SCALES, slot)
            scaled = simd.where_above(weights, zero, scaled)  # an unread slot's scale may be NaN
            simd.store(scaled, scores, row, slot)
            total, scaled_total = total + weights, scaled_total + scaled
            largest = simd.maximum(scaled, largest)
        by_sum = scaled_total * simd.splat(1 / WEIGHT_SUM)
        by_sum, by_largest = simd.lane_sum(by_sum), simd.lane_max(largest) / np.float32(LENGTH)
        parts[row, -1] = simd.lane_sum(total)
        scores[ROW_SCALES, row] = by_largest if by_largest > by_sum else by_sum  # keeps a NaN
    for row in range(rows):
        inverse, weights_row = np.float32(1) / scores[ROW_SCALES, row], scores[row]
        for slot in range(first, end, LANES):
            integer.store_rounded(simd.load(weights_row, slot), inverse, weights_row, slot)


@integer.tiled
@helper
def _weigh(
    zeros: Tile, pages: Segment, first: int, end: int, fetch: bool, factors: Array, room: Room,
    parts: Array,
) -> None:  # fmt: skip
    """parts = weights @ values, over these runs. With `fetch`, it prefetches the next keys."""
    size, pairs, page_size = len(factors), min(pages.block_size, LANES) // 2, pages.cache.shape[3]
    for d in range(0, size, WIDTH * LANES):
        channels, tile = integer.spaced(d, LANES, size - LANES), zeros
        for run in range(first, end):
            offset = room.offsets[run] + page_size
            ahead = room.offsets[UPCOMING + run] - offset
            for pair in range(run * pairs, (run + 1) * pairs):
                if fetch:
                    integer.prefetch(pages.cache, channels, offset + ahead)
                tile = integer.add_dots(tile, room.scores, pair, pages.cache, channels, offset)
                offset += size
        integer.store_tile(tile, room.scores[ROW_SCALES], factors, parts, channels)


@helper
def _locate(pages: Segment, runs: int, room: Room) -> None:
    """Note where each run's keys start, and put the scales of all slots side by side."""
    cache, block_size = pages.cache, pages.block_size
    width, page_size, run = min(block_size, LANES), cache.shape[3], 0
    for i in range(ceil_div(runs * width, block_size)):
        page = ahead = (pages.blocks[i] * cache.shape[1] + pages.head) * 2 * page_size
        if i < len(pages.upcoming):
            ahead = (pages.upcoming[i] * cache.shape[1] + pages.upcoming_head) * 2 * page_size
            simd.prefetch_far(cache, 0, 0, 0, ahead)  # its scales
            simd.prefetch_far(cache, 0, 0, 1, ahead)
        for slot in range(0, block_size, width):
            within, column = block_size + slot * padded(pages.head_size) // 2, run * width
            room.offsets[run], room.offsets[UPCOMING + run] = page + within, ahead + within
            simd.store(integer.load_floats(cache, page + slot), room.scores, KEY_SCALES, column)
            of_values = integer.load_floats(cache, page + page_size + slot)
            simd.store(of_values, room.scores, VALUE_SCALES, column)
            run += 1


@helper
def attend_segment(
    _: Array, queries: Array, own: Array, base: int, rule: ScoreRule, pages: Segment, room: Room,
    parts: Array,
) -> None:  # fmt: skip
    """As in `segments.py`."""
    q_per_kv, width, scores = len(queries) // len(own), min(pages.block_size, LANES), room.scores
    _locate(pages, ceil_div(min(own[-1] - base + 1, SEGMENT), width), room)
    for top in range(0, len(queries), ROWS):
        rows = min(ROWS, len(queries) - top)
        high = min(own[(top + rows - 1) // q_per_kv] - base + 1, SEGMENT)
        low = 0 if rule.sinks > base else max(own[top // q_per_kv] - base - rule.window + 1, 0)
        if low >= high:
            continue
        low -= low % LANES
        for row in range(rows):
            scores[ROW_SCALES, row] = queries[top + row, -1]
        _score(rows, queries[top:], pages, low // width, ceil_div(high, width), top == 0, room)
        for row in range(rows):
            token, member = divmod(top + row, q_per_kv)
            slope = rule.slopes[pages.head, member] if rule.slopes.size else 0.0
            lanes, sinks = scores[row, low : padded(high)], max(rule.sinks - base - low, 0)
            adjust(lanes, own[token] - base - low, sinks, rule, slope)
        _to_weights(scores, rows, low, padded(high), parts[top:])
        factors, last = rule.balance[FOR_OUTPUT, pages.head], top + rows == len(queries)
        _weigh(rows, pages, low // width, ceil_div(high, width), last, factors, room, parts[top:])
