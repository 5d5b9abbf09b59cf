"""Sampling and log-softmax, with the rows dealt out to the threads.

`Backend.sample` defines what is drawn.
"""

import math

import numpy as np

from nanoserve.backends import noise
from nanoserve.backends.cpu import simd, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, largest
from nanoserve.backends.cpu.simd import LANES
from nanoserve.step import NO_TOKEN

_noise_bits = helper(noise.bits)
_STRIDE = 64  # tokens that are ruled out together


@helper
def _mass(logits: Array, peak: float, temperature: float, above: float) -> float:
    """The sum of exp((logit - peak) / temperature) over the logits greater than `above`."""
    total = 0.0
    for first in range(0, len(logits), 64 * LANES):  # short float32 sums lose little
        mass = simd.splat(0)
        for i in range(first, min(first + 64 * LANES, len(logits)), LANES):
            x = simd.load_within(logits, i, len(logits), simd.splat(-np.inf))
            weight = simd.exp((x - simd.splat(peak)) / simd.splat(temperature))
            mass = mass + simd.where_above(x, simd.splat(above), weight)
        total += simd.lane_sum(mass)
    return total


@helper
def _draw(logits: Array, peak: float, temperature: float, above: float, key: Array) -> int:
    """Gumbel-max over the logits greater than `above`.

    The noise -log(-log(1 - v)) is less than -log(v), and v is at least 2**-33. That bound rules
    out whole strides, and then nearly every other token, with no logarithm taken.
    """
    winner = 0
    best = -np.inf
    for first in range(0, len(logits), _STRIDE):
        stride = logits[first : first + _STRIDE]
        top = largest(stride)
        if not top > above:
            continue
        needed = math.exp(min((np.float64(top) - peak) / temperature - best, 0.0)) * 2.0**32
        if needed < 0.25:
            continue
        for i in range(len(stride)):
            bits = _noise_bits(first + i, key[0], key[1])
            if bits <= needed and stride[i] > above:
                gumbel = -math.log(-math.log1p(-(bits + 0.5) / 2.0**32))
                score = (np.float64(stride[i]) - peak) / temperature + gumbel
                if score > best:
                    winner = first + i
                    best = score
    return winner


@helper
def _first_largest(logits: Array) -> int:
    """The first token with the largest logit; or NO_TOKEN if that is infinite, or any is NaN."""
    zero = simd.splat(0)
    never = simd.splat(-np.inf)
    positive = zero  # the sum of the positive logits, which any NaN or infinity spoils
    peak = np.float32(-np.inf)
    start = NO_TOKEN
    for first in range(0, len(logits), 16 * LANES):
        best = never
        for i in range(first, min(first + 16 * LANES, len(logits)), LANES):
            x = simd.load_within(logits, i, len(logits), never)
            best = simd.maximum(x, best)
            positive = positive + simd.maximum(zero, x)
        if simd.lane_max(best) > peak:
            peak = simd.lane_max(best)
            start = first
    if start == NO_TOKEN or not simd.lane_sum(positive) < np.inf:
        return NO_TOKEN
    while logits[start] != peak:
        start += 1
    return start


@helper
def _sample(logits: Array, temperature: float, top_p: float, min_p: float, key: Array) -> int:
    token = _first_largest(logits)
    if temperature == 0 or token == NO_TOKEN:
        return token
    peak = logits[token]
    # Tokens are admitted by "greater than", so the bound is the float just under min_p's floor.
    floor = np.float32(peak + temperature * np.log(np.float64(min_p)))
    above = np.nextafter(floor, np.float32(-np.inf))
    token = _draw(logits, peak, temperature, above, key)
    if top_p < 1:
        # Top-p needs no sort. If the tokens likelier than the drawn one already fill the nucleus,
        # the draw fell outside it, and is repeated among those tokens.
        nucleus = top_p * _mass(logits, peak, temperature, above)
        while logits[token] < peak and _mass(logits, peak, temperature, logits[token]) >= nucleus:
            token = _draw(logits, peak, temperature, logits[token], key)
    return token


@team.together
@helper
def _sample_rows(
    thread: int, threads: int, logits: Array, temperature: Array, top_p: Array, min_p: Array,
    keys: Array, tokens: Array,
) -> None:  # fmt: skip
    for i in range(thread, len(logits), threads):
        tokens[i] = _sample(logits[i], temperature[i], top_p[i], min_p[i], keys[i])


@kernel
def sample(
    logits: Array, temperature: Array, top_p: Array, min_p: Array, keys: Array, tokens: Array,
    threads: int,
) -> None:  # fmt: skip
    _sample_rows(threads, threads, logits, temperature, top_p, min_p, keys, tokens)


@team.together
@helper
def _log_softmax_rows(thread: int, threads: int, logits: Array, out: Array) -> None:
    for row in range(thread, len(logits), threads):
        peak = largest(logits[row])
        log_mass = np.float32(math.log(_mass(logits[row], peak, 1.0, -np.inf)))
        for i in range(logits.shape[1]):
            out[row, i] = logits[row, i] - peak - log_mass


@kernel
def log_softmax(logits: Array, out: Array, threads: int) -> None:
    _log_softmax_rows(threads, threads, logits, out)
