"""Sampling in one kernel, a program for each row, with nothing read back by the host.

It draws what `Backend.sample` defines, by the `cpu` back end's method for top-p: no sort, but a
redraw among the likelier tokens whenever a draw falls outside the nucleus. Top-k needs no
sort either, but a search for the least logit that it keeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve import step
from nanoserve.backends import noise
from nanoserve.backends.base import SamplingBatch

FIRST = tl.constexpr(noise.MULTIPLIERS[0])
SECOND = tl.constexpr(noise.MULTIPLIERS[1])
NEVER = tl.constexpr(-float("inf"))
NO_TOKEN = tl.constexpr(step.NO_TOKEN)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """A round of `noise.bits`, in 32-bit arithmetic."""
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 15)) * SECOND
    return x ^ (x >> 15)


@triton.jit
def _gumbel(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _mix(token.to(tl.uint32) ^ tl.load(key).to(tl.uint32))
    bits = _mix(bits ^ tl.load(key + 1).to(tl.uint32))
    v = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners have a small v, which 1 - v would round away; so the logarithm's series serves there.
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v / 5))))
    return -tl.log(tl.where(v < 1 / 32, series, -tl.log(1 - v)))


@triton.jit
def _scaled(
    row: tl.tensor, token: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return (tl.load(row + token, mask=token < VOCABULARY, other=NEVER) - peak) / temperature


@triton.jit
def _best(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, above: tl.tensor,
    key: tl.tensor, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first token with the largest score. With a key, the scores get noise."""
    best = tl.full([WIDTH], NEVER, tl.float32)
    winner = tl.zeros([WIDTH], tl.int32)
    for base in range(0, VOCABULARY, WIDTH):
        token = base + tl.arange(0, WIDTH)
        score = _scaled(row, token, peak, temperature, VOCABULARY)
        if key is not None:
            score = tl.where((score >= floor) & (score > above), score + _gumbel(token, key), NEVER)
        else:
            score = tl.where(score == score, score, -NEVER)  # NaN wins, so that it is noticed
        is_better = score > best
        best = tl.where(is_better, score, best)
        winner = tl.where(is_better, token, winner)
    return tl.min(tl.where(best == tl.max(best, 0), winner, VOCABULARY), 0)


@triton.jit
def _mass(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, above: tl.tensor,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mass = tl.zeros([WIDTH], tl.float32)
    for base in range(0, VOCABULARY, WIDTH):
        score = _scaled(row, base + tl.arange(0, WIDTH), peak, temperature, VOCABULARY)
        mass += tl.where((score >= floor) & (score > above), tl.exp(score), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _narrowed(
    values: tl.tensor, pivot: tl.tensor, count: tl.tensor, above: tl.tensor, below: tl.tensor
) -> tuple[tl.tensor, ...]:
    """By lane: how many values exceed the pivot, the least of those, and the largest other."""
    exceeds = values > pivot
    above = tl.where(exceeds, tl.minimum(above, values), above)
    below = tl.where(exceeds, below, tl.maximum(below, values))
    return count + exceeds.to(tl.int32), above, below


@triton.jit
def _bisect(
    row: tl.tensor, values: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The k-th largest of the row, or else of `values`. It lies from `low` to `high`."""
    turn = 0
    while low < high:
        middle = low / 2 + high / 2
        # The first turns try `low` itself, which is usually the answer or next to it.
        pivot = tl.where((turn >= 3) & (low < middle) & (middle < high), middle, low)
        count = tl.zeros([WIDTH], tl.int32)
        above = tl.full([WIDTH], -NEVER, tl.float32)
        below = tl.full([WIDTH], NEVER, tl.float32)
        if row is None:
            count, above, below = _narrowed(values, pivot, count, above, below)
        else:
            for base in range(0, VOCABULARY, WIDTH):
                token = base + tl.arange(0, WIDTH)
                logits = tl.load(row + token, mask=token < VOCABULARY, other=NEVER)
                count, above, below = _narrowed(logits, pivot, count, above, below)
        is_higher = tl.sum(count, 0) >= k
        low = tl.where(is_higher, tl.min(above, 0), low)
        high = tl.where(is_higher, high, tl.max(below, 0))
        turn += 1
    return low


@triton.jit
def _kth_largest(
    row: tl.tensor, k: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Few of the best k share a lane, so the k-th of the lanes' maxima is a close lower bound."""
    maxima = tl.full([WIDTH], NEVER, tl.float32)
    for base in range(0, VOCABULARY, WIDTH):
        token = base + tl.arange(0, WIDTH)
        maxima = tl.maximum(maxima, tl.load(row + token, mask=token < VOCABULARY, other=NEVER))
    bound = _bisect(None, maxima, k, tl.full([], NEVER, tl.float32), peak, VOCABULARY, WIDTH)
    return _bisect(row, None, k, bound, peak, VOCABULARY, WIDTH)


@triton.jit
def _sample(
    logits: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    top_ks: tl.tensor, keys: tl.tensor, tokens: tl.tensor,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    row = logits + i * VOCABULARY
    key = keys + 2 * i
    token = _best(row, 0.0, 1.0, NEVER, NEVER, None, VOCABULARY, WIDTH)
    temperature = tl.load(temperatures + i)
    finite = tl.abs(tl.load(row + token)) < -NEVER
    # A GPU may flush a smaller temperature to zero.
    if (temperature > 1e-30) & finite:
        peak = tl.load(row + token)
        floor = tl.log(tl.load(min_ps + i))
        top_k = tl.load(top_ks + i)
        if (top_k > 0) & (top_k < VOCABULARY):
            least = _kth_largest(row, top_k, peak, VOCABULARY, WIDTH)
            floor = tl.maximum(floor, (least - peak) / temperature)
        top_p = tl.load(top_ps + i)
        token = _best(row, peak, temperature, floor, NEVER, key, VOCABULARY, WIDTH)
        if top_p < 1:
            nucleus = top_p * _mass(row, peak, temperature, floor, NEVER, VOCABULARY, WIDTH)
            drawn = _scaled(row, token, peak, temperature, VOCABULARY)
            while (drawn < 0) & (
                _mass(row, peak, temperature, floor, drawn, VOCABULARY, WIDTH) >= nucleus
            ):
                token = _best(row, peak, temperature, floor, drawn, key, VOCABULARY, WIDTH)
                redrawn = _scaled(row, token, peak, temperature, VOCABULARY)
                drawn = tl.where(redrawn > drawn, redrawn, 0.0)  # even broken logits end the loop
    tl.store(tokens + i, tl.where(finite, token, NO_TOKEN))


def sample(logits: Tensor, settings: SamplingBatch) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    width = min(4096, triton.next_power_of_2(vocabulary))
    _sample[(rows,)](
        logits, settings.temperature, settings.top_p, settings.min_p, settings.top_k, settings.keys,
        tokens, vocabulary, width,
        num_warps=16, maxnreg=128,
    )  # fmt: skip
    return tokens


@triton.jit
def _log_softmax(
    logits: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * VOCABULARY
    row = logits + first
    peak = tl.load(row + _best(row, 0.0, 1.0, NEVER, NEVER, None, VOCABULARY, WIDTH))
    log_sum = tl.log(_mass(row, peak, 1.0, NEVER, NEVER, VOCABULARY, WIDTH))
    log_sum += peak - peak  # NaN, if the row has one or its largest logit is infinite
    for base in range(0, VOCABULARY, WIDTH):
        token = base + tl.arange(0, WIDTH)
        logprob = _scaled(row, token, peak, 1.0, VOCABULARY) - log_sum
        tl.store(out + first + token, logprob, mask=token < VOCABULARY)


def log_softmax(logits: Tensor) -> Tensor:
    """PyTorch's own sums a row in an order that depends on its address."""
    out = torch.empty_like(logits)
    rows, vocabulary = logits.shape
    width = min(4096, triton.next_power_of_2(vocabulary))
    _log_softmax[(rows,)](logits, out, vocabulary, width, num_warps=16, maxnreg=128)
    return out
