"""The runner's hook under a policy. Each layer attends as the policy says, and then compresses.

A step that needs none of that, such as a decode after eviction, takes the ordinary forward pass.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from torch import Tensor

from nanoserve.features.kv_policies.blending import Blender
from nanoserve.features.kv_policies.chunk_work import ChunkWork
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet
from nanoserve.features.kv_policies.schedule import PolicyStep, PolicyWork, part_of
from nanoserve.model.decoder import Decoder, LayerInputs, SelfAttention
from nanoserve.model.ops import Attention, Batch
from nanoserve.policies.stored import BlockFormat, CacheLayer
from nanoserve.runner.batch import build_batch
from nanoserve.runner.tables import DeviceTables
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan
from nanoserve.support.threads import torch_threads

if TYPE_CHECKING:
    from nanoserve.features.kv_policies.cpu_stages import Bound, CpuStages

Forward = Callable[[Batch], Tensor]


class _Part(NamedTuple):
    row: int  # of its first token in the batch
    chunk: Chunk
    work: PolicyWork


def _parts(chunks: Sequence[Chunk], work: Iterable[PolicyWork]) -> list[_Part]:
    return list(map(_Part, accumulate((chunk.size for chunk in chunks), initial=0), chunks, work))


def _batch_by_slot(
    parts: Sequence[_Part], geometry: BlockFormat, kept: DeviceTables | None = None
) -> Batch:
    """After an eviction, a token's slot is less than its position by the tokens dropped."""
    chunks = [c._replace(tables=work.schedule.by_slot(c.tables, c.start)) for _, c, work in parts]
    slots = [[c.start - n for n in work.schedule.dropped_at(c.start)] for _, c, work in parts]
    first_slots = [*zip(*slots, strict=True)]
    return build_batch(chunks, geometry.block_size, geometry.device, first_slots, kept)


def _sub_batch(parts: Sequence[_Part], geometry: BlockFormat) -> tuple[Tensor, Batch]:
    """The rows of these parts, and a batch of them alone."""
    rows = np.concatenate([np.arange(row, row + chunk.size) for row, chunk, _ in parts])
    return upload(geometry.device, np.int64, rows)[0], _batch_by_slot(parts, geometry)


@dataclass(frozen=True)
class PolicyForward:
    policies: PolicySet
    model: Decoder
    caches: list[Tensor]
    layers: list[CacheLayer | None]  # None for a layer with a window of its own
    geometry: BlockFormat
    memory: Memory
    block_contents: list[Tensor]  # all that belongs to a block, each as [layer, block, bytes]
    stages: "CpuStages | None"

    def build_batch(self, plan: StepPlan, kept: DeviceTables | None) -> Batch:
        step = cast(PolicyStep, plan.attachment)
        return _batch_by_slot(_parts(plan.chunks, step.work), self.geometry, kept)

    def forward(self, plan: StepPlan, batch: Batch, usual: Forward) -> Tensor:
        step = cast(PolicyStep, plan.attachment)
        parts = _parts(plan.chunks, step.work)
        self.memory.keep_only(step.live)
        # PyTorch's sums can depend on its thread count. The CPU kernels have threads of their own.
        with torch_threads(1) if self.model.backend.name == "cpu" else nullcontext():
            if copies := [pair for work in step.work for pair in work.copies]:
                sources, targets = upload(
                    self.geometry.device, np.int64, *zip(*copies, strict=True)
                )
                for contents in self.block_contents:
                    contents[:, targets] = contents[:, sources]
            if any(work.blending for work in step.work):
                return self._forward_with_blending(parts, batch, usual)
            return self._forward(parts, batch, usual)

    def _forward(self, parts: Sequence[_Part], batch: Batch, usual: Forward) -> Tensor:
        step = _Step(self, parts)
        if step.is_ordinary:
            return usual(batch)
        if self.stages and self.stages.covers_decodes and self.model.fused and step.only_decodes:
            bound = self.stages.bind(batch, [work.packed_now for work in step.all_work])
            hidden = usual(replace(batch, stage=bound.stage))
            for work in step.all_work:
                self.stages.finish_decode(work)
            return hidden
        return self.model.forward(batch, self.caches, step.mix)

    def _forward_with_blending(self, parts: list[_Part], batch: Batch, usual: Forward) -> Tensor:
        """Chunks that blend run by themselves, and nothing reads their rows of the result."""
        layers = cast(list[CacheLayer], self.layers)  # blend allows no windows
        for _, chunk, work in parts:
            if work.blending:
                blender = Blender(
                    self.model, self.caches, layers, self.geometry, chunk, work.blending
                )
                blender.run(work.schedule.recomputed, self.memory.kept[work.run])
        if not (others := [part for part in parts if not part.work.blending]):
            return batch.token_ids.new_empty(0)
        rows, own = _sub_batch(others, self.geometry)
        own.token_ids.copy_(batch.token_ids[rows])  # with those that were in flight
        _, chunks, their_work = zip(*others, strict=True)
        hidden = self._forward(_parts(chunks, their_work), own, usual)
        return hidden.new_empty((len(batch.token_ids), hidden.shape[1])).index_copy_(
            0, rows, hidden
        )


class _Step:
    """Sorts a step's chunks by the kind of attention they need, once for all layers."""

    def __init__(self, hook: PolicyForward, parts: Sequence[_Part]) -> None:
        policies = hook.policies
        geometry = hook.geometry
        self.layers = hook.layers
        self.stages = hook.stages
        self.all_work = list[ChunkWork]()
        dense, shaped = list[_Part](), list[_Part]()  # the latter have A-shape's mask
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
        self._kinds = [kind for kind, own in ((False, dense), (True, shaped)) if own]
        self._batch = cache(lambda is_shaped: _sub_batch(shaped if is_shaped else dense, geometry))

    def mix(self, index: int, mixer: SelfAttention, x: Tensor, inputs: LayerInputs) -> Tensor:
        """The decoder's `MixerHook`."""
        if (layer := self.layers[index]) is None:
            return mixer(x, inputs)
        return mixer.out(self.attend(layer, mixer.attention, mixer.store_kv(x, inputs)), residual=x)

    def attend(self, layer: CacheLayer, dense: Attention, queries: Tensor) -> Tensor:
        outputs: list[tuple[Tensor | slice, Tensor]] = []  # some rows, and their attention's output
        for is_shaped in self._kinds:
            (rows, batch) = self._batch(is_shaped)
            attention = (is_shaped and layer.shaped) or dense
            own = queries if len(rows) == len(queries) else queries[rows]
            context = batch.context(layer.layer_group)
            outputs.append((rows, attention.attend(own, layer.cache, context)))
        for span, work in self.special:
            own = queries[span]
            if work.attends_alone:
                outputs.append((span, self._attend_alone(work, layer, dense, own)))
            work.observe(layer, own)
            if work.compresses:
                work.compress(layer, own)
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
