"""The products of `quantization="int8"`, whose inputs keep 16 bits.

The weights lie in chunks like all others (see `layout.py`), as 8-bit codes with a float16 scale for
each run. Such codes widen with one instruction, so these loops need not unpack them first.

In integers, an input row is rounded as a whole, as it is for unquantised weights. A rounded row is
a series of runs. Each has sixteen pairs of int16, and then the value that its sums start from. The
index and the value of each outlier come next, and the row ends with their number and its scale.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import integer, outliers, products, simd
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.products import DEPTH_BLOCK, MAX_PANELS, OUTLIER_COUNT, SCALE
from nanoserve.backends.cpu.rows import Array, ceil_div, padded
from nanoserve.backends.cpu.simd import (
    FLOATS,
    I32,
    INTS,
    LANES,
    TILE_ROWS,
    Emitter,
    Tile,
    operation,
)
from nanoserve.features.quantized.codes import MAX_BLOCK, RUN
from nanoserve.features.quantized.cpu import product, vectors
from nanoserve.features.quantized.cpu.product import ChunkedCodes
from nanoserve.features.quantized.cpu.vectors import VECTOR_BYTES

ZERO = 128  # the code whose level is zero
PAIRS = RUN // 2  # in one run of a rounded row
RUNS = MAX_BLOCK // RUN  # in a full chunk
RUN_WORDS = RUN // 4  # vectors of codes in one run of a panel
RUN_BYTES = RUN_WORDS * VECTOR_BYTES
SCALE_BYTES = 2 * LANES * RUNS  # a chunk starts with its scales, and the codes follow
CHUNK_BYTES = SCALE_BYTES + RUNS * RUN_BYTES
BLOCK = 2 * DEPTH_BLOCK  # inputs whose weights stay in the L2 cache while all rows pass them
FEW_ROWS = max(TILE_ROWS // 4, 2)  # so few float sums leave the core waiting, if in one panel
FLOATS_AHEAD = 2 * CHUNK_BYTES  # how far the float loops prefetch

_WORD = cgutils.intp_t
_SHORTS = ir.VectorType(ir.IntType(16), RUN)


def row_size(depth: int) -> int:
    """The floats that a rounded row needs. Up to a quarter of its inputs may be outliers."""
    return depth // RUN * (PAIRS + 1) + depth // 2


@operation(types.void)
def _store_run(e: Emitter, rounded: Any, first: Any, row: Any, column: Any) -> None:
    """Copy a run's pairs from rounded[first] to row[column], and add the start of its sums.

    Of each four inputs, 0 and 2 become the first pair, as `_add_dots` takes the codes apart. The
    codes are multiplied in place of their levels, and the start takes the excess away again.
    """
    b = e.builder
    inputs = b.load(e.address(e.kinds[0], rounded, [first], _SHORTS), align=4)
    order = [quad + i for quad in range(0, RUN, 4) for i in (0, 2, 1, 3)]
    pairs = b.shuffle_vector(inputs, inputs, ir.VectorType(I32, RUN)(order))
    b.store(pairs, e.address(e.kinds[2], row, [column], _SHORTS), align=4)
    total = e.fold(integer.dot(e, INTS(0), I32(0x10001), inputs), b.add)
    start = e.address(e.kinds[2], row, [b.add(column, _WORD(PAIRS))], I32)
    b.store(b.mul(total, I32(-ZERO)), start)


@operation(lambda tile, *_: tile)
def _add_dots(e: Emitter, tile: Any, x: Any, column: Any, memory: Any, at: Any, offset: Any) -> Any:
    """tile[i, j] + four inputs from x[i, column] on, times the codes at the byte at[j] + offset."""
    b = e.builder
    for pair in range(2):
        operands = []
        for start in cgutils.unpack_tuple(b, at):
            address = e.address(e.kinds[3], memory, [b.add(start, offset)], _SHORTS)
            codes = b.load(address, align=1)
            operands.append(b.lshr(codes, _SHORTS(8)) if pair else b.and_(codes, _SHORTS(255)))
        tile = integer.add_outer(e, tile, x, b.add(column, _WORD(pair)), operands)
    return tile


@operation(simd.VECTOR)
def _load_levels(e: Emitter, memory: Any, at: Any, byte: Any) -> Any:
    """The levels of one of the four inputs whose codes are in the vector at memory[at]."""
    b = e.builder
    words = b.load(e.address(e.kinds[0], memory, [at], INTS), align=1)
    shift = e.splat(b.mul(b.trunc(byte, I32), I32(8)))
    codes = b.and_(b.lshr(words, shift), INTS(255))
    # A small integer in the low bits of the float 2**23 is added to that float.
    raised = b.bitcast(b.or_(codes, b.bitcast(FLOATS(2.0**23), INTS)), FLOATS)
    return b.fsub(raised, FLOATS(2.0**23 + ZERO))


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
def _outliers_start(layer: ChunkedCodes) -> int:
    return layer.depth // RUN * (PAIRS + 1)


@helper
def _round_input(layer: ChunkedCodes, row: Array, spare: Array) -> None:
    product.gather(layer, row, spare)
    inputs = spare[: layer.depth if len(layer.order) else layer.inputs]
    found = row[_outliers_start(layer) :]
    room = padded(len(inputs)) // 4
    count, sizes = outliers.take_out(inputs, layer.ones, outliers.LIMIT, found, room)
    row[OUTLIER_COUNT] = count
    inputs = spare[: layer.depth]
    row[SCALE] = integer.round_row(inputs, layer.ones, sizes.length, integer.LENGTH, spare)
    for run in range(layer.depth // RUN):
        _store_run(spare, run * PAIRS, row, run * (PAIRS + 1))


@integer.tiled
@helper
def _integer_tile(
    zeros: Tile, x: Array, memory: Array, halves: Array, depth: int, unit: int, block: int,
    panel: int, fetch: int, pace: int, sums: Array,
) -> None:  # fmt: skip
    """One block of WIDTH panels. Meanwhile it prefetches from the byte `fetch` on, at this pace."""
    for first in range(block, min(block + BLOCK, depth), MAX_BLOCK):
        chunk, size = _find_chunk(depth, unit, first, panel)
        codes = integer.spaced(chunk + SCALE_BYTES, size, len(memory))
        for run in range(size // RUN_BYTES):
            column = (first // RUN + run) * (PAIRS + 1)
            tile = vectors.splat_starts(zeros, x, column + PAIRS)
            for word in range(RUN_WORDS):
                for line in range(WIDTH + 1):  # with a fixed count, the loop is unrolled
                    if line == 0 or line * VECTOR_BYTES < pace:
                        simd.prefetch_far(memory, fetch + line * VECTOR_BYTES)
                fetch += pace
                offset = run * RUN_BYTES + word * VECTOR_BYTES
                tile = _add_dots(tile, x, column + 2 * word, memory, codes, offset)
            scales = integer.spaced(chunk // 2 + run * LANES, size // 2, len(halves))
            integer.add_tile(tile, halves, scales, sums, True)


@helper
def _add_outliers(layer: ChunkedCodes, unit: int, row: Array, sums: Array, place: int) -> None:
    """Add the products of a row's outliers to sums[panel, place], in the units of those sums."""
    found = row[_outliers_start(layer) :]
    for outlier in range(int(row[OUTLIER_COUNT])):
        index = int(found[2 * outlier])
        k = index % MAX_BLOCK
        value = simd.splat(found[2 * outlier + 1] / row[SCALE])
        for panel in range(MAX_PANELS):
            chunk, _ = _find_chunk(layer.depth, unit, index - k, panel)
            at = chunk + SCALE_BYTES + k // 4 * VECTOR_BYTES
            levels = _load_levels(layer.memory.integers, at, k % 4)
            scales = simd.load(layer.memory.halves, chunk // 2 + k // RUN * LANES)
            total = simd.fma(levels * scales, value, simd.load(sums, panel, place, 0))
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
        words = inputs // 4
        pace = ceil_div(WIDTH * _panel_bytes(inputs), words * tiles)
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
                fetch += words * pace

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
        for k in range(first + run * RUN, first + (run + 1) * RUN, 4):
            simd.prefetch_far(memory, at + FLOATS_AHEAD)
            for byte in range(4):
                tile = simd.add_outer(tile, x, k + byte, _load_levels(memory, at, byte))
            at += VECTOR_BYTES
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
        for k in range(first + run * RUN, first + (run + 1) * RUN, 4):
            simd.prefetch_far(memory, at + FLOATS_AHEAD)
            simd.prefetch_far(memory, at + size + FLOATS_AHEAD)
            for byte in range(4):
                left = simd.add_outer(left, x, k + byte, _load_levels(memory, at, byte))
                right = simd.add_outer(right, x, k + byte, _load_levels(memory, at + size, byte))
            at += VECTOR_BYTES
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
