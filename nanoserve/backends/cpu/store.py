"""RoPE, and the writing of keys and values in the layout that `segments.py` describes."""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import integer, integer_segments, simd, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, normalize, padded, slots_per_page
from nanoserve.backends.cpu.segments import KEYS, VALUES, ScoreRule
from nanoserve.backends.cpu.simd import LANES


class HeadNorms(NamedTuple):
    weights: Array  # [2, head size], of queries and of keys; or [0, 0]
    eps: float


@kernel
def rotation(positions: Array, frequencies: Array, scale: float, out: Array) -> None:
    """out[token] = (cosines, sines). Angles are float32, as when the models were trained."""
    for token in range(len(positions)):
        for i in range(len(frequencies)):
            angle = np.float64(np.float32(positions[token]) * frequencies[i])
            out[token, 0, i] = np.cos(angle) * scale
            out[token, 1, i] = np.sin(angle) * scale


@helper
def _rotate(x: Array, norm: Array, eps: float, cos_sin: Array, out: Array) -> None:
    normalize(x[: len(out)], norm, eps, out)
    half = cos_sin.shape[1]
    zero = simd.splat(0)
    for i in range(0, half, LANES):
        a = simd.load_within(out, i, half, zero)
        b = simd.load_within(out[half:], i, half, zero)
        cos = simd.load_within(cos_sin[0], i, half, zero)
        sin = simd.load_within(cos_sin[1], i, half, zero)
        simd.store_within(a * cos - b * sin, out, i, half)
        simd.store_within(b * cos + a * sin, out[half:], i, half)


@helper
def _store_floats(
    pages: Array, slot: int, key: Array, value: Array, head: int, rule: ScoreRule, room: Array
) -> None:
    size = len(key)
    zero = simd.splat(0)
    block_size = rule.block_size or pages.shape[1] // padded(size)
    width = min(block_size, LANES)
    key_at = (slot - slot % width) * size + slot % width
    for d in range(0, size, LANES):
        # A vector store rounds the key to the cache's type. It goes where the slot's value will
        # be, and is copied from there to the key's column, one number at a time.
        at = d * block_size + slot * LANES
        simd.store(simd.load_within(key, d, size, zero), pages, VALUES, at)
        for lane in range(min(LANES, size - d)):
            pages[KEYS, np.uintp(key_at + (d + lane) * width)] = pages[VALUES, np.uintp(at + lane)]
        simd.store(simd.load_within(value, d, size, zero), pages, VALUES, at)


_store_head = integer.either(integer_segments.store, _store_floats)


@helper
def _store(
    row: Array, norms: HeadNorms, rule: ScoreRule, cos_sin: Array, slot: int, cache: Array,
    queries: Array, room: Array,
) -> None:  # fmt: skip
    heads, size = queries.shape
    kv_heads = cache.shape[1]
    block, slot = divmod(slot, rule.block_size or slots_per_page(cache, size))
    has_kv = len(row) > heads * size  # a layer that reads another layer's KV has only queries
    for head in range(kv_heads if has_kv else 0):
        key = room[:size]
        value = row[(heads + kv_heads + head) * size :][:size]
        _rotate(row[(heads + head) * size :], norms.weights[1:], norms.eps, cos_sin, key)
        _store_head(cache[block, head], slot, key, value, head, rule, room)
    for head in range(heads):
        _rotate(row[head * size :], norms.weights[:1], norms.eps, cos_sin[-2:], queries[head])


@helper
def stage(
    thread: int, qkv: Array, norms: HeadNorms, rule: ScoreRule, cos_sin: Array, slots: Array,
    cache: Array, queries: Array, room: Array, counters: Array,
) -> None:  # fmt: skip
    """Write rotated queries to `queries`, and rotated keys and values to their slots."""
    # A job is several neighbouring tokens, because their keys share cache lines.
    tokens = min(ceil_div(len(qkv), 8), 32)
    done = 0
    while True:
        first = team.claim(counters) * tokens
        if first >= len(qkv):
            break
        for i in range(first, min(first + tokens, len(qkv))):
            slot = int(np.intp(slots[i]))
            _store(qkv[i], norms, rule, cos_sin[i], slot, cache, queries[i], room[thread])
            done += 1
    team.finish(counters, done, len(qkv))


_together = team.together(stage)


@kernel
def rotate_and_store(
    qkv: Array, norms: HeadNorms, rule: ScoreRule, cos_sin: Array, slots: Array, cache: Array,
    queries: Array, threads: int,
) -> None:  # fmt: skip
    room = np.empty((threads, padded(queries.shape[2]) + LANES), np.float32)
    counters = np.zeros(team.COUNTER_WORDS, np.intp)
    _together(threads, qkv, norms, rule, cos_sin, slots, cache, queries, room, counters)
