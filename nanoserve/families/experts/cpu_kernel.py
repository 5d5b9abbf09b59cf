"""One layer's experts, as stages for a team of threads. A *pair* is a token and one of its experts.

The stages are: route each token; sort the pairs by expert, and cut them into jobs; run each job
through its expert; add up each token's results, best expert first. The products are the back end's
own, so a row's bits do not depend on the rows that share its job.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import callbacks, layers, linear, simd, stages, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.layers import ExpertsKernel, PostNorm
from nanoserve.backends.cpu.linear import BAND, Packed, Scratch
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, normalize, padded
from nanoserve.backends.cpu.simd import LANES

ROUTER_ROWS = 4  # whose sums are made together
JOBS_TO_WORK_ALONE = 4  # for each thread. With fewer, all threads share every job
COUNTER_SETS = 4  # that a job needs


class Routing(NamedTuple):
    norm: PostNorm
    weight: Array  # [expert, input], padded with zeros
    bias: Array
    scales: Array
    renormalize: bool


class Weights(NamedTuple):
    routing: Routing
    up: Packed  # these two give the types of the table's rows
    down: Packed
    table: Array  # [up or down, expert, bytes]


class Room(NamedTuple):
    """For all layers."""

    chosen: Array  # these three are [token, rank]
    weights: Array
    places: Array  # where the pair stands when they are sorted
    pairs: Array  # the token of each sorted pair
    pair_numbers: Array  # for adapters: each sorted pair's token * the number of experts + expert
    score_updates: Array  # [token, expert]: what adapters add to the router's scores
    outputs: Array  # [sorted pair, hidden]
    ends: Array  # [expert]
    scores: Array  # the rest has a part for each thread
    inputs: Array
    inner: Array
    counters: Array
    scratch: Scratch


class Layer(NamedTuple):
    """A thread may fall behind by whole layers, so what it waits on belongs to one layer."""

    weights: Weights
    room: Room
    jobs: Array  # [job, 3]: an expert, and a range of sorted pairs. The last row has their number
    counters: Array  # for jobs that all threads share


@kernel
def make_room(
    tokens: int, count: int, active: int, hidden: int, size: int, depth: int, threads: int
) -> Room:
    return Room(
        np.zeros((tokens, active), np.intp),
        matrix(tokens, active),
        np.zeros((tokens, active), np.intp),
        np.zeros(tokens * active, np.intp),
        np.zeros(tokens * active, np.intp),
        np.zeros((tokens, count), np.float32),
        matrix(tokens * active, hidden),
        np.zeros(count, np.intp),
        matrix(threads, count + ROUTER_ROWS),
        matrix(threads * BAND, hidden),
        matrix(threads * BAND, size),
        np.zeros((threads, COUNTER_SETS, team.COUNTER_WORDS), np.intp),
        linear.scratch(threads * BAND, depth, threads),
    )


@helper
def _score(r: Routing, row: Array, updates: Array, line: Array, scores: Array) -> None:
    simd.store(simd.splat(0), line, padded(len(row)) - LANES)
    normalize(row, r.norm.weights, r.norm.eps, line)
    for e in range(0, len(r.weight), ROUTER_ROWS):
        a = b = c = d = simd.splat(0)
        for i in range(0, r.weight.shape[1], LANES):
            x = simd.load(line, i)
            a = simd.fma(x, simd.load(r.weight, e, i), a)
            b = simd.fma(x, simd.load(r.weight, e + 1, i), b)
            c = simd.fma(x, simd.load(r.weight, e + 2, i), c)
            d = simd.fma(x, simd.load(r.weight, e + 3, i), d)
        scores[e], scores[e + 1] = simd.lane_sum(a), simd.lane_sum(b)
        scores[e + 2], scores[e + 3] = simd.lane_sum(c), simd.lane_sum(d)
    for e in range(len(r.bias)):
        scores[e] += r.bias[e] + updates[e]


@helper
def _choose(r: Routing, scores: Array, chosen: Array, weights: Array) -> None:
    """A tie goes to the first. A NaN among the scores spoils the weights."""
    peak = scores[0]
    total = np.float32(0)
    for score in scores:
        peak = max(peak, score)
    for e in range(len(scores)):
        scores[e] = np.exp(scores[e] - peak)
        total += scores[e]
    kept = total * np.float32(0)
    for rank in range(len(chosen)):
        best = 0
        for e in range(len(scores)):
            best = e if scores[e] > scores[best] or scores[best] < 0 else best
        chosen[rank] = best
        weights[rank] = scores[best]
        scores[best] = -1
        kept += weights[rank]
    for rank in range(len(chosen)):
        weights[rank] *= r.scales[chosen[rank]] / (kept if r.renormalize else total)


@helper
def _sort(layer: Layer, tokens: int) -> None:
    room = layer.room
    jobs = layer.jobs
    count = 0
    start = 0
    for e in range(len(room.ends)):
        room.ends[e] = 0
    for token in range(tokens):
        for e in room.chosen[token]:
            room.ends[e] += 1
    for e in range(len(room.ends)):
        rows = room.ends[e]
        room.ends[e] = start
        bands = ceil_div(rows, BAND)
        for band in range(bands):
            jobs[count, 0] = e
            jobs[count, 1] = start + rows * band // bands
            jobs[count, 2] = start + rows * (band + 1) // bands
            count = count + 1
        start += rows
    for token in range(tokens):
        for rank in range(room.chosen.shape[1]):
            place = room.places[token, rank] = room.ends[room.chosen[token, rank]]
            room.pairs[place] = token
            room.ends[room.chosen[token, rank]] = place + 1
            room.pair_numbers[place] = token * len(room.ends) + room.chosen[token, rank]
    jobs[-1, 0] = count
    for job in range(len(layer.counters)):
        team.reset(layer.counters[job])


@helper
def _run_job(thread: int, alone: bool, layer: Layer, job: int, x: Array) -> None:
    w = layer.weights
    room = layer.room
    scratch = layer.room.scratch
    expert = layer.jobs[job, 0]
    first = layer.jobs[job, 1]
    end = layer.jobs[job, 2]
    scratch = Scratch(scratch.inputs, scratch.sums, scratch.line, room.pair_numbers[first:end])
    member = thread
    own = 0
    counters = room.counters[thread] if alone else layer.counters[job]
    if alone:
        member = 0
        own = thread * BAND
        sums = scratch.sums[thread : thread + 1]
        scratch = Scratch(scratch.inputs[own:], sums, scratch.line[thread:], scratch.tokens)
        team.reset(counters)
    # Each thread copies all the rows, which is quicker than to wait for another.
    inputs = room.inputs[thread * BAND :][: end - first]
    inner = room.inner[own:][: end - first]
    for row in range(end - first):
        normalize(x[room.pairs[first + row]], x[:0], 0.0, inputs[row])
    linear.stage(
        member, inputs, callbacks.get(w.up, w.table[0, expert]), x[:0], inner, scratch, counters
    )
    down = callbacks.get(w.down, w.table[1, expert])
    outputs = room.outputs[first:end]
    linear.stage(member, inner, down, x[:0], outputs, scratch, counters[2:])


@helper
def _add_up(room: Room, token: int, y: Array) -> None:
    zero = simd.splat(0)
    for i in range(0, len(y), LANES):
        total = zero
        for rank in range(room.places.shape[1]):
            output = simd.load_within(room.outputs[room.places[token, rank]], i, len(y), zero)
            total = simd.fma(simd.splat(room.weights[token, rank]), output, total)
        simd.store_within(total + simd.load_within(y, i, len(y), zero), y, i, len(y))


@layers.mlp_binder
@helper
def _bind(layer: Layer, thread: int, x: Array, y: Array, counters: Array) -> None:
    room = layer.room
    routing = layer.weights.routing
    done = 0
    token = team.claim(counters[0])
    while token < len(x):
        updates = room.score_updates[token]
        _score(routing, x[token], updates, room.scratch.line[thread], room.scores[thread])
        _choose(
            routing, room.scores[thread, : len(room.ends)], room.chosen[token], room.weights[token]
        )
        done = done + 1
        token = team.claim(counters[0])
    team.finish(counters[0], done, len(x))

    done = 1 if team.claim(counters[1]) == 0 else 0
    if done:
        _sort(layer, len(x))
    team.finish(counters[1], done, 1)

    jobs = layer.jobs[-1, 0]
    alone = jobs >= len(layer.counters)
    done = 0
    job = team.claim(counters[2]) if alone else 0
    while job < jobs:
        _run_job(thread, alone, layer, job, x)
        done = done + 1
        job = team.claim(counters[2]) if alone else job + 1
    if alone:
        team.finish(counters[2], done, jobs)

    done = 0
    token = team.claim(counters[3])
    while token < len(x):
        _add_up(room, token, y[token])
        done = done + 1
        token = team.claim(counters[3])
    team.finish(counters[3], done, len(x))


@kernel
def bind(layer: Layer, record: Array) -> int:
    return int(_bind(layer, record))


@team.together
@helper
def _work(thread: int, mlp: ExpertsKernel, x: Array, y: Array, counters: Array) -> None:
    layers.call_mlp(mlp.function, mlp.record, thread, x, y, counters)


@kernel
def run(mlp: ExpertsKernel, x: Array, y: Array, threads: int) -> None:
    """y += experts(x), outside the kernel that runs all layers."""
    _work(threads, mlp, x, y, np.zeros((stages.COUNTER_SETS, team.COUNTER_WORDS), np.intp))
