"""Multiplies some input rows by one unit of quantised weights, for `backends/cpu/linear.py`.

A slice of the unit is unpacked into the L1 cache, and then all rows pass over it. Only unpacking
knows the weights' form, so one product serves them all. In integers, each group's sum is exact, and
the groups are added in order: an output's bits depend on its own row alone.
"""

from typing import Any, NamedTuple

import numpy as np

from nanoserve.backends.cpu import integer, outliers, products, simd
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, inlined, kernel
from nanoserve.backends.cpu.products import MAX_PANELS
from nanoserve.backends.cpu.rows import Array, ceil_div
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS, Tile
from nanoserve.features.quantized.codes import MAX_BLOCK, RUN
from nanoserve.features.quantized.cpu import vectors
from nanoserve.features.quantized.cpu.vectors import FOOTER, STEPS, VECTOR_BYTES

HALF, BFLOAT, FLOAT = range(3)  # the types of scales and offsets
ABSENT = -1
_FACTORS = 2 * MAX_PANELS * LANES  # floats that one group takes in an array of factors
STREAM_ROWS = 4  # that can share one unpacking in registers
# An outlier costs only its own group of inputs their precision, and its weights are slow to
# unpack. So the limit is higher than for 16-bit weights, and real rows seldom pass it.
OUTLIER_LIMIT = 250
# How one panel's chunk of MAX_BLOCK inputs is stored. Places count bytes from the chunk's start.
FORM = np.dtype(
    [
        *(
            (name, np.intp)
            for name in ("scales", "group_scales", "offsets", "group_offsets", "words")
        ),
        *((name, np.intp) for name in ("float_type", "block_log", "group_log", "kind", "bits")),
        ("is_two_level", np.intp),  # a chunk is one block, whose groups have factors of their own
        ("shift", np.intp),  # is added to each level as it is unpacked
        ("bias", np.intp),  # this many times its scale is added to each offset
    ]
)


class TypedViews(NamedTuple):
    """The same bytes, under each type that `simd.load` reads."""

    integers: Array
    halves: Array
    bfloats: Array
    floats: Array


class ChunkedCodes(NamedTuple):
    """A layer as `layout.py` has arranged it. The kernels get it as their record."""

    memory: TypedViews
    chunks: Array  # [unit, chunk of inputs, panel]: where each starts, in bytes
    form_of: Array  # [unit, panel]
    forms: Array
    float_forms: Array  # the same, for unpacking to floats
    ones: Array  # [depth]
    tables: Array  # [form, 64]
    order: Array  # as `QuantizedMatrix` has it, or empty
    inputs: int
    depth: int
    like: Array  # its type is that of unpacked levels, which chooses the arithmetic
    group: int  # inputs that share one sum of integers
    centre: int
    stream_rows: int  # STREAM_ROWS if all its forms are among `vectors.COMMON_FORMS`, or else 1
    run_bytes: int  # of one run of inputs in a whole unit, on average


@helper
def _floats_at(memory: TypedViews, float_type: int, at: int, index: int) -> Any:
    if float_type == HALF:
        return simd.load(memory.halves, (at >> 1) + index * LANES)
    if float_type == BFLOAT:
        return simd.load(memory.bfloats, (at >> 1) + index * LANES)
    return simd.load(memory.floats, (at >> 2) + index * LANES)


@helper
def _read_factors(
    memory: TypedViews, form: Any, chunk: int, first: int, count: int, group: int, out: Array
) -> None:
    """out[group, 0, scale or offset], for some of the inputs of a panel's chunk."""
    scales = form.scales
    group_scales = form.group_scales
    offsets = form.offsets
    group_offsets = form.group_offsets
    float_type = form.float_type
    block_log = form.block_log
    group_log = form.group_log
    bias = simd.splat(form.bias)
    block = -1
    at = 0
    k = first
    block_scale = simd.splat(0)
    block_offset = simd.splat(0)
    while k < first + count:
        if k >> block_log != block:
            block = k >> block_log
            block_scale = _floats_at(memory, float_type, chunk + scales, block)
            if offsets != ABSENT:
                block_offset = _floats_at(memory, float_type, chunk + offsets, block)
        scale = block_scale
        offset = block_offset
        in_group = chunk + (k >> group_log) * LANES
        if group_scales != ABSENT:
            scale = scale * simd.load(memory.integers, in_group + group_scales)
        if group_offsets != ABSENT:
            offset = offset * simd.load(memory.integers, in_group + group_offsets)
        simd.store(scale, out, at)
        simd.store(simd.fma(scale, bias, offset), out, at + LANES)
        at += _FACTORS
        k += group


@inlined
def _read_two_level_factors(
    memory: TypedViews, form: Any, chunk: int, groups: int, out: Array
) -> None:
    """`_read_factors` from a chunk's start, if its form is two-level with the inputs' groups."""
    bias = simd.splat(form.bias)
    block_scale = _floats_at(memory, form.float_type, chunk + form.scales, 0)
    scales_at = chunk + form.group_scales
    if form.offsets == ABSENT:
        for g in range(groups):
            scale = block_scale * simd.load(memory.integers, scales_at + g * LANES)
            simd.store(scale, out, g * _FACTORS)
            simd.store(simd.fma(scale, bias, simd.splat(0)), out, g * _FACTORS + LANES)
        return
    block_offset = _floats_at(memory, form.float_type, chunk + form.offsets, 0)
    offsets_at = chunk + form.group_offsets
    for g in range(groups):
        scale = block_scale * simd.load(memory.integers, scales_at + g * LANES)
        offset = block_offset * simd.load(memory.integers, offsets_at + g * LANES)
        simd.store(scale, out, g * _FACTORS)
        simd.store(simd.fma(scale, bias, offset), out, g * _FACTORS + LANES)


@helper
def _unpack(
    layer: ChunkedCodes, forms: Array, unit: int, panel: int, first: int, count: int, levels: Array,
    factors: Array,
) -> None:  # fmt: skip
    """levels[step, panel] and factors[group, panel, scale or offset], for some of the inputs."""
    number = layer.form_of[unit, panel]
    k = first & MAX_BLOCK - 1
    form = forms[number]
    chunk = layer.chunks[unit, first // MAX_BLOCK, panel]
    _read_factors(layer.memory, form, chunk, k, count, layer.group, factors[2 * panel * LANES :])
    words = (chunk + form.words) // VECTOR_BYTES + k // RUN * form.bits
    vectors.unpack(
        layer.memory.integers, words, count // RUN, form.kind, layer.tables[number],
        form.shift, levels, panel,
    )  # fmt: skip


@helper
def _float_weight(layer: ChunkedCodes, panel: int, k: int, levels: Array, factors: Array) -> Any:
    """The weights of input k, among those that were unpacked as floats."""
    at = (k // layer.group * MAX_PANELS + panel) * 2 * LANES
    level = simd.load(levels, (k * MAX_PANELS + panel) * LANES)
    return simd.fma(level, simd.load(factors, at), simd.load(factors, at + LANES))


@helper
def _unpack_floats(
    layer: ChunkedCodes,
    unit: int,
    panel: int,
    first: int,
    count: int,
    weights: Array,
    factors: Array,
) -> None:
    _unpack(layer, layer.float_forms, unit, panel, first, count, weights, factors)
    for k in range(count):
        weight = _float_weight(layer, panel, k, weights, factors)
        simd.store(weight, weights, (k * MAX_PANELS + panel) * LANES)


@helper
def prefetch(memory: Array, start: int, size: int) -> None:
    for at in range(start, start + size, VECTOR_BYTES):
        simd.prefetch_far(memory, at)


@integer.tiled
@helper
def _integer_tiles(
    tile: Tile, x: Array, column: int, levels: Array, factors: Array, groups: int, group: int,
    memory: Array, fetch: int, pace: int, sums: Array,
) -> None:  # fmt: skip
    """All rows of x, in tiles of one height. See `vectors.add_groups`."""
    for top in range(0, len(x), len(tile) // WIDTH):
        vectors.add_groups(
            tile, x[top:], column, levels, factors, groups, group, memory, fetch, pace,
            sums[:, top:],
        )  # fmt: skip
        fetch += groups * pace


@simd.tiled(STREAM_ROWS)
@inlined
def _stream_rows(
    tile: Tile, x: Array, column: int, like: Array, factors: Array, group: int, memory: Array,
    first: int, runs: int, kind: int, table: Array, shift: int, sums: Array,
) -> None:  # fmt: skip
    vectors.add_runs(
        tile, x, column, like, factors, group, memory, first, runs, kind, table, shift, sums
    )


@inlined
def _stream(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    """For so few rows that unpacking in registers is quicker than keeping the levels."""
    factors = vectors.stack_array(layer.memory.floats)
    memory = layer.memory
    words = layer.group // (4 if layer.like.itemsize == 1 else 2) + FOOTER
    chunk_words = MAX_BLOCK // layer.group * words
    height = ceil_div(len(x), ceil_div(len(x), layer.stream_rows))
    # As far as `add_runs` prefetches, or the two would leave gaps between them.
    ahead = vectors.ONE_ROW_AHEAD if height == 1 else vectors.STREAM_AHEAD
    for index in range(layer.chunks.shape[1]):
        count = min(MAX_BLOCK, layer.depth - index * MAX_BLOCK)
        column = index * chunk_words
        for panel in range(MAX_PANELS):
            number = layer.form_of[unit, panel]
            chunk = layer.chunks[unit, index, panel]
            form = layer.forms[number]
            prefetch(memory.integers, chunk + ahead * VECTOR_BYTES, form.words)
            if form.is_two_level and 1 << form.group_log == layer.group:
                _read_two_level_factors(memory, form, chunk, count >> form.group_log, factors)
            else:
                _read_factors(memory, form, chunk, 0, count, layer.group, factors)
            top = 0
            while top < len(x):
                _stream_rows(
                    min(height, len(x) - top), x[top:], column, layer.like, factors, layer.group,
                    memory.integers, (chunk + form.words) // VECTOR_BYTES, count // RUN, form.kind,
                    layer.tables[number], form.shift, sums[panel:, top:],
                )  # fmt: skip
                top += height


@inlined
def _multiply_integers(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    if len(x) <= 2 * layer.stream_rows:
        _stream(layer, unit, x, sums)
    else:
        _multiply_tiles(layer, unit, x, sums)
    for row in range(len(x)):
        if x[row, layer.depth - 1]:
            _add_outliers(layer, unit, x[row], sums, row)


@helper
def _outliers_start(layer: ChunkedCodes) -> int:
    """A rounded row's last quarter has its outliers' indices and values, and then their count."""
    return layer.depth - layer.depth // 4


@helper
def _add_outliers(layer: ChunkedCodes, unit: int, row: Array, sums: Array, place: int) -> None:
    """Add the products of a row's outliers to sums[panel, place], in floats."""
    weights = vectors.stack_array(layer.memory.floats)
    factors = vectors.stack_array(layer.memory.floats)
    found = row[_outliers_start(layer) : layer.depth]
    for outlier in range(int(found[-1])):
        run, k = divmod(int(found[2 * outlier]), RUN)
        value = simd.splat(found[2 * outlier + 1])
        for panel in range(MAX_PANELS):
            _unpack(layer, layer.float_forms, unit, panel, run * RUN, RUN, weights, factors)
            weight = _float_weight(layer, panel, k, weights, factors)
            total = simd.fma(weight, value, simd.load(sums, panel, place, 0))
            simd.store(total, sums, panel, place, 0)


@helper
def _multiply_tiles(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    levels = vectors.stack_array(layer.like)
    factors = vectors.stack_array(layer.memory.floats)
    per_step = 4 if levels.itemsize == 1 else 2
    tiles = ceil_div(len(x), integer.ROWS)
    least_height, num_taller = divmod(len(x), tiles)  # the taller tiles have one more row
    heights_and_counts = (least_height + 1, num_taller), (least_height, tiles - num_taller)
    steps = layer.group // per_step
    column = 0
    # While the rows pass over one slice, the tiles share the fetching of the next chunk.
    ahead = layer.chunks[unit, 0, 0] + MAX_BLOCK // RUN * layer.run_bytes
    pace = ceil_div(layer.run_bytes * layer.group * WIDTH, RUN * tiles * MAX_PANELS)
    for first in range(0, layer.depth, STEPS * per_step):
        count = min(STEPS * per_step, layer.depth - first)
        for panel in range(MAX_PANELS):
            _unpack(layer, layer.forms, unit, panel, first, count, levels, factors)
        groups = count // layer.group
        fetch = ahead + first // RUN * layer.run_bytes
        for panel in range(0, MAX_PANELS, WIDTH):
            its_levels = levels[panel * VECTOR_BYTES // levels.itemsize :]
            its_factors = factors[2 * panel * LANES :]
            top = 0
            for height, number in heights_and_counts:
                _integer_tiles(
                    height, x[top : top + height * number], column, its_levels, its_factors,
                    groups, layer.group, layer.memory.integers, fetch, pace, sums[panel:, top:],
                )  # fmt: skip
                top += height * number
                fetch += number * groups * pace
        column += groups * (steps + FOOTER)


@simd.tiled(TILE_ROWS)
@helper
def _float_tile(tile: Tile, x: Array, first: int, count: int, weights: Array, sums: Array) -> None:
    for k in range(count):
        tile = simd.add_outer(tile, x, first + k, simd.load(weights, k * MAX_PANELS * LANES))
    simd.add_tile(tile, simd.splat(1), sums)


@helper
def _multiply_floats(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    weights = vectors.stack_array(layer.like)
    factors = vectors.stack_array(layer.like)
    ahead = layer.chunks[unit, 0, 0] + MAX_BLOCK // RUN * layer.run_bytes
    share = STEPS // RUN * layer.run_bytes // MAX_PANELS
    for first in range(0, layer.depth, STEPS):
        count = min(STEPS, layer.depth - first)
        for panel in range(MAX_PANELS):
            prefetch(layer.memory.integers, ahead, share)
            _unpack_floats(layer, unit, panel, first, count, weights, factors)
            ahead += share
            top = 0
            for tiles_left in range(ceil_div(len(x), TILE_ROWS), 0, -1):
                rows = ceil_div(len(x) - top, tiles_left)
                _float_tile(
                    rows, x[top:], first, count, weights[panel * LANES :], sums[panel, top:]
                )
                top += rows


@helper
def gather(layer: ChunkedCodes, row: Array, out: Array) -> None:
    """The inputs in the order of the stored columns, with zeros for idle ones."""
    for i in range(len(layer.order)):
        out[i] = row[layer.order[i]] if layer.order[i] < layer.inputs else 0
    for i in range(0, 0 if len(layer.order) else layer.depth, LANES):
        simd.store(simd.load_within(row, i, layer.inputs, simd.splat(0)), out, i)


@helper
def _prepare_floats(layer: ChunkedCodes, row: Array, spare: Array) -> None:
    gather(layer, row, spare)
    for i in range(0, layer.depth, LANES):
        simd.store(simd.load(spare, i), row, i)


@helper
def _prepare_integers(layer: ChunkedCodes, row: Array, spare: Array) -> None:
    """Each group is scaled so that its largest input becomes the largest integer."""
    gather(layer, row, spare)
    as_bytes = layer.like.itemsize == 1
    words = 4 if as_bytes else 8  # that sixteen inputs fill
    largest = np.float32(127.4 if as_bytes else 32767)
    found = row[_outliers_start(layer) : layer.depth]
    room = (len(found) - 1) // 2
    found[-1], _ = outliers.take_out(spare[: layer.depth], layer.ones, OUTLIER_LIMIT, found, room)
    column = 0
    zero = simd.splat(0)
    for first in range(0, layer.depth, layer.group):
        peak = zero
        rounded = zero
        for i in range(first, first + layer.group, LANES):
            peak = simd.maximum(simd.maximum(simd.load(spare, i), zero - simd.load(spare, i)), peak)
        inverse = largest / (simd.lane_max(peak) + np.float32(1e-30))
        for i in range(first, first + layer.group, LANES):
            scaled = simd.load(spare, i) * simd.splat(inverse)
            rounded = rounded + vectors.round_into(scaled, layer.like, row, column)
            column += words
        vectors.store_footer(rounded, np.float32(1) / inverse, layer.centre, row, column)
        column += FOOTER


_bind_rounding = products.bind_prepare(_prepare_integers)
_bind_integer_product = products.bind_multiply(_multiply_integers)
bind_gather = products.bind_prepare(_prepare_floats)
_bind_float_product = products.bind_multiply(_multiply_floats)


@kernel
def bind_integers(layer: ChunkedCodes, record: Array) -> tuple[int, int]:
    return _bind_rounding(layer, record), _bind_integer_product(layer, record)


@kernel
def bind_floats(layer: ChunkedCodes, record: Array) -> tuple[int, int]:
    return bind_gather(layer, record), _bind_float_product(layer, record)


@kernel
def read_rows(layer: ChunkedCodes, ids: Array, out: Array) -> None:
    """out = weight[ids]. The layer must be set up for floats."""
    weights = vectors.stack_array(layer.like)
    factors = vectors.stack_array(layer.like)
    for row in range(len(ids)):
        unit, column = divmod(int(ids[row]), MAX_PANELS * LANES)
        for first in range(0, layer.depth, STEPS):
            count = min(STEPS, layer.depth - first)
            _unpack_floats(layer, unit, column // LANES, first, count, weights, factors)
            for k in range(first, first + count):
                place = np.intp(layer.order[k]) if len(layer.order) else k
                if place < layer.inputs:
                    out[row, place] = weights[(k - first) * MAX_PANELS * LANES + column]
