"""All of a model's layers in one kernel call: `Layer.forward` of `models/decoder.py`, in a loop.

A product streams its weights through the caches, so Python then runs cold, and a decode would spend
as long between kernels as in them. The stages are those of the separate kernels, bit for bit.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import attention, linear, simd, store, team
from nanoserve.backends.cpu.attention import Plan
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.linear import Packed, Scratch
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.segments import ScoreRule
from nanoserve.backends.cpu.store import HeadNorms

LAYER_BYTES = 4096  # room for a `Layer`
_FIRST = cgutils.intp_t(0)


class Layer(NamedTuple):
    qkv: Packed
    out: Packed
    up: Packed
    down: Packed
    norms: HeadNorms
    rule: ScoreRule
    cache: Array
    group: int


class Step(NamedTuple):
    """A batch, and room for the activations between stages."""

    x: Array
    cos_sin: Array
    slots: Array
    tables: Array
    qkv: Array
    queries: Array
    attention_output: Array
    inner: Array


# Numba's lists take a second to compile in every process. So layers are kept in a table of bytes,
# as the structs that Numba makes of them, and their owner keeps the arrays alive.


@simd.operation(types.void)
def _put(e: simd.Emitter, layer: Any, row: Any) -> None:
    assert e.context.get_abi_sizeof(layer.type) <= LAYER_BYTES
    e.builder.store(layer, e.address(e.kinds[1], row, [_FIRST], layer.type), align=1)


@simd.operation(lambda like, _: like)
def _get(e: simd.Emitter, like: Any, row: Any) -> Any:
    return e.builder.load(e.address(e.kinds[1], row, [_FIRST], like.type), align=1)


@kernel
def put(layer: Layer, row: Array) -> None:
    _put(layer, row)


@team.together
@helper
def _work(
    thread: int, first: Layer, table: Array, step: Step, room: Scratch, plan: Plan, counters: Array
) -> None:
    x, nothing = step.x, step.x[:0]
    for i in range(len(table)):
        layer, job_counters = _get(first, table[i]), counters[i]
        linear.stage(thread, x, layer.qkv, nothing, step.qkv, room, job_counters[0])
        slots, tables = step.slots[layer.group], step.tables[layer.group]
        store.stage(
            thread,
            step.qkv,
            layer.norms,
            step.cos_sin,
            slots,
            layer.cache,
            step.queries,
            job_counters[1],
        )
        attention.stage(
            thread, step.queries, layer.rule, layer.cache, tables, layer.group, plan, step.attention_output,
            job_counters[2:],
        )  # fmt: skip
        linear.stage(thread, step.attention_output, layer.out, x, x, room, job_counters[4])
        linear.stage(thread, x, layer.up, nothing, step.inner, room, job_counters[5])
        linear.stage(thread, step.inner, layer.down, x, x, room, job_counters[6])


@kernel
def forward(
    first: Layer, table: Array, step: Step, starts: Array, lengths: Array, threads: int
) -> None:
    """Turns `step.x` into the last layer's output. `first` gives the type of the table's rows."""
    depth = max(step.x.shape[1], step.inner.shape[1], step.attention_output.shape[1])
    room = linear.scratch(len(step.x), depth, threads)
    plan = attention.plan(step.queries, first.cache, len(starts) - 1, starts, lengths, threads)
    _work(
        threads,
        first,
        table,
        step,
        room,
        plan,
        np.zeros((len(table), 7, team.COUNTER_WORDS), np.intp),
    )
