"""Gemma 4: Gemma 3 with plain norms, normed values, and wider heads in its full layers.

Small sizes reuse earlier layers' KV in their last layers, and add an embedding of the token after
every layer. Large ones use a full layer's keys as its values. One has experts beside its MLP.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nanoserve.families.gemma import soft_cap
from nanoserve.families.variants import HasExperts, HasLayerEnds, text_config, text_tensor
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import AttentionSpec, ExpertSpec, ModelConfig, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.rope import NO_ROPE, Rope, read_rope_of
from nanoserve.model.weights import (
    AttentionWeights,
    ExpertWeights,
    LayerEmbeddings,
    LayerEnd,
    MlpWeights,
    OuterWeights,
    Weights,
)
from nanoserve.support import checks

_ROPES = {
    "sliding_attention": {"rope_theta": 10_000},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
# The "unified" models have the same text model, with other defaults.
_UNIFIED = {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
}


class Gemma4(HasExperts, HasLayerEnds):
    architectures = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    )
    model_type = "gemma4_text"
    activation_key = "hidden_activation"
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }

    def __init__(self, config_json: Mapping[str, Any]) -> None:
        text = text_config(config_json, "gemma4", "gemma4_unified")
        if "unified" in str(text.get("model_type")):
            text = _UNIFIED | text
        super().__init__(text)

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("use_bidirectional_attention", "vision")  # which leaves text causal
        config = super().read_config(settings)
        layers = [self._layer_spec(settings, i, spec) for i, spec in enumerate(config.layers)]
        shared = checks.integer("num_kv_shared_layers", settings.get("num_kv_shared_layers", 0), 0)
        layers = _with_shared_kv(layers, shared)
        ropes = _layer_ropes(settings, layers)
        self._per_layer_size = checks.integer(
            "hidden_size_per_layer_input", settings.get("hidden_size_per_layer_input", 0), 0
        )
        if self._per_layer_size:
            settings.require("vocab_size_per_layer_input", config.vocab_size)
        others = len(layers) * self._per_layer_size * (config.vocab_size + 3 * config.hidden_size)
        if settings.flag("use_double_wide_mlp"):
            others += shared * 3 * config.mlp_size * config.hidden_size
        return replace(
            config,
            layers=tuple(layers),
            ropes=ropes,
            embedding_scale=config.hidden_size**0.5,
            logit_cap=soft_cap(settings, "final_logit_softcapping"),
            overflows_float16=True,
            other_parameters=others,
        )

    def _layer_spec(self, settings: Settings, index: int, spec: AttentionSpec) -> AttentionSpec:
        """Full layers, and any in `per_layer_config`, may have other sizes and numbers of heads."""
        overrides = {} if spec.window else {"head_dim": settings["global_head_dim"]}
        if not spec.window and settings.flag("attention_k_eq_v"):
            overrides["num_key_value_heads"] = settings.get("num_global_key_value_heads")
        if "per_layer_config" in settings:
            by_layer = {int(key): value for key, value in settings["per_layer_config"].items()}
            overrides = by_layer.get(index, {})
            known = ("head_dim", "num_key_value_heads")
            checks.known_names("key of per_layer_config", overrides, known)
        size = Settings(overrides).size("head_dim", spec.head_size)
        kv_heads = Settings(overrides).size("num_key_value_heads", spec.kv_heads)
        if spec.heads % kv_heads:
            raise ValueError(f"the {kv_heads} KV heads of layer {index} do not divide its heads")
        return replace(spec, head_size=size, kv_heads=kv_heads, scale=1.0)

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        windows = windows_by_type(settings, [(index + 1) % 6 > 0 for index in range(layers)])
        windows[-1] = None  # the last layer always has full attention
        return windows

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return NO_ROPE  # until the layers' shapes are known

    def expert_spec(self, settings: Settings, layers: int) -> ExpertSpec | None:
        if not settings.flag("enable_moe_block"):
            return None
        renamed = Settings({**settings, "num_experts_per_tok": settings.size("top_k_experts")})
        spec = super().expert_spec(renamed, layers)
        return spec and replace(spec, beside_mlp=True)

    def rename(self, stored_name: str) -> str | None:
        """Checkpoints keep weights for the keys and values of layers that share another's."""
        kv_weight = re.search(r"\blayers\.(\d+)\.self_attn\.[kv]_", stored_name)
        sharing = [str(i) for i, spec in enumerate(self.config.layers) if spec.kv_from is not None]
        if kv_weight and kv_weight[1] in sharing:
            return None
        return text_tensor(stored_name)

    def outer(self, weights: Weights) -> OuterWeights:
        outer = super().outer(weights)
        config = self.config
        if not self._per_layer_size:
            return outer
        width = len(config.layers) * self._per_layer_size
        half = 0.5**0.5  # the weight of each of the two terms: the table's and the projection's
        # The projection is divided by the root of the hidden size, which only the epsilon notices.
        norm = self.norm(weights, "model.per_layer_projection_norm", self._per_layer_size)
        embeddings = LayerEmbeddings(
            table=weights.affine("model.embed_tokens_per_layer", config.vocab_size, width),
            scale=self._per_layer_size**0.5 * half,
            projection=weights.affine(
                "model.per_layer_model_projection", width, config.hidden_size
            ),
            norm=Norm(norm.weight.float() * half, norm.eps * config.hidden_size),
        )
        return replace(outer, layer_embeddings=embeddings)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        name = f"model.layers.{index}"
        spec = self.config.layers[index]
        q_norm = self.norm(weights, f"{name}.self_attn.q_norm", spec.head_size)
        if spec.kv_from is None:
            k_norm = self.norm(weights, f"{name}.self_attn.k_norm", spec.head_size)
            value_norm = Norm(torch.ones(spec.head_size), q_norm.eps)
        else:  # the layer computes no keys or values, so `k_norm` only fills its place
            k_norm = q_norm
            value_norm = None
        return replace(
            super().attention(weights, index),
            qk_norms=(q_norm, k_norm),
            value_norm=value_norm,
            post_norm=self.norm(weights, f"{name}.post_attention_layernorm"),
        )

    def qkv(self, weights: Weights, name: str, spec: AttentionSpec, *, bias: bool) -> Affine:
        def read(part: str, heads: int) -> Affine:
            return weights.affine(
                f"{name}.{part}_proj", heads * spec.head_size, self.config.hidden_size, bias=bias
            )

        if spec.kv_from is not None:
            return read("q", spec.heads)
        keys = read("k", spec.kv_heads)
        keys_are_values = not spec.window and self.settings.flag("attention_k_eq_v")
        queries = read("q", spec.heads)
        values = keys if keys_are_values else read("v", spec.kv_heads)
        return queries.stack(keys, values)

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"model.layers.{index}"
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        shares_kv = self.config.layers[index].kv_from is not None
        if shares_kv and self.settings.flag("use_double_wide_mlp"):
            inner *= 2
        return MlpWeights(
            norm=self.norm(weights, f"{name}.pre_feedforward_layernorm"),
            gate=weights.affine(f"{name}.mlp.gate_proj", inner, hidden),
            up=weights.affine(f"{name}.mlp.up_proj", inner, hidden),
            down=weights.affine(f"{name}.mlp.down_proj", hidden, inner),
            post_norm=self.norm(weights, f"{name}.post_feedforward_layernorm"),
        )

    def experts(self, weights: Weights, index: int) -> ExpertWeights:
        name = f"model.layers.{index}"
        config = self.config
        dense = self.mlp(weights, index)
        assert config.experts
        scale = weights.tensor(f"{name}.router.scale", config.hidden_size).float()
        return ExpertWeights(
            norm=self.norm(weights, f"{name}.pre_feedforward_layernorm_2"),
            router=self.router(weights, f"{name}.router.proj"),
            router_norm=Norm(scale * config.hidden_size**-0.5, config.norm_eps),
            scales=weights.tensor(f"{name}.router.per_expert_scale", config.experts.count),
            experts=self.each_expert(weights, f"{name}.experts"),
            post_norm=self.norm(weights, f"{name}.post_feedforward_layernorm_2"),
            beside=replace(
                dense, post_norm=self.norm(weights, f"{name}.post_feedforward_layernorm_1")
            ),
            joint_norm=dense.post_norm,
        )

    def layer_end(self, weights: Weights, index: int) -> LayerEnd:
        name = f"model.layers.{index}"
        hidden = self.config.hidden_size
        scalar = f"{name}.layer_scalar"
        scale = float(weights.tensor(scalar, 1)) if scalar in weights else 1.0
        if not self._per_layer_size:
            return LayerEnd(scale=scale)
        return LayerEnd(
            scale=scale,
            gate=weights.affine(f"{name}.per_layer_input_gate", self._per_layer_size, hidden),
            out=weights.affine(f"{name}.per_layer_projection", hidden, self._per_layer_size),
            norm=self.norm(weights, f"{name}.post_per_layer_input_norm"),
        )


def _with_shared_kv(layers: list[AttentionSpec], shared: int) -> list[AttentionSpec]:
    """Each of the last `shared` layers reads the KV of the latest earlier layer with its window."""
    first = max(len(layers) - shared, 0)
    source_of = {spec.window: index for index, spec in enumerate(layers[:first])}
    if any(spec.window not in source_of for spec in layers):
        raise ValueError(f"num_kv_shared_layers={shared} leaves some layers no KV to share")
    sharing = [replace(spec, kv_from=source_of[spec.window]) for spec in layers[first:]]
    return layers[:first] + sharing


def _layer_ropes(settings: Settings, layers: list[AttentionSpec]) -> tuple[Rope, ...]:
    """Each layer's rope. Layers of the same type and head size get the same object."""
    stated = {"rope_parameters": _ROPES, **settings}
    distinct: dict[tuple[str, int], Rope] = {}
    ropes = []
    for spec in layers:
        layer_type = "sliding_attention" if spec.window else "full_attention"
        if (layer_type, spec.head_size) not in distinct:
            distinct[layer_type, spec.head_size] = read_rope_of(layer_type, stated, spec.head_size)
        ropes.append(distinct[layer_type, spec.head_size])
    return tuple(ropes)
