"""The one decoder that every family runs on. Its operations come from a back end.

It sees a flat batch of tokens, [tokens, hidden], and never needs to know which request a token is
from. Only attention looks across tokens, and the batch tells it which KV each token may read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from nanoserve.backends import base
from nanoserve.model.config import ModelConfig
from nanoserve.model.layer_ends import LayerEnds
from nanoserve.model.ops import (
    Attention,
    AttentionContext,
    Batch,
    Fused,
    Linear,
    Rotary,
    TokenOp,
)
from nanoserve.model.rope import Rope


class LayerInputs(NamedTuple):
    """What one layer needs in one step, besides the hidden states."""

    cos_sin: Tensor
    cache: Tensor
    slot_mapping: Tensor
    context: AttentionContext
    batch: Batch  # for a recurrent layer, whose state may lie in several layer groups


@dataclass(frozen=True)
class SelfAttention:
    qkv: TokenOp  # the norm before it is fused in
    attention: Attention
    out: TokenOp

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        queries = self.store_kv(x, inputs)
        return self.out(self.attention.attend(queries, inputs.cache, inputs.context), residual=x)

    def store_kv(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their queries."""
        qkv = self.qkv(x)
        return self.attention.rotate_and_store(
            qkv, inputs.cos_sin, inputs.cache, inputs.slot_mapping
        )


@dataclass(frozen=True)
class Mlp:
    up: TokenOp  # the norm, the gate and the activation are fused in
    down: TokenOp

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x), residual=x)


class Layer(NamedTuple):
    mixer: Callable[[Tensor, LayerInputs], Tensor]  # moves information between tokens
    mlp: Callable[[Tensor], Tensor]  # works on each token alone


# Runs in place of each layer's mixer, and is given the layer's index. It may drop tokens.
MixerHook = Callable[[int, Any, Tensor, LayerInputs], Tensor]


@dataclass(kw_only=True)
class Decoder:
    config: ModelConfig
    backend: base.Backend
    embedding: Linear
    positions: Linear | None  # learned position embeddings
    embedding_norm: TokenOp | None
    rotaries: dict[Rope, Rotary]
    layers: list[Layer]
    ends: LayerEnds | None  # a further step after each layer, in Gemma 4
    fused: Fused | None  # the back end's faster equivalent of the loop in `forward`
    head: Linear  # from hidden states to logits

    def forward(
        self, batch: Batch, caches: Sequence[Tensor], hook: MixerHook | None = None
    ) -> Tensor:
        """The last hidden state of every token. Each layer has its own entry in `caches`."""
        x = self.embed(batch)
        if self.fused and not hook:
            ropes = [rotary(batch.positions) for rotary in self.rotaries.values()]
            return self.fused(x, ropes, caches, batch)
        cos_sin = self.cos_sin(batch.positions)
        end = self.ends and self.ends(batch.token_ids, x)
        for i, (mixer, mlp) in enumerate(self.layers):
            group = self.config.layers[i].group
            inputs = LayerInputs(
                cos_sin[i], caches[i], batch.slot_mapping[group], batch.context(group), batch
            )
            x = hook(i, mixer, x, inputs) if hook else mixer(x, inputs)
            if not len(x):  # the hook has dropped every token
                break
            x = end(i, mlp(x)) if end else mlp(x)
        return x

    def embed(self, batch: Batch) -> Tensor:
        x = self.embedding.rows(batch.token_ids)  # [tokens, hidden]
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.positions:
            x = x + self.positions.rows(batch.positions)
        return self.embedding_norm(x) if self.embedding_norm else x

    def cos_sin(self, positions: Tensor) -> list[Tensor]:
        """Each layer's RoPE. It is computed once for all the layers that share it."""
        computed = {rope: rotary(positions) for rope, rotary in self.rotaries.items()}
        return [computed[rope] for rope in self.config.ropes]

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits, cap = self.head(hidden), self.config.logit_cap  # [rows, vocabulary]
        logits = logits.float() if out is None else out.copy_(logits)
        return logits if cap is None else self.backend.soft_cap(logits, cap)
