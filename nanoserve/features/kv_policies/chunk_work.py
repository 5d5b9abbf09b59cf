"""What the policies do to one chunk in one layer: observe, attend, and then compress."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nanoserve.features.kv_policies import archives
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet, name_of
from nanoserve.features.kv_policies.schedule import PolicyWork
from nanoserve.model.ops import Attention, AttentionContext
from nanoserve.policies.base import Evictor, Observer, PageReader, Policy, Reader, View
from nanoserve.policies.kernels.reference import SelectedPages, top_mask
from nanoserve.policies.retriever import Retriever
from nanoserve.policies.stored import BlockFormat, CacheLayer, RequestBlocks, Stored
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, Tables

MASK_ROWS = 256  # the most queries in one call to a reader, which limits the size of its mask


class ChunkWork:
    """A chunk lies wholly on one side of the boundary. Methods take the chunk's own queries."""

    def __init__(
        self,
        policies: PolicySet,
        geometry: BlockFormat,
        memory: Memory,
        chunk: Chunk,
        work: PolicyWork,
    ) -> None:
        self.policies = policies
        self.memory = memory
        self.chunk = chunk
        self.work = work
        self.schedule = work.schedule
        self._page = geometry.summary_page
        schedule = work.schedule
        self.end = chunk.start + chunk.size
        self.decoding = chunk.start >= schedule.boundary
        self.at_boundary = self.end == schedule.boundary
        self.packed, self.packed_after = map(schedule.packed_at, (chunk.start, self.end))
        self.dropped, self.dropped_after = map(schedule.dropped_at, (chunk.start, self.end))
        self.reader: Reader | None = policies.decode if self.decoding else policies.prefill
        self.recalls = self.decoding and schedule.host_bytes > 0
        # Whether it needs other attention than the back end's own.
        self.attends_alone = bool(self.reader or self.recalls or any(self.packed))
        self.compresses = (self.dropped, self.packed) != (self.dropped_after, self.packed_after)
        self.compresses |= self.at_boundary and bool(geometry.summary_page)
        self.observers = policies.prompt_observers if schedule.observed_prompt else []
        if self.decoding:  # an evictor that has done its work need see no more
            self.observers = [
                o for o in policies.observers if schedule.interval or isinstance(o, Reader)
            ]
        dropped = self.dropped
        packed_counts = (self.packed, self.packed_after)

        @cache
        def place(layer_group: int, moved: bool = False, packed: bool = False) -> RequestBlocks:
            """The chunk's blocks: before compression, after eviction, or after packing."""
            table = chunk.tables[layer_group][dropped[layer_group] // geometry.block_size :]
            table = (moved and work.survivors[layer_group]) or table
            slots = packed_counts[packed][layer_group]
            return RequestBlocks(geometry, table, work.packed[layer_group], slots)

        self.blocks = place

    @property
    def is_plain_decode(self) -> bool:
        """Whether all that it needs besides attention can wait until all layers have run."""
        if not self.decoding or self.observers or self.dropped != self.dropped_after:
            return False
        slots = (self.chunk.start - dropped for dropped in self.dropped)
        return not self._page or all(s % self._page + self.chunk.size <= self._page for s in slots)

    @property
    def packed_now(self) -> tuple[Tables, list[int]]:
        return self.work.packed, self.packed

    def reads_all_packed(self, layer: CacheLayer) -> bool:
        return any(self.packed) and not (self.reader and layer.index >= self.reader.dense_layers)

    def attend(self, layer: CacheLayer, dense: Attention, queries: Tensor) -> Tensor:
        """For a chunk that attends alone."""
        stored = Stored(layer, self.blocks(layer.layer_group))
        reader = self.reader
        if self.recalls and (retriever := self.policies.retriever):
            archive = archives.load(retriever, stored, self.work, self.memory)
            views = self._views(retriever, layer, queries, 1)
            return torch.cat([retriever.attend(view, archive) for view in views])
        first = self.chunk.start - self.dropped[layer.layer_group]
        size = self.chunk.size
        if reader is None or layer.index < reader.dense_layers:
            kv, table = stored.plain()
            starts, lengths = upload(table.device, np.int32, [0, size], [first + size])
            context = AttentionContext(starts, lengths, table[None], size, first + size)
            return dense.attend(queries, kv, context)
        if self.decoding:
            stored.update_summaries(first, first + size)
            count = 1 if isinstance(reader, Observer | PageReader) else MASK_ROWS
            tile = 1
        else:
            span = self.policies.prefill_span
            tile = getattr(reader, "tile", 1)
            count = span if span > 1 else MASK_ROWS
        outputs = []
        for view in self._views(reader, layer, queries, count):
            mask = _checked_mask(reader, view, tile)
            selected = SelectedPages(mask, view.first_slot, tile, reader.page)
            wanted = _packed_pages(selected, stored) if stored.blocks.packed else None
            outputs.append(layer.pages.attend(view.queries, *stored.plain(wanted=wanted), selected))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def observe(self, layer: CacheLayer, queries: Tensor) -> None:
        """Show the queries to the observers that have not seen them in `attend`."""
        for observer in _acting(self.observers, layer):
            if not (self.decoding and isinstance(observer, Reader)):
                count = 1 if self.decoding else observer.span
                for _ in self._views(observer, layer, queries, count):
                    pass

    def compress(self, layer: CacheLayer, queries: Tensor) -> None:
        group = layer.layer_group
        evictor = self.policies.evictor
        stored = Stored(layer, self.blocks(group, moved=True))
        evicts = self.dropped_after[group] > self.dropped[group]
        if evictor and evicts:
            self._evict(evictor, stored, queries)
        start = self.packed[group]
        end = self.packed_after[group]
        if start < end:
            stored.pack(end)
            stored = Stored(layer, self.blocks(group, moved=True, packed=True))
        length = self.end - self.dropped_after[group]
        stored.update_summaries(start, length if self.at_boundary or evicts else end)

    def share_states(self, layer: CacheLayer) -> None:
        if self.at_boundary and self.schedule.context:
            for observer in _acting(self.observers, layer):
                self.memory.share_state(self.work, layer.index, observer.task)

    def _evict(self, evictor: Evictor, target: Stored, queries: Tensor) -> None:
        """Copy the tokens that stay to the target's blocks."""
        layer = target.layer
        count = evictor.observed if self.at_boundary else 1
        last = queries[-count:].clone()
        view = self._view(evictor, layer, last, self.end - len(last))
        scores = evictor.score(view)
        spec = layer.pages.spec
        shapes = (1, view.length), (spec.kv_heads, view.length)
        if not isinstance(scores, Tensor) or scores.shape not in shapes:
            wanted = f"[1 or {spec.kv_heads}, {view.length}]"
            raise ValueError(f"{name_of(evictor)}.score() must return a tensor of {wanted}")
        length = self.end - self.dropped_after[layer.layer_group]
        order = top_mask(scores, length).byte().argsort(descending=True, stable=True)
        kept, far = order.expand(spec.kv_heads, -1).split([length, view.length - length], dim=1)
        rows = kept.T[..., None].expand(-1, -1, spec.head_size)
        survivors = view.keys().gather(0, rows), view.values().gather(0, rows)
        layer.pages.write(layer.cache, target.blocks.slot_mapping(0, length), *survivors)
        if isinstance(evictor, Retriever):
            archives.store(evictor, evictor.archive(view, far), target, self.work, self.memory)
        for observer in _acting(self.policies.observers, layer):
            observed = self._view(observer, layer, last, view.first_position)
            observer.after_eviction(replace(observed, kept=kept))

    def _views(
        self, policy: Policy, layer: CacheLayer, queries: Tensor, count: int
    ) -> Iterator[View]:
        """The queries, `count` at a time. An observer sees each view after the caller has."""
        first_draft = self.end - len(self.chunk.sample_specs) + 1
        history = None
        if isinstance(policy, Observer):
            history = self.memory.history(self.work, layer.index, policy.task)
            history.resume_at(self.chunk.start)
        for position in range(self.chunk.start, self.end, count):
            if history and position >= first_draft:
                history.note_draft(position)
            policy_rows = (
                queries if len(queries) <= count else queries[position - self.chunk.start :][:count]
            )
            yield (view := self._view(policy, layer, policy_rows, position))
            if isinstance(policy, Observer):
                policy.observe(view)

    def _view(self, policy: Policy, layer: CacheLayer, queries: Tensor, position: int) -> View:
        has_state = isinstance(policy, Observer)
        return View(
            layer=layer.index,
            queries=queries,
            first_slot=position - self.dropped[layer.layer_group],
            first_position=position,
            state=self.memory.history(self.work, layer.index, policy.task).state
            if has_state
            else {},
            _stored=Stored(layer, self.blocks(layer.layer_group)),
        )


def _acting(observers: list[Observer], layer: CacheLayer) -> Iterator[Observer]:
    return (o for o in observers if not isinstance(o, Reader) or layer.index >= o.dense_layers)


def _checked_mask(reader: Reader, view: View, tile: int) -> Tensor:
    mask = reader.select(view)
    spec = view._stored.layer.pages.spec
    tiles = -(-view.queries.shape[0] // tile)
    pages = -(-view.length // reader.page)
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
    return slots[: stored.blocks.packed].view(-1, stored.layer.packing.group).any(1)
