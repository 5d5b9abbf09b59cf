"""KIVI's decode stage on the CPU: attention that reads the codes of packed pages where they lie.

A number is step * code + minimum. The steps are multiplied into the queries or the weights, and the
minima give one sum for each of them, which leaves a plain product with the codes.

`Packing` in `reference.py` defines the format. The packed slots are cut into segments, and the
slots after them are read by the dense kernel's arithmetic.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd, stages, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div
from nanoserve.backends.cpu.segments import SEGMENT, adjust, exponentiate
from nanoserve.backends.cpu.simd import LANES, Tile
from nanoserve.policies.kernels.codes import add_outer_pair, add_pairs, load_codes
from nanoserve.policies.kernels.cpu_decodes import (
    Tokens,
    attend_plain,
    merge_all,
    scale_queries,
    scratch,
)
from nanoserve.policies.kernels.reference import Packing

ROWS = min(simd.TILE_ROWS // 2, 4)  # query heads that share one reading of the codes


class KiviRecord(NamedTuple):
    tokens: Tokens
    bytes: Array  # the pool as [layer in a block, bytes of all blocks]
    halves: Array  # and as float16
    bits: int
    group: int
    tables: Array  # [layer group, chunk, packed block]
    packed: Array  # [layer group, chunk]: how many slots are packed
    offsets: Array  # [thread, page]: where a segment's pages start, and the page after them
    factors: Array  # [thread, row, head size], with a last row for the sums of minima


def record(tokens: Tokens, packing: Packing, size: int, tables: Array, packed: Array) -> KiviRecord:
    flat = tokens.kv.reshape(len(tokens.kv), -1)
    threads = len(tokens.scaled)
    return KiviRecord(
        tokens, flat.view(np.uint8), flat.view(np.int16), packing.bits, packing.group, tables,
        packed,
        np.empty((threads, SEGMENT // packing.group + LANES), np.intp),
        scratch(threads, ROWS + 1, size + LANES),
    )  # fmt: skip


class CodeMatrix(NamedTuple):
    """The keys of one KV head's page, or one group of channels of its values, as a matrix."""

    codes: Array
    steps: Array  # one for each row of the matrix
    minima: Array
    rows: int
    stride: int  # between rows of codes
    shift: int  # of the first part's codes in their bytes
    upcoming: Array  # to prefetch


@simd.tiled(ROWS, width=2)
@helper
def _multiply(
    zeros: Tile, left: Array, first: int, page: CodeMatrix, bits: int, group: int, factors: Array,
    out: Array, column: int,
) -> None:  # fmt: skip
    """out[:, column : column + group] += left[:, first : first + page.rows] @ page."""
    run = page.rows * bits // 4
    unshift = simd.splat(1 / (1 << page.shift))
    for row in range(len(zeros) // 2):
        total = simd.splat(0)
        for i in range(0, page.rows, LANES):
            lanes = simd.load(left, row, first + i)
            simd.store(lanes * unshift * simd.load(page.steps, i), factors, row, i)
            total = simd.fma(lanes, simd.load(page.minima, i), total)
        factors[ROWS, row] = simd.lane_sum(total)
        later = factors[row, run:]
        for i in range(page.rows - run):  # with 2 bits, the second half of the rows lies higher
            later[i] *= np.float32(1 / 4)
    second = LANES if group > LANES else 0
    for at in range(0, group, 2 * LANES):
        tile = zeros
        for part in range(1 if bits == 4 else 2):
            mask = ((1 << bits) - 1) << (page.shift + part * bits)
            for i in range(run):
                simd.prefetch_far(page.upcoming, (part * run + i) * page.stride)
                a = load_codes(page.codes, i * page.stride + at, mask)
                b = load_codes(page.codes, i * page.stride + at + second, mask)
                tile = add_outer_pair(tile, factors, part * run + i, a, b)
        add_pairs(tile, factors[ROWS], out, column + at, column + at + second)


@helper
def _attend_packed(
    kivi: KiviRecord, thread: int, scaled: Array, place: int, table: Array, head: int,
    first: int, end: int, query_slot: int, part: Array,
) -> None:  # fmt: skip
    """The part of the segment that starts at slot `first`. Packed slots end at `end`."""
    batch = kivi.tokens
    offsets = kivi.offsets[thread]
    factors = kivi.factors[thread]
    group = kivi.group
    kv_heads = batch.parts.shape[1]
    scores = batch.scores[thread]
    count = min(end - first, SEGMENT)
    size = factors.shape[1] - LANES
    pool = kivi.bytes[place]
    halves = kivi.halves[place]
    block_bytes = batch.kv.strides[1]
    head_bytes = 2 * size * (4 + group * kivi.bits // 8)
    per_block = block_bytes // (kv_heads * head_bytes)
    for i in range(count // group + 1):
        block, within = divmod(min(first // group + i, end // group - 1), per_block)
        offsets[i] = table[block] * block_bytes + (within * kv_heads + head) * head_bytes
    for top in range(0, len(scaled), ROWS):
        rows = min(ROWS, len(scaled) - top)
        for row in range(rows):
            for i in range(0, count, LANES):
                simd.store(simd.splat(0), scores, row, i)
            for i in range(0, size, LANES):
                simd.store(simd.splat(0), part, top + row, i)
        for i in range(count // group):
            header = halves[offsets[i] // 2 :]
            codes = pool[offsets[i] + 8 * size :]
            for line in range(0, 8 * size, 64):
                simd.prefetch_far(pool, offsets[i + 1] + line)
            upcoming = pool[offsets[i + 1] + 8 * size :]
            keys = CodeMatrix(codes, header, header[2 * size :], size, group, 0, upcoming)
            _multiply(rows, scaled[top:], 0, keys, kivi.bits, group, factors, scores, i * group)
        for row in range(rows):
            slope = batch.rule.slopes[head, top + row] if batch.rule.slopes.size else 0.0
            adjust(scores[row, :count], query_slot - first, 0, batch.rule, slope)
            exponentiate(scores[row, :count], part[top + row])
        for i in range(count // group):
            for d in range(0, size, group):
                header = halves[offsets[i] // 2 + d :]
                codes = pool[offsets[i] + 8 * size + d :]
                values = CodeMatrix(codes, header[size:], header[3 * size :], group, size, 4, codes)
                _multiply(rows, scores, i * group, values, kivi.bits, group, factors, part[top:], d)


@helper
def _stage(
    kivi: KiviRecord, thread: int, layer: int, queries: Array, out: Array, counters: Array
) -> None:
    batch = kivi.tokens
    size = queries.shape[2]
    group = batch.places[layer, 0]
    place = batch.places[layer, 1]
    tokens, kv_heads, parts = batch.parts.shape[:3]
    done = 0
    run = team.run_length(tokens * kv_heads * parts, len(batch.scaled))
    job = team.next_job(counters[0], -1, run)
    while job < tokens * kv_heads * parts:
        token = job // kv_heads // parts
        part = job // kv_heads % parts
        head = job % kv_heads
        chunk = batch.chunk_of[token]
        query_slot = batch.slots[group, token]
        result = batch.parts[token, head, part]
        packed = kivi.packed[group, chunk]
        scaled = batch.scaled[thread]
        scale_queries(queries[token], head, batch.rule, scaled)
        segment = part - ceil_div(packed, SEGMENT) + packed // SEGMENT  # if the part is a plain one
        if part * SEGMENT < packed:
            table = kivi.tables[group, chunk]
            first = part * SEGMENT
            _attend_packed(
                kivi, thread, scaled, place, table, head, first, packed, query_slot, result
            )
        elif segment <= query_slot // SEGMENT:
            cache = batch.kv[place]
            table = batch.tables[group, chunk]
            attend_plain(
                batch, thread, scaled, size, cache, table, head, packed, query_slot, segment, result
            )
            if segment == query_slot // SEGMENT:
                batch.last_parts[token, head] = part * SEGMENT
        done += 1
        job = team.next_job(counters[0], job, run)
    team.finish(counters[0], done, tokens * kv_heads * parts)
    merge_all(batch, queries, out, counters[1])


_bind = stages.binder(_stage)


@kernel
def bind(kivi: KiviRecord, room: Array) -> int:
    return int(_bind(kivi, room))
