"""The vector instructions of quantised products. A vector has a 32-bit lane for each of 16 outputs.

The type of the array of unpacked levels says which arithmetic is in use, and so what a lane holds:

    uint8    four levels, raised to make them unsigned. Inputs are int8
    int32    a pair of int16 levels. Inputs are int16
    float32  one level. Inputs stay as they are

A rounded input row is a series of groups. Each has its integers, and then `FOOTER` words: the value
that its sums start from; the sum of its integers; and its scale. Where sums have only 16 bits, the
levels of a layer are all raised by one `centre`, which that start cancels. Where they have 32, the
codes are used as they are, and their offset makes up for it.
"""

from collections.abc import Iterator
from functools import reduce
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
from nanoserve.features.quantized.codes import MIN_GROUP, RUN, low_bits, planes

VECTOR_BYTES = 4 * LANES
FOOTER = 3
STEPS = 64  # vectors of each panel that are unpacked at a time, which fill half of an L1 cache
STREAM_AHEAD = 64  # vectors that `add_runs` prefetches ahead
# Two kinds of code. The others are numbered by their bits.
TABLE = 9
FP8 = 10

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_WORD = cgutils.intp_t
_PER_LANE = {types.uint8: 4, types.int32: 2, types.float32: 1}
_BYTES = ir.VectorType(_I8, 4 * LANES)
_SHORTS = ir.VectorType(_I16, 2 * LANES)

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
PLAIN_CODES = bool(_DOT) and not ARM  # it takes unsigned bytes of any size
# The most that the largest level times the inputs in a group may be, for products of bytes. With
# more, half of a group's sum would overflow an int16, or a raised level would look negative.
BYTE_LIMIT = 128 * RUN if PLAIN_CODES else 512 if _DOT or _HALF_DOT else 0


def _native(e: Emitter, name: str | None, result: ir.VectorType, *operands: Any) -> Any:
    """Apply one of the machine's instructions to each register's worth of the operands."""
    count = 8 * VECTOR_BYTES // _BITS

    def lanes(a: Any, b: Any, first: int, size: int) -> Any:
        chosen = ir.VectorType(I32, size)(list(range(first, first + size)))
        return e.builder.shuffle_vector(a, b, chosen)

    pieces = []
    kind = ir.VectorType(result.element, result.count // count)
    for i in range(count):
        registers = (
            lanes(x, x, i * x.type.count // count, x.type.count // count) for x in operands
        )
        pieces.append(e.call(f"llvm.{name}", kind, *registers))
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
    kind = e.kinds[0]
    room = cgutils.alloca_once(e.builder, ir.ArrayType(INTS, STEPS * MAX_PANELS))
    array = e.context.make_array(kind)(e.context, e.builder)
    size = kind.dtype.bitwidth // 8
    room.align = VECTOR_BYTES
    count = STEPS * MAX_PANELS * VECTOR_BYTES // size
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
    b = e.builder
    levels = _BYTES(0)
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


def _each_run(
    e: Emitter, dtype: Any, words: Any, runs: Any, kind: Any, table: Any, shift: Any
) -> Iterator[tuple[Any, Any, int, Iterator[Any]]]:
    """Emits a loop for each kind. In it, yields the run's number, words, bits and levels."""
    b = e.builder
    cases = {bits: bits for bits in (2, 3, 4, 5, 6, 8)} | {TABLE: 4}
    cases |= {FP8: 8} if dtype == types.float32 else {}
    shifts = e.splat(b.mul(b.and_(b.trunc(shift, I32), I32(255)), I32(0x01010101)))

    def levels(run_words: Any, case: int) -> Iterator[Any]:
        for codes in _codes(e, run_words, cases[case]):
            codes = _look_up(e, b.load(table, align=1), codes) if case == TABLE else codes
            if case == TABLE or not (PLAIN_CODES and dtype == types.uint8):
                codes = b.add(codes, b.bitcast(shifts, _BYTES))
            yield from _widen(e, codes, dtype, case == FP8)

    for case, bits in cases.items():
        chosen = b.icmp_signed("==", kind, kind.type(case))
        with b.if_then(chosen), cgutils.for_range(b, runs) as loop:
            run_words = b.gep(words, [b.mul(loop.index, _WORD(bits))])
            yield loop.index, run_words, bits, levels(run_words, case)


@operation(types.void)
def unpack(
    e: Emitter, memory: Any, first: Any, runs: Any, kind: Any, table: Any, shift: Any, out: Any,
    panel: Any,
) -> None:  # fmt: skip
    """Some runs from the vector `first` on: out[step, panel] = code + shift."""
    b = e.builder
    dtype = e.kinds[6].dtype
    words = _vector_at(e, 0, memory, first)
    table = _vector_at(e, 4, table, _WORD(0), _BYTES)
    for run, _, _, levels in _each_run(e, dtype, words, runs, kind, table, shift):
        for step, vector in enumerate(levels):
            place = b.add(b.mul(run, _WORD(RUN // _PER_LANE[dtype])), _WORD(step))
            place = b.add(b.mul(place, _WORD(MAX_PANELS)), panel)
            b.store(vector, _vector_at(e, 6, out, place, vector.type), align=4)


@operation(VECTOR)
def round_into(e: Emitter, value: Any, like: Any, row: Any, column: Any) -> Any:
    """Write sixteen inputs as integers from the word `column` on, and return them as floats."""
    b = e.builder
    magic = FLOATS(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = b.fadd(value, magic)
    whole = b.bitcast(shifted, INTS)
    narrow = e.kinds[1].dtype == types.uint8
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


def _has_start(e: Emitter) -> bool:
    return bool(e.kinds[3].dtype == types.uint8 and not PLAIN_CODES)


def _splat_starts(e: Emitter, tile: Any, x: Any, column: Any) -> Any:
    """tile[i, j] = the integer at x[i, column]."""
    for i in range(len(e.kinds[0])):
        tile = e.builder.insert_value(tile, _word_at(e, x, i // WIDTH, column, 0, I32), i)
    return tile


@operation(lambda tile, *_: tile)
def start_sums(e: Emitter, tile: Any, x: Any, footer: Any, levels: Any) -> Any:
    return _splat_starts(e, tile, x, footer) if _has_start(e) else tile


def _add_products(e: Emitter, total: Any, word: Any, levels: Any) -> Any:
    """total + the inputs in one word times a vector of levels."""
    b = e.builder
    if e.kinds[3].dtype != types.uint8:
        return integer.dot(e, total, word, b.bitcast(levels, _SHORTS))
    if PLAIN_CODES:
        return _native(e, _DOT, INTS, total, b.bitcast(levels, INTS), e.splat(word))
    levels = b.bitcast(levels, _BYTES)
    inputs = b.bitcast(e.splat(word), _BYTES)
    if _DOT:  # raised levels are under 128, so they may as well be signed
        return _native(e, _DOT, INTS, total, levels, inputs)
    products = _native(e, _HALF_DOT, _SHORTS, levels, inputs)
    return b.bitcast(b.add(b.bitcast(total, _SHORTS), products), INTS)


def _add_scaled(
    e: Emitter, at: Any, total: Any, x: Any, row: int, footer: Any, factors: Any
) -> None:
    """at += (total * scale + sum of inputs * offset) * the inputs' scale."""
    b = e.builder
    scale, offset = factors
    if e.kinds[3].dtype == types.uint8 and not _DOT:
        total = integer.dot(e, INTS(0), I32(0x10001), b.bitcast(total, _SHORTS))
    count, step = (_word_at(e, x, row, footer, n, FLOATS.element) for n in (1, 2))
    value = e.fma(b.sitofp(total, FLOATS), scale, b.fmul(count, offset))
    b.store(e.fma(value, step, b.load(at, align=4)), at, align=4)


def _factors_at(e: Emitter, factors: Any, first: Any) -> list[Any]:
    """A scale and an offset from `factors`, which are the operation's fifth argument."""
    places = (_vector_at(e, 4, factors, e.builder.add(first, _WORD(n)), FLOATS) for n in (0, 1))
    return [e.builder.load(place, align=4) for place in places]


@operation(lambda tile, *_: tile)
def add_products(e: Emitter, tile: Any, x: Any, column: Any, levels: Any, first: Any) -> Any:
    """tile[i, j] + the inputs in the word x[i, column] times the vector of levels `first + j`."""
    b = e.builder
    places = (_vector_at(e, 3, levels, b.add(first, _WORD(j))) for j in range(WIDTH))
    vectors = [b.load(place, align=4) for place in places]
    for row in range(len(e.kinds[0]) // WIDTH):
        word = b.load(e.address(e.kinds[1], x, [_WORD(row), column], I32))
        for i, vector in enumerate(vectors, row * WIDTH):
            total = _add_products(e, b.extract_value(tile, i), word, vector)
            tile = b.insert_value(tile, total, i)
        e.barrier()
    return tile


@operation(types.void)
def add_group(
    e: Emitter, tile: Any, x: Any, footer: Any, levels: Any, factors: Any, first: Any, sums: Any
) -> None:
    """Add tile[i, j] to sums[j, i], with the factors from the vector `first + 2 * j` on."""
    for j in range(WIDTH):
        scale_and_offset = _factors_at(e, factors, e.builder.add(first, _WORD(2 * j)))
        for i in range(len(e.kinds[0]) // WIDTH):
            at = e.address(e.kinds[6], sums, [_WORD(j), _WORD(i), _WORD(0)], FLOATS)
            total = e.builder.extract_value(tile, i * WIDTH + j)
            _add_scaled(e, at, total, x, i, footer, scale_and_offset)
        e.barrier()


@operation(VECTOR)
def add_runs(
    e: Emitter, sums: Any, x: Any, column: Any, like: Any, factors: Any, group: Any, memory: Any,
    first: Any, runs: Any, kind: Any, table: Any, shift: Any,
) -> Any:  # fmt: skip
    """`unpack`, `add_products` and `add_group` in one, for the first row of x and one panel."""
    b = e.builder
    dtype = e.kinds[3].dtype
    at = cgutils.alloca_once_value(e.builder, sums)
    words = _vector_at(e, 6, memory, first)
    table = _vector_at(e, 10, table, _WORD(0), _BYTES)
    for size in (MIN_GROUP, RUN):
        with b.if_then(b.icmp_signed("==", group, group.type(size))):
            steps = size // _PER_LANE[dtype]
            for run, codes, bits, levels in _each_run(e, dtype, words, runs, kind, table, shift):
                for line in range(bits):
                    e.prefetch(b.gep(codes, [_WORD(STREAM_AHEAD + line)]), 2)
                for half in range(RUN // size):
                    number = b.add(b.mul(run, _WORD(RUN // size)), _WORD(half))
                    start = b.add(column, b.mul(number, _WORD(steps + FOOTER)))
                    footer = b.add(start, _WORD(steps))
                    totals = [_word_at(e, x, 0, footer, 0, I32) if _has_start(e) else INTS(0)]
                    if PLAIN_CODES:  # two short chains of dependent instructions
                        totals.append(INTS(0))
                    for step in range(steps):
                        word = e.address(e.kinds[1], x, [_WORD(0), b.add(start, _WORD(step))], I32)
                        totals.append(_add_products(e, totals.pop(0), b.load(word), next(levels)))
                    total = reduce(b.add, totals)
                    place = b.mul(number, _WORD(2 * MAX_PANELS))
                    _add_scaled(e, at, total, x, 0, footer, _factors_at(e, factors, place))
    return b.load(at)
