"""More SIMD operations for the CPU's kernels, to multiply by codes of 2 or 4 bits."""

from typing import Any

from llvmlite import ir
from numba import types

from nanoserve.backends.cpu.simd import BYTES, FLOATS, I32, INTS, VECTOR, Emitter, operation


@operation(VECTOR)
def load_codes(e: Emitter, row: Any, index: Any, mask: Any) -> Any:
    """byte & mask, for the sixteen bytes from `row[index]`. It is not shifted down."""
    b = e.builder
    raw = b.zext(b.load(e.address(e.kinds[0], row, [index], BYTES), align=1), INTS)
    return b.sitofp(b.and_(raw, e.splat(b.trunc(mask, I32))), FLOATS)


@operation(lambda tile, *_: tile)
def add_outer_pair(e: Emitter, tile: Any, matrix: Any, column: Any, *pair: Any) -> Any:
    """As `simd.add_outer`, for a tile that is two vectors wide."""
    b = e.builder
    for row in range(len(e.kinds[0]) // 2):
        at = e.address(e.kinds[1], matrix, [column.type(row), column], ir.FloatType())
        factor = e.splat(b.load(at))
        for index, vector in enumerate(pair, 2 * row):
            tile = b.insert_value(tile, e.fma(factor, vector, b.extract_value(tile, index)), index)
        e.barrier()
    return tile


@operation(types.void)
def add_pairs(e: Emitter, tile: Any, offsets: Any, matrix: Any, *columns: Any) -> None:
    """Add a tile's row i, and offsets[i], to matrix[i] at both columns, which may be equal."""
    b = e.builder
    index = columns[0].type
    for row in range(len(e.kinds[0]) // 2):
        offset = e.splat(b.load(e.address(e.kinds[1], offsets, [index(row)], ir.FloatType())))
        places = [e.address(e.kinds[2], matrix, [index(row), c], FLOATS) for c in columns]
        before = [b.load(at, align=4) for at in places]
        for i, (at, old) in enumerate(zip(places, before, strict=True)):
            b.store(b.fadd(old, b.fadd(b.extract_value(tile, 2 * row + i), offset)), at, align=4)
