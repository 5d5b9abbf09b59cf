"""KIVI's decode stage on the CPU: attention that reads the codes of packed pages where they lie.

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
from nanoserve.policies.kernels.codes import load_codes
from nanoserve.policies.kernels.cpu_decodes import Tokens, attend_plain, merge_all, scale_queries
from nanoserve.policies.kernels.reference import Packing

ROWS = min(simd.TILE_ROWS, 4)  # query heads that share one reading of the codes


class Record(NamedTuple):
    tokens: Tokens
    bytes: Array  # the pool as [layer in a block, bytes of all blocks]
    halves: Array  # and as float16
    bits: int
    group: int
    tables: Array  # [layer group, chunk, packed block]
    packed: Array  # [layer group, chunk]: how many slots are packed
    offsets: Array  # these two are for each thread: where a segment's pages start, and the next
    headers: Array  # [page, steps and then minima]


def record(tokens: Tokens, packing: Packing, size: int, tables: Array, packed: Array) -> Record:
    flat, threads = tokens.kv.reshape(len(tokens.kv), -1), len(tokens.scaled)
    pages = SEGMENT // packing.group
    return Record(
        tokens, flat.view(np.uint8), flat.view(np.int16), packing.bits, packing.group, tables,
        packed,
        np.empty((threads, pages + 1), np.intp),
        np.empty((threads, pages, 4 * size), np.float32),
    )  # fmt: skip


class Codes(NamedTuple):
    """One KV head's pages in one segment."""

    bytes: Array
    offsets: Array
    headers: Array
    bits: int
    group: int


@simd.tiled(ROWS)
@helper
def _score(zeros: Tile, queries: Array, c: Codes, scores: Array) -> None:
    """Each part of the codes holds the keys of `run` channels."""
    size = c.headers.shape[1] // 4
    run, stride = size * c.bits // 4, c.group * c.bits // 4 + 8
    for page in range(len(c.headers)):
        codes, upcoming = c.bytes[c.offsets[page] + 8 * size :], c.bytes[c.offsets[page + 1] :]
        for slot in range(0, c.group, LANES):
            tile = zeros
            for part in range(4 // c.bits):
                mask, first = ((1 << c.bits) - 1) << (part * c.bits), part * run
                steps, minima = c.headers[page, first:], c.headers[page, 2 * size + first :]
                for i in range(run):
                    simd.prefetch(upcoming, (first + i) * stride)
                    lanes = load_codes(codes, i * c.group + slot, mask)
                    keys = simd.fma(lanes, simd.splat(steps[i]), simd.splat(minima[i]))
                    tile = simd.add_outer(tile, queries, first + i, keys)
            simd.store_tile(tile, scores, page * c.group + slot)


@simd.tiled(ROWS)
@helper
def _weigh(zeros: Tile, weights: Array, c: Codes, parts: Array) -> None:
    """Each part of the codes holds the values of `run` tokens."""
    size = c.headers.shape[1] // 4
    run, groups = c.group * c.bits // 4, np.uintp(size // c.group)
    for d in range(0, size, LANES):
        tile, column = zeros, size + d // c.group
        for page in range(len(c.headers)):
            codes = c.bytes[c.offsets[page] + 8 * size + d :]
            for part in range(4 // c.bits):
                mask, first = ((1 << c.bits) - 1) << (4 + part * c.bits), part * run
                steps = c.headers[page, column + first * np.intp(groups) :]
                minima = steps[2 * size :]
                for i in range(run):
                    lanes, at = load_codes(codes, i * size, mask), np.uintp(i) * groups
                    values = simd.fma(lanes, simd.splat(steps[at]), simd.splat(minima[at]))
                    tile = simd.add_outer(tile, weights, page * c.group + first + i, values)
        simd.store_tile(tile, parts, d)


@helper
def _widen_headers(halves: Array, c: Codes) -> None:
    """Codes are masked and not shifted, so each part's steps are divided to make up for that."""
    size = c.headers.shape[1] // 4
    run = size * c.bits // 4
    for page in range(len(c.headers)):
        header = c.headers[page]
        for i in range(0, 4 * size, LANES):
            simd.store(simd.load(halves, c.offsets[page] // 2 + i), header, i)
        for part in range(1, 8 // c.bits):
            steps, factor = header[part * run :], np.float32(1 / (1 << part * c.bits))
            for i in range(run):
                steps[i] *= factor


@helper
def _attend_packed(
    r: Record, thread: int, scaled: Array, place: int, table: Array, head: int, first: int,
    end: int, own: int, part: Array,
) -> None:  # fmt: skip
    """The part of the segment that starts at slot `first`. Packed slots end at `end`."""
    t, size, offsets = r.tokens, r.headers.shape[2] // 4, r.offsets[thread]
    kv_heads, scores, count = t.parts.shape[1], t.scores[thread], min(end - first, SEGMENT)
    block_bytes, head_bytes = t.kv.strides[1], 2 * size * (4 + r.group * r.bits // 8)
    per_block = block_bytes // (kv_heads * head_bytes)
    for i in range(count // r.group + 1):
        block, within = divmod(min(first // r.group + i, end // r.group - 1), per_block)
        offsets[i] = table[block] * block_bytes + (within * kv_heads + head) * head_bytes
    codes = Codes(r.bytes[place], offsets, r.headers[thread, : count // r.group], r.bits, r.group)
    _widen_headers(r.halves[place], codes)
    for top in range(0, len(scaled), ROWS):
        rows = min(ROWS, len(scaled) - top)
        _score(rows, scaled[top:], codes, scores)
        for row in range(rows):
            slope = t.rule.slopes[head, top + row] if t.rule.slopes.size else 0.0
            adjust(scores[row, :count], own - first, 0, t.rule, slope)
            exponentiate(scores[row, :count], part[top + row])
        _weigh(rows, scores, codes, part[top:])


@helper
def _stage(r: Record, thread: int, layer: int, queries: Array, out: Array, counters: Array) -> None:
    t, size = r.tokens, queries.shape[2]
    group, place = t.places[layer, 0], t.places[layer, 1]
    tokens, kv_heads, parts = t.parts.shape[:3]
    done, job = 0, team.claim(counters[0])
    while job < tokens * kv_heads * parts:
        token, part, head = job // kv_heads // parts, job // kv_heads % parts, job % kv_heads
        chunk, own, result = t.chunk_of[token], t.slots[group, token], t.parts[token, head, part]
        packed, scaled = r.packed[group, chunk], t.scaled[thread]
        scale_queries(queries[token], head, t.rule, scaled)
        segment = part - ceil_div(packed, SEGMENT) + packed // SEGMENT  # if the part is a plain one
        if part * SEGMENT < packed:
            table, first = r.tables[group, chunk], part * SEGMENT
            _attend_packed(r, thread, scaled, place, table, head, first, packed, own, result)
        elif segment <= own // SEGMENT:
            cache, table = t.kv[place], t.tables[group, chunk]
            attend_plain(t, thread, scaled, size, cache, table, head, packed, own, segment, result)
            if segment == own // SEGMENT:
                t.last_parts[token, head] = part * SEGMENT
        done, job = done + 1, team.claim(counters[0])
    team.finish(counters[0], done, tokens * kv_heads * parts)
    merge_all(t, queries, out, counters[1])


_bind = stages.binder(_stage)


@kernel
def bind(own: Record, room: Array) -> int:
    return int(_bind(own, room))
