"""Mistral: Llama, with a sliding window unless the config sets it to null.

Mixtral has experts. Ministral 3 scales its queries up as positions pass the trained length.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasExperts, text_config, text_tensor
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import Settings
from nanoserve.model.rope import Rope
from nanoserve.support import checks

# What transformers gives a Ministral 3 whose config.json states no rope.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("MistralForCausalLM", "MinistralForCausalLM")
    model_type = "mistral"
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    ignored: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        windows = windows_by_type(settings, [True] * layers)
        ignores_types = settings.get("model_type") in ("mixtral", "ministral3")
        if ignores_types and "sliding_window" in settings and None in windows:
            raise ValueError(
                "layer_types has full layers, but transformers gives all layers of this model the "
                "sliding_window. Remove the key that is not meant"
            )
        return windows


class Mixtral(HasExperts, Mistral):
    architectures = ("MixtralForCausalLM",)
    model_type = "mixtral"
    ignored = (*Mistral.ignored, "norm_topk_prob")
    defaults = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def rename(self, stored_name: str) -> str | None:
        parts = {"1": "gate", "3": "up", "2": "down"}
        name = re.sub(r"\.w([123])\.", lambda match: f".{parts[match[1]]}_proj.", stored_name)
        return super().rename(name.replace(".block_sparse_moe.", ".mlp."))


class Ministral3(Mistral):
    """Also the text model of Mistral Small 3.1 and 3.2, which does not scale its queries."""

    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    model_type = "ministral3"
    defaults = {**Mistral.defaults, "sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5}

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        super().__init__(text_config(config_json, "ministral3", "ministral", "mistral"))

    def rope(self, settings: Settings, head_size: int) -> Rope:
        default = _YARN if settings.get("model_type") == "ministral3" else {}
        stated = dict(settings.get("rope_scaling") or settings.get("rope_parameters", default))
        beta = checks.number("llama_4_scaling_beta", stated.pop("llama_4_scaling_beta", 0) or 0, 0)
        without_beta = Settings({**settings, "rope_scaling": None, "rope_parameters": stated})
        rope = super().rope(without_beta, head_size)
        if not beta:
            return rope
        span = Settings(stated).size("original_max_position_embeddings")
        spans = torch.arange(max(settings.size("max_position_embeddings"), rope.reach) // span + 1)
        return replace(rope, query_scales=1 + beta * spans.float().log1p(), query_span=span)

    def rename(self, stored_name: str) -> str | None:
        return text_tensor(stored_name)
