"""All of a model's layers in one kernel call: the loop of `Decoder.forward`, compiled.

A layer's weights push everything else out of the CPU's caches, which makes the Python between two
kernels as slow as the kernels. This kernel runs the same stages as the separate kernels do, so its
results have the same bits.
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

# A band needs this many rows for each thread, or it waits for its weights to come from memory.
ROWS_TO_HIDE_READING = 5

# A layer's experts are a callback `f(record, thread, x, y, counters)`, which every thread runs. It
# adds its result to y, which may be x, and gets `stages.COUNTER_SETS` fresh sets of counters.
mlp_binder, call_mlp = callbacks.callback(
    types.intp, types.float32[:, ::1], types.float32[:, ::1], types.intp[:, ::1]
)


class ExpertsKernel(NamedTuple):
    function: int  # the callback's address, or zero if the layer has no experts
    record: Array


class PostNorm(NamedTuple):
    """A norm of a linear layer's output, such as Gemma applies before it adds the residual."""

    weights: Array  # empty if there is none
    eps: float


class PackedLayer(NamedTuple):
    """One decoder layer's weights and KV cache, in the form that kernels read."""

    qkv: Packed
    out: Packed
    up: Packed
    down: Packed
    out_norm: PostNorm
    down_norm: PostNorm
    q_norm: PostNorm  # `q_norm` and `k_norm` span all heads together
    k_norm: PostNorm
    experts: ExpertsKernel  # in place of `up` and `down`
    norms: HeadNorms  # of each head by itself
    rule: ScoreRule
    cache: Array
    layer_group: int
    rope: int  # which of the step's `cos_sin` tables the layer uses
    number: int  # the layer's index in the model


class StepArrays(NamedTuple):
    """One step's batch, as arrays."""

    x: Array  # [row, hidden]: the residual stream, which the layers update in place
    tokens: Array  # each row's index in the batch
    cos_sin: Array  # [rope, token, ...]
    slot_mapping: Array
    tables: Array
    starts: Array
    lengths: Array
    queries: Array
    stage: stages.Stage
    stores: bool  # whether to run the stages up to the storing of KV
    finishes: bool  # whether to run the stages from attention on


class Buffers(NamedTuple):
    """The activations between two stages."""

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
    if len(norm.weights):
        residual = x[:0]  # none, since the norm must come before the addition
        out = spare[: len(x)]
    else:
        residual = x
        out = x
    linear.stage(thread, inputs, layer, residual, out, room, jobs)
    if len(norm.weights):
        done = 0
        run = team.run_length(len(x), len(room.sums))
        row = team.next_job(jobs[2], -1, run)
        while row < len(x):
            normalize(spare[row], norm.weights, norm.eps, spare[row])
            for i in range(x.shape[1]):
                x[row, i] += spare[row, i]
            done += 1
            row = team.next_job(jobs[2], row, run)
        team.finish(jobs[2], done, len(x))


@helper
def _norm_all_heads(qkv: Array, q: PostNorm, k: PostNorm, threads: int, jobs: Array) -> None:
    done = 0
    run = team.run_length(len(qkv), threads)
    row = team.next_job(jobs, -1, run)
    while row < len(qkv):
        normalize(qkv[row], q.weights, q.eps, qkv[row])
        keys = qkv[row, q.weights.shape[1] :]
        normalize(keys, k.weights, k.eps, keys)
        done += 1
        row = team.next_job(jobs, row, run)
    team.finish(jobs, done, len(qkv))


@inlined
def _run_half(
    thread: int, layer: PackedLayer, after_attention: bool, step: StepArrays, top: int, bottom: int,
    buffers: Buffers, room: Scratch, jobs: Array,
) -> None:  # fmt: skip
    """Run the stages before a layer's attention, or after it, on rows `top` to `bottom`."""
    x = step.x[top:bottom]
    qkv, attended, inner, spare = buffers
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
            _norm_all_heads(qkv[: len(x)], layer.q_norm, layer.k_norm, len(room.sums), jobs[3])
        cos_sin = step.cos_sin[layer.rope, top:]
        slots = step.slot_mapping[layer.layer_group, top:]
        store.stage(
            thread, qkv[: len(x)], layer.norms, layer.rule, cos_sin, slots, layer.cache,
            step.queries[top:], room.line, jobs[2],
        )  # fmt: skip


@inlined
def _share_out(
    thread: int, layer: PackedLayer, after_attention: bool, step: StepArrays, bands: int,
    buffers: Buffers, room: Scratch, jobs: Array, solo_jobs: Array,
) -> None:  # fmt: skip
    """Divide half a layer among the threads. A *band* is a range of the batch's rows.

    With one band, all threads share each stage. With more, each thread takes whole bands alone. A
    band's activations then stay in one core's cache, and no stage has to wait for another thread.
    """
    rows = len(step.x)
    threads = len(room.sums)
    alone = bands > 1
    done = 0
    if alone:
        first_row = thread * ceil_div(rows, bands)
        qkv, attended, inner, spare = buffers
        buffers = Buffers(qkv[first_row:], attended, inner[first_row:], spare[first_row:])
        sums = room.sums[thread : thread + 1]
        room = Scratch(room.inputs[first_row:], sums, room.line[thread:], room.tokens)
    member = 0 if alone else thread
    counters = solo_jobs if alone else jobs
    for turn in range(bands):
        # In every layer, a thread tries the same bands first.
        band = (thread * bands // threads + turn) % bands
        is_claimed = not alone or team.claim(jobs[1 + band]) == 0
        if is_claimed:
            team.reset(solo_jobs)
            top = rows * band // bands
            bottom = rows * (band + 1) // bands
            _run_half(member, layer, after_attention, step, top, bottom, buffers, room, counters)
            done += 1
    if alone:
        team.finish(jobs[0], done, bands)


@team.together
@helper
def _work(
    thread: int, first: PackedLayer, table: Array, step: StepArrays, bands: int, buffers: Buffers,
    room: Scratch, plan: Plan, counters: Array,
) -> None:  # fmt: skip
    # Each layer has four rows of counters, and after those each thread has one for its solo bands.
    solo_jobs = counters[4 * len(table) + thread]
    for i in range(len(table)):
        layer = callbacks.get(first, table[i])
        jobs = counters[4 * i :]
        for half in range(0 if step.stores else 1, 2 if step.finishes else 1):
            after_attention = half > 0
            group = layer.layer_group
            out = buffers.attention_output
            functions = step.stage.functions  # a feature's replacements for attention
            if after_attention and len(functions) and functions[layer.number]:
                stages.call(
                    functions[layer.number], step.stage.record, thread, layer.number, step.queries,
                    out, jobs[2],
                )  # fmt: skip
            elif after_attention:
                attention.stage(
                    thread, step.queries, layer.rule, layer.cache, step.tables[group], group, plan,
                    out, jobs[2],
                )  # fmt: skip
            _share_out(
                thread, layer, after_attention, step, bands, buffers, room, jobs[half], solo_jobs
            )
        # The experts take all rows at once, and not in bands, so that each expert gets many rows.
        if step.finishes and layer.experts.function:
            call_mlp(layer.experts.function, layer.experts.record, thread, step.x, step.x, jobs[3])


@helper
def _quantized_depth(first: PackedLayer, table: Array) -> int:
    """The most floats that a quantised product needs in an input row."""
    depth = 0
    for row in table:
        layer = callbacks.get(first, row)
        depth = max(depth, layer.qkv.weights.quantized.depth, layer.out.weights.quantized.depth)
        depth = max(depth, layer.up.weights.quantized.depth, layer.down.weights.quantized.depth)
    return depth


@kernel
def forward(
    first: PackedLayer, table: Array, step: StepArrays, mlp_size: int, threads: int
) -> None:
    """Turn `step.x` into the last layer's output.

    Each row of `table` holds one `PackedLayer` as bytes. `first` tells Numba their type.
    """
    tokens, heads, size = step.queries.shape
    hidden = step.x.shape[1]
    # Each band reads all the weights, so it needs enough arithmetic to hide the wait for them.
    bands = threads * ceil_div(tokens, threads * linear.BAND)
    if tokens < bands * threads * ROWS_TO_HIDE_READING:
        bands = 1
    rows = tokens if bands == 1 else threads * ceil_div(tokens, bands)
    buffers = Buffers(
        matrix(rows, (heads + 2 * first.cache.shape[1]) * size),
        matrix(tokens, heads * size),
        matrix(rows, mlp_size),
        matrix(rows, hidden),
    )
    depth = max(hidden, mlp_size, heads * size, _quantized_depth(first, table))
    room = linear.scratch(rows, depth, threads)
    tables = step.tables[0]
    plan = attention.plan(
        step.queries, first.cache, tables, step.starts, step.lengths, threads, first.rule
    )
    shape = 4 * len(table) + threads, max(stages.COUNTER_SETS, 1 + bands), team.COUNTER_WORDS
    counters = np.zeros(shape, np.intp)
    _work(threads, first, table, step, bands, buffers, room, plan, counters)
