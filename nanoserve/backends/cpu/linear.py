"""Linear layers, with the norm before them and the bias, gate or residual after them fused in.

Weights are packed in panels of 16 outputs, so that a product reads them once, in address order. A
*unit* is a few panels that are multiplied in one pass. In a gated layer, the gate's panels
alternate with the value's. `products.py` multiplies, in float32 or in integers. Either way, an
output's bits never depend on the other rows of the batch, or on the threads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nanoserve.backends.cpu import callbacks, products, simd, team
from nanoserve.backends.cpu.jit import allocating, helper, kernel
from nanoserve.backends.cpu.products import MAX_PANELS, PanelWeights
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, normalize, sigmoid
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS

BAND = 96  # rows that share one pass over the weights; their inputs stay in the L2 cache
SMALLEST_JOB = 1 << 19  # weights. Memory is faster if it is read in long stretches
# With these factors of x, x**3 and so on, x * sigmoid(their sum) is within 4e-6 of the exact GELU.
GELU_TERMS = (1.59565507, 0.0729400251, -2.51040286e-4, -6.091821e-5, 2.22435329e-6)


bind_read, _call_read = callbacks.callback(types.intp, types.float32[::1])
bind_write, _call_write = callbacks.callback(types.intp, types.intp[::1], types.float32[:, :, ::1])


class LoraKernel(NamedTuple):
    """The addresses of two callbacks that compute each token's LoRA update, or zeros for none.

    The update is added to the product before any activation.
    """

    read: int  # f(record, token, input) is called with each row after its norm
    write: int  # f(record, unit, tokens, out) then sets a unit's out[panel, row]
    record: Array


NO_ADDEND = LoraKernel(0, 0, np.empty(0, np.uint8))


class Packed(NamedTuple):
    """A linear layer, with all that is fused into it, in the form that kernels read."""

    weights: PanelWeights
    gated: bool
    norm: Array  # as `normalize` takes it, or empty
    eps: float
    keeps_norm: bool  # whether the normed input replaces the input, as an encoder's residual
    linear_term: float  # with `cubic_term`, the activation (see `SIGMOID_FORMS`); or zero
    cubic_term: float
    is_exact_gelu: bool  # then `GELU_TERMS` continue the series
    limit: float  # see `SWIGLU_LIMITS`; or zero
    addend: LoraKernel


class Scratch(NamedTuple):
    inputs: Array  # [row, input], and then a vector of room for the row's scale
    sums: Array  # [thread, panel, row, 16]. A LoRA update's panels come after the product's
    line: Array  # [thread, input], spare
    tokens: Array  # [row]: the row's index in the step's batch, which LoRA needs


@allocating
def scratch(rows: int, depth: int, threads: int) -> Scratch:
    # Rows that lay a power of two apart would compete for the same few lines of the L1 cache.
    width = ((ceil_div(depth, LANES) + 1) | 1) * LANES
    sums = matrix(threads * 2 * MAX_PANELS, (BAND + 5) * LANES)
    by_panel = sums.reshape(threads, 2 * MAX_PANELS, BAND + 5, LANES)
    tokens = np.empty(rows, np.intp)
    for row in range(rows):  # `np.arange` is slow to compile
        tokens[row] = row
    return Scratch(matrix(rows, width), by_panel, matrix(threads, width), tokens)


@helper
def _activate(value: Any, layer: Packed) -> Any:
    square = value * value
    higher = simd.splat(layer.cubic_term)
    if layer.is_exact_gelu:
        highest = simd.fma(square, simd.splat(GELU_TERMS[4]), simd.splat(GELU_TERMS[3]))
        higher = simd.fma(square, simd.fma(square, highest, simd.splat(GELU_TERMS[2])), higher)
    slope = simd.fma(square, higher, simd.splat(layer.linear_term))
    return value * sigmoid(value * slope)


@helper
def _at_most(limit: float, value: Any) -> Any:
    """min(value, limit) in each lane, computed so that a NaN stays a NaN."""
    return simd.splat(0) - simd.maximum(simd.splat(-limit), simd.splat(0) - value)


@helper
def _result(sums: Array, layer: Packed, unit: int, panel: int, x: Array, row: int) -> Any:
    value = products.result(sums, layer.weights, unit, panel, x, row)
    if layer.addend.write:
        value = value + simd.load(sums, MAX_PANELS + panel, row, 0)
    return value


@helper
def _write(sums: Array, layer: Packed, unit: int, x: Array, residual: Array, y: Array) -> None:
    """Apply the activation, gate and residual to a unit's sums, and write its columns of y."""
    weights = layer.weights
    width = y.shape[1]
    step = 2 if layer.gated else 1
    panels = weights.bias.shape[1]
    for row in range(len(y)):
        column = unit * panels * LANES // step
        for panel in range(0, panels, step):
            value = _result(sums, layer, unit, panel, x, row)
            if layer.linear_term:
                if layer.limit:
                    value = _at_most(layer.limit, value)
                value = _activate(value, layer)
            if layer.gated:
                other = _result(sums, layer, unit, panel + 1, x, row)
                if layer.limit:
                    other = simd.maximum(simd.splat(-layer.limit), _at_most(layer.limit, other))
                    other = other + simd.splat(1)
                value = value * other
            if len(residual):
                value = value + simd.load_within(residual[row], column, width, simd.splat(0))
            simd.store_within(value, y[row], column, width)
            column += LANES


@helper
def stage(
    thread: int, x: Array, layer: Packed, residual: Array, y: Array, room: Scratch, counters: Array
) -> None:
    """One thread's part of y = layer(x) + residual. It takes two sets of counters."""
    weights = layer.weights
    bands = ceil_div(len(x), BAND)
    threads = len(room.sums)
    units = len(weights.panels)
    addend = layer.addend
    done = 0
    while True:  # first, each row is normed and rounded once
        top = team.claim(counters[0]) * 4
        if top >= len(x):
            break
        for row in range(top, min(top + 4, len(x))):
            normalize(x[row], layer.norm, layer.eps, room.inputs[row])
            if layer.keeps_norm:
                normalize(room.inputs[row, : x.shape[1]], layer.norm[:0], layer.eps, x[row])
            if addend.read:
                _call_read(addend.read, addend.record, room.tokens[row], room.inputs[row])
            products.prepare(weights, room.inputs[row], room.line[thread])
            done += 1
    team.finish(counters[0], done, len(x))

    # A job is a band of rows times a run of units. With enough rows, two jobs may each take half
    # the rows of a unit, so that all threads get the same work.
    slices = 2 if len(x) >= 2 * TILE_ROWS else 1
    size = units * MAX_PANELS * LANES * x.shape[1]
    shares = team.tapering_jobs(min(units, size // SMALLEST_JOB), threads)
    done = 0
    sums = room.sums[thread]
    while True:
        job = team.claim(counters[1])
        if job >= bands * shares:
            break
        band, share = divmod(job, shares)
        first = team.tapering_start(share, shares, threads, units * slices)
        end = team.tapering_start(share + 1, shares, threads, units * slices)
        end_unit = ceil_div(end, slices) if first < end else 0  # a narrow layer has empty jobs
        for unit in range(first // slices, end_unit):
            top = len(x) * (band * slices + max(first - unit * slices, 0)) // (bands * slices)
            bottom = len(x) * (band * slices + min(end - unit * slices, slices)) // (bands * slices)
            inputs = room.inputs[top:bottom]
            products.multiply(weights, unit, inputs, sums[:MAX_PANELS])
            if addend.write:
                tokens = room.tokens[top:bottom]
                _call_write(addend.write, addend.record, unit, tokens, sums[MAX_PANELS:])
            _write(sums, layer, unit, inputs, residual[top:bottom], y[top:bottom])
        done += 1
    team.finish(counters[1], done, bands * shares)


_together = team.together(stage)


@kernel
def linear(x: Array, layer: Packed, residual: Array, y: Array, threads: int) -> None:
    """y = layer(x) + residual. An empty `residual` is skipped."""
    counters = np.zeros((2, team.COUNTER_WORDS), np.intp)
    room = scratch(len(x), max(x.shape[1], layer.weights.quantized.depth), threads)
    _together(threads, x, layer, residual, y, room, counters)


@kernel
def weight_rows(weights: PanelWeights, ids: Array, out: Array) -> None:
    """out = weight[ids], read from the panels so that a tied embedding is stored once."""
    lanes = np.empty((1, 1, LANES), np.float32)
    for row in range(len(ids)):
        products.read_row(weights.panels, weights, np.intp(ids[row]), lanes, out[row])
