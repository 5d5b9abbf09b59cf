"""gpt-oss: experts with biases and a clamped activation, learned sinks, and alternating windows."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nanoserve.families.variants import HasExperts
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import ExpertSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import SIGMOID_FORMS, SWIGLU_LIMITS
from nanoserve.model.rope import Rope
from nanoserve.model.weights import AttentionWeights, Expert, ExpertWeights, Weights

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(HasExperts):
    architectures = ("GptOssForCausalLM",)
    model_type = "gpt_oss"
    ignored = ("norm_topk_prob", "hidden_act")
    defaults = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("swiglu_alpha", SIGMOID_FORMS["clamped_swiglu"][0])
        settings.require("swiglu_limit", SWIGLU_LIMITS["clamped_swiglu"])
        config = super().read_config(settings)
        layers = tuple(replace(spec, learned_sinks=True) for spec in config.layers)
        return replace(config, layers=layers, activation="clamped_swiglu", overflows_float16=True)

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        return windows_by_type(settings, [index % 2 == 0 for index in range(layers)])

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return super().rope(Settings({"rope_parameters": _YARN, **settings}), head_size)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        heads = self.config.layers[index].heads
        sinks = weights.tensor(f"model.layers.{index}.self_attn.sinks", heads)
        return replace(super().attention(weights, index), sinks=sinks)

    def experts(self, weights: Weights, index: int) -> ExpertWeights:
        name = f"model.layers.{index}"
        return ExpertWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            router=self.router(weights, f"{name}.mlp.router", bias=True),
            experts=self.each_expert(weights, f"{name}.mlp.experts", bias=True),
        )

    def stacked_experts(self, weights: Weights, name: str, spec: ExpertSpec) -> Iterator[Expert]:
        """In `gate_up_proj`, the rows of the gate alternate with those of `up`."""

        def each(part: str, outputs: int, inputs: int) -> Iterator[Affine]:
            biases = weights.tensor(f"{name}.{part}_bias", spec.count, outputs)
            if f"{name}.{part}_blocks" not in weights:  # floats are stored transposed
                floats = weights.tensor(f"{name}.{part}", spec.count, inputs, outputs)
                return (
                    Affine(w.T.contiguous(), bias) for w, bias in zip(floats, biases, strict=True)
                )
            packed = weights.packed(f"{name}.{part}", spec.count * outputs, inputs)
            if packed is None:
                raise ValueError(f"{name}.{part}_blocks needs a quantization_config with 'mxfp4'")
            whole = Affine(packed, biases.flatten())
            starts = range(0, spec.count * outputs, outputs)
            return (whole.take_outputs(slice(start, start + outputs)) for start in starts)

        hidden = self.config.hidden_size
        even = 2 * torch.arange(spec.size)
        gates_and_ups = each("gate_up_proj", 2 * spec.size, hidden)
        downs = each("down_proj", hidden, spec.size)
        return (
            Expert(both.take_outputs(even), both.take_outputs(even + 1), down)
            for both, down in zip(gates_and_ups, downs, strict=True)
        )
