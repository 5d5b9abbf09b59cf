"""CacheBlend's prefill: fill a request's first positions from documents that were computed alone.

Two layers run for every token. The tokens whose values then differ most from their document's own
go on through the other layers. The rest keep their document's KV, with the keys turned to their
new positions. The question that follows is ordinary prefill.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from nanoserve.backends.pages import top_mask
from nanoserve.policies.runtime.schedule import Blending
from nanoserve.runner.batch import build_batch
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk

if TYPE_CHECKING:
    from nanoserve.policies.runtime.forward import PolicyRunner

CHOOSING_LAYER = 1  # the first whose values depend on the context


def blend(runner: "PolicyRunner", chunk: Chunk, blending: Blending) -> None:
    model, size, device = runner.model, runner.layout.block_size, runner.backend.device
    assert runner.policies.blend
    model.forward(build_batch(blending.documents, size, device), runner.caches)

    # Each position's slot among the documents' blocks, and how far its document has moved.
    lengths = np.array([document.start + document.size for document in blending.documents])
    padded = -(-lengths // size) * size
    moves = np.repeat(lengths.cumsum() - lengths, lengths)[: chunk.start]
    homes = (
        np.repeat(padded.cumsum() - padded, lengths)[: chunk.start] + np.arange(chunk.start) - moves
    )
    tables = [
        sum((d.tables[group] for d in blending.documents), ()) for group in range(len(chunk.tables))
    ]
    shifts, sources, *blocks = upload(device, np.int32, moves, homes, *tables)
    further = model.cos_sin(shifts)

    whole = chunk._replace(start=0, size=chunk.start, token_ids=blending.token_ids)
    everyone = batch = build_batch([whole], size, device)
    x, cos_sin = model.embed(batch), model.cos_sin(batch.positions)
    for index, (layer, own) in enumerate(zip(model.layers, runner.layers, strict=True)):
        assert own
        cache, pages = own.cache, own.pages
        if index >= CHOOSING_LAYER:
            keys, values = (pages.read(cache, blocks[own.group], part)[sources] for part in (0, 1))
        if index > CHOOSING_LAYER:
            own_cos_sin = (
                further[index] / model.config.ropes[index].scale
            )  # the keys are scaled already
            pages.write(cache, everyone.slots[own.group], keys, values, own_cos_sin)
        if not len(x):
            continue
        queries = layer.attention.rotate_and_store(layer.qkv(x), cos_sin[index], cache, batch)
        if index == CHOOSING_LAYER:
            fresh = pages.read(cache, batch.tables[own.group, 0], 1)[: len(x)]
            count = int(runner.policies.blend.ratio * len(x))
            chosen = top_mask((fresh - values).square().sum((1, 2)), count)
            active = chosen.byte().argsort(descending=True, stable=True)[:count]
            x, queries, cos_sin = x[active], queries[active], model.cos_sin(active.int())
            batch = replace(  # each token is a chunk of its own, and reads up to its true position
                batch,
                slots=batch.slots[:, active].contiguous(),
                starts=torch.arange(count + 1, dtype=torch.int32, device=device),
                lengths=(active.int() + 1).expand(len(tables), -1),
                tables=batch.tables.expand(-1, count, -1),
                longest_chunk=1,
            )
        if len(x) and index < len(model.layers) - 1:
            x = layer.finish(x, layer.attention.attend(queries, cache, batch))
