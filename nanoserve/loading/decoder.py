"""Builds a decoder: each weight goes from the family, through the transforms, to the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from nanoserve.backends.base import Backend, LayerOps, Linear, Norm, RowMap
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
        for step in transforms:
            layer = step.transform(layer, role, index)
            gate = gate and step.transform(gate, role, index)
        operation = backend.linear(layer, gate=gate, **fused)
        for step in transforms:
            operation = step.wrap(operation, role)
        return operation

    def then_norm(projection: Linear, post_norm: Norm | None) -> RowMap:
        if post_norm is None:
            return projection
        norm = backend.norm(post_norm)
        return lambda x, residual=None: norm(projection(x), residual)

    def layer_ops(i: int) -> LayerOps:
        attention, mlp = family.attention(weights, i), family.mlp(weights, i)
        return LayerOps(
            qkv=linear(attention.qkv, "qkv", i, norm=attention.norm),
            attention=backend.attention(config.layers[i], attention.qk_norms),
            out=then_norm(linear(attention.out, "out", i), attention.post_norm),
            up=linear(mlp.up, "up", i, mlp.gate, norm=mlp.norm, activation=config.activation),
            down=then_norm(linear(mlp.down, "down", i), mlp.post_norm),
        )

    # The largest tensors go first, so that their copies do not add to the peak of memory.
    outer = family.outer(weights)
    head = linear(outer.head, "vocabulary", norm=outer.norm)
    embedding = head if outer.embedding is outer.head else linear(outer.embedding, "vocabulary")
    positions = linear(outer.positions, "positions") if outer.positions else None
    embedding_norm = backend.norm(outer.embedding_norm) if outer.embedding_norm else None
    del outer
    ops = [layer_ops(i) for i in range(len(config.layers))]
    rotaries = {rope: backend.rotary(rope.frequencies, rope.scale) for rope in set(config.ropes)}
    weights.warn_of_unread()
    return Decoder(
        config=config,
        backend=backend,
        embedding=embedding,
        positions=positions,
        embedding_norm=embedding_norm,
        rotaries=rotaries,
        layers=[Layer(SelfAttention(o.qkv, o.attention, o.out), Mlp(o.up, o.down)) for o in ops],
        fused=backend.fuse(ops) if len(rotaries) == 1 else None,
        head=head,
    )
