"""Baichuan: Llama with q, k and v in one tensor. The 13B models have ALiBi in place of RoPE.

config.json states neither that, nor that version 2 scales each row of its head to length 1.
"""

from dataclasses import replace

import torch.nn.functional as F

from nanoserve.families.bloom import alibi_slopes
from nanoserve.families.llama import Llama
from nanoserve.model.config import AttentionSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.rope import NO_ROPE
from nanoserve.model.weights import OuterWeights, Weights

VOCABULARY_OF_2 = 125_696
LAYERS_OF_13B = 40


class Baichuan(Llama):
    architectures = ("BaichuanForCausalLM",)
    model_type = "baichuan"
    ignored = ("attention_bias", "mlp_bias")

    def read_config(self, settings: Settings) -> ModelConfig:
        config = super().read_config(settings)
        if "max_position_embeddings" in settings and len(config.layers) != LAYERS_OF_13B:
            return config
        slopes = alibi_slopes(config.layers[0].heads)
        return replace(
            config,
            layers=tuple(replace(spec, alibi_slopes=slopes) for spec in config.layers),
            ropes=(NO_ROPE,) * len(config.layers),
            max_length=settings.size("model_max_length", 4096),
        )

    def qkv(self, weights: Weights, name: str, spec: AttentionSpec, *, bias: bool) -> Affine:
        size = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        return weights.affine(f"{name}.W_pack", size, self.config.hidden_size)

    def outer(self, weights: Weights) -> OuterWeights:
        outer = super().outer(weights)
        if self.config.vocab_size != VOCABULARY_OF_2:
            return outer
        rows = outer.head.matrix.dense()
        return replace(outer, head=Affine(F.normalize(rows.float()).to(rows.dtype)))
