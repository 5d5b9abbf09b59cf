"""The recurrence in Triton. A program takes one head of one chunk, and keeps S in registers."""

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.families.recurrent import state
from nanoserve.families.recurrent.state import STATE_LOG, Heads
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Batch
from nanoserve.model.variants import Recurrence

HEADER = tl.constexpr(state.HEADER)
HISTORY = tl.constexpr(state.HISTORY)
EPS = tl.constexpr(state.EPS)
LOG = tl.constexpr(STATE_LOG)


@triton.jit
def _mixed(window: tl.tensor, taps: tl.tensor) -> tl.tensor:
    x = tl.sum(window * taps, 0)
    return x / (1 + tl.exp(-x))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + EPS)


@triton.jit
def _under(index: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A mask of the indices under `size`; or of none, unless `wanted`."""
    return index < tl.where(wanted, size, 0)


@triton.jit
def _next_inputs(
    logged: tl.tensor, given: tl.tensor, kept: tl.tensor, i: tl.tensor, size: tl.tensor,
    is_new: tl.tensor, is_draft: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """One part of a token's inputs, from the log or the projection. A draft's go into the log."""
    x = tl.load(logged + i, mask=i < tl.where(is_new, 0, size), other=0.0)
    x += tl.load(given, mask=_under(i, size, is_new), other=0.0).to(tl.float32)
    tl.debug_barrier()  # the log is rewritten in place
    tl.store(kept + i, x, mask=_under(i, size, is_draft))
    return x


@triton.jit(
    do_not_specialize=["group_stride", "table_width"],
    do_not_specialize_on_alignment=["starts", "ends", "drafts", "tables"],
)
def _recur(
    projected: tl.tensor, rates: tl.tensor, memory: tl.tensor, out: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, drafts: tl.tensor, tables: tl.tensor,
    group_stride: tl.tensor, table_width: tl.tensor, place_stride: tl.tensor,
    columns: tl.tensor, convolution: tl.tensor, step_bias: tl.tensor, decay_rate: tl.tensor,
    norm: tl.tensor, homes: tl.tensor,
    HEADS: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PROJECTED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, SCALE: tl.constexpr,
    NORM_EPS: tl.constexpr, KEY_DIMS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = 2 * KEYS + SIZE
    ROW: tl.constexpr = WIDTH + 16
    LOG_AT: tl.constexpr = HEADER + KEYS * SIZE
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    end = tl.load(ends + chunk)
    last_token = tl.load(starts + chunk + 1)
    start = end - (last_token - tl.load(starts + chunk))
    settled = end - tl.load(drafts + chunk)
    if start >= end:  # padding
        return
    table = tables + tl.load(homes + 3 * head).to(tl.int64) * group_stride + chunk * table_width
    home = memory + tl.load(homes + 3 * head + 1).to(tl.int64) * place_stride
    home += tl.load(homes + 3 * head + 2)
    depth = tl.maximum(start - 1, 0) // BLOCK_SIZE
    old = home + tl.load(table + depth).to(tl.int64) * BLOCK_STRIDE
    # A warm-up step reads a block that was never written, so this is kept in range.
    saved = depth * BLOCK_SIZE + tl.load(old, mask=start > 0, other=0.0).to(tl.int32)
    first = tl.minimum(tl.maximum(saved, start - LOG), start)

    key = tl.arange(0, KEY_DIMS)
    dim = tl.arange(0, DIMS)
    slot = tl.arange(0, 4)[:, None]
    is_key = key < KEYS
    is_dim = dim < SIZE
    rate = tl.arange(0, 2)
    matrix = HEADER + key[:, None] * SIZE + dim
    in_matrix = is_key[:, None] & is_dim
    s = tl.load(old + matrix, mask=_under(key, KEYS, start > 0)[:, None] & is_dim, other=0.0)
    # The windows have the inputs of position p in row p % 4. They start with three from the log.
    back = (slot - first + HISTORY) & 3
    earlier = old + LOG_AT + back * ROW
    known = _under(back, HISTORY, start > 0)
    qs = tl.load(earlier + key, mask=known & is_key, other=0.0)
    ks = tl.load(earlier + KEYS + key, mask=known & is_key, other=0.0)
    vs = tl.load(earlier + 2 * KEYS + dim, mask=known & is_dim, other=0.0)
    q_at = tl.load(columns + 4 * head) + key
    k_at = tl.load(columns + 4 * head + 1) + key
    v_at = tl.load(columns + 4 * head + 2) + dim
    gate_at = tl.load(columns + 4 * head + 3) + dim
    tl.debug_barrier()

    position = first
    for base in range(start // BLOCK_SIZE * BLOCK_SIZE, end, BLOCK_SIZE):
        new = home + tl.load(table + base // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
        stop = tl.minimum(base + BLOCK_SIZE, end)
        checkpoint = tl.minimum(tl.maximum(tl.maximum(settled, base), position), stop)
        for p in range(position, stop + 1):
            if p == checkpoint:
                tl.store(new, (checkpoint - base).to(tl.float32))
                tl.store(new + matrix, s, mask=in_matrix)
                age = (slot - p + HISTORY) & 3
                history = new + LOG_AT + age * ROW
                tl.store(history + key, qs, mask=(age < HISTORY) & is_key)
                tl.store(history + KEYS + key, ks, mask=(age < HISTORY) & is_key)
                tl.store(history + 2 * KEYS + dim, vs, mask=(age < HISTORY) & is_dim)
            if p < stop:
                token = (last_token - end + p).to(tl.int64)
                fresh = start <= p
                draft = checkpoint <= p
                logged = old + LOG_AT + (HISTORY + p - first) * ROW
                kept = new + LOG_AT + (HISTORY + p - checkpoint) * ROW
                given = projected + token * PROJECTED
                newest = slot == (p & 3)
                k_channel = KEYS + key
                v_channel = 2 * KEYS + dim
                q = _next_inputs(logged, given + q_at, kept, key, KEYS, fresh, draft)
                k = _next_inputs(logged + KEYS, given + k_at, kept + KEYS, key, KEYS, fresh, draft)
                v = _next_inputs(
                    logged + 2 * KEYS, given + v_at, kept + 2 * KEYS, dim, SIZE, fresh, draft
                )
                both = rates + (2 * token + rate) * HEADS + head
                pair = _next_inputs(logged + WIDTH, both, kept + WIDTH, rate, 2, fresh, draft)
                qs = tl.where(newest, q[None, :], qs)
                ks = tl.where(newest, k[None, :], ks)
                vs = tl.where(newest, v[None, :], vs)
                taps = convolution + (head * 4 + ((slot - p + HISTORY) & 3)) * WIDTH
                q = _unit(_mixed(qs, tl.load(taps + key, mask=is_key[None, :], other=0.0)))
                k = _unit(_mixed(ks, tl.load(taps + k_channel, mask=is_key[None, :], other=0.0)))
                v = _mixed(vs, tl.load(taps + v_channel, mask=is_dim[None, :], other=0.0))
                strength = 1 / (1 + tl.exp(-tl.sum(tl.where(rate == 0, pair, 0.0), 0)))
                step = tl.sum(tl.where(rate == 1, pair, 0.0), 0) + tl.load(step_bias + head)
                step = tl.where(step > 20, step, tl.log(1 + tl.exp(step)))
                s *= tl.exp(-tl.load(decay_rate + head) * step)
                s += k[:, None] * ((v - tl.sum(s * k[:, None], 0)) * strength)[None, :]
                y = tl.sum(s * q[:, None], 0) * SCALE
                wanted = _under(dim, SIZE, fresh)
                inverse_rms = tl.rsqrt(tl.sum(y * y, 0) / SIZE + NORM_EPS)
                y *= inverse_rms * tl.load(norm + dim, mask=is_dim, other=0.0)
                gate = tl.load(given + gate_at, mask=wanted, other=0.0).to(tl.float32)
                y *= gate / (1 + tl.exp(-gate))
                tl.store(out + (token * HEADS + head) * SIZE + dim, y, mask=wanted)
        position = stop


def recurrence(backend: Backend, spec: AttentionSpec, heads: Heads, eps: float) -> Recurrence:
    key_dims = triton.next_power_of_2(spec.state_key_size)
    dims = triton.next_power_of_2(spec.head_size)

    def run(qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        out = qkv_gate.new_empty((len(rates), spec.heads * spec.head_size))
        tables = batch.tables
        _recur[tables.shape[1], spec.heads](
            qkv_gate, rates, memory, out, batch.starts, batch.lengths[0], batch.drafts, tables,
            tables.stride(0), tables.stride(1), memory.stride(0), *heads,
            spec.heads, spec.state_key_size, spec.head_size, qkv_gate.shape[1], spec.block_size,
            memory.stride(1), spec.scale, eps, key_dims, dims, num_warps=8, num_stages=1,
        )  # fmt: skip
        return out

    return run
