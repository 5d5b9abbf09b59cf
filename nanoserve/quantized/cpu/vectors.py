"""The vector instructions of quantised products. A vector has a 32-bit lane for each of 16 outputs.

The type of the array of unpacked levels says which arithmetic is in use, and so what a lane holds:

    uint8    four levels, raised by a `centre` to make them unsigned. Inputs are int8
    int32    a pair of int16 levels. Inputs are int16
    float32  one level. Inputs stay as they are

A rounded input row is a series of groups. Each has its integers, and then `FOOTER` words: the value
that its sums start from, which cancels the centre; the sum of its integers; and its scale.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from nanoserve.backends.cpu import integer
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.products import MAX_PANELS
from nanoserve.backends.cpu.simd import (
    ARM,
    FEATURES,
    FLOATS,
    I32,
    INTS,
    LANES,
    VECTOR,
    Emitter,
    operation,
)
from nanoserve.quantized.codes import low_bits, planes

VECTOR_BYTES = 4 * LANES
FOOTER = 3
STEPS = 64  # vectors of each panel that are unpacked at a time, which fill half of an L1 cache
TABLE, FP8 = 9, 10  # kinds of code. The others are numbered by their bits

_I8, _I16, _WORD = ir.IntType(8), ir.IntType(16), cgutils.intp_t
_BYTES, _SHORTS = ir.VectorType(_I8, 4 * LANES), ir.VectorType(_I16, 2 * LANES)

# The widest registers that hold bytes, and the instructions for them.
_BITS = 512 if "+avx512bw" in FEATURES else 256 if "+avx2" in FEATURES else 128
_LOOK_UP = {512: "x86.avx512.pshuf.b.512", 256: "x86.avx2.pshuf.b"}.get(_BITS)
_LOOK_UP = "aarch64.neon.tbl1.v16i8" if ARM else _LOOK_UP
# This one adds four products to an int32.
_DOT = None
if "+avx512vnni" in FEATURES or ("+avxvnni" in FEATURES and _BITS == 256):
    _DOT = f"x86.avx512.vpdpbusd.{_BITS}"
elif ARM and "+dotprod" in FEATURES:
    _DOT = "aarch64.neon.sdot.v4i32.v16i8"
# Without it, this one adds two products into an int16. Sums then stay in 16 bits for a whole group.
_HALF_DOT = {512: "x86.avx512.pmaddubs.w.512", 256: "x86.avx2.pmadd.ub.sw"}.get(_BITS)
MULTIPLIES_BYTES = bool(_DOT or _HALF_DOT)


def _native(e: Emitter, name: str | None, result: ir.VectorType, *operands: Any) -> Any:
    """Apply one of the machine's instructions to each register's worth of the operands."""
    count = 8 * VECTOR_BYTES // _BITS

    def lanes(a: Any, b: Any, first: int, size: int) -> Any:
        chosen = ir.VectorType(I32, size)(list(range(first, first + size)))
        return e.builder.shuffle_vector(a, b, chosen)

    pieces, kind = [], ir.VectorType(result.element, result.count // count)
    for i in range(count):
        own = (lanes(x, x, i * x.type.count // count, x.type.count // count) for x in operands)
        pieces.append(e.call(f"llvm.{name}", kind, *own))
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [lanes(a, b, 0, 2 * a.type.count) for a, b in pairs]
    return pieces[0]


def _vector_at(e: Emitter, argument: int, array: Any, index: Any, kind: ir.Type = INTS) -> Any:
    """The address of a flat array's vector number `index`."""
    start = e.address(e.kinds[argument], array, [_WORD(0)], INTS)
    return e.builder.bitcast(e.builder.gep(start, [index]), kind.as_pointer())


def _word_at(e: Emitter, x: Any, row: int, column: Any, offset: int, kind: ir.Type) -> Any:
    """A word of the input rows, which are the operation's second argument."""
    place = [_WORD(row), e.builder.add(column, _WORD(offset))]
    return e.splat(e.builder.load(e.address(e.kinds[1], x, place, kind)))


@operation(lambda like: like)
def stack_array(e: Emitter, _: Any) -> Any:
    """Room for `STEPS` vectors of each panel, with the type of the argument."""
    kind, room = e.kinds[0], cgutils.alloca_once(e.builder, ir.ArrayType(INTS, STEPS * MAX_PANELS))
    array, size = e.context.make_array(kind)(e.context, e.builder), kind.dtype.bitwidth // 8
    room.align, count = VECTOR_BYTES, STEPS * MAX_PANELS * VECTOR_BYTES // size
    data = e.builder.bitcast(room, array.data.type)
    populate_array(array, data, [_WORD(count)], [_WORD(size)], size, None)
    return array._getvalue()


def _codes(e: Emitter, words: Any, bits: int) -> Iterator[Any]:
    """The codes of one run, as eight vectors of bytes."""
    b = e.builder
    for step in range(8):
        quads = INTS(0)
        for width, below in planes(bits):
            word, shift = divmod(step * width, 8)
            plane = b.load(b.gep(words, [_WORD(below + word)]), align=4)
            move = b.lshr if shift >= below else b.shl
            plane = b.and_(move(plane, INTS(abs(shift - below))), INTS(low_bits(width) << below))
            quads = b.or_(quads, plane)
        yield b.bitcast(quads, _BYTES)


def _look_up(e: Emitter, table: Any, codes: Any) -> Any:
    """`table` repeats its 16 levels four times."""
    if _LOOK_UP:
        return _native(e, _LOOK_UP, _BYTES, table, codes)
    b, levels = e.builder, _BYTES(0)
    for code in range(16):
        level = b.shuffle_vector(table, table, ir.VectorType(I32, 4 * LANES)(code))
        levels = b.select(b.icmp_unsigned("==", codes, _BYTES(code)), level, levels)
    return levels


def _widen(e: Emitter, levels: Any, dtype: Any, fp8: bool) -> list[Any]:
    """Four inputs' levels in the arithmetic's form. As pairs, inputs 0 and 2 come first."""
    b = e.builder
    if dtype == types.uint8:
        return [levels]
    if dtype == types.int32:
        pairs = b.bitcast(levels, _SHORTS)
        return [b.ashr(high, _SHORTS(8)) for high in (b.shl(pairs, _SHORTS(8)), pairs)]
    singles = [e.shuffle(levels, levels, list(range(j, 4 * LANES, 4))) for j in range(4)]
    if fp8:
        return list(map(e.widen_fp8, singles))
    quads = b.bitcast(levels, INTS)
    return [b.sitofp(b.ashr(b.shl(quads, INTS(24 - 8 * j)), INTS(24)), FLOATS) for j in range(4)]


@operation(types.void)
def unpack(
    e: Emitter, memory: Any, first: Any, runs: Any, kind: Any, table: Any, shift: Any, out: Any,
    panel: Any,
) -> None:  # fmt: skip
    """Some runs from the vector `first` on: out[step, panel] = code + shift."""
    b, dtype = e.builder, e.kinds[6].dtype
    cases = {bits: bits for bits in (2, 3, 4, 5, 6, 8)} | {TABLE: 4}
    cases |= {FP8: 8} if dtype == types.float32 else {}
    shifts = b.bitcast(
        e.splat(b.mul(b.and_(b.trunc(shift, I32), I32(255)), I32(0x01010101))), _BYTES
    )
    for case, bits in cases.items():
        with (
            b.if_then(b.icmp_signed("==", kind, kind.type(case))),
            cgutils.for_range(b, runs) as loop,
        ):
            words, step = _vector_at(e, 0, memory, b.add(first, b.mul(loop.index, _WORD(bits)))), 0
            for codes in _codes(e, words, bits):
                if case == TABLE:
                    codes = _look_up(
                        e, b.load(_vector_at(e, 4, table, _WORD(0), _BYTES), align=1), codes
                    )
                vectors = _widen(e, b.add(codes, shifts), dtype, case == FP8)
                for vector in vectors:
                    place = b.add(b.mul(loop.index, _WORD(8 * len(vectors))), _WORD(step))
                    place = b.add(b.mul(place, _WORD(MAX_PANELS)), panel)
                    b.store(vector, _vector_at(e, 6, out, place, vector.type), align=4)
                    step += 1


@operation(VECTOR)
def round_into(e: Emitter, value: Any, like: Any, row: Any, column: Any) -> Any:
    """Write sixteen inputs as integers from the word `column` on, and return them as floats."""
    b, magic = (
        e.builder,
        FLOATS(1.5 * 2**23),
    )  # adding it leaves the nearest integer in the low bits
    shifted = b.fadd(value, magic)
    whole, narrow = b.bitcast(shifted, INTS), e.kinds[1].dtype == types.uint8
    if not narrow:
        whole = e.shuffle(whole, whole, [i + j for i in range(0, LANES, 4) for j in (0, 2, 1, 3)])
    whole = b.trunc(whole, ir.VectorType(_I8 if narrow else _I16, LANES))
    b.store(whole, e.address(e.kinds[2], row, [column], whole.type), align=4)
    return b.fsub(shifted, magic)


@operation(types.void)
def store_footer(e: Emitter, rounded: Any, scale: Any, centre: Any, row: Any, column: Any) -> None:
    """A NaN or an infinity among the inputs makes their sum NaN, and with it every output."""
    b = e.builder
    for step in (8, 4, 1):  # lanes 0 and 2 end with the inputs of a sum's low and high int16
        rounded = b.fadd(rounded, e.shuffle(rounded, rounded, [i ^ step for i in range(LANES)]))
    halves = [b.extract_element(rounded, I32(lane)) for lane in (0, 2)]
    whole = (e.call("llvm.fptosi.sat.i32.f32", I32, half) for half in halves)
    low, high = (b.mul(half, b.neg(b.trunc(centre, I32))) for half in whole)
    start = b.add(low, high) if _DOT else b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))
    for offset, word in enumerate([start, b.fadd(*halves), scale]):
        b.store(word, e.address(e.kinds[3], row, [b.add(column, _WORD(offset))], word.type))


@operation(lambda tile, *_: tile)
def start_sums(e: Emitter, tile: Any, x: Any, footer: Any, levels: Any) -> Any:
    for i in range(len(e.kinds[0]) if e.kinds[3].dtype == types.uint8 else 0):
        tile = e.builder.insert_value(tile, _word_at(e, x, i // WIDTH, footer, 0, I32), i)
    return tile


def _add_quads(e: Emitter, total: Any, inputs: Any, levels: Any) -> Any:
    b = e.builder
    if _DOT and not ARM:
        return _native(e, _DOT, INTS, total, levels, inputs)
    levels, inputs = b.bitcast(levels, _BYTES), b.bitcast(inputs, _BYTES)
    if _DOT:  # raised levels are under 128, so they may as well be signed
        return _native(e, _DOT, INTS, total, levels, inputs)
    products = _native(e, _HALF_DOT, _SHORTS, levels, inputs)
    return b.bitcast(b.add(b.bitcast(total, _SHORTS), products), INTS)


@operation(lambda tile, *_: tile)
def add_products(e: Emitter, tile: Any, x: Any, column: Any, levels: Any, first: Any) -> Any:
    """tile[i, j] + the inputs in the word x[i, column] times the vector of levels `first + j`."""
    b = e.builder
    places = (_vector_at(e, 3, levels, b.add(first, _WORD(j))) for j in range(WIDTH))
    vectors = [b.load(place, align=4) for place in places]
    for row in range(len(e.kinds[0]) // WIDTH):
        word = b.load(e.address(e.kinds[1], x, [_WORD(row), column], I32))
        for i, vector in enumerate(vectors, row * WIDTH):
            total = b.extract_value(tile, i)
            if e.kinds[3].dtype == types.uint8:
                total = _add_quads(e, total, e.splat(word), vector)
            else:
                total = integer.dot(e, total, word, b.bitcast(vector, _SHORTS))
            tile = b.insert_value(tile, total, i)
        e.barrier()
    return tile


@operation(types.void)
def add_group(
    e: Emitter, tile: Any, x: Any, footer: Any, levels: Any, factors: Any, first: Any, sums: Any
) -> None:
    """sums[j, i] += (tile[i, j] * scale + sum of inputs * offset) * the inputs' scale.

    The scale and the offset for j are the vectors `first + 2 * j` and the next of `factors`.
    """
    b, in_halves = e.builder, e.kinds[3].dtype == types.uint8 and not _DOT
    for j in range(WIDTH):
        places = (_vector_at(e, 4, factors, b.add(first, _WORD(2 * j + n)), FLOATS) for n in (0, 1))
        scale, offset = (b.load(place, align=4) for place in places)
        for i in range(len(e.kinds[0]) // WIDTH):
            total = b.extract_value(tile, i * WIDTH + j)
            if in_halves:
                total = integer.dot(e, INTS(0), I32(0x10001), b.bitcast(total, _SHORTS))
            count, step = (_word_at(e, x, i, footer, n, FLOATS.element) for n in (1, 2))
            value = e.fma(b.sitofp(total, FLOATS), scale, b.fmul(count, offset))
            at = e.address(e.kinds[6], sums, [_WORD(j), _WORD(i), _WORD(0)], FLOATS)
            b.store(e.fma(value, step, b.load(at, align=4)), at, align=4)
        e.barrier()
