"""Functions of one row of float32. Sums run in lanes by index mod 16, so their order is fixed."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanoserve.backends.cpu import simd
from nanoserve.backends.cpu.jit import helper, kernel, shared
from nanoserve.backends.cpu.simd import LANES

Array = NDArray[Any]

_STORED_AS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.uint16,
    torch.float8_e4m3fn: torch.uint8,
}


def raw(tensor: torch.Tensor) -> Array:
    """The tensor's memory, under the type that `simd` reads as its dtype."""
    return tensor.view(_STORED_AS.get(tensor.dtype, tensor.dtype)).numpy()


@helper
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@shared
def padded(size: int) -> int:
    """Rounded up to whole vectors."""
    return -(-size // LANES) * LANES


@helper
def largest(row: Array) -> Any:
    whole = len(row) - len(row) % LANES
    best = simd.load_within(row, whole, len(row), simd.splat(-np.inf))
    for i in range(0, whole, LANES):
        best = simd.maximum(simd.load(row, i), best)
    return simd.lane_max(best)


@helper
def normalize(row: Array, norm: Array, eps: float, out: Array) -> None:
    """`norm` is an RMS norm's weight, [1, size]; a layer norm's and its bias; or empty, to copy."""
    if not len(norm):
        for i in range(len(row)):
            out[i] = row[i]
        return
    size, total, squares, mean = norm.shape[1], simd.splat(0), simd.splat(0), np.float32(0)
    if len(norm) == 2:
        for i in range(0, size, LANES):
            total = total + simd.load_within(row, i, size, simd.splat(0))
        mean = np.float32(simd.lane_sum(total) / size)
    for i in range(0, size, LANES):
        x = simd.load_within(row, i, size, simd.splat(mean)) - simd.splat(mean)
        squares = simd.fma(x, x, squares)
    scale = np.float32(1 / np.sqrt(simd.lane_sum(squares) / size + eps))
    for i in range(size):
        out[i] = (row[i] - mean) * scale * norm[0, i]
    if len(norm) == 2:
        for i in range(size):
            out[i] += norm[1, i]


@helper
def sigmoid(x: Any) -> Any:
    one = simd.splat(1)
    return one / (one + simd.exp(simd.splat(0) - simd.maximum(simd.splat(-80), x)))


@helper
def soft_cap(row: Array, cap: float) -> None:
    """cap * tanh(row / cap), in place."""
    for i in range(0, len(row), LANES):
        x = simd.load_within(row, i, len(row), simd.splat(0)) * simd.splat(2 / cap)
        simd.store_within(sigmoid(x) * simd.splat(2 * cap) - simd.splat(cap), row, i, len(row))


@kernel
def normalize_rows(x: Array, norm: Array, eps: float, out: Array) -> None:
    for row in range(len(x)):
        normalize(x[row], norm, eps, out[row])


@kernel
def soft_cap_rows(x: Array, cap: float) -> None:
    for row in range(len(x)):
        soft_cap(x[row], cap)
