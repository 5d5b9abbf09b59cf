"""Linear layers, with the norm before and the bias, gate or residual after them fused in.

Weights keep their stored width and are packed in panels of 16 outputs, [input, 16], so a product
reads them once, in address order. Panels come in pairs: a gate and its value, or two neighbours.
Each output is summed in input order by one thread, whatever the batch: that is why a row's bits
never depend on its neighbours.
"""

from typing import Any, NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd, team
from nanoserve.backends.cpu.jit import allocating, helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, normalize, sigmoid
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS, Tile

BAND = 96  # rows that share one pass over the weights; their inputs stay in the L2 cache
PREFETCH = 4096  # bytes ahead, in each panel
RUN = 1 << 20  # bytes of weights that keep the prefetchers busy
FEW_ROWS = max(TILE_ROWS // 4, 2)  # so few sums leave the core waiting, unless a pair runs together


class Packed(NamedTuple):
    panels: Array  # [pair, 2, input, 16]
    scales: Array  # [pair, 2, group, 16] float16: int8's; otherwise one group of ones
    group_size: int  # inputs that share a scale
    bias: Array  # [pair, 2, 16]
    gated: bool
    norm: Array  # as `normalize` takes it, or empty
    eps: float
    linear_term: float  # these two are the activation's sigmoid form, or zero
    cubic_term: float


class Scratch(NamedTuple):
    """For each thread."""

    inputs: Array
    sums: Array


@allocating
def scratch(rows: int, depth: int, threads: int) -> Scratch:
    # Rows that lay a power of two apart would compete for the same few lines of the L1 cache.
    width = (ceil_div(depth, LANES) | 1) * LANES
    inputs = np.empty((threads, min(rows, BAND) + 1, width), np.float32)
    return Scratch(inputs, np.empty((threads, 2, BAND + 4, LANES), np.float32))


@simd.tiled(TILE_ROWS)
@helper
def _product(zeros: Tile, x: Array, panel: Array, scales: Array, span: int, sums: Array) -> None:
    ahead = 2 * PREFETCH // panel.strides[0]
    for g in range(len(scales)):
        tile = zeros
        for k in range(g * span, min((g + 1) * span, len(panel))):
            simd.prefetch_far(panel, k + ahead, 0)
            tile = simd.add_outer(tile, x, k, simd.load(panel, k, 0))
        simd.add_tile(tile, simd.load(scales, g, 0), sums)


@simd.tiled(FEW_ROWS)
@helper
def _products(zeros: Tile, x: Array, pair: Array, scales: Array, span: int, sums: Array) -> None:
    """The same sums as `_product`, for both panels at once."""
    depth, ahead = pair.shape[1], PREFETCH // pair.strides[1]
    for g in range(scales.shape[1]):
        first = second = zeros
        for k in range(g * span, min((g + 1) * span, depth)):
            first = simd.add_outer(first, x, k, simd.load(pair, 0, k, 0))
            second = simd.add_outer(second, x, k, simd.load(pair, 1, k, 0))
            upcoming = k + ahead if k + ahead < depth else k + ahead + depth  # in the next pair
            simd.prefetch_far(pair, 0, upcoming, 0)
            simd.prefetch_far(pair, 1, upcoming, 0)
        simd.add_tile(first, simd.load(scales, 0, g, 0), sums[0])
        simd.add_tile(second, simd.load(scales, 1, g, 0), sums[1])


@helper
def _multiply(x: Array, layer: Packed, pair: int, sums: Array) -> None:
    """sums = x @ pair + bias. Rows are shared out evenly, since a low tile leaves the core idle."""
    panels, scales = layer.panels[pair], layer.scales[pair]
    for part in range(2):
        for row in range(len(x)):
            simd.store(simd.load(layer.bias, pair, part, 0), sums, part, row, 0)
    if len(x) <= (FEW_ROWS if panels.itemsize == 1 else 1):  # wider weights stream better singly
        _products(len(x), x, panels, scales, layer.group_size, sums)
        return
    for part in range(2):
        top = 0
        for tiles_left in range(ceil_div(len(x), TILE_ROWS), 0, -1):
            rows = ceil_div(len(x) - top, tiles_left)
            _product(rows, x[top:], panels[part], scales[part], layer.group_size, sums[part, top:])
            top += rows


@helper
def _activate(value: Any, layer: Packed) -> Any:
    slope = simd.fma(value * value, simd.splat(layer.cubic_term), simd.splat(layer.linear_term))
    return value * sigmoid(value * slope)


@helper
def _write(sums: Array, layer: Packed, pair: int, residual: Array, y: Array) -> None:
    """A pair's columns of y."""
    width, parts = y.shape[1], 1 if layer.gated else 2
    for row in range(len(y)):
        for part in range(parts):
            value, column = simd.load(sums, part, row, 0), (pair * parts + part) * LANES
            if layer.linear_term:
                value = _activate(value, layer)
            if layer.gated:
                value = value * simd.load(sums, 1, row, 0)
            if column + LANES <= width:
                if len(residual):
                    value = value + simd.load(residual, row, column)
                simd.store(value, y, row, column)
            else:
                if len(residual):
                    value = value + simd.load_within(residual[row], column, width, simd.splat(0))
                simd.store_within(value, y[row], column, width)


@helper
def stage(
    thread: int, x: Array, layer: Packed, residual: Array, y: Array, room: Scratch, counters: Array
) -> None:
    """One thread's part of y = layer(x) + residual. A job is a band of rows times some pairs."""
    bands, pairs, threads = ceil_div(len(x), BAND), len(layer.panels), len(room.sums)
    # Small jobs even out the threads. But few rows wait on memory, which likes long runs.
    runs = layer.panels.size * layer.panels.itemsize // (threads * RUN)
    shares = min(pairs, threads * (9 if len(x) > TILE_ROWS else min(max(runs, 1), 9)))
    ready, done, sums = -1, 0, room.sums[thread]
    while True:
        job = team.claim(counters)
        if job >= bands * shares:
            break
        band, share = divmod(job, shares)
        top, bottom = len(x) * band // bands, len(x) * (band + 1) // bands
        inputs = room.inputs[thread, : bottom - top]
        if band != ready:
            for row in range(len(inputs)):
                normalize(x[top + row], layer.norm, layer.eps, inputs[row])
        for pair in range(pairs * share // shares, pairs * (share + 1) // shares):
            _multiply(inputs, layer, pair, sums)
            _write(sums, layer, pair, residual[top:bottom], y[top:bottom])
        ready, done = band, done + 1
    team.finish(counters, done, bands * shares)


_together = team.together(stage)


@kernel
def linear(x: Array, layer: Packed, residual: Array, y: Array, threads: int) -> None:
    """An empty `residual` is skipped."""
    room, counters = scratch(len(x), x.shape[1], threads), np.zeros(team.COUNTER_WORDS, np.intp)
    _together(threads, x, layer, residual, y, room, counters)


@kernel
def weight_rows(layer: Packed, ids: Array, out: Array) -> None:
    """out = weight[ids], read from the panels so that a tied embedding is stored once."""
    lanes = np.empty(LANES, np.float32)
    for row in range(len(ids)):
        pair, column = divmod(np.intp(ids[row]), 2 * LANES)
        panel, scales = layer.panels[pair, column // LANES], layer.scales[pair, column // LANES]
        for g in range(len(scales)):
            for k in range(g * layer.group_size, min((g + 1) * layer.group_size, len(panel))):
                simd.store(simd.load(panel, k, 0) * simd.load(scales, g, 0), lanes, 0)
                out[row, k] = lanes[column % LANES]
