"""The matrix products of linear layers: some rows times one unit of panels (see `linear.py`).

In float32, weights keep their stored width, are widened in registers, and are summed in input
order. In integers (see `integer.py`), weights are int16, and each input row is rounded.
A rounded row holds its pairs, then the outliers that were taken out of it, and ends with their
number and its scale. A format that is not built in brings a `QuantizedKernel`.
"""

from typing import Any, NamedTuple

from numba import types

from nanoserve.backends.cpu import integer, outliers, simd
from nanoserve.backends.cpu.callbacks import callback
from nanoserve.backends.cpu.integer import WIDTH
from nanoserve.backends.cpu.jit import helper, inlined
from nanoserve.backends.cpu.rows import Array, ceil_div, padded
from nanoserve.backends.cpu.simd import LANES, TILE_ROWS, Tile

MAX_PANELS = max(WIDTH, 2)  # in a unit. Floats have two
PREFETCH = 4096  # bytes ahead, in each panel
# Pairs to prefetch ahead, for each row of a single integer tile. Much more would get in the way
# of the processor's own prefetcher.
STREAM_AHEAD = 4 * WIDTH * LANES
# Pairs of inputs whose weights share a scale, and stay in the L2 cache while all rows pass them.
DEPTH_BLOCK = 512
REMAINDER_STEPS = 127  # in one step of an int16 weight
OUTLIER_COUNT = -2  # its place in a rounded row
SCALE = -1  # likewise


bind_prepare, _call_prepare = callback(types.float32[::1], types.float32[::1])
bind_multiply, _call_multiply = callback(
    types.intp, types.float32[:, ::1], types.float32[:, :, ::1]
)


class QuantizedKernel(NamedTuple):
    """The addresses of two callbacks, or zeros."""

    prepare: int  # f(record, row, spare row) may rewrite an input row in place
    multiply: int  # f(record, unit, rows, sums) adds a unit's products to sums[panel, row]
    record: Array
    depth: int  # floats that it needs in each of those rows


class PanelWeights(NamedTuple):
    """A strip is one panel of floats, or the WIDTH panels that an integer tile reads at once."""

    panels: Array  # [unit, strip, input or pair of inputs, its outputs]
    scales: Array  # [unit, strip, block of the depth, its outputs], for integers only
    bias: Array  # [unit, panel, 16]
    balance: Array  # [input]: integer weights were divided by this, so inputs are multiplied by it
    remainders: Array  # like panels, in int8: what rounding left of float32 weights, for outliers
    quantized: QuantizedKernel  # if there is one, the panels, scales and balance are empty


@simd.tiled(TILE_ROWS)
@helper
def _one_panel(tile: Tile, x: Array, panel: Array, sums: Array) -> None:
    ahead = 2 * PREFETCH // panel.strides[0]
    for k in range(len(panel)):
        simd.prefetch_far(panel, k + ahead, 0)
        tile = simd.add_outer(tile, x, k, simd.load(panel, k, 0))
    simd.add_tile(tile, simd.splat(1), sums)


@simd.tiled(1)
@helper
def _two_panels(zeros: Tile, x: Array, unit: Array, sums: Array) -> None:
    """The same sums as `_one_panel` gives."""
    depth = unit.shape[1]
    ahead = PREFETCH // unit.strides[1]
    first = zeros
    second = zeros
    for k in range(depth):
        first = simd.add_outer(first, x, k, simd.load(unit, 0, k, 0))
        second = simd.add_outer(second, x, k, simd.load(unit, 1, k, 0))
        upcoming = k + ahead if k + ahead < depth else k + ahead + depth  # in the next unit
        simd.prefetch_far(unit, 0, upcoming, 0)
        simd.prefetch_far(unit, 1, upcoming, 0)
    simd.add_tile(first, simd.splat(1), sums[0])
    simd.add_tile(second, simd.splat(1), sums[1])


@helper
def _start_with_bias(weights: PanelWeights, unit: int, rows: int, sums: Array) -> None:
    for panel in range(weights.bias.shape[1]):
        for row in range(rows):
            simd.store(simd.load(weights.bias, unit, panel, 0), sums, panel, row, 0)


@helper
def _multiply_floats(_: Array, weights: PanelWeights, unit: int, x: Array, sums: Array) -> None:
    panels = weights.panels[unit]
    _start_with_bias(weights, unit, len(x), sums)
    if len(x) == 1:  # one row's sums would leave the core waiting, unless two panels run at once
        _two_panels(1, x, panels, sums)
        return
    for part in range(2):
        top = 0  # rows are shared out evenly, since a low tile leaves the core idle
        for tiles_left in range(ceil_div(len(x), TILE_ROWS), 0, -1):
            rows = ceil_div(len(x) - top, tiles_left)
            _one_panel(rows, x[top:], panels[part], sums[part, top:])
            top += rows


@integer.tiled
@helper
def _strip(
    tile: Tile, x: Array, strip: Array, scales: Array, first: int, fetch: int, pace: int,
    sums: Array,
) -> None:  # fmt: skip
    """One block of the depth. Meanwhile it prefetches from the offset `fetch` on, at this pace."""
    across = integer.spaced(0, LANES, WIDTH * LANES)
    for k in range(first, min(first + DEPTH_BLOCK, len(strip))):
        integer.prefetch(strip, across, fetch)
        tile = integer.add_dots(tile, x, k, strip, across, k * WIDTH * LANES)
        fetch += pace
    integer.add_tile(tile, scales[first // DEPTH_BLOCK], across, sums, first > 0)


@helper
def _add_outliers(weights: PanelWeights, unit: int, row: Array, sums: Array, place: int) -> None:
    """Add the products of a row's outliers to sums[panel, place], in the units of those sums."""
    found = row[padded(len(weights.balance)) // 2 :]
    for outlier in range(int(row[OUTLIER_COUNT])):
        pair, second = divmod(int(found[2 * outlier]), 2)
        value = simd.splat(found[2 * outlier + 1] / row[SCALE])
        for panel in range(MAX_PANELS):
            strip, across = divmod(panel, WIDTH)
            offset = (pair * WIDTH + across) * LANES
            numbers = integer.load_numbers(weights.panels[unit, strip], offset, second)
            if weights.remainders.size:
                left = integer.load_numbers(weights.remainders[unit, strip], offset, second)
                numbers = simd.fma(left, simd.splat(1 / REMAINDER_STEPS), numbers)
            block = pair // DEPTH_BLOCK
            scales = simd.load(weights.scales, unit, strip, block, across * LANES)
            total = simd.fma(numbers * scales, value, simd.load(sums, panel, place, 0))
            simd.store(total, sums, panel, place, 0)


@helper
def _multiply_integers(_: Array, weights: PanelWeights, unit: int, x: Array, sums: Array) -> None:
    strips = weights.panels[unit]
    tiles = ceil_div(len(x), integer.ROWS)
    line = WIDTH * LANES
    for s in range(len(strips)):
        for first in range(0, strips.shape[1], DEPTH_BLOCK):
            # With several tiles, each fetches its share of the next block. One alone just streams.
            top = 0
            depth = min(DEPTH_BLOCK, strips.shape[1] - first)
            fetch = first * line + (depth * line if tiles > 1 else STREAM_AHEAD * len(x))
            for tiles_left in range(tiles, 0, -1):
                rows = ceil_div(len(x) - top, tiles_left)
                pace = ceil_div(line, tiles)
                _strip(
                    rows, x[top:], strips[s], weights.scales[unit, s], first, fetch, pace,
                    sums[s * WIDTH :, top:],
                )  # fmt: skip
                top += rows
                fetch += depth * pace
    for row in range(len(x)):
        if x[row, OUTLIER_COUNT]:
            _add_outliers(weights, unit, x[row], sums, row)


@helper
def result(sums: Array, weights: PanelWeights, unit: int, panel: int, x: Array, row: int) -> Any:
    """Sixteen outputs. Sums of integers still lack their row's scale and the bias."""
    value = simd.load(sums, panel, row, 0)
    if len(weights.balance):
        value = simd.fma(value, simd.splat(x[row, SCALE]), simd.load(weights.bias, unit, panel, 0))
    return value


@helper
def _round_input(_: Array, weights: PanelWeights, row: Array, spare: Array) -> None:
    inputs = row[: len(weights.balance)]
    pairs = padded(len(inputs)) // 2  # rounding frees as many floats, two for each outlier
    count, sizes = outliers.take_out(inputs, weights.balance, outliers.LIMIT, spare, pairs // 2)
    row[SCALE] = integer.round_row(inputs, weights.balance, sizes.length, integer.LENGTH, row)
    row[OUTLIER_COUNT] = count
    for i in range(2 * count):
        row[pairs + i] = spare[i]


@helper
def _keep_input(_: Array, weights: PanelWeights, row: Array, spare: Array) -> None:
    pass


@helper
def _read_floats(
    panels: Array, weights: PanelWeights, output: int, lanes: Array, out: Array
) -> None:
    unit, column = divmod(output, 2 * LANES)
    panel = panels[unit, column // LANES]
    for k in range(len(panel)):
        simd.store(simd.load(panel, k, 0), lanes, 0, 0, 0)
        out[k] = lanes[0, 0, column % LANES]


@helper
def _read_integers(
    panels: Array, weights: PanelWeights, output: int, lanes: Array, out: Array
) -> None:
    unit, column = divmod(output, MAX_PANELS * LANES)
    s, column = divmod(column, WIDTH * LANES)
    for k in range(len(out)):
        number = integer.read(panels[unit, s, k // 2], 2 * column + k % 2)
        scale = weights.scales[unit, s, k // (2 * DEPTH_BLOCK), column]
        out[k] = number * scale * weights.balance[k]


_prepare = integer.either(_round_input, _keep_input)
_multiply = integer.either(_multiply_integers, _multiply_floats)
read_row = integer.either(_read_integers, _read_floats)  # one output's weights


@helper
def prepare(weights: PanelWeights, row: Array, spare: Array) -> None:
    """Get an input row ready, in place."""
    if weights.quantized.prepare:
        _call_prepare(weights.quantized.prepare, weights.quantized.record, row, spare)
    else:
        _prepare(weights.panels, weights, row, spare)


@inlined
def multiply(weights: PanelWeights, unit: int, x: Array, sums: Array) -> None:
    """x @ unit, for `result`."""
    if weights.quantized.multiply:
        _start_with_bias(weights, unit, len(x), sums)
        _call_multiply(weights.quantized.multiply, weights.quantized.record, unit, x, sums)
    else:
        _multiply(weights.panels, weights, unit, x, sums)
