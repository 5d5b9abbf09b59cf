"""Dot products of 16-bit integers, which most CPUs compute twice as fast as those of float32.

A row of floats is scaled to a fixed length and rounded to int16. Neighbours form *pairs*, which
fill a 32-bit word, and one instruction multiplies two pairs and adds both products to an int32. A
dot product is at most the product of the two rows' lengths, so the sum cannot overflow. It is exact
too, and so has the same bits in any order.

An int32 array holds pairs of int16. Scratch arrays are float32, and may hold pairs all the same.
Offsets into both count pairs. Only `load_numbers` also reads an int64 array, as pairs of int8.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import simd
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.simd import FLOATS, I32, INTS, LANES, SHORTS, Emitter, operation

LENGTH = 32_700  # of a rounded row, so that any one of its numbers fits an int16
# A tile of sums is ROWS by WIDTH vectors: the largest that leaves registers for its operands.
WIDTH = 4 if "+avx512bw" in simd.FEATURES else 1
ROWS = 6 if WIDTH > 1 or simd.ARM else 4 if "+avx2" in simd.FEATURES else 2

SUMS = simd.Vector(INTS)
Offsets = tuple[int, ...]  # one for each vector across a tile
tiled = simd.tiled(ROWS, WIDTH, SUMS)

_I16 = ir.IntType(16)
_PAIRS = ir.VectorType(_I16, 2 * LANES)
_WORD = cgutils.intp_t
_OFFSETS = types.UniTuple(types.intp, WIDTH)


def either(integer: Any, floating: Any) -> Any:
    """One of two helpers: `integer`, if the first argument is an array of pairs."""

    def emit(e: Emitter, *args: Any) -> None:
        holds_pairs = e.kinds[0].dtype == types.int32
        e.call_compiled((integer if holds_pairs else floating).translate(e.kinds), *args)

    return operation(types.void)(emit)


def _at(e: Emitter, argument: int, array: Any, offset: Any, unit: ir.Type, pointee: Any) -> Any:
    """The address that is `offset` units from an array's start."""
    start = e.context.make_array(e.kinds[argument])(e.context, e.builder, array).data
    at = e.builder.gep(e.builder.bitcast(start, unit.as_pointer()), [offset])
    return e.builder.bitcast(at, pointee.as_pointer())


def dot(e: Emitter, total: Any, pair: Any, pairs: Any) -> Any:
    """total + the dot product of one pair with each of sixteen."""
    b = e.builder
    halves = (list(range(first, 2 * LANES, 2)) for first in (0, 1))
    if simd.ARM:  # this form becomes smlal
        for shift, lanes in zip((0, 16), halves, strict=True):
            number = e.splat(b.trunc(b.ashr(pair, I32(shift)), _I16))
            product = b.mul(b.sext(number, INTS), b.sext(e.shuffle(pairs, pairs, lanes), INTS))
            total = b.add(total, product)
        return total
    wide = ir.VectorType(I32, 2 * LANES)  # and this one vpdpwssd, or pmaddwd and an add
    products = b.mul(b.sext(b.bitcast(e.splat(pair), pairs.type), wide), b.sext(pairs, wide))
    return b.add(total, b.add(*(e.shuffle(products, products, lanes) for lanes in halves)))


def add_outer(e: Emitter, tile: Any, x: Any, column: Any, operands: list[Any]) -> Any:
    """tile[i, j] + the pair x[i, column] times the sixteen pairs `operands[j]`.

    The tile and x must be the first two arguments of the operation that is being written.
    """
    b = e.builder
    for row in range(len(e.kinds[0]) // WIDTH):
        pair = b.load(e.address(e.kinds[1], x, [_WORD(row), column], I32))
        for i, pairs in enumerate(operands, row * WIDTH):
            tile = b.insert_value(tile, dot(e, b.extract_value(tile, i), pair, pairs), i)
        e.barrier()
    return tile


@operation(lambda tile, *_: tile)
def add_dots(e: Emitter, tile: Any, x: Any, column: Any, array: Any, at: Any, offset: Any) -> Any:
    """tile[i, j] + the pair x[i, column] times the sixteen pairs from `at[j] + offset` on."""
    b = e.builder
    operands = []
    for start in cgutils.unpack_tuple(b, at):
        operands.append(b.load(_at(e, 3, array, b.add(start, offset), I32, _PAIRS), align=1))
    return add_outer(e, tile, x, column, operands)


@operation(types.void)
def add_tile(e: Emitter, tile: Any, scales: Any, at: Any, sums: Any, onto_old: Any) -> None:
    """sums[j, i] = tile[i, j] * scales[at[j]:], plus the old sum if asked."""
    b = e.builder
    for j, column in enumerate(cgutils.unpack_tuple(b, at)):
        scale = e.widen(e.kinds[1], scales, [column])
        for i in range(len(e.kinds[0]) // WIDTH):
            place = e.address(e.kinds[3], sums, [_WORD(j), _WORD(i), _WORD(0)], FLOATS)
            value = b.sitofp(b.extract_value(tile, i * WIDTH + j), FLOATS)
            old = b.select(onto_old, b.load(place, align=4), FLOATS(0.0))
            b.store(e.fma(value, scale, old), place, align=4)


@operation(types.void)
def store_tile(e: Emitter, tile: Any, by_row: Any, by_column: Any, out: Any, at: Any) -> None:
    """out[i, at[j]:] = tile[i, j] * by_column[at[j]:] * by_row[i]."""
    b = e.builder
    for j, column in enumerate(cgutils.unpack_tuple(b, at)):
        scale = e.widen(e.kinds[2], by_column, [column])
        for i in range(len(e.kinds[0]) // WIDTH):
            row_scale = e.splat(b.load(e.address(e.kinds[1], by_row, [_WORD(i)], FLOATS.element)))
            total = b.sitofp(b.extract_value(tile, i * WIDTH + j), FLOATS)
            value = b.fmul(b.fmul(total, scale), row_scale)
            b.store(value, e.address(e.kinds[3], out, [_WORD(i), column], FLOATS), align=4)


@operation(_OFFSETS)
def spaced(e: Emitter, first: Any, step: Any, last: Any) -> Any:
    """first, first + step and so on. Those beyond `last` repeat it."""
    b = e.builder
    numbers = (b.add(first, b.mul(step, _WORD(j))) for j in range(WIDTH))
    return cgutils.pack_array(b, [b.select(b.icmp_signed("<", n, last), n, last) for n in numbers])


@operation(_OFFSETS)
def look_up(e: Emitter, table: Any, indices: Any) -> Any:
    places = (
        e.address(e.kinds[0], table, [i], _WORD) for i in cgutils.unpack_tuple(e.builder, indices)
    )
    return cgutils.pack_array(e.builder, [e.builder.load(at) for at in places])


@operation(types.void)
def prefetch(e: Emitter, array: Any, at: Any, offset: Any) -> None:
    """Start to fetch what `add_dots` would read with these arguments, into the L2 cache."""
    for start in cgutils.unpack_tuple(e.builder, at):
        place = e.builder.add(start, offset)
        e.prefetch(_at(e, 0, array, place, I32, ir.IntType(8)), cache_level=2)


def _rounded(e: Emitter, value: Any, factor: Any) -> Any:
    """Adding 1.5 * 2**23 leaves the nearest integer in a float's low bits."""
    shifted = e.fma(value, e.splat(factor), FLOATS(1.5 * 2**23))
    return e.builder.trunc(e.builder.bitcast(shifted, INTS), SHORTS)


@operation(types.void)
def store_rounded(e: Emitter, value: Any, factor: Any, array: Any, index: Any) -> None:
    """Write value * factor as sixteen int16, from the array's int16 number `index` on."""
    e.builder.store(_rounded(e, value, factor), _at(e, 2, array, index, _I16, SHORTS), align=2)


@operation(types.void)
def copy(e: Emitter, source: Any, old: Any, target: Any, new: Any, count: Any) -> None:
    """Copy one or two int16. Their places count int16 too."""
    for size in (1, 2):
        with e.builder.if_then(e.builder.icmp_signed("==", count, count.type(size))):
            kind = ir.IntType(16 * size)
            value = e.builder.load(_at(e, 0, source, old, _I16, kind), align=2)
            e.builder.store(value, _at(e, 2, target, new, _I16, kind), align=2)


@operation(types.float32)
def read(e: Emitter, array: Any, index: Any) -> Any:
    """One number of an array of pairs."""
    return e.builder.sitofp(e.builder.load(_at(e, 0, array, index, _I16, _I16)), FLOATS.element)


@operation(simd.VECTOR)
def load_numbers(e: Emitter, array: Any, offset: Any, second: Any) -> Any:
    """The first number of each of sixteen pairs; or if `second` is 1, the other."""
    b = e.builder
    width = 8 if e.kinds[0].dtype == types.int64 else 16
    pair = ir.IntType(2 * width)
    pairs = b.load(_at(e, 0, array, offset, pair, ir.VectorType(pair, LANES)), align=1)
    to_top = b.select(b.trunc(second, ir.IntType(1)), pair(0), pair(width))
    return b.sitofp(b.ashr(b.shl(pairs, e.splat(to_top)), e.splat(pair(width))), FLOATS)


@operation(simd.VECTOR)
def load_shorts(e: Emitter, array: Any, index: Any, are_halves: Any) -> Any:
    """Sixteen int16, or float16, from the array's 16-bit number `index` on."""
    b = e.builder
    shorts = b.load(_at(e, 0, array, index, _I16, SHORTS), align=2)
    return b.select(are_halves, simd.widen_half(b, shorts), b.sitofp(shorts, FLOATS))


@operation(types.void)
def store_halves(e: Emitter, value: Any, array: Any, index: Any) -> None:
    """Write sixteen float16, from the array's 16-bit number `index` on."""
    e.builder.store(simd.to_half(e, value), _at(e, 1, array, index, _I16, SHORTS), align=2)


@operation(simd.VECTOR)
def load_floats(e: Emitter, array: Any, offset: Any) -> Any:
    """Sixteen float32 that are kept among an array's pairs."""
    return e.builder.load(_at(e, 0, array, offset, I32, FLOATS), align=4)


@operation(types.void)
def store_float(e: Emitter, value: Any, array: Any, offset: Any) -> None:
    e.builder.store(value, _at(e, 1, array, offset, I32, FLOATS.element))


@helper
def round_row(row: Array, factors: Array, squares: float, length: int, out: Array) -> Any:
    """Round row * factors, whose squares have this sum, into `out`, scaled to this length.

    Returns the scale that undoes that. `out` may be `row`. If the row holds an infinity or NaN, so
    does the scale, and then every result that it multiplies.
    """
    # The small constant outweighs any squares that were too small for a float.
    scale = np.sqrt(squares + np.float32(1e-30)) / np.float32(length)
    inverse = np.float32(1) / scale
    zero = simd.splat(0)
    for i in range(0, len(row), LANES):
        x = simd.load_within(row, i, len(row), zero) * simd.load_within(factors, i, len(row), zero)
        store_rounded(x, inverse, out, i)
    return scale
