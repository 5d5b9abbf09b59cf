"""The equations of the parts that some families have, and Llama lacks. See `decoder.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nanoserve.model.ops import Batch, Linear, Rotary, TokenOp


@dataclass(frozen=True)
class SigmoidGate:
    linear: TokenOp
    sigmoid: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.sigmoid(self.linear(x))


@dataclass(frozen=True, kw_only=True)
class QkvNorm:
    """OLMo norms the queries of all heads together, and so the keys. Gemma 4 norms each value."""

    whole_qk: tuple[TokenOp, TokenOp] | None
    widths: list[int]  # of the queries, the keys and the values of all heads
    rank_columns: Tensor  # those norms need every head, so a rank computes all and keeps these
    value: TokenOp | None
    kv_heads: int  # on this rank
    head_size: int

    def __call__(self, qkv: Tensor) -> Tensor:
        if self.whole_qk:
            q_norm, k_norm = self.whole_qk
            q, k, v = torch.split(qkv, self.widths, 1)
            qkv = torch.cat([q_norm(q.contiguous()), k_norm(k.contiguous()), v], 1)
            qkv = qkv[:, self.rank_columns]
        if self.value:
            values = qkv[:, -self.kv_heads * self.head_size :]
            normed = self.value(values.contiguous().view(-1, self.head_size))
            values.copy_(normed.view(values.shape))
        return qkv


@dataclass(frozen=True)
class RotaryWithScaledQueries:
    """Ministral 3 multiplies its queries by a number that grows with their position."""

    rotary: Rotary
    scales: Tensor  # one for each span of positions
    span: int

    def __call__(self, positions: Tensor) -> Tensor:
        cos_sin = self.rotary(positions)
        spans = (positions // self.span).clamp(0, len(self.scales) - 1)
        return torch.cat([cos_sin, cos_sin * self.scales[spans, None, None]], 1)


class Recurrence(Protocol):
    def __call__(self, qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        """The heads' normed and gated outputs. `memory` is the whole pool."""


@dataclass(frozen=True, kw_only=True)
class RecurrentMixer:
    """Stands in for attention. `families/recurrent/state.py` has the recurrence's equations."""

    qkv_gate: TokenOp
    rates: TokenOp
    recurrence: Recurrence
    out: TokenOp

    def __call__(
        self, x: Tensor, batch: Batch, cos_sin: Tensor, cache: Tensor, residual: Tensor
    ) -> Tensor:
        mixed = self.recurrence(self.qkv_gate(x), self.rates(x), cache, batch)
        return self.out(mixed, residual)


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    """Stands in for an MLP and its norm, because the router and each branch may have their own."""

    experts: TokenOp  # see `families/experts/reference.py`
    post_norm: TokenOp | None = None
    dense: TokenOp | None = None  # an MLP that every token passes, beside its experts
    dense_norm: TokenOp | None = None
    dense_gate: SigmoidGate | None = None
    gate_norm: TokenOp | None = None
    joint_norm: TokenOp | None = None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self.dense is None:
            return self._add_experts(x, residual)
        y = self.dense(self.dense_norm(x) if self.dense_norm else x)
        if self.dense_gate and self.gate_norm:
            y = y * self.dense_gate(self.gate_norm(x))
        y = self._add_experts(x, y)
        return self.joint_norm(y, residual) if self.joint_norm else residual + y

    def _add_experts(self, x: Tensor, residual: Tensor) -> Tensor:
        if self.post_norm:
            return self.post_norm(self.experts(x), residual)
        return self.experts(x, residual)


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """Gemma 4 gives each token a further embedding for each layer."""

    table: Linear
    scale: float
    projection: TokenOp
    norm: TokenOp
    layers: int

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        shape = (len(embedded), self.layers, -1)  # [tokens, layers, size]
        projected = self.projection(embedded).view(shape)
        normed = self.norm(projected.flatten(0, 1)).view(shape)
        return normed + self.table.rows(token_ids).view(shape) * self.scale


@dataclass(frozen=True, kw_only=True)
class EndOfLayer:
    """After each layer, Gemma 4 mixes in the token's embedding for that layer, and scales."""

    index: int
    scale: float
    gate: TokenOp | None = None  # with its activation
    out: TokenOp | None = None
    norm: TokenOp | None = None

    def __call__(self, x: Tensor, by_layer: Tensor | None) -> Tensor:
        if self.gate and self.out and self.norm and by_layer is not None:
            x = self.norm(self.out(self.gate(x) * by_layer[:, self.index]), x)
        return x * self.scale
