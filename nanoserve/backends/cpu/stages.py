"""Lets a feature put its own attention into the kernel that runs all layers.

That kernel calls the feature's by its address, so neither is compiled again for the other. A stage
is a helper `f(record, thread, layer, queries, out, counters)`, which every thread runs. `record` is
a named tuple of the feature's choice, and `counters` are `COUNTER_SETS` fresh sets for `team`.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.simd import Emitter, operation

RECORD_BYTES = 4096
COUNTER_SETS = 8
_WORD = cgutils.intp_t
_ENTRY = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])  # takes the addresses of two structs
_KINDS = types.intp, types.intp, types.float32[:, :, ::1], types.float32[:, ::1], types.intp[:, ::1]


class Stage(NamedTuple):
    functions: Array  # for each layer, an address; or 0 for the usual attention
    record: Array  # its bytes. Their owner keeps the record's arrays alive


NO_STAGE = Stage(np.empty(0, np.intp), np.empty(0, np.uint8))


def binder(stage: Any) -> Any:
    """Makes `bind(record, bytes)` for kernels: it stores the record and returns the address."""

    def emit(e: Emitter, record: Any, room: Any) -> Any:
        assert e.context.get_abi_sizeof(record.type) <= RECORD_BYTES
        e.builder.store(record, e.address(e.kinds[1], room, [_WORD(0)], record.type), align=1)
        entry = ir.Function(e.builder.module, _ENTRY, e.builder.module.get_unique_name("stage"))
        entry.linkage = "internal"
        b = ir.IRBuilder(entry.append_basic_block())
        rest = ir.LiteralStructType(list(map(e.context.get_value_type, _KINDS)))
        own, given = (
            b.load(b.inttoptr(address, kind.as_pointer()), align=1)
            for address, kind in zip(entry.args, (record.type, rest), strict=True)
        )
        values = cgutils.unpack_tuple(b, given, len(_KINDS))
        Emitter(e.context, b, ()).call_compiled(
            stage.translate((e.kinds[0], *_KINDS)), own, *values
        )
        b.ret_void()
        return e.builder.ptrtoint(entry, _WORD)

    return operation(types.intp)(emit)


@operation(types.void)
def call(e: Emitter, function: Any, record: Any, *values: Any) -> None:
    assert e.kinds[2:] == _KINDS
    b = e.builder
    given = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, values))
    addresses = e.address(e.kinds[1], record, [_WORD(0)], _WORD), given
    b.call(b.inttoptr(function, _ENTRY.as_pointer()), [b.ptrtoint(a, _WORD) for a in addresses])


@team.together
@helper
def _work(thread: int, stage: Stage, layer: int, queries: Array, out: Array, jobs: Array) -> None:
    call(stage.functions[layer], stage.record, thread, layer, queries, out, jobs)


@kernel
def run(stage: Stage, layer: int, queries: Array, out: Array, threads: int) -> None:
    """One layer's stage by itself."""
    _work(
        threads, stage, layer, queries, out, np.zeros((COUNTER_SETS, team.COUNTER_WORDS), np.intp)
    )
