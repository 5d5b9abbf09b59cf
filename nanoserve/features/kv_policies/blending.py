"""CacheBlend's prefill: fill a request's first positions from documents that were computed alone.

The first two layers run for every token. The tokens whose values then differ most from those in
their document go on through the other layers. The rest keep their document's KV, with the keys
rotated to their new positions. The question that follows is ordinary prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nanoserve.features.kv_policies.schedule import Blending, part_of
from nanoserve.model.decoder import Decoder, SelfAttention
from nanoserve.model.ops import Batch
from nanoserve.policies.kernels.reference import top_indices
from nanoserve.policies.stored import BlockFormat, CacheLayer
from nanoserve.runner.batch import build_batch
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk

CHOOSING_LAYER = 1  # the first layer whose values depend on the context


@dataclass(frozen=True)
class Blender:
    """Computes one chunk of one of the passes in `blend_passes.py`."""

    model: Decoder
    caches: Sequence[Tensor]
    layers: Sequence[CacheLayer]
    geometry: BlockFormat
    chunk: Chunk
    blending: Blending

    def run(self, recomputed: int, memory: dict[object, Any]) -> None:
        if self.blending.stage == "documents":
            self._compute_documents()
        elif self.blending.stage == "first layers":
            self._compute_first_layers()
        elif len(self.layers) > CHOOSING_LAYER + 1:
            if "chosen" not in memory:
                memory["chosen"] = self._choose(recomputed)
            self._recompute(memory["chosen"][self.chunk.start :][: self.chunk.size])

    def _compute_documents(self) -> None:
        parts = []
        start = self.chunk.start
        end = self.chunk.start + self.chunk.size
        for document in self.blending.documents:
            if max(start, 0) < min(end, document.size):
                parts.append(part_of(document, max(start, 0), min(end, document.size)))
            start = start - document.size
            end = end - document.size
        self.model.forward(self._batch(*parts), self.caches)

    def _compute_first_layers(self) -> None:
        """The later layers get the documents' KV."""
        batch = self._batch(self.chunk)
        documents = _Documents(self, self.chunk)
        self._store_kv(batch, min(CHOOSING_LAYER, len(self.layers) - 1))
        rotations = [rotary(documents.shifts) for rotary in self.model.rotaries]
        for layer in self.layers[CHOOSING_LAYER + 1 :]:
            rope = self.model.layers[layer.index].rotary_index
            rotation = rotations[rope] / layer.rope_scale  # the keys are scaled already
            kv = documents.read(layer, 0), documents.read(layer, 1)
            layer.pages.write(layer.cache, batch.slot_mapping[layer.layer_group], *kv, rotation)

    def _choose(self, count: int) -> Tensor:
        """The positions to recompute, in order."""
        layer = self.layers[CHOOSING_LAYER]
        whole = self._whole()
        table = self._batch(whole).tables[layer.layer_group, 0]
        fresh = layer.pages.read(layer.cache, table, 1)[: whole.size]
        change = (fresh - _Documents(self, whole).read(layer, 1)).square().sum((1, 2))
        return top_indices(change, count).sort().values

    def _recompute(self, chosen: Tensor) -> None:
        """Each token is a chunk, which reads up to its true position."""
        whole = self._batch(self._whole())
        count = len(chosen)
        batch = Batch(
            token_ids=whole.token_ids[chosen],
            positions=chosen.int(),
            slot_mapping=whole.slot_mapping[:, chosen].contiguous(),
            starts=torch.arange(count + 1, dtype=torch.int32, device=chosen.device),
            lengths=(chosen.int() + 1).expand(len(whole.lengths), -1),
            tables=whole.tables.expand(-1, count, -1),
            drafts=whole.drafts.expand(count),
            longest_chunk=1,
            longest_context=whole.longest_context,
        )
        self._store_kv(batch, len(self.layers) - 1)

    def _store_kv(self, batch: Batch, last_layer: int) -> None:
        """Run the model only until this layer has stored its KV."""
        model = self.model
        first_layers = replace(model, layers=model.layers[:last_layer], fused=None)
        x = first_layers.forward(replace(batch, needed_rows=None), self.caches[:last_layer])
        last = model.layers[last_layer]
        cos_sin = model.rotaries[last.rotary_index](batch.positions)
        normed = last.attention_norm(x) if last.attention_norm else x
        attention = cast(SelfAttention, last.attention)
        attention.project_and_store_kv(normed, batch, cos_sin, self.caches[last_layer])

    def _whole(self) -> Chunk:
        tokens = self.blending.token_ids
        return self.chunk._replace(start=0, size=len(tokens), token_ids=tokens)

    def _batch(self, *chunks: Chunk) -> Batch:
        return build_batch(chunks, self.geometry.block_size, self.geometry.device)


class _Documents:
    """The KV that a chunk's positions have in their documents."""

    def __init__(self, blender: Blender, chunk: Chunk) -> None:
        size = blender.geometry.block_size
        documents = blender.blending.documents
        computed = np.arange(chunk.start, chunk.start + chunk.size)
        # For each position: how far its document has moved, and its slot in the documents' blocks
        # when those are laid end to end.
        lengths = np.array([document.start + document.size for document in documents])
        padded = -(-lengths // size) * size
        moves = np.repeat(lengths.cumsum() - lengths, lengths)[computed]
        slots = np.repeat(padded.cumsum() - padded, lengths)[computed] + computed - moves
        first = slots[0] // size
        end = slots[-1] // size + 1
        tables = (sum(t, ())[first:end] for t in zip(*(d.tables for d in documents), strict=True))
        self.shifts, self._slots, *self._tables = upload(
            blender.geometry.device, np.int32, moves, slots - first * size, *tables
        )

    def read(self, layer: CacheLayer, part: int) -> Tensor:
        return layer.pages.read(layer.cache, self._tables[layer.layer_group], part)[self._slots]
