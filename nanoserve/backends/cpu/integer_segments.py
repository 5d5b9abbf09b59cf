"""Attention over an int16 cache, in the segments of `segments.py` but with integer products.

Each token's key and value are rounded by `integer.round_row`. A page starts with their scales, one
float32 for each slot, and goes on with pairs:

    keys    [block size / w, head size / 2, w]   two channels of a slot; w = min(block size, 16)
    values  [block size / 2, head size]          one channel of two slots

A *run* is the w slots whose keys lie side by side. A value's scale is multiplied into its softmax
weight, and the weights are then rounded too. A slot that is not read gets the weight 0, so it does
not matter what integers it holds.

A key or value whose outliers would leave its other channels too few bits is *uneven*. It is kept as
float16 in the same place, and its scale is negated to say so. Those slots, and uneven queries, are
rare. The integer products pass over them, and they are then multiplied as floats, one at a time.
"""

from typing import Any

import numpy as np

from nanoserve.backends.cpu import integer, outliers, simd
from nanoserve.backends.cpu.integer import LENGTH, ROWS, WIDTH
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array, ceil_div, padded
from nanoserve.backends.cpu.segments import KEYS, SEGMENT, VALUES, Room, ScoreRule, Segment, adjust
from nanoserve.backends.cpu.simd import LANES, Tile

# A rounded value has at most this Euclidean length, and a row's rounded weights at most this sum.
# So a weighted sum is at most their product, plus what rounding adds, which is under 2**31.
VALUE_LENGTH = 8_190
WEIGHT_SUM = 261_000
FOR_QUERIES, FOR_KEYS, FOR_VALUES, FOR_OUTPUT = range(4)  # the rows of a rule's balance
# Rows of `Room.scores`, after those of a tile. From KEPT on, they are a copy of the tile's scores.
KEY_SCALES, VALUE_SCALES, ROW_SCALES, KEPT = range(ROWS, ROWS + 4)
UPCOMING = SEGMENT // 4  # where the offsets of the next segment's runs start
# A row is uneven if one step of its rounding is more than this share of its typical number. The
# error of such a step is about that of bfloat16.
COARSEST_STEP = 1 / 100
LARGEST_HALF = 2**15  # no number of an uneven row is larger, after scaling


@helper
def _is_uneven(sizes: outliers.Sizes, length: int) -> Any:
    return sizes.length > np.float32((length * COARSEST_STEP) ** 2) * sizes.typical


@helper
def _round(row: Array, factors: Array, length: int, out: Array) -> Any:
    """Write row * factors as int16, or as float16 if it is uneven. Returns its scale."""
    sizes = outliers.measure(row, factors)
    if not _is_uneven(sizes, length):
        return integer.round_row(row, factors, sizes.length, length, out)
    scale = np.sqrt(sizes.length) / np.float32(LARGEST_HALF)
    for d in range(0, len(row), LANES):
        x = simd.load_within(row, d, len(row), simd.splat(0)) * simd.load(factors, d)
        integer.store_halves(x / simd.splat(scale), out, d)
    return -scale


@helper
def _key_start(slot: int, block_size: int, size: int) -> int:
    """The place of a key's first pair in its page."""
    width = min(block_size, LANES)
    return block_size + (slot - slot % width) * size // 2 + slot % width


@helper
def _value_start(slot: int, block_size: int, size: int) -> int:
    """The place of a value's first channel in its page, counted in 16-bit numbers."""
    return 2 * (block_size + slot // 2 * size) + slot % 2


@helper
def store(
    pages: Array, slot: int, key: Array, value: Array, head: int, rule: ScoreRule, room: Array
) -> None:
    """Write one head's key and value to a slot of its pages."""
    size = padded(len(key))
    block_size = rule.block_size or pages.shape[1] // (size // 2 + 1)
    width = min(block_size, LANES)
    keys = pages[KEYS]
    values = pages[VALUES]
    scale = _round(key, rule.balance[FOR_KEYS, head], LENGTH, room)
    integer.store_float(scale, keys, slot)
    first = _key_start(slot, block_size, size)
    for pair in range(size // 2):
        integer.copy(room, 2 * pair, keys, 2 * (first + pair * width), 2)
    scale = _round(value, rule.balance[FOR_VALUES, head], VALUE_LENGTH, room)
    integer.store_float(scale, values, slot)
    first = _value_start(slot, block_size, size)
    for d in range(size):
        integer.copy(room, d, values, first + 2 * d, 1)


@helper
def prepare_query(_: Array, query: Array, head: int, rule: ScoreRule, out: Array) -> None:
    scale = _round(query, rule.balance[FOR_QUERIES, head], LENGTH, out)
    out[-1] = scale * np.float32(rule.scale)


@integer.tiled
@helper
def _score(
    zeros: Tile, queries: Array, pages: Segment, first: int, end: int, fetch: bool, room: Room
) -> None:
    """The scores of these runs of slots. With `fetch`, it prefetches their values."""
    width = min(pages.block_size, LANES)
    cache = pages.cache
    scores = room.scores
    for run in range(first, end, WIDTH):
        runs = integer.spaced(run, 1, end - 1)
        at = integer.look_up(room.offsets, runs)
        tile = zeros
        for pair in range(padded(pages.head_size) // 2):
            if fetch:
                integer.prefetch(cache, at, cache.shape[3] + pair * width)
            tile = integer.add_dots(tile, queries, pair, cache, at, pair * width)
        columns = integer.spaced(run * width, width, (end - 1) * width)
        integer.store_tile(tile, scores[ROW_SCALES], scores[KEY_SCALES], scores, columns)


@helper
def _score_uneven(queries: Array, pages: Segment, low: int, high: int, room: Room) -> None:
    """Replace the scores in which the query or the key is uneven."""
    scores = room.scores
    size = padded(pages.head_size)
    width = min(pages.block_size, LANES)
    for slot in range(low, high):
        key_scale = scores[KEY_SCALES, slot]
        is_read = False
        for row in range(len(queries)):
            query_scale = queries[row, -1]
            if not (key_scale < 0 or query_scale < 0):
                continue
            if not is_read:
                keys = pages.cache[pages.blocks[slot // pages.block_size], pages.head, KEYS]
                first = _key_start(slot % pages.block_size, pages.block_size, size)
                for pair in range(size // 2):
                    integer.copy(keys, 2 * (first + pair * width), room.line, 2 * pair, 2)
                is_read = True
            total = simd.splat(0)
            for d in range(0, size, LANES):
                key = integer.load_shorts(room.line, d, key_scale < 0)
                total = simd.fma(key, integer.load_shorts(queries[row], d, query_scale < 0), total)
            scores[row, slot] = simd.lane_sum(total) * abs(key_scale) * abs(query_scale)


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
        zero = simd.splat(0)
        total = zero
        scaled_total = zero
        largest = zero
        for slot in range(first, end, LANES):
            weights = simd.fast_exp(simd.load(scores, row, slot) - peak)
            scaled = weights * simd.load(scores, VALUE_SCALES, slot)
            scaled = simd.where_above(weights, zero, scaled)  # an unread slot's scale may be NaN
            scaled = simd.maximum(zero, scaled)  # leaves out uneven values
            simd.store(scaled, scores, row, slot)
            total = total + weights
            scaled_total = scaled_total + scaled
            largest = simd.maximum(scaled, largest)
        by_sum = simd.lane_sum(scaled_total * simd.splat(1 / WEIGHT_SUM))
        by_largest = simd.lane_max(largest) / np.float32(LENGTH)
        parts[row, -1] = simd.lane_sum(total)
        scores[ROW_SCALES, row] = by_largest if by_largest > by_sum else by_sum  # keeps a NaN
    for row in range(rows):
        inverse = np.float32(1) / scores[ROW_SCALES, row]
        weights_row = scores[row]
        for slot in range(first, end, LANES):
            integer.store_rounded(simd.load(weights_row, slot), inverse, weights_row, slot)


@integer.tiled
@helper
def _weigh(
    zeros: Tile, pages: Segment, first: int, end: int, fetch: bool, factors: Array, room: Room,
    parts: Array,
) -> None:  # fmt: skip
    """parts = weights @ values, over these runs. With `fetch`, it prefetches the next keys."""
    size = len(factors)
    pairs = min(pages.block_size, LANES) // 2
    page_size = pages.cache.shape[3]
    for d in range(0, size, WIDTH * LANES):
        channels = integer.spaced(d, LANES, size - LANES)
        tile = zeros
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
def _weigh_uneven(
    rows: int, pages: Segment, low: int, high: int, factors: Array, room: Room, parts: Array
) -> None:
    """Add the uneven values to the parts, in the order of their slots."""
    size = len(factors)
    for slot in range(low, high):
        scale = room.scores[VALUE_SCALES, slot]
        if not scale < 0:
            continue
        values = pages.cache[pages.blocks[slot // pages.block_size], pages.head, VALUES]
        first = _value_start(slot % pages.block_size, pages.block_size, size)
        for d in range(size):
            integer.copy(values, first + 2 * d, room.line, d, 1)
        for row in range(rows):
            weight = simd.fast_exp(simd.splat(room.scores[KEPT + row, slot] - parts[row, -2]))
            if not simd.lane_max(weight) > 0:  # a slot that is not read may hold anything
                continue
            for d in range(0, size, LANES):
                value = integer.load_shorts(room.line, d, True) * simd.load(factors, d)
                total = simd.fma(weight * simd.splat(-scale), value, simd.load(parts, row, d))
                simd.store(total, parts, row, d)


@helper
def _end_of_uneven(scales: Array, slots: int) -> int:
    """The slot after the last uneven slot, or 0. Often only the first token is uneven."""
    zero = simd.splat(0)
    most = zero
    for i in range(0, slots, LANES):
        most = simd.maximum(zero - simd.load(scales, i), most)
    end = slots if simd.lane_max(most) > 0 else 0
    while end > 0 and not scales[end - 1] < 0:
        end -= 1
    return end


@helper
def _locate(pages: Segment, runs: int, room: Room) -> None:
    """Note where each run's keys start, and put the scales of all slots side by side."""
    cache = pages.cache
    block_size = pages.block_size
    width = min(block_size, LANES)
    page_size = cache.shape[3]
    run = 0
    for i in range(ceil_div(runs * width, block_size)):
        page = (pages.blocks[i] * cache.shape[1] + pages.head) * 2 * page_size
        ahead = page
        if i < len(pages.upcoming):
            ahead = (pages.upcoming[i] * cache.shape[1] + pages.upcoming_head) * 2 * page_size
            simd.prefetch_far(cache, 0, 0, 0, ahead)  # its scales
            simd.prefetch_far(cache, 0, 0, 1, ahead)
        for slot in range(0, block_size, width):
            within = block_size + slot * padded(pages.head_size) // 2
            column = run * width
            room.offsets[run] = page + within
            room.offsets[UPCOMING + run] = ahead + within
            simd.store(integer.load_floats(cache, page + slot), room.scores, KEY_SCALES, column)
            of_values = integer.load_floats(cache, page + page_size + slot)
            simd.store(of_values, room.scores, VALUE_SCALES, column)
            run += 1


@helper
def attend_segment(
    _: Array, queries: Array, query_slots: Array, base: int, rule: ScoreRule, pages: Segment,
    room: Room, parts: Array,
) -> None:  # fmt: skip
    """Write each query's part for one segment, as `segments.attend_segment` does with floats."""
    q_per_kv = len(queries) // len(query_slots)
    width = min(pages.block_size, LANES)
    scores = room.scores
    slots = min(query_slots[-1] - base + 1, SEGMENT)
    _locate(pages, ceil_div(slots, width), room)
    uneven_keys_end = -1  # not known yet
    uneven_values_end = -1
    for top in range(0, len(queries), ROWS):
        rows = min(ROWS, len(queries) - top)
        first_slot = query_slots[top // q_per_kv]
        last_slot = query_slots[(top + rows - 1) // q_per_kv]
        high = min(last_slot - base + 1, SEGMENT)
        low = 0 if rule.sinks > base else max(first_slot - base - rule.window + 1, 0)
        if low >= high:
            continue
        low -= low % LANES
        has_uneven_query = False
        for row in range(rows):
            scores[ROW_SCALES, row] = queries[top + row, -1]
            has_uneven_query |= queries[top + row, -1] < 0
        _score(rows, queries[top:], pages, low // width, ceil_div(high, width), top == 0, room)
        if uneven_keys_end < 0:  # any earlier, this would wait for the scales to come from memory
            uneven_keys_end = _end_of_uneven(scores[KEY_SCALES], slots)
            uneven_values_end = _end_of_uneven(scores[VALUE_SCALES], slots)
        keys_end = high if has_uneven_query else min(uneven_keys_end, high)
        values_end = min(uneven_values_end, high)
        if low < keys_end:
            _score_uneven(queries[top : top + rows], pages, low, keys_end, room)
        for row in range(rows):
            token, member = divmod(top + row, q_per_kv)
            slope = rule.slopes[pages.head, member] if rule.slopes.size else 0.0
            lanes = scores[row, low : padded(high)]
            sinks = max(rule.sinks - base - low, 0)
            adjust(lanes, query_slots[token] - base - low, sinks, rule, slope)
            for slot in range(low, values_end):
                scores[KEPT + row, slot] = scores[row, slot]
        _to_weights(scores, rows, low, padded(high), parts[top:])
        factors = rule.balance[FOR_OUTPUT, pages.head]
        last = top + rows == len(queries)
        _weigh(rows, pages, low // width, ceil_div(high, width), last, factors, room, parts[top:])
        if low < values_end:
            _weigh_uneven(rows, pages, low, values_end, factors, room, parts[top:])
