"""Gemma 2: Llama with a norm after each sublayer too, soft caps, and a window in every other layer.

Gemma 3 trades the cap on scores for norms on q and k, and has five window layers to each full one,
with a rope of their own. Of its multimodal checkpoints, the text model is loaded.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from nanoserve.families.llama import Llama
from nanoserve.families.qwen import head_norms
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.ops import Norm
from nanoserve.model.rope import Rope, read_rope_of
from nanoserve.model.weights import AttentionWeights, MlpWeights, Weights


def soft_cap(settings: Settings, name: str) -> float | None:
    return settings.number(name) if name in settings else None


class Gemma2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    model_type = "gemma2"
    ignored = ("mlp_bias",)
    activation_key = "hidden_activation"
    defaults = {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("use_bidirectional_attention", False)
        config = super().read_config(settings)
        score_cap = soft_cap(settings, "attn_logit_softcapping")
        logit_cap = soft_cap(settings, "final_logit_softcapping")
        scale = settings.number("query_pre_attn_scalar") ** -0.5
        return replace(
            config,
            layers=tuple(replace(spec, scale=scale, soft_cap=score_cap) for spec in config.layers),
            overflows_float16=True,
            embedding_scale=config.hidden_size**0.5,
            logit_cap=logit_cap,
        )

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        period = settings.size("sliding_window_pattern")
        return windows_by_type(settings, [(index + 1) % period > 0 for index in range(layers)])

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        stored = super().norm(weights, name, size)
        return replace(stored, weight=stored.weight.float() + 1)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        post_norm = self.norm(weights, f"model.layers.{index}.post_attention_layernorm")
        return replace(super().attention(weights, index), post_norm=post_norm)

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"model.layers.{index}"
        before = self.norm(weights, f"{name}.pre_feedforward_layernorm")
        after = self.norm(weights, f"{name}.post_feedforward_layernorm")
        return replace(super().mlp(weights, index), norm=before, post_norm=after)


class Gemma3(Gemma2):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    model_type = "gemma3_text"
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    }

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        text = config_json.get("text_config") or {}
        super().__init__({**config_json, **text, "attn_logit_softcapping": None})

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return read_rope_of("full_attention", settings, head_size)

    def read_config(self, settings: Settings) -> ModelConfig:
        config = super().read_config(settings)
        theta = settings["rope_local_base_freq"]
        size = config.layers[0].head_size
        local = read_rope_of("sliding_attention", settings, size, rope_theta=theta)
        ropes = tuple(local if spec.window else config.ropes[0] for spec in config.layers)
        return replace(config, ropes=ropes)

    def rename(self, stored_name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored_name):
            return None
        return stored_name.replace("language_model.", "", 1)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        return replace(super().attention(weights, index), qk_norms=head_norms(self, weights, index))
