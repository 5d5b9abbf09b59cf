"""BLOOM: like GPT-2, but with ALiBi for positions, and each head's q, k and v stored together."""

from dataclasses import replace

import torch

from nanoserve.families.gpt2 import EarlyDecoder
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.weights import AttentionWeights, MlpWeights, OuterWeights, Weights


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series over the largest power of two of heads; the rest fall in its gaps."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-4 * step / whole) for step in steps)


class Bloom(EarlyDecoder):
    architectures = ("BloomForCausalLM", "BloomModel")
    model_type = "bloom"

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("apply_residual_connection_post_layernorm", False)
        if settings.size("pretraining_tp", 1) > 1:
            settings.require("slow_but_exact", False)
        hidden = settings.get("n_embed") or settings["hidden_size"]
        config = super().read_config(Settings({**settings, "hidden_size": hidden, "n_inner": None}))
        slopes = alibi_slopes(config.layers[0].heads)
        return replace(
            config,
            layers=tuple(replace(spec, alibi_slopes=slopes) for spec in config.layers),
            activation="gelu_tanh",
            default_length=2048,  # what it was trained on, but ALiBi sets no limit
            max_length=2**20,
        )

    def outer(self, weights: Weights) -> OuterWeights:
        embedding, head = self.vocabulary(weights, "word_embeddings")
        return OuterWeights(
            embedding=embedding,
            embedding_norm=self.norm(weights, "word_embeddings_layernorm"),
            norm=self.norm(weights, "ln_f"),
            head=head,
        )

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        name = f"h.{index}.self_attention"
        hidden = self.config.hidden_size
        stored = weights.affine(f"{name}.query_key_value", 3 * hidden, hidden, bias=True)
        by_head = torch.arange(3 * hidden).view(self.config.layers[index].heads, 3, -1)
        return AttentionWeights(
            norm=self.norm(weights, f"h.{index}.input_layernorm"),
            qkv=stored.take_outputs(by_head.transpose(0, 1).flatten()),
            out=weights.affine(f"{name}.dense", hidden, hidden, bias=True),
        )

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"h.{index}"
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        return MlpWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            up=weights.affine(f"{name}.mlp.dense_h_to_4h", inner, hidden, bias=True),
            down=weights.affine(f"{name}.mlp.dense_4h_to_h", hidden, inner, bias=True),
        )
