"""The small kernels between the matrix products. Each computes in float32 and rounds once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import SIGMOID_FORMS, SWIGLU_LIMITS, Activation, Norm


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * SIZE + i
    inside = i < SIZE
    row = load_floats(x + at, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / SIZE, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + EPS) * load_floats(weight + i, inside)
    if bias is not None:
        row += load_floats(bias + i, inside)
    if residual is not None:
        row += load_floats(residual + at, inside)
    tl.store(out + at, row, mask=inside)


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    width = triton.next_power_of_2(x.shape[1])
    warps = 4 if width < 4096 else 8
    _norm[(len(x),)](
        x, norm.weight, norm.bias, residual, out, norm.eps, x.shape[1], width, num_warps=warps
    )
    return out


class ActivationForm(NamedTuple):
    """The constants that `activated` takes. See `SIGMOID_FORMS` and `SWIGLU_LIMITS`."""

    linear: float | None = None  # None for no activation
    cubic: float | None = None  # None for the exact GELU
    limit: float | None = None


def form_of(activation: Activation | None) -> ActivationForm:
    if activation is None:
        return ActivationForm()
    if activation == "gelu":
        return ActivationForm(linear=0.5**0.5)
    return ActivationForm(*SIGMOID_FORMS[activation], SWIGLU_LIMITS.get(activation))


@triton.jit
def activated(
    x: tl.tensor, value: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if LIMIT is not None:  # these comparisons keep a NaN
        x = tl.where(x > LIMIT, LIMIT, x)
        value = tl.where(value > LIMIT, LIMIT, tl.where(value < -LIMIT, -LIMIT, value)) + 1
    if CUBIC is None:
        y = x * (1 + tl.erf(x * LINEAR)) / 2
    else:
        y = x / (1 + tl.exp(-x * (LINEAR + CUBIC * x * x)))
    return y * value if GATED else y


@triton.jit
def _activate(
    source: tl.tensor, out: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr,
    LIMIT: tl.constexpr, GATED: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at = source + row * (SIZE + GATED * SIZE) + i
    x = load_floats(at, i < SIZE)
    value = load_floats(at + GATED * SIZE, i < SIZE)
    y = activated(x, value, LINEAR, CUBIC, LIMIT, GATED)
    tl.store(out + row * SIZE + i, y, mask=i < SIZE)


def activate(x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    """Gated rows hold the gate, and then the value that it multiplies."""
    size = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((len(x), size))
    _activate[len(x), triton.cdiv(size, 1024)](x, out, *form_of(activation), int(gated), size, 1024)
    return out


@triton.jit
def _rotated(
    source: tl.tensor, norm: tl.tensor, angles: tl.tensor, at: tl.tensor, inside: tl.tensor,
    EPS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The heads at `source + at`, normed, with dimensions d and d + HALF turned as a pair."""
    dim = tl.arange(0, DIMS)[None, :]
    to_partner = tl.where(dim < HALF, HALF, -HALF)
    turning = dim < 2 * HALF
    x = load_floats(source + at, inside)
    partner = load_floats(source + at + to_partner, inside & turning)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None]
        x *= scale * load_floats(norm + dim, dim < SIZE)
        partner *= scale * load_floats(norm + dim + to_partner, turning)
    if HALF > 0:
        cos = tl.load(angles + dim % HALF)
        sin = tl.load(angles + HALF + dim % HALF)
        x = tl.where(turning, x * cos + partner * tl.where(dim < HALF, -sin, sin), x)
    return x


@triton.jit
def _in_range(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """As `narrowed` in paged_attention.py: fp8 saturates, and in other types overflow is NaN."""
    if LIMIT <= 448:
        x = tl.where(x == x, tl.clamp(x, -LIMIT, LIMIT), x)  # a clamp alone would lose a NaN
    else:
        x = tl.where(tl.abs(x) <= LIMIT, x, float("nan"))
    return x


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor,
    cache: tl.tensor, queries: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    EPS: tl.constexpr, HALF: tl.constexpr, LIMIT: tl.constexpr,
    ANGLE_ROWS: tl.constexpr, BLOCK_STRIDE: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS query heads of one token, and the KV heads of the same numbers."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    at = head * SIZE + dim
    angles = cos_sin + token * (ANGLE_ROWS * HALF)
    source = qkv + token * ((HEADS + 2 * KV_HEADS) * SIZE)

    inside = (head < HEADS) & (dim < SIZE)
    for_queries = angles + (ANGLE_ROWS - 2) * HALF
    q = _rotated(source, q_norm, for_queries, at, inside, EPS, SIZE, DIMS, HALF)
    tl.store(queries + token * (HEADS * SIZE) + at, q, mask=inside)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0 and tl.program_id(1) * ROWS < KV_HEADS:  # padding has no slot
        stored = (head < KV_HEADS) & (dim < SIZE)
        k = _rotated(source + HEADS * SIZE, k_norm, angles, at, stored, EPS, SIZE, DIMS, HALF)
        v = load_floats(source + (HEADS + KV_HEADS) * SIZE + at, stored)
        keys = cache + slot // BLOCK_SIZE * BLOCK_STRIDE + slot % BLOCK_SIZE * KV_HEADS * SIZE + at
        tl.store(keys, _in_range(k, LIMIT), mask=stored)
        tl.store(keys + BLOCK_SIZE * KV_HEADS * SIZE, _in_range(v, LIMIT), mask=stored)


def rotate_and_store(
    spec: AttentionSpec, q_norm: Norm | None, k_norm: Norm | None,
    qkv: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor,
) -> Tensor:  # fmt: skip
    queries = qkv.new_empty((len(qkv), spec.heads, spec.head_size))
    rows = 8
    stored_heads = spec.kv_heads if spec.kv_from is None else 0
    eps = q_norm.eps if q_norm else 0.0
    largest = min(torch.finfo(cache.dtype).max, 1e38)
    _rotate_and_store[len(qkv), triton.cdiv(spec.heads, rows)](
        qkv, q_norm and q_norm.weight, k_norm and k_norm.weight, cos_sin, slots, cache, queries,
        spec.heads, stored_heads, spec.head_size, cache.shape[2], eps, cos_sin.shape[2], largest,
        cos_sin.shape[1], cache.stride(0), rows, triton.next_power_of_2(spec.head_size),
    )  # fmt: skip
    return queries
