"""The model's equations. Every family runs on this one decoder.

It sees a flat batch of tokens, [tokens, hidden], and never needs to know which request a token is
from. Only attention looks across tokens, and the batch tells it which KV each token may read.

The operations come from a back end: `backends/reference.py` has them in plain PyTorch. There,
Llama has none of the parts that are None by default, so a first reading can skip them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from nanoserve.model.config import ModelConfig
from nanoserve.model.ops import Attention, Batch, Fused, Linear, Rotary, TokenOp
from nanoserve.model.variants import (
    EndOfLayer,
    MixtureOfExperts,
    PerLayerEmbedding,
    QkvNorm,
    RecurrentMixer,
    SigmoidGate,
)


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    qkv: TokenOp  # one product gives the queries, the keys and the values
    paged_attention: Attention
    out: TokenOp
    layer_group: int
    qkv_norm: QkvNorm | None = None
    gate: SigmoidGate | None = None
    post_norm: TokenOp | None = None

    def __call__(
        self, x: Tensor, batch: Batch, cos_sin: Tensor, cache: Tensor, residual: Tensor
    ) -> Tensor:
        # [tokens, heads, head size]
        queries = self.project_and_store_kv(x, batch, cos_sin, cache)
        context = batch.context(self.layer_group)
        attended = self.paged_attention.attend(queries, cache, context)  # [tokens, heads * size]
        if self.gate:
            attended = attended * self.gate(x)
        if self.post_norm:
            return self.post_norm(self.out(attended), residual)
        return self.out(attended, residual=residual)  # out(attended) + residual

    def project_and_store_kv(
        self, x: Tensor, batch: Batch, cos_sin: Tensor, cache: Tensor
    ) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their queries."""
        qkv = self.qkv(x)  # [tokens, (heads + 2 * KV heads) * head size]
        if self.qkv_norm:
            qkv = self.qkv_norm(qkv)
        slot_mapping = batch.slot_mapping[self.layer_group]
        return self.paged_attention.rotate_and_store(qkv, cos_sin, cache, slot_mapping)


@dataclass(frozen=True, kw_only=True)
class Mlp:
    gate_up: TokenOp  # activation(gate(x)) * up(x), as one operation
    down: TokenOp
    post_norm: TokenOp | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """down(gate_up(x)), then any post-norm, and last any residual."""
        inner = self.gate_up(x)  # [tokens, MLP width]
        if self.post_norm:
            return self.post_norm(self.down(inner), residual)
        return self.down(inner, residual=residual)  # down(inner) + residual


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: TokenOp | None  # OLMo has only the post-norms
    attention: SelfAttention | RecurrentMixer
    mlp_norm: TokenOp | None
    mlp: Mlp | MixtureOfExperts
    rotary_index: int  # which of the decoder's `rotaries` it uses
    end: EndOfLayer | None = None

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, cache: Tensor) -> Tensor:
        """x += attention(norm(x)), and then x += mlp(norm(x)).

        Each half's last operation adds the residual, so that a back end can fuse the two.
        """
        normed = self.attention_norm(x) if self.attention_norm else x
        x = self.attention(normed, batch, cos_sin, cache, residual=x)
        normed = self.mlp_norm(x) if self.mlp_norm else x
        return self.mlp(normed, residual=x)


@dataclass(kw_only=True)
class Decoder:
    config: ModelConfig
    embedding: Linear
    rotaries: Sequence[Rotary]  # most models have one, which all their layers share
    layers: Sequence[Layer]
    norm: TokenOp
    head: Linear  # from hidden states to logits
    fused: Fused | None = None  # a kernel that runs all these layers faster, with the same result
    positions: Linear | None = None  # learned position embeddings
    embedding_norm: TokenOp | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    soft_cap: Callable[[Tensor], Tensor] | None = None  # of the logits

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The last layer's output for the batch's `needed_rows`, before the norm in `logits`."""
        x = self.embed(batch)  # [tokens, hidden]
        cos_sin = [rotary(batch.positions) for rotary in self.rotaries]
        if self.fused:
            return self.fused(x, cos_sin, caches, batch)
        by_layer = None
        if self.per_layer_embedding:
            by_layer = self.per_layer_embedding(batch.token_ids, x)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.forward(x, batch, cos_sin[layer.rotary_index], cache)
            if layer.end:
                x = layer.end(x, by_layer)
        return batch.only_needed(x)

    def embed(self, batch: Batch) -> Tensor:
        x = self.embedding.rows(batch.token_ids)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.positions:
            x = x + self.positions.rows(batch.positions)
        return self.embedding_norm(x) if self.embedding_norm else x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[rows, vocabulary] in float32. A CUDA graph gives `out`, to fix their address."""
        logits = self.head(self.norm(hidden))
        logits = logits.float() if out is None else out.copy_(logits)
        return self.soft_cap(logits) if self.soft_cap else logits
