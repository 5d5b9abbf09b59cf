"""Builds a decoder: each weight goes from the family, through the transforms, to the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from nanoserve.backends.base import Backend, LayerOps, Linear, RowMap, Source
from nanoserve.backends.formats import Affine, Int8Matrix
from nanoserve.families.llama import Llama
from nanoserve.models.config import ModelConfig
from nanoserve.models.decoder import Decoder, Layer, Mlp, SelfAttention
from nanoserve.models.weights import Weights

Role = Literal["vocabulary", "positions", "qkv", "out", "up", "down"]  # a gate counts as "up"


class WeightTransform(Protocol):
    """Changes linear layers as they load. `index` is that of the decoder layer, if it is in one."""

    def transform(self, layer: Affine, role: Role, index: int) -> Affine: ...

    def wrap(self, linear: Linear, role: Role) -> Linear:
        """The operation to use, given the one that the back end made of the new weights."""
        return linear


@dataclass(frozen=True)
class QuantizeInt8(WeightTransform):
    device: torch.device

    def transform(self, layer: Affine, role: Role, index: int) -> Affine:
        return Affine(Int8Matrix.quantize(layer.matrix.dense(), self.device), layer.bias)


def load_decoder(
    family: Llama,
    config: ModelConfig,
    weights: Weights,
    backend: Backend,
    transforms: Sequence[WeightTransform],
) -> Decoder:
    def linear(
        layer: Affine, role: Role, index: int = 0, gate: Affine | None = None, **fused: Any
    ) -> Linear:
        layer, gate = transformed(layer, role, index), gate and transformed(gate, role, index)
        return take_in(layer, role, gate=gate, **fused)

    def transformed(layer: Affine, role: Role, index: int) -> Affine:
        for step in transforms:
            layer = step.transform(layer, role, index)
        return layer

    def take_in(layer: Affine, role: Role, **fused: Any) -> Linear:
        operation = backend.linear(layer, **fused)
        for step in transforms:
            operation = step.wrap(operation, role)
        return operation

    def layer_ops(i: int) -> LayerOps:
        attention, mlp = family.attention(weights, i), family.mlp(weights, i)
        qkv = transformed(attention.qkv, "qkv", i)
        source = Source(attention.norm, qkv, len(config.ropes[i].frequencies))
        return LayerOps(
            qkv=take_in(qkv, "qkv", norm=attention.norm),
            attention=backend.attention(config.layers[i], attention.qk_norms, source),
            out=linear(attention.out, "out", i),
            up=linear(mlp.up, "up", i, mlp.gate, norm=mlp.norm, activation=config.activation),
            down=linear(mlp.down, "down", i),
            out_norm=backend.norm(attention.post_norm) if attention.post_norm else None,
            down_norm=backend.norm(mlp.post_norm) if mlp.post_norm else None,
            rope=ropes.index(config.ropes[i]),
        )

    # The largest tensors go first, so that their copies do not add to the peak of memory.
    outer = family.outer(weights)
    head = linear(outer.head, "vocabulary", norm=outer.norm)
    embedding = head if outer.embedding is outer.head else linear(outer.embedding, "vocabulary")
    positions = linear(outer.positions, "positions") if outer.positions else None
    embedding_norm = backend.norm(outer.embedding_norm) if outer.embedding_norm else None
    del outer
    ropes = list(dict.fromkeys(config.ropes))
    ops = [layer_ops(i) for i in range(len(config.layers))]
    return Decoder(
        config=config,
        backend=backend,
        embedding=embedding,
        positions=positions,
        embedding_norm=embedding_norm,
        rotaries={rope: backend.rotary(rope.frequencies, rope.scale) for rope in ropes},
        layers=list(map(_layer, ops)),
        fused=backend.fuse(ops) if len({len(rope.frequencies) for rope in ropes}) == 1 else None,
        head=head,
    )


def _layer(ops: LayerOps) -> Layer:
    def then(product: RowMap, norm: RowMap | None) -> RowMap:
        return (lambda x, residual=None: norm(product(x), residual)) if norm else product

    mixer = SelfAttention(ops.qkv, ops.attention, then(ops.out, ops.out_norm))
    return Layer(mixer, Mlp(ops.up, then(ops.down, ops.down_norm)))
