"""Adapters on the `cpu` back end, inside the kernels of the linear layers.

Each row is multiplied by its own adapter alone, in a fixed order, so no neighbour changes its bits.
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.cpu import linear, simd
from nanoserve.backends.cpu.callbacks import RECORD_BYTES
from nanoserve.backends.cpu.jit import helper, inlined, kernel
from nanoserve.backends.cpu.products import MAX_PANELS
from nanoserve.backends.cpu.rows import Array, padded, raw
from nanoserve.backends.cpu.simd import LANES
from nanoserve.features.lora.files import Factors
from nanoserve.model.ops import Linear

PEAK = 2.0**14  # weights are scaled up to this, so that float16 keeps all the digits of small ones
AHEAD = 64  # vectors to prefetch. For b at rank 16, that is what the next unit needs
WINDOW = 48  # rows among which those with one adapter are looked for


class _Record(NamedTuple):
    slot_of_token: Array
    low: Array  # [token, rank]: a @ input
    a: Array  # [slot, 16 ranks, input, 16]
    b: Array  # [slot, rank of a panel, 16]. Each panel has only the ranks that are not zero in it
    spans: Array  # [slot, unit, panel, 3]: those ranks' first, their number, and their place in b
    blocks: Array  # [slot]: how many times 16 ranks are in use
    scales: Array  # [slot]


@helper
def _read(lora: _Record, token: int, x: Array) -> None:
    slot = lora.slot_of_token[token]
    inputs = lora.a.shape[2]
    for block in range(lora.blocks[slot] if slot >= 0 else 0):
        a = lora.a[slot, block]
        s0 = simd.splat(0)  # four sums, so that none waits for the last
        s1 = simd.splat(0)
        s2 = simd.splat(0)
        s3 = simd.splat(0)
        for k in range(0, inputs - 3, 4):
            simd.prefetch_far(a, k + AHEAD, 0)
            simd.prefetch_far(a, k + AHEAD + 2, 0)
            s0 = simd.fma(simd.splat(x[k]), simd.load(a, k, 0), s0)
            s1 = simd.fma(simd.splat(x[np.uintp(k + 1)]), simd.load(a, k + 1, 0), s1)
            s2 = simd.fma(simd.splat(x[np.uintp(k + 2)]), simd.load(a, k + 2, 0), s2)
            s3 = simd.fma(simd.splat(x[np.uintp(k + 3)]), simd.load(a, k + 3, 0), s3)
        for k in range(inputs - inputs % 4, inputs):
            s0 = simd.fma(simd.splat(x[k]), simd.load(a, k, 0), s0)
        total = (s0 + s1) + (s2 + s3)
        simd.store(total * simd.splat(lora.scales[slot]), lora.low, token, block * LANES)


@inlined
def _write_four(lora: _Record, unit: int, tokens: Array, rows: Any, out: Array) -> None:
    """Rows with one adapter, which share each load of b. A row may be named several times."""
    (r0, r1, r2, r3) = rows
    low = lora.low
    t0 = tokens[r0]
    t1 = tokens[r1]
    t2 = tokens[r2]
    t3 = tokens[r3]
    slot = lora.slot_of_token[t0]
    for panel in range(lora.spans.shape[2]):
        s0 = simd.splat(0)
        s1 = simd.splat(0)
        s2 = simd.splat(0)
        s3 = simd.splat(0)
        if slot >= 0:
            span = lora.spans[slot, unit, panel]
            b = lora.b[slot]
            for k in range(span[1]):
                simd.prefetch_far(b, span[2] + k + AHEAD, 0)
                rank = np.uintp(span[0] + k)
                weights = simd.load(b, span[2] + k, 0)
                s0 = simd.fma(simd.splat(low[t0, rank]), weights, s0)
                s1 = simd.fma(simd.splat(low[t1, rank]), weights, s1)
                s2 = simd.fma(simd.splat(low[t2, rank]), weights, s2)
                s3 = simd.fma(simd.splat(low[t3, rank]), weights, s3)
        simd.store(s0, out, panel, r0, 0)
        simd.store(s1, out, panel, r1, 0)
        simd.store(s2, out, panel, r2, 0)
        simd.store(s3, out, panel, r3, 0)


@inlined
def _next_alike(lora: _Record, tokens: Array, row: int) -> int:
    """The next row with the same adapter, or this one if it is the last."""
    slot = lora.slot_of_token[np.uintp(tokens[row])]
    for other in range(row + 1, len(tokens)):
        if lora.slot_of_token[np.uintp(tokens[np.uintp(other)])] == slot:
            return other
    return row


@helper
def _write(lora: _Record, unit: int, tokens: Array, out: Array) -> None:
    for top in range(0, len(tokens), WINDOW):
        window = tokens[: top + WINDOW]
        done = 0  # a bit for each row of the window
        for r0 in range(top, len(window)):
            if not done >> (r0 - top) & 1:
                r1 = _next_alike(lora, window, r0)
                r2 = _next_alike(lora, window, r1)
                r3 = _next_alike(lora, window, r2)
                done |= 1 << (r1 - top) | 1 << (r2 - top) | 1 << (r3 - top)
                _write_four(lora, unit, tokens, (r0, r1, r2, r3), out)


_bind_read = linear.bind_read(_read)
_bind_write = linear.bind_write(_write)


@kernel
def _bind(lora: _Record, record: Array) -> tuple[int, int]:
    return _bind_read(lora, record), _bind_write(lora, record)


class CpuSite:
    def __init__(
        self, slots: int, slot_of_token: Tensor, low: Array, rank: int, half: bool
    ) -> None:
        """`low` is room for `_Record.low`, which all sites can share. `half` stores float16."""
        self._slots = slots
        self._shared = (slot_of_token.numpy(), low)
        self._rank = padded(rank)
        self._dtype = torch.float16 if half else torch.float32
        self._lora: _Record | None = None
        self._addends: dict[int, linear.LoraKernel] = {}  # by the number of panels in a unit

    def attach(self, layer: Any) -> Linear:
        """New weights may come in another format, with the same panels in other units."""
        units, panels, _ = layer.packed.weights.bias.shape
        if self._lora is None:
            self._parts = 2 if layer.packed.gated else 1
            all_panels = math.ceil(units * panels / MAX_PANELS) * MAX_PANELS
            kind = raw(torch.empty(0, dtype=self._dtype)).dtype
            self._lora = _Record(
                *self._shared,
                np.zeros((self._slots, 0, layer.depth, LANES), kind),
                np.zeros((self._slots, 0, LANES), kind),
                np.zeros((self._slots, all_panels, 1, 3), np.intp),
                np.zeros(self._slots, np.intp),
                np.zeros(self._slots, np.float32),
            )
        if panels not in self._addends:
            self._addends[panels] = self._bound(panels, np.empty(RECORD_BYTES, np.uint8))
        adapted = copy.copy(layer)
        adapted.packed = layer.packed._replace(addend=self._addends[panels])
        adapted.site = self  # the record holds only the addresses of the site's arrays
        result: Linear = adapted
        return result

    def _bound(self, panels: int, record: Array) -> linear.LoraKernel:
        assert self._lora
        by_unit = self._lora.spans.reshape(self._slots, -1, panels, 3)
        return linear.LoraKernel(*_bind(self._lora._replace(spans=by_unit), record), record)

    def _allocate(self) -> None:
        """Not before an adapter changes this layer, since room for all experts is large."""
        assert self._lora
        old = self._lora
        a = np.zeros((self._slots, self._rank // LANES, *old.a.shape[2:]), old.a.dtype)
        b = np.zeros((self._slots, old.spans.shape[1] * self._rank, LANES), old.b.dtype)
        self._lora = old._replace(a=a, b=b)
        try:
            for panels, addend in self._addends.items():
                self._bound(panels, addend.record)
        except BaseException:  # after Ctrl-C, the next load must bind them all again
            self._lora = old
            raise

    def load(self, slot: int, factors: Factors) -> None:
        rank = padded(len(factors.a))
        if rank and self._lora and not self._lora.a.size:
            self._allocate()
        lora = self._lora
        assert lora
        lora.blocks[slot] = rank // LANES
        lora.spans[slot] = 0
        if not rank:
            return
        peaks = [max(float(factor.abs().max()), 1e-15) / PEAK for factor in factors]
        a, b = ((x / peak).to(self._dtype) for x, peak in zip(factors, peaks, strict=True))
        lora.scales[slot] = peaks[0] * peaks[1]
        a = F.pad(a, (0, 0, 0, rank - len(a))).view(-1, LANES, a.shape[1])
        lora.a[slot, : len(a)] = raw(a.transpose(1, 2))

        # As in the layer itself, a gate's panels and the layer's take turns.
        panels = lora.spans[slot].size // 3
        b = b.unflatten(0, (self._parts, -1))
        b = F.pad(b, (0, rank - b.shape[2], 0, panels // self._parts * LANES - b.shape[1]))
        b = b.view(self._parts, -1, LANES, rank).permute(1, 0, 3, 2).reshape(panels, -1, 2, LANES)
        used = b.flatten(2).any(2)  # [panel, pair of ranks]
        begun = used.cumsum(1) > 0
        kept = begun & (used.flip(1).cumsum(1) > 0).flip(1)
        counts = kept.sum(1)
        spans = torch.stack([(~begun).sum(1), counts, counts.cumsum(0) - counts], 1) * 2
        lora.spans[slot] = spans.view(lora.spans.shape[1:]).numpy()
        lora.b[slot, : 2 * int(counts.sum())] = raw(b[kept].flatten(0, 1))
