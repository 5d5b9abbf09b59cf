"""RoPE, and the writing of keys and values in the layout that `segments.py` describes."""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, normalize, padded
from nanoserve.backends.cpu.segments import KEYS, VALUES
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
            out[token, 0, i], out[token, 1, i] = np.cos(angle) * scale, np.sin(angle) * scale


@helper
def _rotate(x: Array, norm: Array, eps: float, cos_sin: Array, out: Array) -> None:
    normalize(x[: len(out)], norm, eps, out)
    half, zero = cos_sin.shape[1], simd.splat(0)
    for i in range(0, half, LANES):
        a, b = simd.load_within(out, i, half, zero), simd.load_within(out[half:], i, half, zero)
        cos = simd.load_within(cos_sin[0], i, half, zero)
        sin = simd.load_within(cos_sin[1], i, half, zero)
        simd.store_within(a * cos - b * sin, out, i, half)
        simd.store_within(b * cos + a * sin, out[half:], i, half)


@helper
def _store(
    row: Array, norms: HeadNorms, cos_sin: Array, slot: int, cache: Array, queries: Array
) -> None:
    (heads, size), kv_heads, zero = queries.shape, cache.shape[1], simd.splat(0)
    block_size = cache.shape[3] // padded(size)
    (block, slot), width = divmod(slot, block_size), min(block_size, LANES)
    key_at, key = (slot - slot % width) * size + slot % width, queries[0]  # borrowed for now
    for head in range(kv_heads):
        _rotate(row[(heads + head) * size :], norms.weights[1:], norms.eps, cos_sin, key)
        value, pages = row[(heads + kv_heads + head) * size :], cache[block, head]
        for d in range(0, size, LANES):
            # The slot's own room for values is where keys are rounded, on their way to a column.
            at = d * block_size + slot * LANES
            simd.store(simd.load_within(key, d, size, zero), pages, VALUES, at)
            for lane in range(min(LANES, size - d)):
                pages[KEYS, np.uintp(key_at + (d + lane) * width)] = pages[
                    VALUES, np.uintp(at + lane)
                ]
            simd.store(simd.load_within(value, d, size, zero), pages, VALUES, at)
    for head in range(heads):
        _rotate(row[head * size :], norms.weights[:1], norms.eps, cos_sin, queries[head])


@helper
def stage(
    thread: int, qkv: Array, norms: HeadNorms, cos_sin: Array, slots: Array, cache: Array,
    queries: Array, counters: Array,
) -> None:  # fmt: skip
    """Write rotated queries to `queries`, and rotated keys and values to their slots."""
    done, tokens = 0, min(ceil_div(len(qkv), 8), 32)  # neighbours' keys share cache lines
    while True:
        first = team.claim(counters) * tokens
        if first >= len(qkv):
            break
        for token in range(first, min(first + tokens, len(qkv))):
            _store(
                qkv[token], norms, cos_sin[token], int(np.intp(slots[token])), cache, queries[token]
            )
            done += 1
    team.finish(counters, done, len(qkv))


_together = team.together(stage)


@kernel
def rotate_and_store(
    qkv: Array, norms: HeadNorms, cos_sin: Array, slots: Array, cache: Array, queries: Array,
    threads: int,
) -> None:  # fmt: skip
    _together(
        threads, qkv, norms, cos_sin, slots, cache, queries, np.zeros(team.COUNTER_WORDS, np.intp)
    )
