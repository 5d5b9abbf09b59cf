"""Functions of one row of float32. Sums run in lanes by index mod 16, so their order is fixed."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from nanoserve.backends.cpu import simd
from nanoserve.backends.cpu.jit import allocating, helper, kernel, shared
from nanoserve.backends.cpu.simd import LANES

Array = NDArray[Any]

_STORED_AS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.uint16,
    torch.float8_e4m3fn: torch.uint8,
    torch.int16: torch.int32,  # pairs
}


def raw(tensor: torch.Tensor) -> Array:
    """The tensor's memory, under the type that `simd` reads as its dtype."""
    return tensor.view(_STORED_AS.get(tensor.dtype, tensor.dtype)).numpy()


@allocating
def matrix(rows: int, columns: int) -> Array:
    """An empty float32 matrix that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(rows * columns + LANES, np.float32)
    start = -np.intp(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * columns].reshape(rows, columns)


@helper
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@shared
def padded(size: int) -> int:
    """Rounded up to whole vectors."""
    return -(-size // LANES) * LANES


@simd.operation(types.boolean)
def holds_pairs(e: simd.Emitter, _: Any) -> Any:
    return cgutils.true_bit if e.kinds[0].dtype == types.int32 else cgutils.false_bit


@helper
def slots_per_page(cache: Array, head_size: int) -> int:
    """The block size. In an int16 cache, a slot has a word for each two channels, and a scale."""
    words = padded(head_size) // 2 + 1 if holds_pairs(cache) else padded(head_size)
    return int(cache.shape[-1] // words)


@helper
def largest(row: Array) -> Any:
    whole = len(row) - len(row) % LANES
    best = simd.load_within(row, whole, len(row), simd.splat(-np.inf))
    for i in range(0, whole, LANES):
        best = simd.maximum(simd.load(row, i), best)
    return simd.lane_max(best)


@helper
def normalize(row: Array, norm: Array, eps: float, out: Array) -> None:
    """out = norm(row). The number of rows in `norm` says which norm it is.

    One row is the weight of an RMS norm. Two are the weight and bias of a layer norm. With none,
    the row is only copied.
    """
    size = norm.shape[1] if len(norm) else len(row)
    zero = simd.splat(0)
    mean = zero
    scale = simd.splat(1)
    if len(norm) == 2:
        for i in range(0, size, LANES):
            mean = mean + simd.load_within(row, i, size, zero)
        mean = simd.splat(simd.lane_sum(mean) / size)
    if len(norm):
        squares = zero
        for i in range(0, size, LANES):
            x = simd.load_within(row, i, size, mean) - mean
            squares = simd.fma(x, x, squares)
        scale = simd.splat(1 / np.sqrt(simd.lane_sum(squares) / size + eps))
    for i in range(0, size, LANES):
        x = simd.load_within(row, i, size, zero)
        if len(norm):
            x = (x - mean) * scale * simd.load_within(norm[0], i, size, zero)
        if len(norm) == 2:
            x = x + simd.load_within(norm[1], i, size, zero)
        simd.store_within(x, out, i, size)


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


@kernel
def sigmoid_rows(x: Array, out: Array) -> None:
    for row in range(len(x)):
        for i in range(0, x.shape[1], LANES):
            value = simd.load_within(x[row], i, x.shape[1], simd.splat(0))
            simd.store_within(sigmoid(value), out[row], i, x.shape[1])
