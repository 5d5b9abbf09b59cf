"""Sixteen float32 lanes as a Numba type. All the LLVM glue is here, so kernels read as Python.

A `Vector` has + - * / and the functions below. A `Tile` is a few vectors that stay in registers.
The vectors are generic: LLVM lowers them to SSE, AVX2, AVX-512 or NEON. Nothing is reassociated,
so a lane's bits depend on that lane's inputs alone.

Numba has no narrow floats, so an array's integer type says what it holds:

    int8    itself
    uint8   fp8, with four bits of exponent and three of mantissa
    int16   float16
    uint16  bfloat16
    uint32  two bfloat16, lanes i and i + 8, which widen with one shift and one mask
    int32, int64  integers for `integer.py`
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

_feature_list = numba.config.CPU_FEATURES
if _feature_list is None:
    _feature_list = codegen.get_host_cpu_features()
FEATURES = _feature_list.split(",")
ARM = platform.machine().lower() in ("arm64", "aarch64")
_NATIVE_HALF = ARM or "+f16c" in FEATURES
# The tallest tile that leaves registers for its operands.
if "+avx512f" in FEATURES:
    TILE_ROWS = 12
elif ARM or "+avx" in FEATURES:
    TILE_ROWS = 6
else:
    TILE_ROWS = 2

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
BYTES = ir.VectorType(ir.IntType(8), LANES)
PAIRS = ir.VectorType(I32, LANES // 2)
# A polynomial for 2**x from -0.5 to 0.5, highest power first, fitted at Chebyshev's nodes.
_NODES = np.polynomial.chebyshev.chebpts1(5) / 2
_EXP2 = np.polyfit(_NODES, 2**_NODES, 4).round(7).tolist()


class Vector(types.Type):
    def __init__(self, lanes: ir.VectorType) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes.element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, numba_type.lanes)


Tile = tuple[Vector, ...]
VECTOR = Vector(FLOATS)


class Emitter:
    """Writes the instructions of one operation. `kinds` are its arguments' Numba types."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kinds: tuple[Any, ...]) -> None:
        self.context = context
        self.builder = builder
        self.kinds = kinds

    def call(self, name: str, result: ir.Type, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    def call_compiled(self, callee: Any, *values: Any) -> None:
        """Call what Numba has compiled. It must return nothing, and never raise."""
        self.context.add_linking_libs([callee.library])
        self.context.call_internal_no_propagate(
            self.builder, callee.fndesc, callee.signature, values
        )

    def address(self, kind: Any, array: Any, index: list[Any], pointee: ir.Type) -> Any:
        view = self.context.make_array(kind)(self.context, self.builder, array)
        item = cgutils.get_item_pointer(self.context, self.builder, kind, view, index)
        return self.builder.bitcast(item, pointee.as_pointer())

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, INTS(lanes))

    def splat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.shuffle(first, first, [0] * LANES)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def pick(self, a: Any, comparison: str, b: Any) -> Any:
        """`a` where the comparison holds, else `b`; so a NaN in `b` survives."""
        return self.builder.select(self.builder.fcmp_ordered(comparison, a, b), a, b)

    def widen(self, kind: Any, array: Any, index: list[Any]) -> Any:
        b = self.builder
        dtype = kind.dtype
        narrow = BYTES if dtype.bitwidth == 8 else SHORTS
        stored = {types.float32: FLOATS, types.uint32: PAIRS}.get(dtype, narrow)
        raw = b.load(self.address(kind, array, index, stored), align=1)
        if dtype == types.uint8:
            return self.widen_fp8(raw)
        if dtype == types.int8:
            return b.sitofp(raw, FLOATS)
        if dtype == types.int16:
            return widen_half(b, raw)
        if dtype == types.uint16:
            raw = b.shl(b.zext(raw, INTS), INTS(16))
        elif dtype == types.uint32:
            raw = self.shuffle(b.shl(raw, PAIRS(16)), b.and_(raw, PAIRS(-65536)), [*range(LANES)])
        return b.bitcast(raw, FLOATS)

    def widen_fp8(self, raw: Any) -> Any:
        """An fp8 with a zero bit put after its sign reads as a float16, 256 times too small."""
        b = self.builder
        half = b.and_(b.shl(b.sext(raw, SHORTS), SHORTS(7)), SHORTS(~0x4000))
        return b.fmul(widen_half(b, half), FLOATS(256.0))

    def prefetch(self, at: Any, cache_level: int) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), at, I32(0), I32(4 - cache_level), I32(1))

    def barrier(self) -> None:
        """An empty statement that loads cannot cross. If they were hoisted, a tile would spill."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    def fold(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the lanes in a fixed tree."""
        for step in (8, 4, 2, 1):
            value = combine(value, self.shuffle(value, value, [i ^ step for i in range(LANES)]))
        return self.builder.extract_element(value, I32(0))


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, *values)` callable in kernels. `result` may depend on argument types."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *kinds: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))

            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(Emitter(context, builder, kinds), *values)

            returns = result if isinstance(result, types.Type) else result(*kinds)
            return returns(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        typer.__doc__ = emit.__doc__
        return intrinsic(typer)

    return define


def _define_operator(python: Any, instruction: str) -> None:
    @type_callable(python)
    def infer(_: Any) -> Any:
        return lambda a, b: VECTOR if a == b == VECTOR else None

    @lower_builtin(python, Vector, Vector)
    def lower(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def widen_half(b: ir.IRBuilder, shorts: Any) -> Any:
    if _NATIVE_HALF:
        return b.fpext(b.bitcast(shorts, HALVES), FLOATS)
    bits = b.zext(shorts, INTS)
    size = b.shl(b.and_(bits, INTS(0x7FFF)), INTS(13))
    finite = b.bitcast(b.fmul(b.bitcast(size, FLOATS), FLOATS(2.0**112)), INTS)
    special = b.icmp_unsigned(">=", size, INTS(0x7C00 << 13))
    size = b.select(special, b.or_(size, INTS(0x7F800000)), finite)
    return b.bitcast(b.or_(size, b.shl(b.and_(bits, INTS(0x8000)), INTS(16))), FLOATS)


def _round_off(b: ir.IRBuilder, bits: Any, count: int) -> Any:
    """Drop the low `count` bits, rounding to nearest even."""
    odd = b.and_(b.lshr(bits, INTS(count)), INTS(1))
    return b.lshr(b.add(b.add(bits, odd), INTS(2 ** (count - 1) - 1)), INTS(count))


def to_half(e: Emitter, value: Any) -> Any:
    """A number that is too large becomes NaN. An infinite key could pass for a masked one."""
    b = e.builder
    fits = b.fcmp_ordered("<=", e.call("llvm.fabs.v16f32", FLOATS, value), FLOATS(65504.0))
    return _narrow(e, b.select(fits, value, FLOATS(math.nan)), 5, 10)


def _narrow(e: Emitter, value: Any, exponent: int, mantissa: int) -> Any:
    """Round to a smaller float with fields of these widths. The value must be in its range."""
    b = e.builder
    width = 1 + exponent + mantissa
    narrow = ir.VectorType(ir.IntType(width), LANES)
    if width == 16 and _NATIVE_HALF:
        return b.bitcast(b.fptrunc(value, HALVES), narrow)
    bits = b.bitcast(value, INTS)
    bias = 2 ** (exponent - 1) - 1
    size = b.and_(bits, INTS(0x7FFFFFFF))
    normal = _round_off(b, b.sub(size, INTS(127 - bias << 23)), 23 - mantissa)
    # Adding this leaves a subnormal's rounded mantissa in the low bits.
    aligner = FLOATS(2.0 ** (24 - bias - mantissa))
    tiny = b.bitcast(b.fadd(b.bitcast(size, FLOATS), aligner), INTS)
    code = b.select(b.icmp_unsigned("<", size, INTS(128 - bias << 23)), tiny, normal)
    code = b.select(b.fcmp_unordered("uno", value, value), INTS(2 ** (width - 1) - 1), code)
    return b.trunc(b.or_(code, b.shl(b.lshr(bits, INTS(31)), INTS(width - 1))), narrow)


@operation(VECTOR)
def load(e: Emitter, array: Any, *index: Any) -> Any:
    """The sixteen numbers that start at `array[index]`, widened to float32."""
    return e.widen(e.kinds[0], array, list(index))


@operation(types.void)
def store(e: Emitter, value: Any, array: Any, *index: Any) -> None:
    """Write a vector from `array[index]` on, rounded to the array's type. fp8 saturates."""
    b = e.builder
    dtype = e.kinds[1].dtype
    if dtype == types.int16:
        value = to_half(e, value)
    elif dtype == types.uint8:
        saturated = e.pick(FLOATS(-448.0), ">", e.pick(FLOATS(448.0), "<", value))
        value = _narrow(e, saturated, 4, 3)
    elif dtype == types.uint16:
        value = b.trunc(_round_off(b, b.bitcast(value, INTS), 16), SHORTS)
    b.store(value, e.address(e.kinds[1], array, list(index), value.type), align=1)


def _within(e: Emitter, count: Any, whole: Callable[[], Any], part: Callable[[Any], Any]) -> None:
    """Emit `whole`, or `part` with a mask of the first lanes: masks are slow on many CPUs."""
    is_whole = e.builder.icmp_signed(">=", count, count.type(LANES))
    with e.builder.if_else(is_whole) as (all_, some):
        with all_:
            whole()
        with some:
            count = e.splat(e.builder.sitofp(count, ir.FloatType()))
            part(e.builder.fcmp_ordered("<", FLOATS([float(i) for i in range(LANES)]), count))


@operation(VECTOR)
def load_within(e: Emitter, row: Any, index: Any, end: Any, fill: Any) -> Any:
    """`load` from a float32 row, with the vector `fill` in the lanes from `row[end]` on."""
    b = e.builder
    at = e.address(e.kinds[0], row, [index], FLOATS)
    result = cgutils.alloca_once(b, FLOATS)
    name = "llvm.masked.load.v16f32.p0"
    _within(
        e,
        b.sub(end, index),
        lambda: b.store(b.load(at, align=4), result),
        lambda mask: b.store(e.call(name, FLOATS, at, I32(4), mask, fill), result),
    )
    return b.load(result)


@operation(types.void)
def store_within(e: Emitter, value: Any, row: Any, index: Any, end: Any) -> None:
    """`store` to a float32 row, leaving it alone from `row[end]` on."""
    at = e.address(e.kinds[1], row, [index], FLOATS)
    name = "llvm.masked.store.v16f32.p0"
    _within(
        e,
        e.builder.sub(end, index),
        lambda: e.builder.store(value, at, align=4),
        lambda mask: e.call(name, ir.VoidType(), value, at, I32(4), mask),
    )


def _prefetcher(cache_level: int) -> Any:
    def emit(e: Emitter, array: Any, *index: Any) -> None:
        """Start fetching `array[index]` from memory. An index out of bounds is harmless."""
        e.prefetch(e.address(e.kinds[0], array, list(index), ir.IntType(8)), cache_level)

    return operation(types.void)(emit)


# The L2 cache can await more lines at once, so a long stream that stops there stalls no arithmetic.
prefetch = _prefetcher(1)
prefetch_far = _prefetcher(2)


@operation(VECTOR)
def splat(e: Emitter, number: Any) -> Any:
    return e.splat(e.context.cast(e.builder, number, e.kinds[0], types.float32))


@operation(VECTOR)
def fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return e.fma(a, b, c)


@operation(VECTOR)
def maximum(e: Emitter, a: Any, b: Any) -> Any:
    return e.pick(a, ">", b)


@operation(VECTOR)
def where_above(e: Emitter, a: Any, b: Any, value: Any) -> Any:
    """`value` where a > b, else 0."""
    return e.builder.select(e.builder.fcmp_ordered(">", a, b), value, FLOATS(0.0))


@operation(types.float32)
def lane_sum(e: Emitter, value: Any) -> Any:
    return e.fold(value, e.builder.fadd)


@operation(types.float32)
def lane_max(e: Emitter, value: Any) -> Any:
    return e.fold(value, lambda a, b: e.pick(a, ">", b))


@operation(VECTOR)
def exp(e: Emitter, x: Any) -> Any:
    """e to the x, for x up to 88. It is exactly 0 below -80, minus infinity included."""
    b = e.builder
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to the integer n, and 127 is the exponent's bias.
    rounder = FLOATS(1.5 * 2**23 + 127)
    biased = e.fma(x, FLOATS(1 / math.log(2)), rounder)
    n = b.fsub(biased, rounder)
    coarse = 355 / 512  # ln 2 in so few bits that its product with n is exact
    r = e.fma(n, FLOATS(coarse - math.log(2)), e.fma(n, FLOATS(-coarse), x))
    series = FLOATS(1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = e.fma(series, r, FLOATS(1 / math.factorial(power)))
    two_to_n = b.bitcast(b.shl(b.bitcast(biased, INTS), INTS(23)), FLOATS)
    vanishes = b.fcmp_ordered("<", x, FLOATS(-80.0))
    return b.select(vanishes, FLOATS(0.0), b.fmul(series, two_to_n))


@operation(VECTOR)
def fast_exp(e: Emitter, x: Any) -> Any:
    """As `exp`, with half the multiplications and an error of up to 1e-5."""
    b = e.builder
    rounder = FLOATS(1.5 * 2**23 + 127)
    power = b.fmul(x, FLOATS(1 / math.log(2)))
    biased = b.fadd(power, rounder)
    fraction = b.fsub(power, b.fsub(biased, rounder))
    series = FLOATS(_EXP2[0])
    for coefficient in _EXP2[1:]:
        series = e.fma(series, fraction, FLOATS(coefficient))
    two_to_n = b.bitcast(b.shl(b.bitcast(biased, INTS), INTS(23)), FLOATS)
    return b.select(b.fcmp_ordered("<", x, FLOATS(-80.0)), FLOATS(0.0), b.fmul(series, two_to_n))


@operation(lambda tile, *_: tile)
def add_outer(e: Emitter, tile: Any, matrix: Any, column: Any, vector: Any) -> Any:
    """The step of every matrix product: tile[i] + matrix[i, column] * vector, for each row i."""
    for row in range(len(e.kinds[0])):
        at = e.address(e.kinds[1], matrix, [column.type(row), column], ir.FloatType())
        total = e.fma(e.splat(e.builder.load(at)), vector, e.builder.extract_value(tile, row))
        tile = e.builder.insert_value(tile, total, row)
        e.barrier()
    return tile


@operation(types.void)
def store_tile(e: Emitter, tile: Any, matrix: Any, column: Any) -> None:
    """Write tile[i] from `matrix[i, column]` on, for each row i."""
    for row in range(len(e.kinds[0])):
        at = e.address(e.kinds[1], matrix, [column.type(row), column], FLOATS)
        e.builder.store(e.builder.extract_value(tile, row), at, align=4)


@operation(types.void)
def add_tile(e: Emitter, tile: Any, scale: Any, matrix: Any) -> None:
    """matrix[i, :16] += tile[i] * scale, for each row i."""
    b = e.builder
    index = e.context.get_value_type(types.intp)
    for row in range(len(e.kinds[0])):
        at = e.address(e.kinds[2], matrix, [index(row), index(0)], FLOATS)
        b.store(e.fma(b.extract_value(tile, row), scale, b.load(at, align=4)), at, align=4)


def tiled(tallest: int, width: int = 1, vector: Vector = VECTOR) -> Callable[[Any], Any]:
    """Turns the helper `f(tile, *args)` into `f(rows, *args)`, which starts from a tile of zeros.

    Registers cannot be indexed at run time, so it is compiled for each height up to the tallest.
    """

    def define(function: Any) -> Any:
        def emit(e: Emitter, rows: Any, *args: Any) -> None:
            b = e.builder
            for height in range(1, tallest + 1):
                kinds = (types.UniTuple(vector, height * width), *e.kinds[1:])
                with b.if_then(b.icmp_signed("==", rows, rows.type(height))):
                    tile = cgutils.pack_array(b, [vector.lanes(None)] * (height * width))
                    e.call_compiled(function.translate(kinds), tile, *args)

        return operation(types.void)(emit)

    return define
