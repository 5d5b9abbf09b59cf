"""The runner under a policy. Each layer attends by the rule of each position, and then compresses.

A step that needs none of that, such as a decode after eviction, takes the ordinary forward pass.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Attention, Batch, torch_threads
from nanoserve.backends.pages import SelectedPages, top_mask
from nanoserve.policies.base import Reader, View
from nanoserve.policies.runtime.blending import blend
from nanoserve.policies.runtime.policy_set import PolicySet, name_of
from nanoserve.policies.runtime.schedule import PolicyPlan, PolicyWork
from nanoserve.policies.runtime.stored import CacheLayer, Geometry, Place, Stored
from nanoserve.runner.batch import build_batch
from nanoserve.runner.runner import Runner
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan

MASK_ROWS = 256  # queries that a reader is asked about at a time, which bounds its mask


class PolicyRunner(Runner):
    def __init__(
        self, *plain: Any, policies: PolicySet, layers: list[CacheLayer | None], geometry: Geometry
    ) -> None:
        """`layers` has None for those with a window."""
        super().__init__(*plain)
        self.policies, self.layers, self.geometry = policies, layers, geometry

    def _compute(self, plan: StepPlan, batch: Batch) -> Tensor:
        if (
            not isinstance(plan, PolicyPlan) or self.policies.rolling
        ):  # a rehearsal, or just a window
            return self.forward(batch)
        # PyTorch's sums can depend on its thread count. The CPU kernels have threads of their own.
        with torch_threads(1) if self.backend.name == "cpu" else nullcontext():
            for chunk, duties in zip(plan.chunks, plan.work, strict=True):
                if duties.blending:
                    blend(self, chunk, duties.blending)
            step = _Step(self, plan)
            if not (step.shaped or step.alone or step.compressing):
                return self.forward(batch)
            x, cos_sin = self.model.embed(batch), self.model.cos_sin(batch.positions)
            for layer, own, own_cos_sin, kv in zip(
                self.model.layers, self.layers, cos_sin, self.caches, strict=True
            ):
                queries = layer.attention.rotate_and_store(layer.qkv(x), own_cos_sin, kv, batch)
                if own is None:
                    x = layer.finish(x, layer.attention.attend(queries, kv, batch))
                else:
                    x = layer.finish(x, step.attend(own, layer.attention, queries))
            return x


class _Work:
    """One chunk's duties. It is wholly on one side of the boundary."""

    def __init__(self, chunk: Chunk, duties: PolicyWork, row: int, geometry: Geometry) -> None:
        self.chunk = chunk
        self.row = row
        self.schedule = duties.schedule
        self.end = chunk.start + chunk.size
        self.decoding = chunk.start >= self.schedule.boundary
        self.at_boundary = self.end == self.schedule.boundary
        self.packed, self.packed_after = map(self.schedule.packed_at, (chunk.start, self.end))
        self.dropped = self.schedule.dropped_at(chunk.start)

        @cache
        def place(group: int, moved: bool = False, packed: bool = False) -> Place:
            """Before the step's compression; or with the survivors moved, and then packed."""
            table = (moved and duties.survivors[group]) or chunk.tables[group]
            slots = self.packed_after if packed else self.packed
            return Place(geometry, table, duties.packed[group], slots[group])

        self.place = place


class _Step:
    """Sorts a step's rows by their rule, once for all layers."""

    def __init__(self, runner: PolicyRunner, plan: PolicyPlan) -> None:
        self.policies, self.geometry = policies, geometry = runner.policies, runner.geometry
        self.dense: list[tuple[int, Chunk]] = []  # with the row where each starts
        self.shaped: list[tuple[int, Chunk]] = []
        self.alone: list[_Work] = []  # those that a reader picks for, or that have packed KV
        self.compressing: list[_Work] = []
        row = 0
        for chunk, duties in zip(plan.chunks, plan.work, strict=True):
            work, shaped = _Work(chunk, duties, row, geometry), 0
            if (policies.decode or any(work.packed)) if work.decoding else policies.prefill:
                self.alone.append(work)
            else:
                if policies.shape:
                    shaped = work.schedule.boundary - policies.dense_tail - chunk.start
                    shaped = min(max(shaped, 0), chunk.size)
                if shaped:
                    self.shaped.append((row, _part(chunk, 0, shaped)))
                if shaped < chunk.size:
                    self.dense.append((row + shaped, _part(chunk, shaped, chunk.size)))
            at_boundary = work.at_boundary and (any(work.schedule.dropped) or geometry.bound_page)
            if at_boundary or work.packed != work.packed_after:
                self.compressing.append(work)
            row += chunk.size
        self._batch = cache(self._build)

    def _build(self, shaped: bool) -> tuple[Tensor, Batch]:
        parts, g = self.shaped if shaped else self.dense, self.geometry
        rows = np.concatenate([np.arange(row, row + part.size) for row, part in parts])
        return upload(g.device, np.int64, rows)[0], build_batch(
            [part for _, part in parts], g.block_size, g.device
        )

    def attend(self, layer: CacheLayer, dense: Attention, queries: Tensor) -> Tensor:
        attention_output: list[tuple[Tensor | slice, Tensor]] = []
        for shaped, attention in ((False, dense), (True, layer.shaped)):
            if attention and (self.shaped if shaped else self.dense):
                rows, batch = self._batch(shaped)
                own = queries if len(rows) == len(queries) else queries[rows]
                attention_output.append((rows, attention.attend(own, layer.cache, batch)))
        for work in self.alone:
            attention_output += self._attend_alone(work, layer, dense, queries)
        for work in self.compressing:
            self._compress(work, layer, queries)
        if len(attention_output) == 1:
            return attention_output[0][1]
        out = queries.new_empty(queries.shape).flatten(1)
        for where, part in attention_output:
            out[where] = part
        return out

    def _attend_alone(
        self, work: _Work, layer: CacheLayer, dense: Attention, queries: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        stored, size = Stored(layer, work.place(layer.group)), work.chunk.size
        first = work.chunk.start - work.dropped[layer.group]
        reader = self.policies.decode if work.decoding else self.policies.prefill
        if reader is None or layer.index < reader.dense_layers:
            kv, table = stored.plain()
            rows = slice(work.row, work.row + size)
            batch = _lone_batch(layer.group, table, size, first + size)
            yield rows, dense.attend(queries[rows], kv, batch)
            return
        if work.decoding:
            stored.note_bounds(first, first + size)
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

    def _compress(self, work: _Work, layer: CacheLayer, queries: Tensor) -> None:
        group, evictor = layer.group, self.policies.evictor
        length = work.end - work.schedule.dropped[group]
        stored = Stored(layer, work.place(group, moved=True))
        if evictor and work.at_boundary and length < work.end:
            dense = Stored(layer, work.place(group))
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
            layer.pages.write(layer.cache, stored.place.slots(0, length), *survivors)
        start, end = work.packed[group], work.packed_after[group]
        if start < end:
            stored.pack(end)
            stored = Stored(layer, work.place(group, moved=True, packed=True))
        stored.note_bounds(start, length if work.at_boundary else end)


def _part(chunk: Chunk, start: int, end: int) -> Chunk:
    return chunk._replace(
        start=chunk.start + start, size=end - start, token_ids=chunk.token_ids[start:end]
    )


def _lone_batch(group: int, table: Tensor, size: int, length: int) -> Batch:
    """Just what attention reads of a batch."""
    starts, lengths = upload(table.device, np.int32, [0, size], [[length]] * (group + 1))
    return Batch(
        starts, starts, starts, starts, lengths, table.expand(group + 1, 1, -1), size, length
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
    """A mask of those that any query reads."""
    assert stored.layer.packing
    slots = selected.mask.any(0).any(0).repeat_interleave(selected.page)
    slots[selected.first_slot - selected.first_slot % selected.page :] = True
    return slots[: stored.place.packed].view(-1, stored.layer.packing.group).any(1)
