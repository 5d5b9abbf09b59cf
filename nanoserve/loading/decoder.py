"""Builds a decoder from a family's weights. `layers.py` builds its layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasLayerEnds
from nanoserve.loading.layers import load_layer, then
from nanoserve.loading.parts import Parts
from nanoserve.model.decoder import Decoder
from nanoserve.model.layer_ends import Embeddings, End, LayerEnds
from nanoserve.model.ops import Rotary
from nanoserve.model.rope import Rope
from nanoserve.model.weights import LayerEnd, Weights
from nanoserve.support.host import trim_heap


def load_decoder(
    family: Llama, weights: Weights, parts: Parts, after_layer: Callable[[], object] = lambda: None
) -> Decoder:
    config = parts.config
    backend = parts.backend
    linear = parts.linear
    # The largest tensors go first, so that their copies do not add to the peak of memory.
    outer = family.outer(weights)
    by_layer = None
    head = linear(outer.head, "vocabulary", norm=outer.norm)
    embedding = head if outer.embedding is outer.head else linear(outer.embedding, "vocabulary")
    positions = linear(outer.positions, "positions") if outer.positions else None
    embedding_norm = parts.norm(outer.embedding_norm)
    if own := outer.layer_embeddings:
        table = linear(own.table, "vocabulary")
        projection = linear(own.projection, "whole")
        by_layer = Embeddings(table, own.scale, projection, backend.norm(own.norm))
    del outer, own
    ropes = list(dict.fromkeys(config.ropes))
    indices = range(len(config.layers))
    loaded = []
    for i in indices:
        loaded.append(load_layer(family, weights, parts, i))
        trim_heap()  # or the copies made for many experts can double the model's memory
        after_layer()
    layers, ops = zip(*loaded, strict=True)
    ends = (
        [_end(family.layer_end(weights, i), parts) for i in indices]
        if isinstance(family, HasLayerEnds)
        else []
    )
    alike = all(ops) and not ends and len({len(rope.frequencies) for rope in ropes}) == 1
    return Decoder(
        config=config,
        backend=backend,
        embedding=embedding,
        positions=positions,
        embedding_norm=embedding_norm,
        rotaries={rope: _rotary(rope, backend) for rope in ropes},
        layers=list(layers),
        ends=LayerEnds(by_layer, ends) if ends else None,
        fused=backend.fuse(ops) if alike else None,
        head=head,
    )


def _end(end: LayerEnd, parts: Parts) -> End:
    if not (end.gate and end.out):
        return End(end.scale, None)
    gate = parts.linear(end.gate, "whole", activation=parts.config.activation)
    return End(end.scale, (gate, then(parts.linear(end.out, "whole"), parts.norm(end.norm))))


def _rotary(rope: Rope, backend: Backend) -> Rotary:
    rotary = backend.rotary(rope.frequencies, rope.scale)
    if rope.query_scales is None:
        return rotary
    scales = rope.query_scales.to(backend.device)

    def with_scaled_queries(positions: Tensor) -> Tensor:
        cos_sin = rotary(positions)
        spans = (positions // rope.query_span).clamp(0, len(scales) - 1)
        return torch.cat([cos_sin, cos_sin * scales[spans, None, None]], 1)

    return with_scaled_queries
