"""Shards a model across ranks, with no help from the code of its family.

Each rank takes some of the heads and some of the MLP's width. The output projections of attention
and of the MLP then give partial sums, which the ranks add up: two all-reduces in each layer. The
vocabulary is sharded too, and the ranks gather their logits. Every rank then samples the same
tokens, since sampling is a pure function.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nanoserve.features.parallel.ranks import Rank, Ranks
from nanoserve.loading.linears import Site, WeightTransform
from nanoserve.model.config import AttentionSpec, ModelConfig
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Linear


def divides(model: ModelConfig, size: int) -> bool:
    """Whether the model can be sharded over `size` ranks. Several ranks may share a KV head."""
    widths = model.mlp_size, model.experts.size if model.experts else 0
    return all(width % size == 0 for width in widths) and all(
        spec.heads % size == 0 and (spec.kv_heads % size == 0 or size % spec.kv_heads == 0)
        for spec in model.layers
    )


def _share(count: int, rank: Rank, unit: int = 1) -> slice:
    """This rank's part of `count` things that are each `unit` wide."""
    first = count * rank.index // rank.size
    return slice(first * unit, (first + max(count // rank.size, 1)) * unit)


def shard_shape(rank: Rank, model: ModelConfig) -> ModelConfig:
    def cut(spec: AttentionSpec) -> AttentionSpec:
        return replace(
            spec,
            heads=spec.heads // rank.size,
            kv_heads=max(spec.kv_heads // rank.size, 1),
            alibi_slopes=spec.alibi_slopes[_share(spec.heads, rank)],
        )

    layers = tuple(map(cut, model.layers))
    experts = model.experts and replace(model.experts, size=model.experts.size // rank.size)
    return replace(model, layers=layers, mlp_size=model.mlp_size // rank.size, experts=experts)


_CUT_BY_OUTPUTS = ("attention_gate", "up", "expert_up")
_CUT_BY_INPUTS = ("out", "down", "expert_down")
_SUMMED = ("out", "down", "experts")


@dataclass(frozen=True)
class Sharding(WeightTransform):
    """Keeps one rank's part of each layer."""

    whole: ModelConfig
    ranks: Ranks

    def transform(self, layer: Affine, site: Site) -> Affine:
        rank = self.ranks.rank
        outputs, inputs = layer.matrix.shape
        if site.role in _CUT_BY_OUTPUTS:
            return layer.take_outputs(_share(outputs, rank))
        if site.role in _CUT_BY_INPUTS:  # the bias must be added once, so rank 0 alone keeps it
            matrix = layer.matrix.take_inputs(_share(inputs, rank))
            return Affine(matrix, None if rank.index else layer.bias)
        if site.role == "qkv":
            assert site.layer is not None
            spec = self.whole.layers[site.layer]
            runs = [spec.heads]
            if spec.kv_from is None:
                runs += [spec.kv_heads, spec.kv_heads]
            parts = []
            start = 0
            for heads in runs:
                rows = _share(heads, rank, spec.head_size)
                parts.append(layer.take_outputs(slice(start + rows.start, start + rows.stop)))
                start += heads * spec.head_size
            return parts[0].stack(*parts[1:])
        if site.role == "vocabulary":
            count = self._tokens_per_rank
            part = layer.take_outputs(_share(count * rank.size, rank))
            # The last rank may have too few rows. Pad it with any, since their logits are
            # discarded.
            return part.stack(layer.take_outputs(slice(count - part.matrix.shape[0])))
        return layer

    def wrap(self, operation: Any, site: Site) -> Any:
        if site.role == "vocabulary":
            return _Vocabulary(operation, self.ranks, self._tokens_per_rank, self.whole.vocab_size)
        return _Summed(operation, self.ranks) if site.role in _SUMMED else operation

    def share(self, heads: int) -> range:
        return range(heads)[_share(heads, self.ranks.rank)]

    @property
    def _tokens_per_rank(self) -> int:
        return -(-self.whole.vocab_size // self.ranks.rank.size)


@dataclass(frozen=True)
class _Summed:
    part: Linear
    ranks: Ranks

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        # The residual is far larger than the parts. In 16 bits, it would swallow their low bits.
        total = self.ranks.sum(self.part(x))
        return total if residual is None else total.add_(residual)


@dataclass(frozen=True)
class _Vocabulary:
    part: Linear
    ranks: Ranks
    per_rank: int  # tokens on each rank
    total: int

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        parts = self.ranks.gather(self.part(x))  # [ranks, rows, per_rank]
        return parts.transpose(0, 1).flatten(1)[:, : self.total].contiguous()

    def rows(self, ids: Tensor) -> Tensor:
        elsewhere = ids // self.per_rank != self.ranks.rank.index
        return self.ranks.sum(
            self.part.rows(ids % self.per_rank).masked_fill_(elsewhere[:, None], 0)
        )
