"""Cuts a model among ranks, without its family knowing.

A rank takes some heads and some of the MLP's width. Its part of a sublayer's last product is then a
partial sum, which the ranks add up: two exchanges a layer. The vocabulary is cut too, and the ranks
pool their logits. Each then samples the same tokens, since sampling is a pure function.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Affine, Linear, Wrapper
from nanoserve.config import AttentionSpec
from nanoserve.families.llama import AttentionWeights, Llama, MlpWeights, OuterWeights
from nanoserve.models.config import ModelConfig
from nanoserve.models.weights import Weights
from nanoserve.parallel.ranks import Rank, Ranks


def divides(model: ModelConfig, size: int) -> bool:
    """With fewer KV heads than ranks, several ranks hold a copy of the same one."""
    return model.mlp_size % size == 0 and all(
        spec.heads % size == 0 and (spec.kv_heads % size == 0 or size % spec.kv_heads == 0)
        for spec in model.layers
    )


def _share(count: int, rank_info: Rank, unit: int = 1) -> slice:
    """This rank's of `count` things that are `unit` wide."""
    first = count * rank_info.rank // rank_info.size
    return slice(first * unit, (first + max(count // rank_info.size, 1)) * unit)


def shard_shape(model: ModelConfig, rank_info: Rank) -> ModelConfig:
    def cut(spec: AttentionSpec) -> AttentionSpec:
        return replace(
            spec,
            heads=spec.heads // rank_info.size,
            kv_heads=max(spec.kv_heads // rank_info.size, 1),
            alibi_slopes=spec.alibi_slopes[_share(spec.heads, rank_info)],
        )

    layers = tuple(map(cut, model.layers))
    return replace(model, layers=layers, mlp_size=model.mlp_size // rank_info.size)


class _SomeInputs(Affine):
    """A layer whose outputs must be summed over the ranks."""


class _SomeTokens(Affine):
    """An embedding or a head for a part of the vocabulary."""


def _outputs(layer: Affine, *spans: slice) -> Affine:
    def cut(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[span] for span in spans])

    return Affine(cut(layer.weight), None if layer.bias is None else cut(layer.bias))


class ShardedFamily(Llama):
    """A checkpoint's tensors are mapped and not read, so the other ranks' parts cost no memory."""

    def __init__(self, whole: Llama, rank_info: Rank) -> None:
        self.whole, self.config, self.rank_info = whole, whole.config, rank_info

    def _inputs(self, layer: Affine) -> Affine:
        weight = layer.weight[:, _share(layer.weight.shape[1], self.rank_info)].contiguous()
        return _SomeInputs(weight, None if self.rank_info.rank else layer.bias)

    def _tokens(self, layer: Affine) -> Affine:
        count = -(-len(layer.weight) // self.rank_info.size)
        own = _outputs(layer, _share(count * self.rank_info.size, self.rank_info))
        padding = count - len(own.weight)
        bias = None if own.bias is None else F.pad(own.bias, (0, padding))
        return _SomeTokens(F.pad(own.weight, (0, 0, 0, padding)) if padding else own.weight, bias)

    def outer(self, weights: Weights) -> OuterWeights:
        whole = self.whole.outer(weights)
        head = self._tokens(whole.head)
        embedding = head if whole.embedding is whole.head else self._tokens(whole.embedding)
        return replace(whole, embedding=embedding, head=head)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        whole, spec = self.whole.attention(weights, index), self.config.layers[index]
        spans, start = [], 0
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads):
            own = _share(heads, self.rank_info, spec.head_size)
            spans.append(slice(start + own.start, start + own.stop))
            start += heads * spec.head_size
        return replace(whole, qkv=_outputs(whole.qkv, *spans), out=self._inputs(whole.out))

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        whole, own = self.whole.mlp(weights, index), _share(self.config.mlp_size, self.rank_info)
        gate = whole.gate and _outputs(whole.gate, own)
        return replace(whole, gate=gate, up=_outputs(whole.up, own), down=self._inputs(whole.down))


@dataclass(frozen=True)
class _Summed:
    part: Linear
    ranks: Ranks

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ranks.sum(self.part(x, None if self.ranks.rank_info.rank else residual))


@dataclass(frozen=True)
class _Vocabulary:
    part: Linear
    ranks: Ranks
    own: int  # tokens on each rank
    total: int

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        parts = self.ranks.gather(self.part(x))  # [ranks, rows, own]
        return parts.transpose(0, 1).flatten(1)[:, : self.total].contiguous()

    def rows(self, ids: Tensor) -> Tensor:
        elsewhere = ids // self.own != self.ranks.rank_info.rank
        return self.ranks.sum(self.part.rows(ids % self.own).masked_fill_(elsewhere[:, None], 0))


@dataclass(frozen=True)
class ShardedBackend(Wrapper):
    """A back end whose linear layers make whole what `ShardedFamily` has cut."""

    ranks: Ranks
    vocab_size: int

    def linear(self, layer: Affine, **fused: Any) -> Any:
        part = self.inner.linear(layer, **fused)
        if isinstance(layer, _SomeTokens):
            return _Vocabulary(part, self.ranks, len(layer.weight), self.vocab_size)
        return _Summed(part, self.ranks) if isinstance(layer, _SomeInputs) else part
