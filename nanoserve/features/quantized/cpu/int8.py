"""The products of `quantization="int8"`, whose inputs keep 16 bits.

The weights lie in chunks like all others (see `layout.py`), with a float16 scale for each run. But
they are stored as signed levels, which widen with one instruction, so these loops need not unpack
them first. In integers, an output's levels lie in pairs; in floats, one by one.

In integers, an input row is rounded as a whole, as it is for unquantised weights. It holds its
pairs, then the index and the value of each outlier, and ends with their number and its scale.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nanoserve.backends.cpu import integer, outliers, products, simd
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.products import DEPTH_BLOCK, MAX_PANELS, OUTLIER_COUNT, SCALE
from nanoserve.backends.cpu.rows import Array, ceil_div, holds_pairs, padded
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS, Emitter, Tile, operation
from nanoserve.features.quantized.codes import MAX_BLOCK, RUN
from nanoserve.features.quantized.cpu import product, vectors
from nanoserve.features.quantized.cpu.product import ChunkedCodes
from nanoserve.features.quantized.cpu.vectors import VECTOR_BYTES

PAIRS = RUN // 2  # in one run
PAIR_BYTES = 2 * LANES  # the levels of one pair of inputs, in one panel
RUN_BYTES = RUN * LANES
SCALE_BYTES = 2 * LANES * MAX_BLOCK // RUN  # a chunk starts with its scales, and the levels follow
CHUNK_BYTES = SCALE_BYTES + MAX_BLOCK * LANES
BLOCK = 2 * DEPTH_BLOCK  # inputs whose weights stay in the L2 cache while all rows pass them
FEW_ROWS = max(TILE_ROWS // 4, 2)  # so few float sums leave the core waiting, if in one panel
FLOATS_AHEAD = 2 * CHUNK_BYTES  # how far the float loops prefetch


def to_levels(words: Array, integers: bool) -> Array:
    """From words of 8-bit codes to signed levels, with an element for each that is stored whole."""
    levels = words.view(np.int8) ^ np.int8(-128)
    return levels.view(np.int16) if integers else levels


@operation(lambda tile, *_: tile)
def _add_dots(e: Emitter, tile: Any, x: Any, column: Any, memory: Any, at: Any, offset: Any) -> Any:
    """tile[i, j] + the pair x[i, column] times the pairs of levels at the byte at[j] + offset."""
    b = e.builder
    operands = []
    for start in cgutils.unpack_tuple(b, at):
        stored = ir.VectorType(ir.IntType(8), PAIR_BYTES)
        levels = b.load(e.address(e.kinds[3], memory, [b.add(start, offset)], stored), align=1)
        operands.append(b.sext(levels, ir.VectorType(ir.IntType(16), PAIR_BYTES)))
    return integer.add_outer(e, tile, x, column, operands)


@helper
def _panel_bytes(inputs: int) -> int:
    """What so many inputs of one panel take, from the start of a chunk."""
    return ceil_div(inputs, MAX_BLOCK) * SCALE_BYTES + inputs * LANES


@helper
def _find_chunk(depth: int, unit: int, first: int, panel: int) -> tuple[int, int]:
    """The start and the size of the chunk whose inputs begin at `first`, in bytes.

    All panels have one form, so this is quicker than waiting for `ChunkedCodes.chunks` to arrive.
    """
    size = _panel_bytes(min(MAX_BLOCK, depth - first))
    start = MAX_PANELS * (unit * _panel_bytes(depth) + _panel_bytes(first))
    return start + panel * size, size


@helper
def _weights_of_input(layer: ChunkedCodes, unit: int, panel: int, index: int, lanes: Array) -> Any:
    """One input's sixteen weights in a panel. `lanes` is room for them."""
    together = 2 if holds_pairs(layer.like) else 1
    k = index % MAX_BLOCK
    chunk, _ = _find_chunk(layer.depth, unit, index - k, panel)
    at = chunk + SCALE_BYTES + (k - k % together) * LANES + k % together
    for lane in range(LANES):
        lanes[lane] = layer.memory.integers[at + lane * together]
    return simd.load(lanes, 0) * simd.load(layer.memory.halves, chunk // 2 + k // RUN * LANES)


@helper
def _round_input(layer: ChunkedCodes, row: Array, spare: Array) -> None:
    product.gather(layer, row, spare)
    inputs = spare[: layer.depth if len(layer.order) else layer.inputs]
    found = row[layer.depth // 2 :]
    room = padded(len(inputs)) // 4
    count, sizes = outliers.take_out(inputs, layer.ones, outliers.LIMIT, found, room)
    row[OUTLIER_COUNT] = count
    inputs = spare[: layer.depth]
    row[SCALE] = integer.round_row(inputs, layer.ones, sizes.length, integer.LENGTH, row)


@integer.tiled
@helper
def _integer_tile(
    zeros: Tile, x: Array, memory: Array, halves: Array, depth: int, unit: int, block: int,
    panel: int, fetch: int, pace: int, sums: Array,
) -> None:  # fmt: skip
    """One block of WIDTH panels. Meanwhile it prefetches from the byte `fetch` on, at this pace."""
    for first in range(block, min(block + BLOCK, depth), MAX_BLOCK):
        chunk, size = _find_chunk(depth, unit, first, panel)
        levels = integer.spaced(chunk + SCALE_BYTES, size, len(memory))
        for run in range(size // RUN_BYTES):
            tile = zeros
            for pair in range(run * PAIRS, (run + 1) * PAIRS):
                for line in range((WIDTH + 1) // 2):
                    simd.prefetch_far(memory, fetch + line * VECTOR_BYTES)
                fetch += pace
                tile = _add_dots(tile, x, first // 2 + pair, memory, levels, pair * PAIR_BYTES)
            scales = integer.spaced(chunk // 2 + run * LANES, size // 2, len(halves))
            integer.add_tile(tile, halves, scales, sums, True)


@helper
def _add_outliers(layer: ChunkedCodes, unit: int, row: Array, sums: Array, place: int) -> None:
    """Add the products of a row's outliers to sums[panel, place], in the units of those sums."""
    lanes = vectors.stack_array(layer.memory.floats)
    found = row[layer.depth // 2 :]
    for outlier in range(int(row[OUTLIER_COUNT])):
        value = simd.splat(found[2 * outlier + 1] / row[SCALE])
        for panel in range(MAX_PANELS):
            weights = _weights_of_input(layer, unit, panel, int(found[2 * outlier]), lanes)
            total = simd.fma(weights, value, simd.load(sums, panel, place, 0))
            simd.store(total, sums, panel, place, 0)


@helper
def _multiply_integers(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    # The sums arrive with the bias, which can be added only once they have their row's scale.
    bias = vectors.stack_array(layer.memory.floats)
    for panel in range(MAX_PANELS):
        simd.store(simd.load(sums, panel, 0, 0), bias, panel * LANES)
        for row in range(len(x)):
            simd.store(simd.splat(0), sums, panel, row, 0)

    memory = layer.memory
    tiles = ceil_div(len(x), integer.ROWS)
    # With several tiles, each fetches its share of the next block. One alone fetches less far.
    ahead = MAX_PANELS * _panel_bytes(BLOCK if tiles > 1 else MAX_BLOCK)
    for block in range(0, layer.depth, BLOCK):
        inputs = min(BLOCK, layer.depth - block)
        pairs = inputs // 2
        pace = ceil_div(WIDTH * _panel_bytes(inputs), pairs * tiles)
        start, _ = _find_chunk(layer.depth, unit, block, 0)
        fetch = start + ahead
        for panel in range(0, MAX_PANELS, WIDTH):
            top = 0
            for tiles_left in range(tiles, 0, -1):
                rows = ceil_div(len(x) - top, tiles_left)
                _integer_tile(
                    rows, x[top:], memory.integers, memory.halves, layer.depth, unit, block, panel,
                    fetch, pace, sums[panel:, top:],
                )  # fmt: skip
                top += rows
                fetch += pairs * pace

    for row in range(len(x)):
        if x[row, OUTLIER_COUNT]:
            _add_outliers(layer, unit, x[row], sums, row)
        scale = simd.splat(x[row, SCALE])
        for panel in range(MAX_PANELS):
            total = simd.fma(simd.load(sums, panel, row, 0), scale, simd.load(bias, panel * LANES))
            simd.store(total, sums, panel, row, 0)


@simd.tiled(TILE_ROWS)
@helper
def _one_panel(
    zeros: Tile, x: Array, first: int, memory: Array, halves: Array, chunk: int, size: int,
    sums: Array,
) -> None:  # fmt: skip
    """One chunk of `size` bytes, whose inputs start at x[:, first]."""
    at = chunk + SCALE_BYTES
    product.prefetch(memory, chunk + FLOATS_AHEAD, SCALE_BYTES)
    for run in range(size // RUN_BYTES):
        tile = zeros
        for k in range(first + run * RUN, first + (run + 1) * RUN):
            simd.prefetch_far(memory, at + FLOATS_AHEAD)
            tile = simd.add_outer(tile, x, k, simd.load(memory, at))
            at += LANES
        simd.add_tile(tile, simd.load(halves, chunk // 2 + run * LANES), sums)


@simd.tiled(FEW_ROWS)
@helper
def _two_panels(
    zeros: Tile, x: Array, first: int, memory: Array, halves: Array, chunk: int, size: int,
    sums: Array,
) -> None:  # fmt: skip
    """The same sums as `_one_panel` gives for a chunk and for the next one."""
    at = chunk + SCALE_BYTES
    product.prefetch(memory, chunk + FLOATS_AHEAD, SCALE_BYTES)
    product.prefetch(memory, chunk + size + FLOATS_AHEAD, SCALE_BYTES)
    for run in range(size // RUN_BYTES):
        left = zeros
        right = zeros
        for k in range(first + run * RUN, first + (run + 1) * RUN):
            simd.prefetch_far(memory, at + FLOATS_AHEAD)
            simd.prefetch_far(memory, at + size + FLOATS_AHEAD)
            left = simd.add_outer(left, x, k, simd.load(memory, at))
            right = simd.add_outer(right, x, k, simd.load(memory, at + size))
            at += LANES
        simd.add_tile(left, simd.load(halves, chunk // 2 + run * LANES), sums[0])
        simd.add_tile(right, simd.load(halves, (chunk + size) // 2 + run * LANES), sums[1])


@helper
def _multiply_floats(layer: ChunkedCodes, unit: int, x: Array, sums: Array) -> None:
    memory = layer.memory.integers
    halves = layer.memory.halves
    for first in range(0, layer.depth, MAX_BLOCK):
        for panel in range(0, MAX_PANELS, 2 if len(x) <= FEW_ROWS else 1):
            chunk, size = _find_chunk(layer.depth, unit, first, panel)
            if len(x) <= FEW_ROWS:
                _two_panels(len(x), x, first, memory, halves, chunk, size, sums[panel:])
                continue
            top = 0
            for tiles_left in range(ceil_div(len(x), TILE_ROWS), 0, -1):
                rows = ceil_div(len(x) - top, tiles_left)
                _one_panel(rows, x[top:], first, memory, halves, chunk, size, sums[panel, top:])
                top += rows


_bind_rounding = products.bind_prepare(_round_input)
_bind_integer_product = products.bind_multiply(_multiply_integers)
_bind_float_product = products.bind_multiply(_multiply_floats)


@kernel
def bind_integers(layer: ChunkedCodes, record: Array) -> tuple[int, int]:
    return _bind_rounding(layer, record), _bind_integer_product(layer, record)


@kernel
def bind_floats(layer: ChunkedCodes, record: Array) -> tuple[int, int]:
    return product.bind_gather(layer, record), _bind_float_product(layer, record)


@kernel
def read_rows(layer: ChunkedCodes, ids: Array, out: Array) -> None:
    """out = weight[ids]."""
    lanes = np.empty(LANES, np.float32)
    for row in range(len(ids)):
        unit, column = divmod(int(ids[row]), MAX_PANELS * LANES)
        for k in range(layer.depth):
            place = np.intp(layer.order[k]) if len(layer.order) else k
            if place < layer.inputs:
                simd.store(_weights_of_input(layer, unit, column // LANES, k, lanes), lanes, 0)
                out[row, place] = lanes[column % LANES]
