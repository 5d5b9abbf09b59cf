"""The vector instructions of quantised products. A vector has a 32-bit lane for each of 16 outputs.

The type of the array of unpacked levels says which arithmetic is in use, and so what a lane holds:

    uint8    four levels, raised to make them unsigned. Inputs are int8
    int32    a pair of int16 levels. Inputs are int16
    float32  one level. Inputs stay as they are

A rounded input row is a series of groups. Each has its integers, and then `FOOTER` words: the value
that its sums start from; the sum of its integers; and its scale. The levels of a layer are all
raised by one `centre`, which that start cancels. So a group's sum is the same integer whichever
instructions compute it, and every processor gives the same bits.
"""

from collections.abc import Callable, Iterator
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
STREAM_AHEAD = 64  # vectors that `add_runs` prefetches ahead, into the L2 cache
ONE_ROW_AHEAD = 24  # into the L1 cache. One row waits for memory, which far prefetches slow down
# Kinds of code. The others are numbered by their bits.
TABLE = 9
FP8 = 10
UNSHIFTED = {4: 11, 6: 12}  # by their bits: codes that are the raised levels as they stand
# `add_runs` takes several rows at once for these kinds and sizes of group, if inputs are bytes.
COMMON_FORMS = {(UNSHIFTED[4], RUN), *((kind, MIN_GROUP) for kind in (4, *UNSHIFTED.values()))}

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
# The most that the largest level times the inputs in a group may be, for products of bytes. With
# more, half of a group's sum would overflow an int16, or a raised level would look negative.
BYTE_LIMIT = 512 if ARM or _HALF_DOT else 0
_WIDE_SUMS = ARM or bool(_DOT)  # whether a lane's sum is one int32, and not two int16


def _native(e: Emitter, name: str | None, result: ir.VectorType, *operands: Any) -> Any:
    """Apply one of the machine's instructions to each register's worth of the operands.

    With no name, on x86, it does nothing to its one operand, but LLVM cannot see through it.
    """
    count = 8 * VECTOR_BYTES // _BITS

    def lanes(a: Any, b: Any, first: int, size: int) -> Any:
        chosen = ir.VectorType(I32, size)(list(range(first, first + size)))
        return e.builder.shuffle_vector(a, b, chosen)

    pieces = []
    kind = ir.VectorType(result.element, result.count // count)
    for i in range(count):
        registers = [
            lanes(x, x, i * x.type.count // count, x.type.count // count) for x in operands
        ]
        if name:
            pieces.append(e.call(f"llvm.{name}", kind, *registers))
        else:
            signature = ir.FunctionType(kind, [kind])
            pieces.append(e.builder.asm(signature, "", "=v,0", registers, side_effect=False))
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [lanes(a, b, 0, 2 * a.type.count) for a, b in pairs]
    return pieces[0]


def _vector_at(e: Emitter, argument: int, array: Any, index: Any, kind: ir.Type = INTS) -> Any:
    """The address of a flat array's vector number `index`."""
    start = e.address(e.kinds[argument], array, [_WORD(0)], INTS)
    return e.builder.bitcast(e.builder.gep(start, [index]), kind.as_pointer())


@operation(lambda like: like)
def stack_array(e: Emitter, _: Any) -> Any:
    """Room for `STEPS` vectors of each panel, with the type of the argument."""
    kind = e.kinds[0]
    with e.builder.goto_entry_block():  # `cgutils.alloca_once` would fill it with zeros
        room = e.builder.alloca(ir.ArrayType(INTS, STEPS * MAX_PANELS))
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
    e: Emitter, dtype: Any, words: Any, runs: Any, kind: Any, table: Any, shift: Any,
    wanted: Callable[[int], bool] = lambda _: True,
) -> Iterator[tuple[Any, Any, int, Iterator[Any]]]:  # fmt: skip
    """Emits a loop for each kind. In it, yields the run's number, words, bits and levels."""
    b = e.builder
    cases = {bits: bits for bits in (2, 3, 4, 5, 6, 8)} | {TABLE: 4}
    if dtype == types.float32:
        cases[FP8] = 8
    if dtype == types.uint8:  # see `BYTE_LIMIT`
        cases |= {kind: bits for bits, kind in UNSHIFTED.items()}
        del cases[6], cases[8]  # 6-bit codes always have the largest levels, and so no shift
    shifts = e.splat(b.mul(b.and_(b.trunc(shift, I32), I32(255)), I32(0x01010101)))

    def levels(run_words: Any, case: int) -> Iterator[Any]:
        for codes in _codes(e, run_words, cases[case]):
            codes = _look_up(e, b.load(table, align=1), codes) if case == TABLE else codes
            if case not in UNSHIFTED.values():
                codes = b.add(codes, b.bitcast(shifts, _BYTES))
            yield from _widen(e, codes, dtype, case == FP8)

    for case, bits in cases.items():
        if not wanted(case):
            continue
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
    start = (
        b.add(low, high) if _WIDE_SUMS else b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))
    )
    for offset, word in enumerate([start, b.fadd(*halves), scale]):
        b.store(word, e.address(e.kinds[3], row, [b.add(column, _WORD(offset))], word.type))


def _add_products(e: Emitter, dtype: Any, total: Any, word: Any, levels: Any) -> Any:
    """total + the inputs in one word times a vector of levels."""
    b = e.builder
    if dtype != types.uint8:
        return integer.dot(e, total, word, b.bitcast(levels, _SHORTS))
    if _DOT and not ARM:
        return _native(e, _DOT, INTS, total, b.bitcast(levels, INTS), e.splat(word))
    levels = b.bitcast(levels, _BYTES)
    inputs = b.bitcast(e.splat(word), _BYTES)
    if _DOT:  # raised levels are under 128, so they may as well be signed
        return _native(e, _DOT, INTS, total, levels, inputs)
    if ARM:  # an older one, without dot products of bytes
        wide = ir.VectorType(_I16, 4 * LANES)
        singles = b.mul(b.sext(levels, wide), b.sext(inputs, wide))
        for byte in range(4):
            of_byte = e.shuffle(singles, singles, list(range(byte, 4 * LANES, 4)))
            total = b.add(total, b.sext(of_byte, INTS))
        return total
    products = _native(e, _HALF_DOT, _SHORTS, levels, inputs)
    total = b.bitcast(b.add(b.bitcast(total, _SHORTS), products), INTS)
    return _native(e, None, INTS, total)  # or LLVM defers the additions, and spills registers


class _Group:
    """Emits one group's products, for a tile of input rows by some panels."""

    def __init__(self, e: Emitter, dtype: Any, rows: list[Any], steps: Any, panels: int) -> None:
        """`rows` are the addresses of the group's first word in each input row."""
        self.e = e
        self.dtype = dtype
        self.rows = rows
        self.footers = [e.builder.gep(row, [steps]) for row in rows]
        self.totals = []  # [row, panel]
        for footer in self.footers:
            start = e.splat(e.builder.load(footer)) if dtype == types.uint8 else INTS(0)
            self.totals.append([start] * panels)

    def add_step(self, step: Any, levels: list[Any]) -> None:
        """Multiply one word of each row by a vector of levels for each panel."""
        b = self.e.builder
        for row, totals in zip(self.rows, self.totals, strict=True):
            word = b.load(b.gep(row, [step]))
            for panel, vector in enumerate(levels):
                totals[panel] = _add_products(self.e, self.dtype, totals[panel], word, vector)
            self.e.barrier()

    def repeat(self, add_step: Callable[[Any], None], steps: Any) -> None:
        """Emit a loop. The totals pass through the stack, which LLVM turns into registers."""
        b = self.e.builder
        kept = [[cgutils.alloca_once_value(b, total) for total in row] for row in self.totals]
        with cgutils.for_range(b, steps) as loop:
            self.totals = [[b.load(place) for place in row] for row in kept]
            add_step(loop.index)
            for totals, places in zip(self.totals, kept, strict=True):
                for total, place in zip(totals, places, strict=True):
                    b.store(total, place)
        self.totals = [[b.load(place) for place in row] for row in kept]

    def add_to(self, sums: Callable[[int, int], Any], factors: Any) -> None:
        """sums(panel, row) += (total * scale + sum of inputs * offset) * the inputs' scale."""
        e = self.e
        b = e.builder
        for panel in range(len(self.totals[0])):
            scale = b.load(b.gep(factors, [_WORD(2 * panel)]), align=4)
            offset = b.load(b.gep(factors, [_WORD(2 * panel + 1)]), align=4)
            for row, footer in enumerate(self.footers):
                total = self.totals[row][panel]
                if self.dtype == types.uint8 and not _WIDE_SUMS:  # it is still in two halves
                    total = integer.dot(e, INTS(0), I32(0x10001), b.bitcast(total, _SHORTS))
                floats = b.bitcast(footer, FLOATS.element.as_pointer())
                count = e.splat(b.load(b.gep(floats, [_WORD(1)])))
                step = e.splat(b.load(b.gep(floats, [_WORD(2)])))
                value = e.fma(b.sitofp(total, FLOATS), scale, b.fmul(count, offset))
                at = sums(panel, row)
                b.store(e.fma(value, step, b.load(at, align=4)), at, align=4)
                e.barrier()


def _sums_at(e: Emitter, argument: int, sums: Any) -> Callable[[int, int], Any]:
    def address(panel: int, row: int) -> Any:
        first = e.address(e.kinds[argument], sums, [_WORD(panel), _WORD(0), _WORD(0)], FLOATS)
        return e.builder.gep(first, [_WORD(row)])

    return address


@operation(types.void)
def add_groups(
    e: Emitter, tile: Any, x: Any, column: Any, levels: Any, factors: Any, count: Any, group: Any,
    memory: Any, fetch: Any, pace: Any, sums: Any,
) -> None:  # fmt: skip
    """Add `count` groups of unpacked levels to sums[panel, row], for WIDTH panels.

    The first group starts at x[:, column]. The tile only gives the number of rows. For each group,
    it prefetches `pace` bytes of `memory`, from the byte `fetch` on.
    """
    b = e.builder
    dtype = e.kinds[3].dtype
    height = len(e.kinds[0]) // WIDTH
    firsts = [e.address(e.kinds[1], x, [_WORD(row), column], I32) for row in range(height)]

    def add_group(number: Any, steps: Any) -> None:
        ahead = b.add(fetch, b.mul(number, pace))
        with cgutils.for_range_slice(b, _WORD(0), pace, _WORD(VECTOR_BYTES)) as (offset, _):
            e.prefetch(e.address(e.kinds[7], memory, [b.add(ahead, offset)], _I8), 2)
        start = b.mul(number, b.add(steps, _WORD(FOOTER)))
        vectors = _vector_at(e, 3, levels, b.mul(number, b.mul(steps, _WORD(MAX_PANELS))))
        products = _Group(e, dtype, [b.gep(first, [start]) for first in firsts], steps, WIDTH)

        def add_step(step: Any) -> None:
            at = b.gep(vectors, [b.mul(step, _WORD(MAX_PANELS))])
            products.add_step(step, [b.load(b.gep(at, [_WORD(j)]), align=4) for j in range(WIDTH)])

        if isinstance(steps, ir.Constant):
            for step in range(steps.constant):
                add_step(_WORD(step))
        else:
            products.repeat(add_step, steps)
        place = _vector_at(e, 4, factors, b.mul(number, _WORD(2 * MAX_PANELS)), FLOATS)
        products.add_to(_sums_at(e, 10, sums), place)

    if dtype != types.uint8:
        with cgutils.for_range(b, count) as loop:
            add_group(loop.index, b.udiv(group, _WORD(_PER_LANE[dtype])))
        return
    for size in (MIN_GROUP, RUN):  # a group of bytes has too few steps for a loop
        is_this_size = b.icmp_signed("==", group, _WORD(size))
        with b.if_then(is_this_size), cgutils.for_range(b, count) as loop:
            add_group(loop.index, _WORD(size // _PER_LANE[dtype]))


@operation(types.void)
def add_runs(
    e: Emitter, tile: Any, x: Any, column: Any, like: Any, factors: Any, group: Any, memory: Any,
    first: Any, runs: Any, kind: Any, table: Any, shift: Any, sums: Any,
) -> None:  # fmt: skip
    """`unpack` and `add_groups` in one, for one panel. The levels never leave the registers."""
    b = e.builder
    dtype = e.kinds[3].dtype
    height = len(e.kinds[0])
    if height > 1 and dtype != types.uint8:
        return
    words = _vector_at(e, 6, memory, first)
    table = _vector_at(e, 10, table, _WORD(0), _BYTES)
    rows = [e.address(e.kinds[1], x, [_WORD(row), column], I32) for row in range(height)]
    ahead, cache_level = (ONE_ROW_AHEAD, 1) if height == 1 else (STREAM_AHEAD, 2)

    def add_runs_in_groups_of(size: int) -> None:
        def is_wanted(case: int) -> bool:
            return height == 1 or (case, size) in COMMON_FORMS

        steps = size // _PER_LANE[dtype]
        each_run = _each_run(e, dtype, words, runs, kind, table, shift, is_wanted)
        for run, codes, bits, levels in each_run:
            for line in range(bits):
                e.prefetch(b.gep(codes, [_WORD(ahead + line)]), cache_level)
            for half in range(RUN // size):
                number = b.add(b.mul(run, _WORD(RUN // size)), _WORD(half))
                start = b.mul(number, _WORD(steps + FOOTER))
                starts = [b.gep(row, [start]) for row in rows]
                products = _Group(e, dtype, starts, _WORD(steps), 1)
                for step in range(steps):
                    products.add_step(_WORD(step), [next(levels)])
                place = _vector_at(e, 4, factors, b.mul(number, _WORD(2 * MAX_PANELS)), FLOATS)
                products.add_to(_sums_at(e, 12, sums), place)

    for size in (MIN_GROUP, RUN):
        with b.if_then(b.icmp_signed("==", group, group.type(size))):
            add_runs_in_groups_of(size)
