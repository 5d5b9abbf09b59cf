"""The recurrence on the `cpu` back end. A job is one head of one chunk.

A head's state matrix S is stored in strips of 16 columns, so that each pass over a strip reads
memory in order.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.cpu import simd, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, matrix, normalize, sigmoid
from nanoserve.backends.cpu.simd import LANES
from nanoserve.families.recurrent.state import EPS, HEADER, HISTORY, STATE_LOG, STATE_TAPS, Heads
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Batch
from nanoserve.model.variants import Recurrence


class PackedRecurrence(NamedTuple):
    """A recurrent layer, in the form that kernels read. The arrays are the fields of `Heads`."""

    columns: Array
    convolution: Array
    step_bias: Array
    decay_rate: Array
    norm: Array
    homes: Array
    keys: int
    block_size: int
    scale: float
    eps: float


class RecurrenceInputs(NamedTuple):
    """One step's tokens and block tables, and the array that their outputs go to."""

    projected: Array
    rates: Array
    memory: Array
    starts: Array
    ends: Array
    drafts: Array
    tables: Array
    out: Array


def recurrence(backend: Any, spec: AttentionSpec, heads: Heads, eps: float) -> Recurrence:
    layer = PackedRecurrence(
        columns=heads.columns.numpy(),
        convolution=heads.convolution.numpy(),
        step_bias=heads.step_bias.numpy(),
        decay_rate=heads.decay_rate.numpy(),
        norm=heads.norm[None].numpy(),
        homes=heads.homes.numpy(),
        keys=spec.state_key_size,
        block_size=spec.block_size,
        scale=spec.scale,
        eps=eps,
    )

    def run(qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        out = torch.empty(len(rates), spec.heads * spec.head_size)
        step = RecurrenceInputs(
            projected=qkv_gate.numpy(),
            rates=rates.numpy(),
            memory=memory.numpy(),
            starts=batch.starts.numpy(),
            ends=batch.lengths[0].numpy(),
            drafts=batch.drafts.numpy(),
            tables=batch.tables.numpy(),
            out=out.numpy(),
        )
        _recur(layer, step, backend.threads)
        return out

    return run


@helper
def _copy(source: Array, target: Array, count: int) -> None:
    for i in range(0, count, LANES):
        simd.store(simd.load(source, i), target, i)


@helper
def _inverse_length(x: Array) -> Any:
    squares = simd.splat(0)
    for i in range(0, len(x), LANES):
        squares = simd.fma(simd.load(x, i), simd.load(x, i), squares)
    return np.float32(1) / np.sqrt(simd.lane_sum(squares) + np.float32(EPS))


@helper
def _advance(
    layer: PackedRecurrence, head: int, position: int, window: Array, state: Array, mixed: Array
) -> None:
    """Update a head's state by one token, and leave the output in `mixed`, where v was.

    `window` has the inputs of position p in row p % 4. Their convolution gives q, k and v.
    """
    keys = layer.keys
    taps = layer.convolution[head]
    zero = simd.splat(0)
    width = taps.shape[1]
    newest = window[position % STATE_TAPS]
    for i in range(0, width, LANES):
        x = zero
        for tap in range(STATE_TAPS):
            inputs = simd.load(window, (position + 1 + tap) % STATE_TAPS, i)
            x = simd.fma(inputs, simd.load(taps, tap, i), x)
        simd.store(x * sigmoid(x), mixed, i)
    q = mixed[:keys]
    k = mixed[keys : 2 * keys]
    v = mixed[2 * keys : width]
    of_q = simd.splat(_inverse_length(q) * layer.scale)
    of_k = simd.splat(_inverse_length(k))
    step = np.float64(newest[width + 1] + layer.step_bias[head])
    softplus = step if step > 20 else np.log1p(np.exp(step))
    decay = simd.splat(np.exp(-layer.decay_rate[head] * softplus))
    strength = sigmoid(simd.splat(newest[width])) * of_k
    for column in range(0, len(v), LANES):
        strip = state[column * keys :]
        # The sums alternate between a and b, so that no addition waits for the one before it.
        a = zero
        b = zero
        for i in range(0, keys, 2):
            a = simd.fma(simd.load(strip, np.uintp(i * LANES)), simd.splat(k[np.uintp(i)]), a)
            b = simd.fma(
                simd.load(strip, np.uintp(i * LANES + LANES)), simd.splat(k[np.uintp(i + 1)]), b
            )
        change = (simd.load(v, column) - (a + b) * decay * of_k) * strength
        a = zero
        b = zero
        for i in range(keys):
            at = np.uintp(i * LANES)
            row = simd.fma(simd.splat(k[np.uintp(i)]), change, simd.load(strip, at) * decay)
            simd.store(row, strip, at)
            updated = simd.fma(row, simd.splat(q[np.uintp(i)]), a)
            a = b
            b = updated
        simd.store((a + b) * of_q, v, column)


@helper
def _read_token(
    layer: PackedRecurrence, step: RecurrenceInputs, head: int, token: int, row: Array
) -> None:
    keys = layer.keys
    size = layer.norm.shape[1]
    columns = layer.columns[head]
    for part in range(3):  # q, k and v
        count = size if part == 2 else keys
        _copy(step.projected[token, columns[part] :], row[part * keys :], count)
    row[2 * keys + size] = step.rates[token, head]
    row[2 * keys + size + 1] = step.rates[token, len(layer.columns) + head]


@helper
def _write_token(
    layer: PackedRecurrence, step: RecurrenceInputs, head: int, token: int, output: Array
) -> None:
    size = layer.norm.shape[1]
    gates = step.projected[token, layer.columns[head, 3] :]
    normalize(output, layer.norm, layer.eps, output)
    for i in range(0, size, LANES):
        gate = simd.load(gates, i)
        simd.store(simd.load(output, i) * gate * sigmoid(gate), step.out, token, head * size + i)


@helper
def _run_head(
    layer: PackedRecurrence,
    step: RecurrenceInputs,
    chunk: int,
    head: int,
    state: Array,
    rows: Array,
) -> None:
    """Run one head over one chunk, from the state that its last block holds.

    The log can be read and written in place, because an entry only ever moves towards its start.
    """
    window = rows[:STATE_TAPS]
    mixed = rows[STATE_TAPS]
    width = rows.shape[1]
    block_size = layer.block_size
    end = int(np.intp(step.ends[chunk]))
    last_token = int(np.intp(step.starts[chunk + 1]))
    start = end - (last_token - step.starts[chunk])
    settled = end - step.drafts[chunk]
    table = step.tables[layer.homes[head, 0], chunk]
    place = layer.homes[head, 1]
    offset = layer.homes[head, 2]
    old = step.memory[place, table[max(start - 1, 0) // block_size], offset:]
    log_at = HEADER + len(state)
    first = start
    if start:  # a warm-up step reads a block that was never written, so this is kept in range
        saved_slots = int(old[0]) if 0 <= old[0] <= block_size else 0
        saved = (start - 1) // block_size * block_size + saved_slots
        first = min(max(saved, start - STATE_LOG), start)
    for i in range(0, len(state), LANES):
        simd.store(simd.load(old, HEADER + i) if start else simd.splat(0), state, i)
    for back in range(HISTORY):
        for i in range(0, width, LANES):
            inputs = simd.load(old, log_at + back * width + i) if start else simd.splat(0)
            simd.store(inputs, window, (first + 1 + back) % STATE_TAPS, i)
    position = first
    for depth in range(start // block_size, (end - 1) // block_size + 1):
        new = step.memory[place, table[depth], offset:]
        base = depth * block_size
        stop = min(base + block_size, end)
        checkpoint = min(max(settled, base, position), stop)
        while True:
            if position == checkpoint:
                new[0] = checkpoint - base
                _copy(state, new[HEADER:], len(state))
                for back in range(HISTORY):
                    earlier = window[(position + 1 + back) % STATE_TAPS]
                    _copy(earlier, new[log_at + back * width :], width)
            if position == stop:
                break
            row = window[position % STATE_TAPS]
            token = last_token - (end - position)
            if position < start:
                _copy(old[log_at + (HISTORY + position - first) * width :], row, width)
            else:
                _read_token(layer, step, head, token, row)
            if position >= checkpoint:
                _copy(row, new[log_at + (HISTORY + position - checkpoint) * width :], width)
            _advance(layer, head, position, window, state, mixed)
            if position >= start:
                _write_token(layer, step, head, token, mixed[2 * layer.keys :])
            position += 1


@team.together
@helper
def _work(
    thread: int,
    layer: PackedRecurrence,
    step: RecurrenceInputs,
    states: Array,
    rows: Array,
    counters: Array,
) -> None:
    heads = len(layer.columns)
    chunks = len(step.ends)
    job = team.claim(counters)
    while job < chunks * heads:
        chunk = chunks - 1 - job // heads  # the last chunks are the long ones, so they go first
        head = job % heads
        _run_head(layer, step, chunk, head, states[thread], rows[thread * (STATE_TAPS + 1) :])
        job = team.claim(counters)


@kernel
def _recur(layer: PackedRecurrence, step: RecurrenceInputs, threads: int) -> None:
    states = matrix(threads, layer.keys * layer.norm.shape[1])
    rows = matrix(threads * (STATE_TAPS + 1), layer.convolution.shape[2] + LANES)
    _work(threads, layer, step, states, rows, np.zeros(team.COUNTER_WORDS, np.intp))
