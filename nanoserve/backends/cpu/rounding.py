"""Rounds a linear layer's weights to int16, and keeps outlier channels from costing precision.

Rounding a row to a fixed length spends most of the range on its largest numbers. But a model may
make one input hundreds of times larger than the rest, and its weights that much smaller. So each
column of weights is divided by its size, and the input is multiplied by it: the *balance*.

Balances and scales are powers of two. A bfloat16 weight has only eight significant bits, so all but
the smallest are then rounded without any error, which an outlier among the inputs would multiply.
float32 weights have more bits, and keep what rounding left of them in one more byte.

Training in float32 moves a 16-bit model's weights by far less than a step of the rounding, which
would move every one of them back. So such weights are *dithered*: a fixed noise of under half a
step is added before rounding, and their change survives on average.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import QkvWeights
from nanoserve.backends.cpu import integer, simd
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.products import DEPTH_BLOCK, MAX_PANELS, REMAINDER_STEPS
from nanoserve.backends.cpu.rows import Array, padded, raw
from nanoserve.backends.cpu.simd import LANES
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Norm
from nanoserve.support.host import in_shares

# Of one block of the depth. Rounding lengthens n numbers by up to sqrt(n), which is 32 here.
# Even so, this times `integer.LENGTH` stays under 2**31.
WEIGHT_LENGTH = 65_000
AT_A_TIME = 1 << 20  # quantised weights that are turned into floats
_NO_REMAINDERS = np.empty((0, 0, 0, 4), np.int16)
_DITHER_STARTS = 4099  # each row of weights starts at another place in the noise
_DITHER = np.frombuffer(hashlib.shake_128().digest(2 * (_DITHER_STARTS + 2 * DEPTH_BLOCK)), "<i2")
_DITHER = (_DITHER / 65_800).astype(np.float32)  # so a whole number of steps stays as it is

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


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


@helper
def _round_block(weights: Array, factors: Array, dither: Array, pairs: Array, left: Array) -> float:
    """Round one output's weights in a block of the depth, and return their scale.

    Unless `left` is empty, `dither` is added, and `left` gets what the rounding left of each.
    """
    squares = simd.splat(0)
    peak = simd.splat(0)
    for i in range(0, len(factors), LANES):
        w = simd.load(weights, i) * simd.load(factors, i)
        squares = squares + w * w
        peak = simd.maximum(w * w, peak)
    scale = np.sqrt(simd.lane_sum(squares) + 1e-30) / WEIGHT_LENGTH
    least = np.sqrt(np.float64(simd.lane_max(peak))) / integer.LENGTH
    if least > scale:  # unlike max(), this keeps a NaN
        scale = least
    scale = np.exp2(np.ceil(np.log2(scale)))
    inverse = np.float32(1 / scale)
    for i in range(0, len(factors), LANES):
        w = simd.load(weights, i) * simd.load(factors, i)
        if len(left):
            steps = w * simd.splat(inverse)
            integer.store_rounded(steps + simd.load(dither, i), np.float32(1), pairs, i)
            rest = steps - integer.load_shorts(pairs, i, False)
            integer.store_rounded(rest, np.float32(REMAINDER_STEPS), left, i)
        else:
            integer.store_rounded(w, inverse, pairs, i)
    return float(scale)


class Rounded(NamedTuple):
    """The fields of `PanelWeights`. The last axis has the outputs of a strip."""

    panels: Array  # [unit, strip, pair of inputs, output] int32
    scales: Array  # [unit, strip, block of the depth, output]
    remainders: Array  # like `panels`, in int16: pairs of int8. Only float32 weights have any
    balance: Array


@kernel
def _round_panels(
    weights: Array,
    factors: Array,
    noise: Array,
    out: Rounded,
    turn: int,
    turns: int,
    first: int,
    end: int,
) -> None:
    """Fill a matrix's panels from `first` to `end`. It takes this turn among the matrices."""
    # Rows that lay a power of two apart would compete for the same few lines of the L1 cache.
    pairs = np.empty((LANES, DEPTH_BLOCK + LANES), np.int32)
    left = np.empty((LANES, DEPTH_BLOCK + LANES if out.remainders.size else 0), np.int32)
    for panel in range(first, end):
        unit, in_unit = divmod(panel * turns + turn, MAX_PANELS)
        strip, across = divmod(in_unit, WIDTH)
        column = across * LANES
        for block in range(out.scales.shape[2]):
            start = 2 * DEPTH_BLOCK * block
            its_factors = factors[start : start + 2 * DEPTH_BLOCK]
            scales = out.scales[unit, strip, block, column:]
            for lane in range(LANES):
                row = panel * LANES + lane
                if row < len(weights):
                    its_weights = weights[row, start:]
                    dither = noise[(1021 * row + start) % _DITHER_STARTS :]
                    scales[lane] = _round_block(
                        its_weights, its_factors, dither, pairs[lane], left[lane]
                    )
                else:
                    scales[lane] = 0
                    pairs[lane].fill(0)
                    left[lane].fill(0)
            for pair in range(len(its_factors) // 2):
                target = out.panels[unit, strip, start // 2 + pair, column:]
                for lane in range(LANES):
                    target[lane] = pairs[lane, pair]
            for pair in range(len(its_factors) // 2 if out.remainders.size else 0):
                narrow = out.remainders[unit, strip, start // 2 + pair, column:]
                for lane in range(LANES):
                    narrow[lane] = left[lane, pair] & 0xFF | left[lane, pair] >> 8 & 0xFF00


def _padded_rows(weights: Tensor) -> Array:
    """In the stored type, as the kernels read it."""
    extra = -weights.shape[1] % LANES
    return raw((F.pad(weights, (0, extra)) if extra else weights).contiguous())


def _is_near_16_bits(matrix: Array) -> bool:
    """Whether float32 weights cluster beside bfloat16 or float16 numbers."""
    if matrix.dtype != np.float32:
        return False
    sample = matrix[:: max(len(matrix) // 64, 1)].view(np.int32).ravel()
    # In other weights, the first four bits that those types lack take all 16 values equally often.
    counts = [np.bincount(sample >> (lacking - 4) & 15).max() for lacking in (16, 13)]
    return bool(max(counts) > 1.2 * len(sample) / 16)


def round_weights(weights: Sequence[Tensor], allocate: Allocate, threads: int) -> Rounded:
    """Matrices that read the same input. Their panels take turns."""
    outputs, inputs = weights[0].shape
    matrices = [_padded_rows(matrix) for matrix in weights]
    width = padded(inputs)
    squares = np.zeros(width, np.float32)
    for matrix in matrices:
        _add_squares(matrix, squares)
    balance = np.sqrt(squares * np.float32(inputs / outputs) + np.float32(1e-20))  # about 1
    balance = np.exp2(np.log2(balance.astype(np.float64)).round()).astype(np.float32)

    units = math.ceil(outputs * len(weights) / (MAX_PANELS * LANES))
    has_remainders = any(matrix.dtype == torch.float32 for matrix in weights)
    noise = _DITHER if any(map(_is_near_16_bits, matrices)) else np.zeros_like(_DITHER)

    def strips(depth: int, dtype: torch.dtype) -> Array:
        return allocate((units, MAX_PANELS // WIDTH, depth, WIDTH * LANES), dtype).numpy()

    out = Rounded(
        panels=strips(width // 2, torch.int32),
        scales=strips(math.ceil(width / (2 * DEPTH_BLOCK)), torch.float32),
        remainders=strips(width // 2, torch.int16) if has_remainders else _NO_REMAINDERS,
        balance=balance[:inputs],
    )

    def round_units(share: range) -> None:
        first = share.start * MAX_PANELS // len(weights)
        end = share.stop * MAX_PANELS // len(weights)
        for turn, matrix in enumerate(matrices):
            _round_panels(matrix, 1 / balance, noise, out, turn, len(weights), first, end)

    in_shares(round_units, units, threads if outputs * inputs > AT_A_TIME else 1)
    return out


@kernel
def _weighted_sums(weights: Array, gains: Array, shifts: Array, out: Array) -> None:
    """out[0] = weights**2 @ gains, and out[1] = weights @ shifts, summed in a fixed order."""
    for row in range(len(weights)):
        squares = simd.splat(0)
        total = simd.splat(0)
        for i in range(0, weights.shape[1], LANES):
            w = simd.load(weights, row, i)
            squares = simd.fma(w * w, simd.load(gains, i), squares)
            total = simd.fma(w, simd.load(shifts, i), total)
        out[0, row] = simd.lane_sum(squares)
        out[1, row] = simd.lane_sum(total)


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
    norm = source.norm
    shifts = torch.zeros(inputs) if norm.bias is None else norm.bias.float()
    gains_and_shifts = _padded_rows(torch.stack([norm.weight.float().square(), shifts]))
    pieces = []
    step = max(AT_A_TIME // inputs, 1)
    for first in range(0, outputs, step):
        weights = source.qkv.matrix.take_outputs(slice(first, first + step)).dense()
        sums = np.empty((2, len(weights)))
        _weighted_sums(_padded_rows(weights), gains_and_shifts[0], gains_and_shifts[1], sums)
        pieces.append(sums)
    squares, offset = np.concatenate(pieces, axis=1)
    squares += 1e-20 + np.square(offset + (0 if bias is None else bias.double().numpy()))
    q, k, v = np.split(squares.reshape(-1, size), [spec.heads, spec.heads + kv_heads])
    for x, head_norm in zip((q, k), qk_norms or (), strict=False):
        x *= (head_norm.weight.double().numpy() ** 2 + 1e-20) / x.mean(1, keepdims=True)
    q = q.reshape(kv_heads, -1, size).mean(1)
    for x in (q, k):  # RoPE mixes the two channels of a pair
        mean = (x[:, :pairs] + x[:, pairs : 2 * pairs]) / 2
        x[:, :pairs] = mean
        x[:, pairs : 2 * pairs] = mean
    # Unlike powers, square roots have the same bits on every processor.
    factors = np.sqrt([np.sqrt(k / q), np.sqrt(q / k), 1 / v, v]).astype(np.float32)
    return np.pad(factors, [(0, 0), (0, 0), (0, padded(size) - size)], constant_values=1)
