"""One layer's experts, as stages for a team of threads. A *pair* is a token and one of its experts.

The stages are: route each token; sort the pairs by expert, and cut them into jobs; run each job
through its expert; add up each token's results, best expert first. The products are those of the
`cpu` back end's linear layers, so a row's bits do not depend on the rows that share its job.
"""

from typing import NamedTuple

import numpy as np

from nanoserve.backends.cpu import callbacks, layers, linear, simd, stages, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.layers import ExpertsKernel, PostNorm
from nanoserve.backends.cpu.linear import BAND, Packed, Scratch
from nanoserve.backends.cpu.rows import Array, ceil_div, matrix, normalize, padded
from nanoserve.backends.cpu.simd import LANES

ROUTER_ROWS = 4  # the router scores this many experts in one pass over a token
# With this many jobs for each thread, threads take whole jobs. With fewer, they share every job.
JOBS_TO_WORK_ALONE = 4
COUNTER_SETS = 4  # one job needs this many sets of counters


class Routing(NamedTuple):
    norm: PostNorm
    weight: Array  # [expert, input], padded with zeros
    bias: Array
    scales: Array
    renormalize: bool


class PackedExperts(NamedTuple):
    routing: Routing
    up: Packed  # the first expert's `up` and `down`, which tell Numba the types in `table`
    down: Packed
    table: Array  # [up or down, expert, bytes]


class ExpertsScratch(NamedTuple):
    """Working memory, which all layers share."""

    chosen: Array  # [token, rank]: the token's experts, best first
    weights: Array  # [token, rank]: the weights of their outputs
    places: Array  # [token, rank]: the pair's index among the sorted pairs
    pairs: Array  # the token of each sorted pair
    pair_numbers: Array  # for adapters: each sorted pair's token * the number of experts + expert
    score_updates: Array  # [token, expert]: what adapters add to the router's scores
    outputs: Array  # [sorted pair, hidden]
    ends: Array  # [expert]: where its sorted pairs end
    scores: Array  # this field and those after it have a part for each thread
    inputs: Array
    inner: Array
    counters: Array
    scratch: Scratch


class BoundExperts(NamedTuple):
    """One layer's experts, with the memory that they work in.

    A thread may fall behind by whole layers, so each layer has its own jobs and counters.
    """

    weights: PackedExperts
    room: ExpertsScratch
    # [job, 3]: an expert, and a range of sorted pairs. The last row holds the number of jobs.
    jobs: Array
    counters: Array  # for jobs that all threads share


@kernel
def make_room(
    tokens: int, count: int, active: int, hidden: int, size: int, depth: int, threads: int
) -> ExpertsScratch:
    return ExpertsScratch(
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
def _score(routing: Routing, row: Array, updates: Array, line: Array, scores: Array) -> None:
    simd.store(simd.splat(0), line, padded(len(row)) - LANES)
    normalize(row, routing.norm.weights, routing.norm.eps, line)
    for expert in range(0, len(routing.weight), ROUTER_ROWS):
        a = simd.splat(0)
        b = simd.splat(0)
        c = simd.splat(0)
        d = simd.splat(0)
        for i in range(0, routing.weight.shape[1], LANES):
            x = simd.load(line, i)
            a = simd.fma(x, simd.load(routing.weight, expert, i), a)
            b = simd.fma(x, simd.load(routing.weight, expert + 1, i), b)
            c = simd.fma(x, simd.load(routing.weight, expert + 2, i), c)
            d = simd.fma(x, simd.load(routing.weight, expert + 3, i), d)
        scores[expert] = simd.lane_sum(a)
        scores[expert + 1] = simd.lane_sum(b)
        scores[expert + 2] = simd.lane_sum(c)
        scores[expert + 3] = simd.lane_sum(d)
    for expert in range(len(routing.bias)):
        scores[expert] += routing.bias[expert] + updates[expert]


@helper
def _choose(routing: Routing, scores: Array, chosen: Array, weights: Array) -> None:
    """Pick a token's best experts. A tie goes to the first, and a NaN makes all weights NaN."""
    peak = scores[0]
    total = np.float32(0)
    for score in scores:
        peak = max(peak, score)
    for expert in range(len(scores)):
        scores[expert] = np.exp(scores[expert] - peak)
        total += scores[expert]
    kept = total * np.float32(0)  # zero, or NaN if any score is NaN
    for rank in range(len(chosen)):
        best = 0
        for expert in range(len(scores)):
            if scores[expert] > scores[best] or scores[best] < 0:
                best = expert
        chosen[rank] = best
        weights[rank] = scores[best]
        scores[best] = -1  # marks the expert as taken
        kept += weights[rank]
    divisor = kept if routing.renormalize else total
    for rank in range(len(chosen)):
        weights[rank] *= routing.scales[chosen[rank]] / divisor


@helper
def _sort(layer: BoundExperts, tokens: int) -> None:
    """Sort the pairs by expert, with a counting sort, and cut each expert's pairs into jobs."""
    room = layer.room
    jobs = layer.jobs
    count = 0
    start = 0
    for expert in range(len(room.ends)):
        room.ends[expert] = 0
    for token in range(tokens):
        for expert in room.chosen[token]:
            room.ends[expert] += 1
    for expert in range(len(room.ends)):
        rows = room.ends[expert]
        room.ends[expert] = start
        bands = ceil_div(rows, BAND)
        for band in range(bands):
            jobs[count, 0] = expert
            jobs[count, 1] = start + rows * band // bands
            jobs[count, 2] = start + rows * (band + 1) // bands
            count += 1
        start += rows
    for token in range(tokens):
        for rank in range(room.chosen.shape[1]):
            expert = room.chosen[token, rank]
            place = room.ends[expert]
            room.places[token, rank] = place
            room.pairs[place] = token
            room.ends[expert] = place + 1
            room.pair_numbers[place] = token * len(room.ends) + expert
    jobs[-1, 0] = count
    for job in range(len(layer.counters)):
        team.reset(layer.counters[job])


@helper
def _run_job(thread: int, alone: bool, layer: BoundExperts, job: int, x: Array) -> None:
    packed = layer.weights
    room = layer.room
    scratch = layer.room.scratch
    expert = layer.jobs[job, 0]
    first = layer.jobs[job, 1]
    end = layer.jobs[job, 2]
    scratch = Scratch(scratch.inputs, scratch.sums, scratch.line, room.pair_numbers[first:end])
    member = thread
    first_row = 0
    counters = room.counters[thread] if alone else layer.counters[job]
    if alone:
        member = 0
        first_row = thread * BAND
        sums = scratch.sums[thread : thread + 1]
        scratch = Scratch(scratch.inputs[first_row:], sums, scratch.line[thread:], scratch.tokens)
        team.reset(counters)
    # Each thread copies all the rows, which is quicker than to wait for another.
    inputs = room.inputs[thread * BAND :][: end - first]
    inner = room.inner[first_row:][: end - first]
    for row in range(end - first):
        normalize(x[room.pairs[first + row]], x[:0], 0.0, inputs[row])
    up = callbacks.get(packed.up, packed.table[0, expert])
    linear.stage(member, inputs, up, x[:0], inner, scratch, counters)
    down = callbacks.get(packed.down, packed.table[1, expert])
    outputs = room.outputs[first:end]
    linear.stage(member, inner, down, x[:0], outputs, scratch, counters[2:])


@helper
def _add_up(room: ExpertsScratch, token: int, y: Array) -> None:
    zero = simd.splat(0)
    for i in range(0, len(y), LANES):
        total = zero
        for rank in range(room.places.shape[1]):
            output = simd.load_within(room.outputs[room.places[token, rank]], i, len(y), zero)
            total = simd.fma(simd.splat(room.weights[token, rank]), output, total)
        simd.store_within(total + simd.load_within(y, i, len(y), zero), y, i, len(y))


@helper
def _stages(layer: BoundExperts, thread: int, x: Array, y: Array, counters: Array) -> None:
    """One thread's share of y += experts(x)."""
    room = layer.room
    routing = layer.weights.routing
    done = 0
    run = team.run_length(len(x), len(room.scores))
    token = team.next_job(counters[0], -1, run)
    while token < len(x):
        updates = room.score_updates[token]
        _score(routing, x[token], updates, room.scratch.line[thread], room.scores[thread])
        _choose(
            routing, room.scores[thread, : len(room.ends)], room.chosen[token], room.weights[token]
        )
        done += 1
        token = team.next_job(counters[0], token, run)
    team.finish(counters[0], done, len(x))

    done = 0
    if team.claim(counters[1]) == 0:  # the first thread to get here sorts for all
        _sort(layer, len(x))
        done = 1
    team.finish(counters[1], done, 1)

    jobs = layer.jobs[-1, 0]
    alone = jobs >= len(layer.counters)
    done = 0
    job = team.claim(counters[2]) if alone else 0
    while job < jobs:
        _run_job(thread, alone, layer, job, x)
        done += 1
        job = team.claim(counters[2]) if alone else job + 1
    if alone:
        team.finish(counters[2], done, jobs)

    done = 0
    run = team.run_length(len(x), len(room.scores))
    token = team.next_job(counters[3], -1, run)
    while token < len(x):
        _add_up(room, token, y[token])
        done += 1
        token = team.next_job(counters[3], token, run)
    team.finish(counters[3], done, len(x))


_bind = layers.mlp_binder(_stages)


@kernel
def bind(layer: BoundExperts, record: Array) -> int:
    """Write the layer into `record`. Returns the address of the callback that runs it."""
    return int(_bind(layer, record))


@team.together
@helper
def _work(thread: int, mlp: ExpertsKernel, x: Array, y: Array, counters: Array) -> None:
    layers.call_mlp(mlp.function, mlp.record, thread, x, y, counters)


@kernel
def run(mlp: ExpertsKernel, x: Array, y: Array, threads: int) -> None:
    """y += experts(x), outside the kernel that runs all layers."""
    counters = np.zeros((stages.COUNTER_SETS, team.COUNTER_WORDS), np.intp)
    _work(threads, mlp, x, y, counters)
