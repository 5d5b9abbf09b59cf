"""The runner hook under a policy. Each layer attends as the policy says, and then compresses.

A step that needs none of that, such as a decode after eviction, takes the ordinary forward pass.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.features.kv_policies.blending import Blender
from nanoserve.features.kv_policies.chunk_work import ChunkWork
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet
from nanoserve.features.kv_policies.schedule import PolicyStep, PolicyWork, part_of
from nanoserve.hooks import Forward, RunnerHook
from nanoserve.model.decoder import Decoder, SelfAttention
from nanoserve.model.ops import Attention, AttentionContext, Batch
from nanoserve.policies.stored import BlockFormat, CacheLayer
from nanoserve.runner.batch import build_batch, last_rows
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan
from nanoserve.support.threads import torch_threads

if TYPE_CHECKING:
    from nanoserve.features.kv_policies.cpu_stages import Bound, CpuStages


class _Part(NamedTuple):
    row: int  # of its first token in the batch
    chunk: Chunk
    work: PolicyWork


def _parts(chunks: Sequence[Chunk], work: Iterable[PolicyWork]) -> list[_Part]:
    return list(map(_Part, accumulate((chunk.size for chunk in chunks), initial=0), chunks, work))


def _by_slot(chunk: Chunk, work: PolicyWork) -> Chunk:
    """After an eviction, a token's slot is less than its position by the tokens dropped."""
    schedule = work.schedule
    first_slots = tuple(chunk.start - dropped for dropped in schedule.dropped_at(chunk.start))
    tables = schedule.by_slot(chunk.tables, chunk.start)
    return chunk._replace(tables=tables, first_slots=first_slots)


def _batch_by_slot(parts: Sequence[_Part], geometry: BlockFormat) -> Batch:
    chunks = [_by_slot(part.chunk, part.work) for part in parts]
    return build_batch(chunks, geometry.block_size, geometry.device)


def _sub_batch(parts: Sequence[_Part], geometry: BlockFormat) -> tuple[Tensor, Batch]:
    """The rows of these parts, and a batch of them alone."""
    rows = np.concatenate([np.arange(row, row + chunk.size) for row, chunk, _ in parts])
    return upload(geometry.device, np.int64, rows)[0], _batch_by_slot(parts, geometry)


@dataclass(frozen=True)
class PolicyForward(RunnerHook):
    policies: PolicySet
    backend: Backend
    model: Decoder
    caches: list[Tensor]
    layers: list[CacheLayer | None]  # None for a layer with a window of its own
    geometry: BlockFormat
    memory: Memory
    block_contents: list[Tensor]  # all that belongs to a block, each as [layer, block, bytes]
    stages: "CpuStages | None"

    def before_batch(self, plan: StepPlan, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        step = plan.attachments.get(PolicyStep)
        return chunks if step is None else list(map(_by_slot, chunks, step.work))

    def forward(self, plan: StepPlan, forward: Forward, batch: Batch) -> Tensor:
        step = plan.attachments.get(PolicyStep)
        if step is None:  # it only warms the kernels up
            return forward(batch)
        parts = _parts(plan.chunks, step.work)
        self.memory.keep_only(step.live)
        # PyTorch's sums can depend on its thread count. The CPU kernels have threads of their own.
        with torch_threads(1) if self.backend.name == "cpu" else nullcontext():
            if copies := [pair for work in step.work for pair in work.copies]:
                sources, targets = upload(
                    self.geometry.device, np.int64, *zip(*copies, strict=True)
                )
                for contents in self.block_contents:
                    contents[:, targets] = contents[:, sources]
            if any(work.blending for work in step.work):
                return self._forward_with_blending(parts, batch, forward)
            return self._forward(parts, batch, forward)

    def _forward(self, parts: Sequence[_Part], batch: Batch, forward: Forward) -> Tensor:
        step = _Step(self, parts)
        if step.is_ordinary:
            return forward(batch)
        if self.stages and self.stages.covers_decodes and self.model.fused and step.only_decodes:
            bound = self.stages.bind(batch, [work.packed_now for work in step.all_work])
            hidden = forward(replace(batch, stage=bound.stage))
            for work in step.all_work:
                self.stages.finish_decode(work)
            return hidden
        return step.decoder(self.model).forward(batch, self.caches)

    def _forward_with_blending(self, parts: list[_Part], batch: Batch, forward: Forward) -> Tensor:
        """Chunks that blend run by themselves, and none of their rows is needed."""
        layers = cast(list[CacheLayer], self.layers)  # blend allows no windows
        for _, chunk, work in parts:
            if work.blending:
                blender = Blender(
                    self.model, self.caches, layers, self.geometry, chunk, work.blending
                )
                blender.run(work.schedule.recomputed, self.memory.kept[work.run])
        if not (others := [part for part in parts if not part.work.blending]):
            return torch.empty(0, self.model.config.hidden_size, device=self.geometry.device)
        rows, sub_batch = _sub_batch(others, self.geometry)
        sub_batch.token_ids.copy_(batch.token_ids[rows])  # with those that were in flight
        # Another hook may have asked for more rows than the chunks show.
        counts = zip(parts, batch.num_rows_needed, strict=True)
        needed = [count for part, count in counts if not part.work.blending]
        needed_rows = last_rows(sub_batch.host_starts[1:], needed, self.geometry.device)
        sub_batch = replace(sub_batch, num_rows_needed=needed, needed_rows=needed_rows)
        _, chunks, their_work = zip(*others, strict=True)
        return self._forward(_parts(chunks, their_work), sub_batch, forward)


class _Step:
    """Sorts a step's chunks by the kind of attention they need, once for all layers."""

    def __init__(self, hook: PolicyForward, parts: Sequence[_Part]) -> None:
        policies = hook.policies
        geometry = hook.geometry
        self.layers = hook.layers
        self.stages = hook.stages
        self.all_work = list[ChunkWork]()
        dense: list[_Part] = []
        shaped: list[_Part] = []  # these have A-shape's mask
        self.special: list[tuple[slice, ChunkWork]] = []  # chunks that need more, with their rows
        for row, chunk, given in parts:
            work = ChunkWork(policies, geometry, hook.memory, chunk, given)
            size = 0
            self.all_work.append(work)
            if work.attends_alone or work.observers or work.compresses:
                self.special.append((slice(row, row + chunk.size), work))
            if work.attends_alone:
                continue
            if policies.shape:
                size = work.schedule.boundary - policies.dense_tail - chunk.start
                size = min(max(size, 0), chunk.size)
            if size:
                shaped.append(_Part(row, part_of(chunk, 0, size), given))
            if size < chunk.size:
                dense.append(_Part(row + size, part_of(chunk, size, chunk.size), given))
        self.is_ordinary = not (shaped or self.special)
        self.only_decodes = all(work.is_plain_decode for work in self.all_work)
        self._geometry = geometry
        self._bound = dict[ChunkWork, "Bound"]()
        self._kinds = [kind for kind, of_kind in ((False, dense), (True, shaped)) if of_kind]
        self._batch = cache(lambda is_shaped: _sub_batch(shaped if is_shaped else dense, geometry))

    def decoder(self, model: Decoder) -> Decoder:
        """The model, with this step's attention in each layer that the policies act on."""
        layers = []
        for layer, cache_layer in zip(model.layers, self.layers, strict=True):
            if cache_layer:
                attention = cast(SelfAttention, layer.attention)
                paged = _PolicyAttention(self, cache_layer, attention.paged_attention)
                layer = replace(layer, attention=replace(attention, paged_attention=paged))
            layers.append(layer)
        return replace(model, layers=layers, fused=None)

    def attend(self, layer: CacheLayer, dense: Attention, queries: Tensor) -> Tensor:
        outputs: list[tuple[Tensor | slice, Tensor]] = []  # some rows, and their attention's output
        for is_shaped in self._kinds:
            (rows, batch) = self._batch(is_shaped)
            attention = (is_shaped and layer.shaped) or dense
            part_queries = queries if len(rows) == len(queries) else queries[rows]
            context = batch.context(layer.layer_group)
            outputs.append((rows, attention.attend(part_queries, layer.cache, context)))
        for span, work in self.special:
            part_queries = queries[span]
            if work.attends_alone:
                outputs.append((span, self._attend_alone(work, layer, dense, part_queries)))
            work.observe(layer, part_queries)
            if work.compresses:
                work.compress(layer, part_queries)
            work.share_states(layer)
        if len(outputs) == 1:
            return outputs[0][1]
        out = queries.new_empty(queries.shape).flatten(1)
        for where, part in outputs:
            out[where] = part
        return out

    def _attend_alone(
        self, work: ChunkWork, layer: CacheLayer, dense: Attention, queries: Tensor
    ) -> Tensor:
        if not (self.stages and work.reads_all_packed(layer)):
            return work.attend(layer, dense, queries)
        if work not in self._bound:
            batch = _batch_by_slot([_Part(0, work.chunk, work.work)], self._geometry)
            self._bound[work] = self.stages.bind(batch, [work.packed_now])
        return self.stages.attend(self._bound[work], layer, queries)


@dataclass(frozen=True)
class _PolicyAttention:
    """One layer's attention in one step. KV is stored as always, and read as the policies say."""

    step: _Step
    layer: CacheLayer
    dense: Attention

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        return self.dense.rotate_and_store(qkv, cos_sin, cache, slot_mapping)

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        return self.step.attend(self.layer, self.dense, queries)
