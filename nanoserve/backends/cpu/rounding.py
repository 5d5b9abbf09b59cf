"""Rounds a linear layer's weights to int16, and keeps outlier channels from costing precision.

Rounding a row to a fixed length spends most of the range on its largest numbers. But a model may
make one input hundreds of times larger than the rest, and its weights that much smaller. So each
column of weights is divided by its size, and the input is multiplied by it: the *balance*.

Balances and scales are powers of two. A bfloat16 weight has only eight significant bits, so all but
the smallest are then rounded without any error, which an outlier among the inputs would multiply.
float32 weights have more bits, and keep what rounding left of them in one more byte.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import QkvWeights
from nanoserve.backends.cpu import integer, simd
from nanoserve.backends.cpu.jit import kernel
from nanoserve.backends.cpu.products import DEPTH_BLOCK, REMAINDER_STEPS
from nanoserve.backends.cpu.rows import Array, padded
from nanoserve.backends.cpu.simd import LANES
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Norm

# Of one block of the depth. Rounding lengthens n numbers by up to sqrt(n) / 2, which is 16 here.
# Even so, this times `integer.LENGTH` stays under 2**31.
WEIGHT_LENGTH = 65_000
AT_A_TIME = 1 << 18  # weights that are widened to float32


@kernel
def _add_squares(weights: Array, columns: Array) -> None:
    """Every row counts as much as any other, so that a few large ones do not decide."""
    for row in weights:
        squares = simd.splat(0)
        for i in range(0, len(row), LANES):
            squares = simd.fma(simd.load(row, i), simd.load(row, i), squares)
        total = simd.lane_sum(squares)
        if total < np.inf:  # a row with a NaN spoils its own output, and no other
            share = simd.splat(1 / (total + 1e-30))
            for i in range(0, len(row), LANES):
                square = simd.load(row, i) * simd.load(row, i)
                simd.store(simd.fma(square, share, simd.load(columns, i)), columns, i)


@kernel
def _round(weights: Array, factors: Array, pairs: Array, scales: Array, left: Array) -> None:
    """`left` gets what the rounding left of each weight, unless it has no columns."""
    for row in range(len(weights)):
        for block in range(scales.shape[1]):
            first = 2 * DEPTH_BLOCK * block
            inputs = range(first, min(first + 2 * DEPTH_BLOCK, len(factors)), LANES)
            squares = simd.splat(0)
            peak = simd.splat(0)
            for i in inputs:
                w = simd.load(weights, row, i) * simd.load(factors, i)
                squares = squares + w * w
                peak = simd.maximum(w * w, peak)
            scale = np.sqrt(simd.lane_sum(squares) + 1e-30) / WEIGHT_LENGTH
            least = np.sqrt(np.float64(simd.lane_max(peak))) / integer.LENGTH
            if least > scale:  # unlike max(), this keeps a NaN
                scale = least
            scale = 2.0 ** np.ceil(np.log2(scale))
            scales[row, block] = scale
            for i in inputs:
                w = simd.load(weights, row, i) * simd.load(factors, i)
                integer.store_rounded(w, np.float32(1 / scale), pairs[row], i)
                if left.shape[1]:
                    rest = w * simd.splat(1 / scale) - integer.load_shorts(pairs[row], i, False)
                    integer.store_rounded(rest, np.float32(REMAINDER_STEPS), left[row], i)


class Rounded(NamedTuple):
    """Matrices that read the same input. The tensors start with [matrix, output]."""

    pairs: Tensor
    scales: Tensor
    remainders: Tensor | None  # pairs of int8, for float32 weights
    balance: Array


def round_weights(weights: Sequence[Tensor]) -> Rounded:
    outputs, inputs = weights[0].shape
    width = padded(weights[0].shape[1])
    step = max(AT_A_TIME // inputs, 1)
    parts = [
        (i, slice(at, at + step)) for i in range(len(weights)) for at in range(0, outputs, step)
    ]
    floats = torch.zeros(step, width)
    squares = np.zeros(width, np.float32)

    def widened(matrix: int, rows: slice) -> Array:
        count = len(weights[matrix][rows])
        floats[:count, :inputs] = weights[matrix][rows]
        return floats[:count].numpy()

    for part in parts:
        _add_squares(widened(*part), squares)
    balance = np.sqrt(squares * np.float32(inputs / outputs) + np.float32(1e-20))  # about 1
    balance = np.exp2(np.log2(balance).round())
    pairs = torch.empty(len(weights), outputs, width // 2, dtype=torch.int32)
    scales = torch.empty(len(weights), outputs, -(-width // (2 * DEPTH_BLOCK)))
    is_wide = any(matrix.dtype == torch.float32 for matrix in weights)
    left = torch.empty(len(weights), outputs, width // 2 if is_wide else 0, dtype=torch.int32)
    for part in parts:
        _round(widened(*part), 1 / balance, *(x[part].numpy() for x in (pairs, scales, left)))
    remainders = left.view(torch.int16).char().view(torch.int16) if is_wide else None
    return Rounded(pairs, scales, remainders, balance[:inputs])


def attention_balance(
    spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None, source: QkvWeights
) -> Array:
    """Factors that even out the channels of each head, [4, KV head, channel].

    They are for queries; for keys, their inverse; for values; and for the output, their inverse.
    How large a channel is, is estimated from the weights that make it.
    """
    kv_heads = spec.kv_heads
    size = spec.head_size
    pairs = source.rope_pairs
    bias = source.qkv.bias
    outputs, inputs = source.qkv.matrix.shape
    gains = source.norm.weight.float().numpy() ** 2
    squares = np.full(outputs, 1e-20)
    offset = np.zeros(outputs)
    step = max(4 * AT_A_TIME // inputs, 1)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        weight = source.qkv.matrix.take_outputs(rows).dense().float().numpy()
        squares[rows] += np.einsum("oi,oi,i->o", weight, weight, gains)
        if source.norm.bias is not None:
            offset[rows] = weight @ source.norm.bias.float().numpy()
    squares += np.square(offset + (0 if bias is None else bias.double().numpy()))
    q, k, v = np.split(squares.reshape(-1, size), [spec.heads, spec.heads + kv_heads])
    for x, norm in zip((q, k), qk_norms or (), strict=False):
        x *= (norm.weight.double().numpy() ** 2 + 1e-20) / x.mean(1, keepdims=True)
    q = q.reshape(kv_heads, -1, size).mean(1)
    for x in (q, k):  # RoPE mixes the two channels of a pair
        mean = (x[:, :pairs] + x[:, pairs : 2 * pairs]) / 2
        x[:, :pairs] = mean
        x[:, pairs : 2 * pairs] = mean
    factors = np.stack([(k / q) ** 0.25, (q / k) ** 0.25, v**-0.5, v**0.5]).astype(np.float32)
    return np.pad(factors, [(0, 0), (0, 0), (0, padded(size) - size)], constant_values=1)
