"""Makes a copy in a few bits of a linear layer that is packed as int16 already.

It reads the layer's panels and writes the chunks of `layout.py` in one pass, with a vector of
sixteen outputs at a time. In each run of inputs, the levels span nearly from the least weight to
the greatest. It needs no checkpoint.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import integer, linear, simd
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.operations import CpuLinear
from nanoserve.backends.cpu.packing import weights_of_codes
from nanoserve.backends.cpu.products import DEPTH_BLOCK, MAX_PANELS, PanelWeights
from nanoserve.backends.cpu.rounding import Allocate
from nanoserve.backends.cpu.rows import Array, ceil_div
from nanoserve.backends.cpu.simd import FLOATS, INTS, LANES, Emitter, operation
from nanoserve.features.quantized.codes import MAX_BLOCK, RUN, Codes, planes
from nanoserve.features.quantized.cpu import layout
from nanoserve.features.quantized.cpu.product import ChunkedCodes
from nanoserve.features.quantized.cpu.vectors import VECTOR_BYTES

RUNS = MAX_BLOCK // RUN
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer


def copy_in_fewer_bits(layer: CpuLinear, bits: int, allocate: Allocate) -> CpuLinear:
    """`bits` is 4 or 6. The copy has the layer's bias and activation, but no adapter."""
    weights = layer.packed.weights
    form = Codes(
        words=torch.empty(0, 0, bits, dtype=torch.int32),
        block=MAX_BLOCK,
        scales=torch.empty(0, dtype=torch.bfloat16),
        offsets=torch.empty(0, dtype=torch.bfloat16),
        group=RUN,
        group_scales=torch.empty(0, dtype=torch.int8),
        group_offsets=torch.empty(0, dtype=torch.int8),
    )
    form_of = np.zeros((len(weights.panels), MAX_PANELS), np.intp)
    depth = layer.depth + -layer.depth % RUN
    chunked = layout.arrange([form], form_of, layer.depth, depth, allocate)
    _round_panels(weights, chunked)
    codes = layout.CpuCodes(chunked, int16_inputs=False)
    copied = weights_of_codes(codes, weights.bias, integers=True)
    packed = layer.packed._replace(weights=copied, addend=linear.NO_ADDEND)
    return CpuLinear(packed, codes, (layer.width, layer.depth), layer.threads)


@operation(types.void)
def _store_bytes(e: Emitter, value: Any, memory: Any, at: Any) -> None:
    narrow = e.builder.fptosi(value, ir.VectorType(ir.IntType(8), LANES))
    e.builder.store(narrow, e.address(e.kinds[1], memory, [at], narrow.type), align=1)


@operation(types.void)
def _store_words(e: Emitter, codes: Any, bits: Any, memory: Any, at: Any) -> None:
    """Pack a run's codes [input, 16], which are floats, as `codes.pack` does."""
    b = e.builder
    word_type = cgutils.intp_t
    source = e.address(e.kinds[0], codes, [word_type(0), word_type(0)], FLOATS)
    target = e.address(e.kinds[2], memory, [at], INTS)
    for total_bits in (4, 6):
        with b.if_then(b.icmp_signed("==", bits, bits.type(total_bits))):
            words = [INTS(0)] * total_bits
            for k in range(RUN):
                code = b.fptosi(b.load(b.gep(source, [word_type(k)]), align=4), INTS)
                for width, below in planes(total_bits):
                    word, shift = divmod(k // 4 * width, 8)
                    field = b.and_(b.lshr(code, INTS(below)), INTS(2**width - 1))
                    placed = b.shl(field, INTS(8 * (k % 4) + shift))
                    words[below + word] = b.or_(words[below + word], placed)
            for index, packed in enumerate(words):
                b.store(packed, b.gep(target, [word_type(index)]), align=1)


@helper
def _nearest(value: Any, low: float, high: float) -> Any:
    """The nearest integer in this range. A NaN gives the lowest."""
    zero = simd.splat(0)
    at_least = simd.maximum(value, simd.splat(low))
    within = zero - simd.maximum(zero - at_least, simd.splat(-high))
    return within + simd.splat(_ROUNDER) - simd.splat(_ROUNDER)


@helper
def _store_in_two_levels(values: Array, layer: ChunkedCodes, block_at: int, groups_at: int) -> None:
    """Store values [run, 16] as a bfloat16 times an int8 each, and set them to that product."""
    zero = simd.splat(0)
    peak = simd.splat(1e-30)
    for run in range(len(values)):
        value = simd.load(values, run, 0)
        peak = simd.maximum(simd.maximum(value, zero - value), peak)
    simd.store(peak / simd.splat(126), layer.memory.bfloats, block_at // 2)
    coarse = simd.load(layer.memory.bfloats, block_at // 2)
    for run in range(len(values)):
        fine = _nearest(simd.load(values, run, 0) / coarse, -127, 127)
        _store_bytes(fine, layer.memory.integers, groups_at + run * LANES)
        simd.store(fine * coarse, values, run, 0)


@helper
def _read_chunk(weights: PanelWeights, unit: int, panel: int, first: int, out: Array) -> None:
    """out[input, 16] = the weights, from the input `first` on. Those past the end are zeros."""
    strip, across = divmod(panel, WIDTH)
    scales = simd.load(weights.scales, unit, strip, first // (2 * DEPTH_BLOCK), across * LANES)
    pairs = weights.panels[unit, strip]
    for k in range(first, first + len(out)):
        value = simd.splat(0)
        if k < len(weights.balance):
            numbers = integer.load_numbers(pairs, ((k >> 1) * WIDTH + across) * LANES, k & 1)
            value = numbers * scales * simd.splat(weights.balance[k])
        simd.store(value, out, k - first, 0)


@helper
def _round_chunk(values: Array, layer: ChunkedCodes, chunk: int, ends: Array) -> None:
    """`ends` is room for [least weight or step, run, 16]."""
    form = layer.forms[0]
    runs = len(values) // RUN
    least = ends[0, :runs]
    steps = ends[1, :runs]
    top_code = (1 << form.bits) - 1
    zero = simd.splat(0)
    for run in range(runs):
        highest = simd.load(values, run * RUN, 0)
        negated_lowest = zero - highest
        for k in range(run * RUN, (run + 1) * RUN):
            highest = simd.maximum(simd.load(values, k, 0), highest)
            negated_lowest = simd.maximum(zero - simd.load(values, k, 0), negated_lowest)
        # Cutting 0.3 of a step off each end costs two weights less than it saves the others.
        step = (highest + negated_lowest) / simd.splat(top_code + 0.6)
        simd.store(step * simd.splat(0.3) - negated_lowest, least, run, 0)
        simd.store(step, steps, run, 0)
    _store_in_two_levels(least, layer, chunk + form.offsets, chunk + form.group_offsets)
    _store_in_two_levels(steps, layer, chunk + form.scales, chunk + form.group_scales)
    for run in range(runs):
        offset = simd.load(least, run, 0)
        inverse = simd.splat(1) / simd.load(steps, run, 0)
        for k in range(run * RUN, (run + 1) * RUN):
            code = _nearest((simd.load(values, k, 0) - offset) * inverse, 0, top_code)
            simd.store(code, values, k, 0)
        at = chunk + form.words + run * form.bits * VECTOR_BYTES
        _store_words(values[run * RUN :], form.bits, layer.memory.integers, at)


@kernel
def _round_panels(weights: PanelWeights, layer: ChunkedCodes) -> None:
    values = np.empty((MAX_BLOCK, LANES), np.float32)
    ends = np.empty((2, RUNS, LANES), np.float32)
    for unit in range(len(weights.panels)):
        for panel in range(MAX_PANELS):
            for index in range(ceil_div(layer.depth, MAX_BLOCK)):
                first = index * MAX_BLOCK
                chunk = values[: min(MAX_BLOCK, layer.depth - first)]
                _read_chunk(weights, unit, panel, first, chunk)
                _round_chunk(chunk, layer, layer.chunks[unit, index, panel], ends)
