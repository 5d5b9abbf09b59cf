"""The one decoder that every family runs on. A family only says what its weights are.

Each weight goes to the back end, which keeps it in a layout of its own and fuses a norm into the
linear layer that follows it. `forward` sees a flat batch of tokens, and never needs to know which
request a token is from.
"""

from collections.abc import Sequence

from torch import Tensor

from nanoserve.backends.base import Affine, Backend, Batch, Norm, RowMap
from nanoserve.families.llama import AttentionWeights, Llama, MlpWeights, OuterWeights
from nanoserve.models.config import ModelConfig
from nanoserve.models.weights import Weights


def _closing(backend: Backend, layer: Affine, post_norm: Norm | None) -> RowMap:
    """The end of a sublayer, which adds its output to the residual stream."""
    linear = backend.linear(layer)
    if post_norm is None:
        return linear
    norm = backend.norm(post_norm)
    return lambda x, residual=None: norm(linear(x), residual)


class Layer:
    def __init__(
        self,
        config: ModelConfig,
        index: int,
        attention: AttentionWeights,
        mlp: MlpWeights,
        backend: Backend,
    ) -> None:
        self.qkv = backend.linear(attention.qkv, norm=attention.norm)
        self.attention = backend.attention(config.layers[index], attention.qk_norms)
        self.out = _closing(backend, attention.out, attention.post_norm)
        self.up = backend.linear(mlp.up, norm=mlp.norm, gate=mlp.gate, activation=config.activation)
        self.down = _closing(backend, mlp.down, mlp.post_norm)

    def forward(self, x: Tensor, cos_sin: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        queries = self.attention.rotate_and_store(self.qkv(x), cos_sin, cache, batch)
        return self.finish(x, self.attention.attend(queries, cache, batch))

    def finish(self, x: Tensor, attention_output: Tensor) -> Tensor:
        x = self.out(attention_output, residual=x)
        return self.down(self.up(x), residual=x)


class Decoder:
    def __init__(
        self, family: Llama, config: ModelConfig, weights: Weights, backend: Backend
    ) -> None:
        self.config, self.backend = config, backend
        self._load_outer(family.outer(weights))  # first, as the largest: it sets the peak memory
        self.rotaries = {
            r: backend.rotary(r.frequencies, r.scale) for r in dict.fromkeys(config.ropes)
        }
        self.layers = [
            Layer(config, i, family.attention(weights, i), family.mlp(weights, i), backend)
            for i in range(len(config.layers))
        ]
        self.fused = backend.fuse(self.layers) if len(self.rotaries) == 1 else None

    def _load_outer(self, outer: OuterWeights) -> None:
        backend = self.backend
        self.head = backend.linear(outer.head, norm=outer.norm)
        self.embedding = (
            self.head if outer.embedding is outer.head else backend.linear(outer.embedding)
        )
        self.positions = backend.linear(outer.positions) if outer.positions else None
        self.embedding_norm = backend.norm(outer.embedding_norm) if outer.embedding_norm else None

    def embed(self, batch: Batch) -> Tensor:
        x = self.embedding.rows(batch.token_ids)  # [tokens, hidden]
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.positions:
            x = x + self.positions.rows(batch.positions)
        return self.embedding_norm(x) if self.embedding_norm else x

    def cos_sin(self, positions: Tensor) -> list[Tensor]:
        """Each layer's RoPE."""
        cos_sin = {rope: rotary(positions) for rope, rotary in self.rotaries.items()}
        return [cos_sin[rope] for rope in self.config.ropes]

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The hidden state of every token. Each layer has its own entry in `caches`."""
        x, cos_sin = self.embed(batch), self.cos_sin(batch.positions)
        if self.fused:
            return self.fused(x, cos_sin[0], caches, batch)
        for layer, own_cos_sin, cache in zip(self.layers, cos_sin, caches, strict=True):
            x = layer.forward(x, own_cos_sin, cache, batch)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden).float(), self.config.logit_cap  # [rows, vocabulary]
        return logits if cap is None else self.backend.soft_cap(logits, cap)
