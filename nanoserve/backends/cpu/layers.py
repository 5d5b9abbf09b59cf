"""All of a model's layers in one kernel call: the loop of `Decoder.forward`, compiled.

A layer's weights push everything else out of the CPU's caches, which makes the Python between two
kernels as slow as the kernels. The stages here are the separate kernels' own, with the same bits.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from nanoserve.backends.cpu import attention, callbacks, linear, stages, store, team
from nanoserve.backends.cpu.attention import Plan
from nanoserve.backends.cpu.jit import helper, inlined, kernel
from nanoserve.backends.cpu.linear import Packed, Scratch
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, normalize
from nanoserve.backends.cpu.segments import ScoreRule
from nanoserve.backends.cpu.store import HeadNorms

ROWS_TO_HIDE_READING = 5  # in a band, for each thread that is reading from memory

# An MLP of a feature's own is a callback `f(record, thread, x, y, counters)`, which every thread
# runs. It adds its result to y, which may be x, and gets `stages.COUNTER_SETS` fresh counters.
mlp_binder, call_mlp = callbacks.callback(
    types.intp, types.float32[:, ::1], types.float32[:, ::1], types.intp[:, ::1]
)


class ExpertsKernel(NamedTuple):
    function: int  # its address, or zero for none
    record: Array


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
    q_norm: PostNorm  # these two are over all heads together
    k_norm: PostNorm
    experts: ExpertsKernel  # in place of `up` and `down`
    norms: HeadNorms
    rule: ScoreRule
    cache: Array
    layer_group: int
    rope: int
    number: int


class Step(NamedTuple):
    """A batch, and buffers for the activations between stages."""

    x: Array
    tokens: Array  # each row's place in the batch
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


@inlined
def _add_product(
    thread: int, inputs: Array, layer: Packed, norm: PostNorm, x: Array, spare: Array,
    room: Scratch, jobs: Array,
) -> None:  # fmt: skip
    """x += norm(layer(inputs))."""
    residual, out = (x[:0], spare[: len(x)]) if len(norm.weights) else (x, x)
    linear.stage(thread, inputs, layer, residual, out, room, jobs)
    if len(norm.weights):
        done = 0
        row = team.claim(jobs[2])
        while row < len(x):
            normalize(spare[row], norm.weights, norm.eps, spare[row])
            for i in range(x.shape[1]):
                x[row, i] += spare[row, i]
            done = done + 1
            row = team.claim(jobs[2])
        team.finish(jobs[2], done, len(x))


@helper
def _norm_all_heads(qkv: Array, q: PostNorm, k: PostNorm, jobs: Array) -> None:
    done = 0
    row = team.claim(jobs)
    while row < len(qkv):
        normalize(qkv[row], q.weights, q.eps, qkv[row])
        keys = qkv[row, q.weights.shape[1] :]
        normalize(keys, k.weights, k.eps, keys)
        done = done + 1
        row = team.claim(jobs)
    team.finish(jobs, done, len(qkv))


@inlined
def _half(
    thread: int, layer: Layer, after_attention: bool, step: Step, top: int, bottom: int,
    buffers: Buffers, room: Scratch, jobs: Array,
) -> None:  # fmt: skip
    """The stages before a layer's attention, or those after it, for some rows."""
    x = step.x[top:bottom]
    (qkv, attended, inner, spare) = buffers
    room = Scratch(room.inputs, room.sums, room.line, step.tokens[top:bottom])
    if after_attention:
        _add_product(thread, attended[top:bottom], layer.out, layer.out_norm, x, spare, room, jobs)
        if not layer.experts.function:
            inner = inner[: len(x)]
            linear.stage(thread, x, layer.up, x[:0], inner, room, jobs[3:])
            _add_product(thread, inner, layer.down, layer.down_norm, x, spare, room, jobs[5:])
    else:
        linear.stage(thread, x, layer.qkv, x[:0], qkv[: len(x)], room, jobs)
        if len(layer.q_norm.weights):
            _norm_all_heads(qkv[: len(x)], layer.q_norm, layer.k_norm, jobs[3])
        cos_sin = step.cos_sin[layer.rope, top:]
        slots = step.slot_mapping[layer.layer_group, top:]
        store.stage(
            thread, qkv[: len(x)], layer.norms, layer.rule, cos_sin, slots, layer.cache,
            step.queries[top:], room.line, jobs[2],
        )  # fmt: skip


@inlined
def _share_out(
    thread: int, layer: Layer, after_attention: bool, step: Step, bands: int, buffers: Buffers,
    room: Scratch, jobs: Array, own_jobs: Array,
) -> None:  # fmt: skip
    """With one band, the threads share each stage. With more, each takes whole bands alone.

    A band's activations then stay in one core's cache, and no stage has to wait for another thread.
    """
    rows = len(step.x)
    threads = len(room.sums)
    alone = bands > 1
    done = 0
    if alone:
        mine = thread * ceil_div(rows, bands)
        (qkv, attended, inner, spare) = buffers
        buffers = Buffers(qkv[mine:], attended, inner[mine:], spare[mine:])
        sums = room.sums[thread : thread + 1]
        room = Scratch(room.inputs[mine:], sums, room.line[thread:], room.tokens)
    member = 0 if alone else thread
    counters = own_jobs if alone else jobs
    for turn in range(bands):
        band = (thread * bands // threads + turn) % bands  # the same ones first, in every layer
        if not alone or team.claim(jobs[1 + band]) == 0:
            team.reset(own_jobs)
            top = rows * band // bands
            bottom = rows * (band + 1) // bands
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
    own_jobs = counters[4 * len(table) + thread]
    for i in range(len(table)):
        layer = callbacks.get(first, table[i])
        jobs = counters[4 * i :]
        for half in range(0 if step.stores else 1, 2 if step.finishes else 1):
            group = layer.layer_group
            out = buffers.attention_output
            own = step.stage
            if half and len(own.functions) and own.functions[layer.number]:
                function = own.functions[layer.number]
                stages.call(function, own.record, thread, layer.number, step.queries, out, jobs[2])
            elif half:
                attention.stage(
                    thread, step.queries, layer.rule, layer.cache, step.tables[group], group, plan,
                    out, jobs[2],
                )  # fmt: skip
            _share_out(thread, layer, half > 0, step, bands, buffers, room, jobs[half], own_jobs)
        if step.finishes and layer.experts.function:  # for all rows, so that each expert gets many
            call_mlp(layer.experts.function, layer.experts.record, thread, step.x, step.x, jobs[3])


@kernel
def forward(first: Layer, table: Array, step: Step, mlp_size: int, threads: int) -> None:
    """Turns `step.x` into the last layer's output. `first` gives the type of the table's rows."""
    (tokens, heads, size) = step.queries.shape
    hidden = step.x.shape[1]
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
    plan = attention.plan(
        step.queries, first.cache, tables, step.starts, step.lengths, threads, first.rule.block_size
    )
    shape = 4 * len(table) + threads, max(stages.COUNTER_SETS, 1 + bands), team.COUNTER_WORDS
    _work(threads, first, table, step, bands, buffers, room, plan, np.zeros(shape, np.intp))
