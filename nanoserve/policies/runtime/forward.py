"""The runner's hook under a policy. Each layer attends as the policy says, and then compresses.

A step that needs none of that, such as a decode after eviction, takes the ordinary forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Attention, AttentionContext, Batch, torch_threads
from nanoserve.models.decoder import Decoder, LayerInputs, SelfAttention
from nanoserve.policies.base import Reader, View
from nanoserve.policies.kernels.reference import SelectedPages, top_mask
from nanoserve.policies.runtime.blending import blend
from nanoserve.policies.runtime.policy_set import PolicySet, name_of
from nanoserve.policies.runtime.schedule import PolicyWork
from nanoserve.policies.stored import CacheLayer, Geometry, Place, Stored
from nanoserve.runner.batch import build_batch
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan

MASK_ROWS = 256  # the most queries in one call to a reader, which limits the size of its mask


@dataclass(frozen=True)
class PolicyForward:
    policies: PolicySet
    model: Decoder
    caches: list[Tensor]
    layers: list[CacheLayer | None]  # None for a layer with a window of its own
    geometry: Geometry

    def build_batch(self, plan: StepPlan) -> Batch:
        pairs = zip(plan.chunks, cast(Sequence[PolicyWork], plan.attachment), strict=True)
        return _batch_by_slot(list(pairs), self.geometry)

    def forward(self, plan: StepPlan, batch: Batch, usual: Callable[[Batch], Tensor]) -> Tensor:
        work = cast(Sequence[PolicyWork], plan.attachment)
        # PyTorch's sums can depend on its thread count. The CPU kernels have threads of their own.
        with torch_threads(1) if self.model.backend.name == "cpu" else nullcontext():
            for chunk, own in zip(plan.chunks, work, strict=True):
                if own.blending and (blender := self.policies.blend):
                    layers = cast(list[CacheLayer], self.layers)  # blend allows no windows
                    blend(self.model, layers, self.geometry, chunk, own.blending, blender.ratio)
            step = _Step(self, plan.chunks, work)
            if not (step.shaped or step.alone or step.compressing):
                return usual(batch)
            return self.model.forward(batch, self.caches, step.mix)


def _batch_by_slot(parts: Sequence[tuple[Chunk, PolicyWork]], geometry: Geometry) -> Batch:
    """After an eviction, a token's slot is less than its position by the tokens dropped."""
    chunks = [c._replace(tables=work.schedule.by_slot(c.tables, c.start)) for c, work in parts]
    slots = [[c.start - n for n in work.schedule.dropped_at(c.start)] for c, work in parts]
    return build_batch(chunks, geometry.block_size, geometry.device, [*zip(*slots, strict=True)])


class _ChunkWork:
    """What to do for one chunk. A chunk lies wholly on one side of the boundary."""

    def __init__(self, chunk: Chunk, work: PolicyWork, row: int, geometry: Geometry) -> None:
        self.chunk = chunk
        self.row = row  # the row of its first token in the batch
        self.schedule = schedule = work.schedule
        self.end = chunk.start + chunk.size
        self.decoding = chunk.start >= schedule.boundary
        self.at_boundary = self.end == schedule.boundary
        self.packed, self.packed_after = map(schedule.packed_at, (chunk.start, self.end))
        self.dropped = schedule.dropped_at(chunk.start)

        @cache
        def place(layer_group: int, moved: bool = False, packed: bool = False) -> Place:
            """The chunk's blocks: before compression, after eviction, or after packing."""
            table = chunk.tables[layer_group][self.dropped[layer_group] // geometry.block_size :]
            table = (moved and work.survivors[layer_group]) or table
            slots = self.packed_after if packed else self.packed
            return Place(geometry, table, work.packed[layer_group], slots[layer_group])

        self.place = place


class _Step:
    """Sorts a step's chunks by the kind of attention they need, once for all layers."""

    def __init__(
        self, hook: PolicyForward, chunks: Sequence[Chunk], all_work: Sequence[PolicyWork]
    ) -> None:
        self.policies, self.geometry, self.layers = hook.policies, hook.geometry, hook.layers
        self.dense: list[tuple[int, Chunk, PolicyWork]] = []  # with the row where each starts
        self.shaped: list[tuple[int, Chunk, PolicyWork]] = []  # those with A-shape's mask
        # Chunks attended one at a time, because a reader selects their KV or it is packed.
        self.alone: list[_ChunkWork] = []
        self.compressing: list[_ChunkWork] = []
        policies, rows = self.policies, accumulate((chunk.size for chunk in chunks), initial=0)
        for chunk, given, row in zip(chunks, all_work, rows, strict=False):
            work, shaped = _ChunkWork(chunk, given, row, self.geometry), 0
            if (policies.decode or any(work.packed)) if work.decoding else policies.prefill:
                self.alone.append(work)
            else:
                if policies.shape:
                    shaped = work.schedule.boundary - policies.dense_tail - chunk.start
                    shaped = min(max(shaped, 0), chunk.size)
                if shaped:
                    self.shaped.append((row, _part(chunk, 0, shaped), given))
                if shaped < chunk.size:
                    self.dense.append((row + shaped, _part(chunk, shaped, chunk.size), given))
            acts_at_boundary = any(work.schedule.dropped) or self.geometry.bound_page
            if (work.at_boundary and acts_at_boundary) or work.packed != work.packed_after:
                self.compressing.append(work)
        self._batch = cache(self._build)

    def mix(self, index: int, mixer: SelfAttention, x: Tensor, inputs: LayerInputs) -> Tensor:
        """The decoder's `MixerHook`."""
        if (layer := self.layers[index]) is None:
            return mixer(x, inputs)
        return mixer.out(self.attend(layer, mixer.attention, mixer.store_kv(x, inputs)), residual=x)

    def _build(self, shaped: bool) -> tuple[Tensor, Batch]:
        parts = self.shaped if shaped else self.dense
        rows = np.concatenate([np.arange(row, row + chunk.size) for row, chunk, _ in parts])
        batch = _batch_by_slot([(chunk, work) for _, chunk, work in parts], self.geometry)
        return upload(self.geometry.device, np.int64, rows)[0], batch

    def attend(self, layer: CacheLayer, dense: Attention, queries: Tensor) -> Tensor:
        outputs: list[tuple[Tensor | slice, Tensor]] = []  # some rows, and their attention's output
        for shaped, attention in ((False, dense), (True, layer.shaped)):
            if attention and (self.shaped if shaped else self.dense):
                rows, batch = self._batch(shaped)
                own = queries if len(rows) == len(queries) else queries[rows]
                context = batch.context(layer.layer_group)
                outputs.append((rows, attention.attend(own, layer.cache, context)))
        for work in self.alone:
            outputs += self._attend_alone(work, layer, dense, queries)
        for work in self.compressing:
            self._compress(work, layer, queries)
        if len(outputs) == 1:
            return outputs[0][1]
        out = queries.new_empty(queries.shape).flatten(1)
        for where, part in outputs:
            out[where] = part
        return out

    def _attend_alone(
        self, work: _ChunkWork, layer: CacheLayer, dense: Attention, queries: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        stored, size = Stored(layer, work.place(layer.layer_group)), work.chunk.size
        first = work.chunk.start - work.dropped[layer.layer_group]
        reader = self.policies.decode if work.decoding else self.policies.prefill
        if reader is None or layer.index < reader.dense_layers:
            kv, table = stored.plain()
            rows = slice(work.row, work.row + size)
            starts, lengths = upload(table.device, np.int32, [0, size], [first + size])
            context = AttentionContext(starts, lengths, table[None], size, first + size)
            yield rows, dense.attend(queries[rows], kv, context)
            return
        if work.decoding:
            stored.update_bounds(first, first + size)
        span, tile = (1, 1) if work.decoding else (self.policies.span, getattr(reader, "tile", 1))
        count = span if span > 1 else MASK_ROWS
        for start in range(0, size, count):
            rows = slice(work.row + start, work.row + min(start + count, size))
            own = queries if queries.shape[0] == rows.stop - rows.start else queries[rows]
            view = View(layer=layer.index, queries=own, first_slot=first + start, _stored=stored)
            selected = SelectedPages(
                _checked_mask(reader, view, tile), view.first_slot, tile, reader.page
            )
            wanted = _packed_pages(selected, stored) if stored.place.packed else None
            yield rows, layer.pages.attend(own, *stored.plain(wanted=wanted), selected)

    def _compress(self, work: _ChunkWork, layer: CacheLayer, queries: Tensor) -> None:
        layer_group, evictor = layer.layer_group, self.policies.evictor
        length = work.end - work.schedule.dropped[layer_group]
        stored = Stored(layer, work.place(layer_group, moved=True))
        if evictor and work.at_boundary and length < work.end:
            dense = Stored(layer, work.place(layer_group))
            last = queries[work.row : work.row + work.chunk.size][-evictor.observed :].clone()
            view = View(
                layer=layer.index, queries=last, first_slot=work.end - len(last), _stored=dense
            )
            scores, heads = evictor.score(view), layer.pages.spec.kv_heads
            if not isinstance(scores, Tensor) or scores.shape not in (
                (1, work.end),
                (heads, work.end),
            ):
                raise ValueError(
                    f"{name_of(evictor)}.score() must return a tensor of [1 or {heads}, {work.end}]"
                )
            order = top_mask(scores, length).byte().argsort(descending=True, stable=True)
            kept = order[:, :length].T[..., None].expand(-1, heads, layer.pages.spec.head_size)
            survivors = view.keys().gather(0, kept), view.values().gather(0, kept)
            layer.pages.write(layer.cache, stored.place.slot_mapping(0, length), *survivors)
        start, end = work.packed[layer_group], work.packed_after[layer_group]
        if start < end:
            stored.pack(end)
            stored = Stored(layer, work.place(layer_group, moved=True, packed=True))
        stored.update_bounds(start, length if work.at_boundary else end)


def _part(chunk: Chunk, start: int, end: int) -> Chunk:
    return chunk._replace(
        start=chunk.start + start, size=end - start, token_ids=chunk.token_ids[start:end]
    )


def _checked_mask(reader: Reader, view: View, tile: int) -> Tensor:
    mask, spec = reader.select(view), view._stored.layer.pages.spec
    tiles, pages = -(-view.queries.shape[0] // tile), -(-view.length // reader.page)
    shapes = [(tiles, heads, pages) for heads in (spec.kv_heads, 1, spec.heads)]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape not in shapes:
        raise ValueError(
            f"{name_of(reader)}.select() must return a bool tensor of "
            f"[{tiles}, 1 or {spec.kv_heads} or {spec.heads}, {pages}]"
        )
    return mask


def _packed_pages(selected: SelectedPages, stored: Stored) -> Tensor:
    """A mask of the packed pages that at least one query reads."""
    assert stored.layer.packing
    slots = selected.mask.any(0).any(0).repeat_interleave(selected.page)
    slots[selected.first_slot - selected.first_slot % selected.page :] = True
    return slots[: stored.place.packed].view(-1, stored.layer.packing.group).any(1)
