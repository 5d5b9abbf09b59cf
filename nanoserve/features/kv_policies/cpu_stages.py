"""Builds the CPU's decode stages for KIVI and Quest, which run inside the kernel for all layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.cpu import stages
from nanoserve.backends.cpu.backend import CpuBackend
from nanoserve.backends.cpu.callbacks import RECORD_BYTES
from nanoserve.backends.cpu.rows import raw
from nanoserve.backends.cpu.segments import SEGMENT, score_rule
from nanoserve.features.kv_policies.chunk_work import ChunkWork
from nanoserve.features.kv_policies.policy_set import PolicySet
from nanoserve.loading.resolved import Resolved
from nanoserve.model.ops import Batch
from nanoserve.policies import Quest
from nanoserve.policies.kernels import cpu_kivi, cpu_quest
from nanoserve.policies.kernels.cpu_decodes import Tokens, tokens_of
from nanoserve.policies.stored import CacheLayer, key_bounds
from nanoserve.step import Tables


class Bound(NamedTuple):
    stage: stages.Stage
    record: object  # keeps its arrays alive


class CpuStages:
    def __init__(
        self,
        policies: PolicySet,
        resolved: Resolved,
        layers: Sequence[CacheLayer | None],
        kv: Tensor,
        summaries: Tensor | None,
    ) -> None:
        assert isinstance(resolved.backend, CpuBackend)
        reader = policies.decode
        self._packing = policies.packing
        self._threads = resolved.backend.threads
        self._numbers = [number for number, layer in enumerate(layers) if layer]
        self._spec = resolved.local_model.layers[self._numbers[0]]
        self._pool = raw(kv), np.array(resolved.layout.places, np.intp), score_rule(self._spec)
        self._quest = None
        self._acts = np.array([bool(layer) for layer in layers], np.intp)
        # Whether a stage can stand for all that the policies do to a decode's attention.
        self.covers_decodes = bool(self._packing and not reader)
        if isinstance(reader, Quest) and type(reader).select is Quest.select and not self._packing:
            self._quest = reader
            self.covers_decodes = reader.page == resolved.layout.block_size
            self._acts[self._numbers[: reader.dense_layers]] = 0
        self._kv = kv
        self._summaries = kv[:0] if summaries is None else summaries.flatten(1, 2)
        self._bounds = raw(self._summaries)
        self._first = next(filter(None, layers))
        self._groups = sorted({layer.layer_group for layer in layers if layer})

    def bind(self, batch: Batch, chunks: Sequence[tuple[Tables, list[int]]]) -> Bound:
        """For each of the batch's chunks: its packed blocks, and how many slots are in them."""
        room = np.empty(RECORD_BYTES, np.uint8)
        if self._quest:
            tokens = self._tokens(
                batch, -(-min(self._quest.budget, batch.longest_context) // SEGMENT)
            )
            pages = self._quest.budget // self._quest.page - 1
            quest = cpu_quest.record(tokens, self._bounds, pages)
            return Bound(stages.Stage(self._acts * cpu_quest.bind(quest, room), room), quest)
        assert self._packing
        tables, packed = zip(*chunks, strict=True)
        width = max(len(table) for chunk_tables in tables for table in chunk_tables) + 1
        blocks = np.zeros((len(tables[0]), len(tables), width), np.int32)
        for chunk, chunk_tables in enumerate(tables):
            for group, table in enumerate(chunk_tables):
                blocks[group, chunk, : len(table)] = table
        tokens = self._tokens(batch, batch.longest_context // SEGMENT + 2)
        counts = np.array(packed, np.intp).T.copy()
        record = cpu_kivi.record(tokens, self._packing, self._spec.head_size, blocks, counts)
        return Bound(stages.Stage(self._acts * cpu_kivi.bind(record, room), room), record)

    def attend(self, bound: Bound, layer: CacheLayer, queries: Tensor) -> Tensor:
        out = torch.empty(len(queries), queries[0].numel())
        number = self._numbers[layer.index]
        stages.run(bound.stage, number, queries.numpy(), out.numpy(), self._threads)
        return out

    def finish_decode(self, work: ChunkWork) -> None:
        """Pack or summarise the page that the chunk has made due, in all layers at once."""
        size = work.schedule.layout.block_size
        for group in self._groups:
            table = work.chunk.tables[group][work.dropped[group] // size :]
            start = work.packed[group]
            end = work.packed_after[group]
            if self._packing and start < end:
                both = [self._read(table[start // size], part) for part in (0, 1)]
                kv = torch.stack(both, dim=2)[:, start % size :][:, : end - start]
                pages = self._packing.pack(kv.flatten(0, 1)).flatten(1)
                block, index = divmod(start // self._packing.group, self._first.packed.shape[1])
                target = self._kv[:, work.work.packed[group][block]].flatten(1).view(torch.uint8)
                target[:, index * pages.shape[1] :][:, : pages.shape[1]] = pages
            elif self._quest and (length := work.end - work.dropped[group]) % size == 0:
                block = table[length // size - 1]
                self._summaries[:, block] = key_bounds(self._read(block, 0), self._summaries)

    def _read(self, block: int, part: int) -> Tensor:
        """[layer, slot, KV head, head size]."""
        layers = self._kv[:, block]
        slots = self._first.pages.read(layers, torch.arange(len(layers)), part)
        return torch.unflatten(slots, 0, (len(layers), -1))

    def _tokens(self, batch: Batch, parts: int) -> Tokens:
        return tokens_of(batch, *self._pool, self._spec, parts, self._threads)
