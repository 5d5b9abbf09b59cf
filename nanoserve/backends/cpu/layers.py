"""All of a model's layers in one kernel call: the loop of `Decoder.forward`, compiled.

A layer's weights push everything else out of the CPU's caches, which makes the Python between two
kernels as slow as the kernels. The stages here are the separate kernels' own, with the same bits.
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
    layer_group: int


class Step(NamedTuple):
    """A batch, and buffers for the activations between stages."""

    x: Array
    cos_sin: Array
    slot_mapping: Array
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
    x, nothing, queries, attended = step.x, step.x[:0], step.queries, step.attention_output
    for i in range(len(table)):
        layer, jobs = _get(first, table[i]), counters[i]
        group, cache = layer.layer_group, layer.cache
        slots, tables = step.slot_mapping[group], step.tables[group]
        linear.stage(thread, x, layer.qkv, nothing, step.qkv, room, jobs[0])
        store.stage(thread, step.qkv, layer.norms, step.cos_sin, slots, cache, queries, jobs[1])
        attention.stage(thread, queries, layer.rule, cache, tables, group, plan, attended, jobs[2:])
        linear.stage(thread, attended, layer.out, x, x, room, jobs[4])
        linear.stage(thread, x, layer.up, nothing, step.inner, room, jobs[5])
        linear.stage(thread, step.inner, layer.down, x, x, room, jobs[6])


@kernel
def forward(
    first: Layer, table: Array, step: Step, starts: Array, lengths: Array, threads: int
) -> None:
    """Turns `step.x` into the last layer's output. `first` gives the type of the table's rows."""
    depth = max(step.x.shape[1], step.inner.shape[1], step.attention_output.shape[1])
    room = linear.scratch(len(step.x), depth, threads)
    plan = attention.plan(step.queries, first.cache, len(starts) - 1, starts, lengths, threads)
    counters = np.zeros((len(table), 7, team.COUNTER_WORDS), np.intp)  # a set for each stage
    _work(threads, first, table, step, room, plan, counters)
