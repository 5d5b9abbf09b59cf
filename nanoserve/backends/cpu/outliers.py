"""Keeps a row's few huge numbers from taking all the precision of its other numbers.

`integer.py` rounds a row in steps that follow its length, so one number that is a thousand times
the rest leaves the rest only a few bits. `rounding.py` evens out the channels that the weights
show to be large. What remains is found here, from the row alone, so no other row changes a bit.

A linear layer takes the outliers out of its input, and multiplies them as floats. Attention keeps
a key or value that has outliers in float16 (see `integer_segments.py`).
"""

from typing import Any, NamedTuple

import numpy as np

from nanoserve.backends.cpu import simd
from nanoserve.backends.cpu.jit import helper
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.simd import FLOATS, INTS, LANES, VECTOR, Emitter, operation

# For int16, an outlier is this many times its row's typical size. One just under it adds less
# than half the error that bfloat16 would give the other numbers.
LIMIT = 100


class Sizes(NamedTuple):
    """Of a row. All are squared."""

    length: float
    largest: float
    typical: float  # a mean of fourth roots, which a few outliers hardly move


@operation(VECTOR)
def _eighth_root(e: Emitter, x: Any) -> Any:
    """Within a tenth. A float's bits are nearly its logarithm, plus the exponent's bias."""
    b = e.builder
    eighth = b.lshr(b.bitcast(x, INTS), INTS(3))
    return b.bitcast(b.add(eighth, INTS(7 * (127 << 23) // 8)), FLOATS)


@helper
def measure(row: Array, factors: Array) -> Sizes:
    """The sizes of row * factors. An infinity or NaN in the row shows in its length."""
    zero = simd.splat(0)
    total = simd.splat(0)
    largest = simd.splat(0)
    roots = simd.splat(0)
    for i in range(0, len(row), LANES):
        x = simd.load_within(row, i, len(row), zero) * simd.load_within(factors, i, len(row), zero)
        square = x * x
        total = total + square
        largest = simd.maximum(square, largest)
        roots = roots + _eighth_root(square)
    typical = (simd.lane_sum(roots) / np.float32(len(row))) ** 8
    return Sizes(simd.lane_sum(total), simd.lane_max(largest), typical)


@helper
def take_out(row: Array, factors: Array, limit: int, found: Array, room: int) -> tuple[int, Sizes]:
    """Replace up to `room` numbers of row * factors with zeros, if over `limit` times the typical.

    `found` gets the index and then the value of each. Returns their number, and the rest's sizes.
    """
    count = 0
    sizes = measure(row, factors)
    # Once the largest are gone, the typical size falls, and smaller outliers may show.
    while sizes.largest > np.float32(limit * limit) * sizes.typical and count < room:
        threshold = np.float32(limit * limit) * sizes.typical
        for i in range(len(row)):
            x = row[i] * factors[i]
            if x * x > threshold and count < room:
                found[2 * count] = i
                found[2 * count + 1] = x
                row[i] = 0
                count += 1
        sizes = measure(row, factors)
    return count, sizes
