"""All of a model's layers in one kernel call: the loop of `Decoder.forward`, compiled.

A layer's weights push everything else out of the CPU's caches, which makes the Python between two
kernels as slow as the kernels. The stages here are the separate kernels' own, with the same bits.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from nanoserve.backends.cpu import attention, linear, simd, stages, store, team
from nanoserve.backends.cpu.attention import Plan
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.linear import Packed, Scratch
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, normalize
from nanoserve.backends.cpu.segments import ScoreRule
from nanoserve.backends.cpu.store import HeadNorms

LAYER_BYTES = 4096  # room for a `Layer`
ROWS_TO_HIDE_READING = 5  # in a band, for each thread that is reading from memory
_FIRST = cgutils.intp_t(0)


class PostNorm(NamedTuple):
    """Applied to a product before it is added to the residual stream, as in Gemma."""

    weights: Array  # empty if there is none
    eps: float


class Layer(NamedTuple):
    qkv: Packed
    out: Packed
    up: Packed
    down: Packed
    out_norm: PostNorm
    down_norm: PostNorm
    norms: HeadNorms
    rule: ScoreRule
    cache: Array
    layer_group: int
    rope: int
    number: int


class Step(NamedTuple):
    """A batch, and buffers for the activations between stages."""

    x: Array
    cos_sin: Array  # [rope, token, ...]
    slot_mapping: Array
    tables: Array
    starts: Array
    lengths: Array
    queries: Array
    stage: stages.Stage
    stores: bool  # whether to run the stages up to the storing of KV
    finishes: bool  # and whether to run those after it


class Buffers(NamedTuple):
    qkv: Array
    attention_output: Array
    inner: Array
    before_norm: Array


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


@helper
def _add_product(
    thread: int, inputs: Array, layer: Packed, norm: PostNorm, x: Array, spare: Array,
    room: Scratch, jobs: Array,
) -> None:  # fmt: skip
    """x += norm(layer(inputs))."""
    residual, out = (x[:0], spare[: len(x)]) if len(norm.weights) else (x, x)
    linear.stage(thread, inputs, layer, residual, out, room, jobs)
    if len(norm.weights):
        done, row = 0, team.claim(jobs[2])
        while row < len(x):
            normalize(spare[row], norm.weights, norm.eps, spare[row])
            for i in range(x.shape[1]):
                x[row, i] += spare[row, i]
            done, row = done + 1, team.claim(jobs[2])
        team.finish(jobs[2], done, len(x))


@helper
def _half(
    thread: int, layer: Layer, after_attention: bool, step: Step, top: int, bottom: int,
    buffers: Buffers, room: Scratch, jobs: Array,
) -> None:  # fmt: skip
    """The stages before a layer's attention, or those after it, for some rows."""
    x, (qkv, attended, inner, spare) = step.x[top:bottom], buffers
    if after_attention:
        _add_product(thread, attended[top:bottom], layer.out, layer.out_norm, x, spare, room, jobs)
        linear.stage(thread, x, layer.up, x[:0], inner[: len(x)], room, jobs[3:])
        _add_product(thread, inner[: len(x)], layer.down, layer.down_norm, x, spare, room, jobs[5:])
    else:
        linear.stage(thread, x, layer.qkv, x[:0], qkv[: len(x)], room, jobs)
        cos_sin, slots = step.cos_sin[layer.rope, top:], step.slot_mapping[layer.layer_group, top:]
        store.stage(
            thread, qkv[: len(x)], layer.norms, layer.rule, cos_sin, slots, layer.cache,
            step.queries[top:], room.line, jobs[2],
        )  # fmt: skip


@helper
def _share_out(
    thread: int, layer: Layer, after_attention: bool, step: Step, bands: int, buffers: Buffers,
    room: Scratch, jobs: Array, own_jobs: Array,
) -> None:  # fmt: skip
    """With one band, the threads share each stage. With more, each takes whole bands alone.

    A band's activations then stay in one core's cache, and no stage has to wait for another thread.
    """
    rows, threads, alone, done = len(step.x), len(room.sums), bands > 1, 0
    if alone:
        mine, (qkv, attended, inner, spare) = thread * ceil_div(rows, bands), buffers
        buffers = Buffers(qkv[mine:], attended, inner[mine:], spare[mine:])
        room = Scratch(room.inputs[mine:], room.sums[thread : thread + 1], room.line[thread:])
    member, counters = 0 if alone else thread, own_jobs if alone else jobs
    for turn in range(bands):
        band = (thread * bands // threads + turn) % bands  # the same ones first, in every layer
        if not alone or team.claim(jobs[1 + band]) == 0:
            team.reset(own_jobs)
            top, bottom = rows * band // bands, rows * (band + 1) // bands
            _half(member, layer, after_attention, step, top, bottom, buffers, room, counters)
            done += 1
    if alone:
        team.finish(jobs[0], done, bands)


@team.together
@helper
def _work(
    thread: int, first: Layer, table: Array, step: Step, bands: int, buffers: Buffers,
    room: Scratch, plan: Plan, counters: Array,
) -> None:  # fmt: skip
    own_jobs = counters[3 * len(table) + thread]
    for i in range(len(table)):
        layer, jobs = _get(first, table[i]), counters[3 * i :]
        for half in range(0 if step.stores else 1, 2 if step.finishes else 1):
            group, out, own = layer.layer_group, buffers.attention_output, step.stage
            if half and len(own.functions) and own.functions[layer.number]:
                function = own.functions[layer.number]
                stages.call(function, own.record, thread, layer.number, step.queries, out, jobs[2])
            elif half:
                attention.stage(
                    thread, step.queries, layer.rule, layer.cache, step.tables[group], group, plan,
                    out, jobs[2],
                )  # fmt: skip
            _share_out(thread, layer, half > 0, step, bands, buffers, room, jobs[half], own_jobs)


@kernel
def forward(first: Layer, table: Array, step: Step, mlp_size: int, threads: int) -> None:
    """Turns `step.x` into the last layer's output. `first` gives the type of the table's rows."""
    (tokens, heads, size), hidden = step.queries.shape, step.x.shape[1]
    # Each band reads all the weights. It needs rows enough that its arithmetic hides that.
    bands = threads * ceil_div(tokens, threads * linear.BAND)
    bands = bands if tokens >= bands * threads * ROWS_TO_HIDE_READING else 1
    rows = tokens if bands == 1 else threads * ceil_div(tokens, bands)
    buffers = Buffers(
        matrix(rows, (heads + 2 * first.cache.shape[1]) * size),
        matrix(tokens, heads * size),
        matrix(rows, mlp_size),
        matrix(rows, hidden),
    )
    room = linear.scratch(rows, max(hidden, mlp_size, heads * size), threads)
    tables = step.tables[0]
    plan = attention.plan(step.queries, first.cache, tables, step.starts, step.lengths, threads)
    shape = 3 * len(table) + threads, max(stages.COUNTER_SETS, 1 + bands), team.COUNTER_WORDS
    _work(threads, first, table, step, bands, buffers, room, plan, np.zeros(shape, np.intp))
