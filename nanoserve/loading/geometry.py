"""Fits the KV of every layer, and the state of every recurrent one, into blocks of one size.

A block has a *place* for each layer of its group (see `cache/layout.py`). All places have the size
of the largest layer's KV. A recurrent layer takes as many places as its heads' states need, and a
layer that shares another's KV takes none.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.cache.layout import CacheLayout, Places
from nanoserve.families.recurrent.state import STATE_LOG, STATE_WINDOW, state_floats
from nanoserve.model.config import AttentionSpec


@dataclass(frozen=True)
class Geometry:
    layout: CacheLayout
    layers: tuple[AttentionSpec, ...]  # with their groups
    places: tuple[Places, ...]  # of each layer
    shape: tuple[int, ...]  # of a place. It is flat if the layers differ in how they divide it

    @classmethod
    def of(
        cls,
        layers: Sequence[AttentionSpec],
        backend: Backend,
        dtype: torch.dtype,
        block_size: int,
        max_group_size: int | None,
    ) -> "Geometry":
        attending = [spec for spec in layers if not spec.is_recurrent]
        shapes = {backend.block_shape(spec, block_size, dtype) for spec in attending}
        state_bytes = [4 * state_floats(spec) for spec in layers if spec.is_recurrent]
        place_bytes = max([math.prod(shape) * dtype.itemsize for shape in shapes] + state_bytes)
        is_uniform = len(shapes) == 1 and not state_bytes
        if is_uniform:
            (shape,) = shapes
        else:  # each KV head's keys and values start on a cache line
            place_bytes += -place_bytes % math.lcm(64, *(128 * s.kv_heads for s in attending))
            shape = (place_bytes // dtype.itemsize,)

        counts = [_count_places(spec, place_bytes) for spec in layers]
        owners = [spec for spec, count in zip(layers, counts, strict=True) for _ in range(count)]
        windows = [STATE_WINDOW if spec.is_recurrent else spec.window for spec in owners]
        layout = group_layers(windows, block_size, max_group_size, [s.sinks for s in owners])
        if state_bytes:  # a state is written as its chunk is computed, and logs only a few drafts
            layout = replace(layout, shares_unwritten_blocks=False, max_drafts=STATE_LOG)

        places: list[Places] = []
        placed = []
        start = 0
        for spec, count in zip(layers, counts, strict=True):
            if spec.kv_from is None:
                places.append(layout.places[start : start + count])
            else:
                places.append(places[spec.kv_from])
            start += count
            group, _ = places[-1][0]
            placed.append(replace(spec, group=group, block_size=0 if is_uniform else block_size))
        return cls(layout, tuple(placed), tuple(places), shape)

    def caches(self, kv: Tensor, backend: Backend) -> list[Tensor]:
        """What each layer is given of the pool, which is [place, block, ...]."""
        views = []
        for spec, places in zip(self.layers, self.places, strict=True):
            _, place = places[0]
            if spec.is_recurrent:
                views.append(kv.view(torch.float32))
            elif spec.block_size:
                views.append(backend.padded_cache(kv[place], spec))
            else:
                views.append(kv[place])
        return views


def _count_places(spec: AttentionSpec, place_bytes: int) -> int:
    if spec.is_recurrent:
        heads_per_place = place_bytes // (4 * state_floats(spec))
        return math.ceil(spec.heads / heads_per_place)
    return 1 if spec.kv_from is None else 0


def group_layers(
    layer_windows: Sequence[int | None],
    block_size: int,
    max_group_size: int | None = None,
    layer_sinks: Sequence[int] = (),  # in tokens
) -> CacheLayout:
    """The groups are as large as they can be without much padding."""
    counts = Counter(layer_windows)

    def pads_little(size: int) -> bool:
        """Whether padding is under 10%, both overall and for the full-attention layers."""
        padding = sum(-count % size for count in counts.values())
        padding_of_full = -counts[None] % size
        is_little_overall = 10 * padding < len(layer_windows)
        return is_little_overall and 10 * padding_of_full <= max(counts[None] - 1, 0)

    largest = max_group_size or max(counts.values())
    size = max(size for size in range(1, largest + 1) if pads_little(size))
    windows = [window for window, count in counts.items() for _ in range(0, count, size)]
    places = []
    for layer, window in enumerate(layer_windows):
        nth_group, place = divmod(layer_windows[:layer].count(window), size)
        places.append((windows.index(window) + nth_group, place))
    sinks = [0] * len(windows)
    for (group, _), tokens in zip(places, layer_sinks, strict=False):
        sinks[group] = max(sinks[group], math.ceil(tokens / block_size))
    return CacheLayout(block_size, tuple(windows), tuple(places), tuple(sinks))
