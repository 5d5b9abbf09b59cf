"""Fits the KV of every layer, and the state of every recurrent one, into blocks of one size.

A block has a *place* for each layer of its group. All places have the size of the largest layer's
KV. A recurrent layer takes as many places as its heads' states need, and a layer that shares
another's KV takes none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.cache.layout import CacheLayout
from nanoserve.config import STATE_LOG, STATE_TAPS
from nanoserve.model.config import AttentionSpec
from nanoserve.seams.layers import Places

_STATE_WINDOW = 2  # a token reads the state that the one before it left


def state_floats(spec: AttentionSpec) -> int:
    """The size of one head's state, as families/recurrent/state.py lays it out."""
    inputs = 2 * spec.state_key_size + spec.head_size + 16
    return 16 + spec.state_key_size * spec.head_size + (STATE_TAPS - 1 + STATE_LOG) * inputs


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
        attending = [spec for spec in layers if not spec.state_key_size]
        shapes = {backend.block_shape(spec, block_size, dtype) for spec in attending}
        states = [4 * state_floats(spec) if spec.state_key_size else 0 for spec in layers]  # bytes
        shape = min(shapes, default=())
        uniform = len(shapes) == 1 and not any(states)
        size = max([*(math.prod(own) * dtype.itemsize for own in shapes), *states])
        if not uniform:  # each KV head's keys and values start on a cache line
            size += -size % math.lcm(64, *(128 * spec.kv_heads for spec in attending))
            shape = (size // dtype.itemsize,)
        counts = [
            -(-spec.heads // (size // state)) if state else int(spec.kv_from is None)
            for spec, state in zip(layers, states, strict=True)
        ]
        owners = [spec for spec, count in zip(layers, counts, strict=True) for _ in range(count)]
        windows = [_STATE_WINDOW if spec.state_key_size else spec.window for spec in owners]
        layout = CacheLayout.of(windows, block_size, max_group_size, [s.sinks for s in owners])
        ends = accumulate(counts)
        own = [layout.places[end - count : end] for count, end in zip(counts, ends, strict=True)]
        places = [own[i if s.kv_from is None else s.kv_from] for i, s in enumerate(layers)]
        placed = (
            replace(spec, group=group, block_size=0 if uniform else block_size)
            for spec, ((group, _), *_) in zip(layers, places, strict=True)
        )
        layout = replace(layout, max_ahead=STATE_LOG) if any(states) else layout
        return cls(layout, tuple(placed), tuple(places), shape)

    def caches(self, kv: Tensor, backend: Backend) -> list[Tensor]:
        """What each layer is given of the pool, which is [place, block, ...]."""
        views = []
        for spec, ((_, place), *_) in zip(self.layers, self.places, strict=True):
            if spec.state_key_size:
                views.append(kv.view(torch.float32))
            else:
                views.append(
                    backend.padded_cache(kv[place], spec) if spec.block_size else kv[place]
                )
        return views
