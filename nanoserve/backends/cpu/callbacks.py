"""Lets the core's kernels call a feature's helper by its address.

The core's kernels and the feature's helper are then compiled once each, and not once for every
combination. The helper's first argument is a *record*: a named tuple that the feature defines, and
that the core holds only as bytes. The feature must keep the arrays in its record alive.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu.jit import kernel
from nanoserve.backends.cpu.simd import Emitter, operation

RECORD_BYTES = 4096
_WORD = cgutils.intp_t
_ENTRY = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])  # takes the addresses of two structs


def callback(*kinds: Any) -> tuple[Callable[[Any], Any], Any]:
    """Define a kind of callback, whose arguments after the record have these types.

    Returns two functions, `binder` for the feature and `call` for the core's kernels.
    `binder(helper)` makes `bind(record, bytes)`, which stores the record and returns an address.
    `call(address, bytes, *arguments)` then runs the helper.
    """

    def binder(function: Any) -> Any:
        def bind(e: Emitter, record: Any, room: Any) -> Any:
            assert e.context.get_abi_sizeof(record.type) <= RECORD_BYTES
            e.builder.store(record, e.address(e.kinds[1], room, [_WORD(0)], record.type), align=1)
            entry = ir.Function(e.builder.module, _ENTRY, e.builder.module.get_unique_name("entry"))
            entry.linkage = "internal"
            b = ir.IRBuilder(entry.append_basic_block())
            rest = ir.LiteralStructType(list(map(e.context.get_value_type, kinds)))
            stored_record = b.load(b.inttoptr(entry.args[0], record.type.as_pointer()), align=1)
            given = b.load(b.inttoptr(entry.args[1], rest.as_pointer()), align=1)
            values = cgutils.unpack_tuple(b, given, len(kinds))
            callee = function.translate((e.kinds[0], *kinds))
            Emitter(e.context, b, ()).call_compiled(callee, stored_record, *values)
            b.ret_void()
            return e.builder.ptrtoint(entry, _WORD)

        return operation(types.intp)(bind)

    def call(e: Emitter, function: Any, record: Any, *values: Any) -> None:
        assert e.kinds[2:] == kinds
        b = e.builder
        given = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, values))
        addresses = e.address(e.kinds[1], record, [_WORD(0)], _WORD), given
        b.call(b.inttoptr(function, _ENTRY.as_pointer()), [b.ptrtoint(a, _WORD) for a in addresses])

    return binder, operation(types.void)(call)


# Numba's lists take a second to compile in every process. So a list of records is kept as a table
# of bytes too, with a row for each.


@operation(types.void)
def _put(e: Emitter, record: Any, row: Any) -> None:
    assert e.context.get_abi_sizeof(record.type) <= RECORD_BYTES
    e.builder.store(record, e.address(e.kinds[1], row, [_WORD(0)], record.type), align=1)


@operation(lambda like, _: like)
def get(e: Emitter, like: Any, row: Any) -> Any:
    """The record that `put` wrote to this row. `like` is any record of the same type."""
    return e.builder.load(e.address(e.kinds[1], row, [_WORD(0)], like.type), align=1)


@kernel
def put(record: Any, row: Any) -> None:
    _put(record, row)
