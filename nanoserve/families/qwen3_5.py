"""Qwen3.5: Qwen3 with gated attention, and with Gated DeltaNet in three layers of four.

Its expert variant has a shared expert beside the others, with a gate of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from nanoserve.families.llama import Llama
from nanoserve.families.qwen import head_norms
from nanoserve.families.recurrent.state import STATE_TAPS
from nanoserve.families.variants import HasExperts, HasRecurrence, text_config, text_tensor
from nanoserve.model.config import AttentionSpec, ExpertSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.rope import Rope, read_rope
from nanoserve.model.weights import (
    AttentionWeights,
    ExpertWeights,
    MlpWeights,
    RecurrentWeights,
    Weights,
)
from nanoserve.support import checks


class Qwen35(HasRecurrence):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    )
    model_type = "qwen3_5_text"
    defaults = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        super().__init__(text_config(config_json, "qwen3_5", "qwen3_5_moe"))

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("linear_conv_kernel_dim", STATE_TAPS)
        settings.require("hidden_act", "silu")
        settings.require("attn_output_gate", True)
        gate_type = settings.get("output_gate_type", "silu")
        checks.one_of("output_gate_type", gate_type, ("silu", "swish"))
        config = super().read_config(settings)
        specs = {"full_attention": config.layers[0], "linear_attention": _recurrent_spec(settings)}
        layer_types = _layer_types(settings, len(config.layers))
        layers = tuple(specs[checks.one_of("layer_types", kind, specs)] for kind in layer_types)
        gates = sum(spec.heads * spec.head_size for spec in layers if not spec.state_key_size)
        return replace(config, layers=layers, other_parameters=gates * config.hidden_size)

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return read_rope(settings, head_size, partial=True)

    def rename(self, stored_name: str) -> str | None:
        return text_tensor(stored_name)

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        stored = super().norm(weights, name, size)
        return replace(stored, weight=stored.weight.float() + 1)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        """In q_proj, each head's query is followed by its gate."""
        name = f"model.layers.{index}"
        spec = self.config.layers[index]
        hidden = self.config.hidden_size
        bias = self.settings.flag("attention_bias")
        inner = spec.heads * spec.head_size

        def read(part: str, outputs: int, inputs: int = hidden) -> Affine:
            return weights.affine(f"{name}.self_attn.{part}_proj", outputs, inputs, bias=bias)

        both = read("q", 2 * inner)
        rows = torch.arange(2 * inner).view(spec.heads, 2, -1)
        queries = both.take_outputs(rows[:, 0].flatten())
        gate = both.take_outputs(rows[:, 1].flatten())
        kv_size = spec.kv_heads * spec.head_size
        return AttentionWeights(
            norm=self.norm(weights, f"{name}.input_layernorm"),
            qkv=queries.stack(read("k", kv_size), read("v", kv_size)),
            qk_norms=head_norms(self, weights, index),
            gate=gate,
            out=read("o", hidden, inner),
        )

    def recurrence(self, weights: Weights, index: int) -> RecurrentWeights:
        name = f"model.layers.{index}.linear_attn"
        spec = self.config.layers[index]
        hidden = self.config.hidden_size
        values = spec.heads * spec.head_size
        channels = 2 * spec.kv_heads * spec.state_key_size + values
        strength = weights.affine(f"{name}.in_proj_b", spec.heads, hidden)
        step = weights.affine(f"{name}.in_proj_a", spec.heads, hidden)
        return RecurrentWeights(
            norm=self.norm(weights, f"model.layers.{index}.input_layernorm"),
            qkv=weights.affine(f"{name}.in_proj_qkv", channels, hidden),
            convolution=weights.tensor(f"{name}.conv1d.weight", channels, 1, STATE_TAPS)[:, 0],
            gate=weights.affine(f"{name}.in_proj_z", values, hidden),
            rates=Affine(torch.cat([strength.matrix.dense(), step.matrix.dense()])),
            step_bias=weights.tensor(f"{name}.dt_bias", spec.heads),
            log_decay=weights.tensor(f"{name}.A_log", spec.heads),
            head_norm=Llama.norm(self, weights, f"{name}.norm", spec.head_size),
            out=weights.affine(f"{name}.out_proj", hidden, values),
        )


class Qwen35Moe(HasExperts, Qwen35):
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    model_type = "qwen3_5_moe_text"
    ignored = ("norm_topk_prob",)

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("mlp_only_layers", [])
        shared = settings.size("shared_expert_intermediate_size")
        return super().read_config(Settings({**settings, "intermediate_size": shared}))

    def expert_spec(self, settings: Settings, layers: int) -> ExpertSpec | None:
        spec = super().expert_spec(settings, layers)
        return spec and replace(spec, beside_mlp=True)

    def experts(self, weights: Weights, index: int) -> ExpertWeights:
        name = f"model.layers.{index}.mlp.shared_expert"
        routed = super().experts(weights, index)
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        shared = MlpWeights(
            norm=routed.norm,
            gate=weights.affine(f"{name}.gate_proj", inner, hidden),
            up=weights.affine(f"{name}.up_proj", inner, hidden),
            down=weights.affine(f"{name}.down_proj", hidden, inner),
        )
        return replace(routed, beside=shared, beside_gate=weights.affine(f"{name}_gate", 1, hidden))


def _recurrent_spec(settings: Settings) -> AttentionSpec:
    heads = settings.size("linear_num_value_heads", 32)
    key_heads = settings.size("linear_num_key_heads", 16)
    size = settings.size("linear_value_head_dim", 128, most=256)
    key_size = settings.size("linear_key_head_dim", 128, most=256)
    if heads % key_heads or size % 16 or key_size % 16:
        raise ValueError(
            "linear_num_key_heads must divide linear_num_value_heads, and linear_key_head_dim "
            "and linear_value_head_dim must be multiples of 16"
        )
    return AttentionSpec(heads, key_heads, size, key_size**-0.5, state_key_size=key_size)


def _layer_types(settings: Settings, layers: int) -> list[Any]:
    period = settings.size("full_attention_interval", 4)
    default = [
        "full_attention" if (index + 1) % period == 0 else "linear_attention"
        for index in range(layers)
    ]
    stated = checks.listed("layer_types", settings.get("layer_types", default))
    if len(stated) != layers:
        raise ValueError(f"layer_types has {len(stated)} entries for {layers} layers")
    return stated
