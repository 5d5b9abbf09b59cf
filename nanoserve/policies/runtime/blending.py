"""CacheBlend's prefill: fill a request's first positions from documents that were computed alone.

The first two layers run for every token. The tokens whose values then differ most from those in
their document go on through the other layers. The rest keep their document's KV, with the keys
rotated to their new positions. The question that follows is ordinary prefill.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import AttentionContext
from nanoserve.models.decoder import Decoder, LayerInputs, SelfAttention
from nanoserve.policies.kernels.reference import top_mask
from nanoserve.policies.runtime.schedule import Blending
from nanoserve.policies.stored import CacheLayer, Geometry
from nanoserve.runner.batch import build_batch
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk

CHOOSING_LAYER = 1  # the first layer whose values depend on the context


def blend(
    model: Decoder,
    layers: Sequence[CacheLayer],
    geometry: Geometry,
    chunk: Chunk,
    blending: Blending,
    ratio: float,
) -> None:
    """Fill the positions before `chunk`."""
    size, device, caches = geometry.block_size, geometry.device, [layer.cache for layer in layers]
    model.forward(build_batch(blending.documents, size, device), caches)

    # For each position: how far its document has moved, and its index in the documents' blocks when
    # those are laid end to end.
    lengths = np.array([document.start + document.size for document in blending.documents])
    padded = -(-lengths // size) * size
    moves = np.repeat(lengths.cumsum() - lengths, lengths)[: chunk.start]
    slots = np.repeat(padded.cumsum() - padded, lengths)[: chunk.start] + np.arange(chunk.start)
    tables = [sum(own, ()) for own in zip(*(d.tables for d in blending.documents), strict=True)]
    shifts, sources, *blocks = upload(device, np.int32, moves, slots - moves, *tables)

    def from_documents(layer: CacheLayer, part: int) -> Tensor:
        return layer.pages.read(layer.cache, blocks[layer.layer_group], part)[sources]

    whole = chunk._replace(start=0, size=chunk.start, token_ids=blending.token_ids)
    batch, rotations = build_batch([whole], size, device), model.cos_sin(shifts)
    for i, layer in list(enumerate(layers))[CHOOSING_LAYER + 1 :]:
        rotation = rotations[i] / model.config.ropes[i].scale  # the keys are scaled already
        kv = from_documents(layer, 0), from_documents(layer, 1)
        layer.pages.write(layer.cache, batch.slot_mapping[layer.layer_group], *kv, rotation)

    count = int(ratio * chunk.start)
    chosen, cos_sin = torch.empty(0), list[Tensor]()  # set in the choosing layer

    def mix(index: int, mixer: SelfAttention, x: Tensor, inputs: LayerInputs) -> Tensor:
        nonlocal chosen, cos_sin
        layer, context = layers[index], inputs.context
        if index > CHOOSING_LAYER:
            slot_mapping = inputs.slot_mapping[chosen]
            inputs = inputs._replace(cos_sin=cos_sin[index], slot_mapping=slot_mapping)
        queries = mixer.store_kv(x, inputs)
        if index == len(layers) - 1 or (index == CHOOSING_LAYER and not count):
            return x[:0]  # all the KV is stored, and nothing else is needed
        if index == CHOOSING_LAYER:
            fresh = layer.pages.read(layer.cache, context.tables[0], 1)[: len(x)]
            mask = top_mask((fresh - from_documents(layer, 1)).square().sum((1, 2)), count)
            chosen = mask.byte().argsort(descending=True, stable=True)[:count]
            x, queries, cos_sin = x[chosen], queries[chosen], model.cos_sin(chosen.int())
        if index >= CHOOSING_LAYER:  # each token is a chunk, which reads up to its true position
            starts = torch.arange(count + 1, dtype=torch.int32, device=device)
            shared = context.tables.expand(count, -1)
            context = AttentionContext(starts, chosen.int() + 1, shared, 1, chunk.start)
        return mixer.out(mixer.attention.attend(queries, layer.cache, context), residual=x)

    model.forward(batch, caches, mix)
