"""Qwen2 and 2.5 add biases to Llama's q, k and v. Qwen3 norms each head's q and k instead.

Qwen3-MoE is Qwen3 with experts.
"""

from dataclasses import replace
from typing import ClassVar

from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasExperts
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import AttentionSpec, ExpertSpec, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.model.weights import AttentionWeights, Weights
from nanoserve.support import checks


class _Qwen(Llama):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        if not settings.flag("use_sliding_window"):  # checkpoints state a window and switch it off
            return [None] * layers
        first = checks.integer("max_window_layers", settings.get("max_window_layers", 28))
        return windows_by_type(settings, [index >= first for index in range(layers)])


class Qwen2(_Qwen):
    architectures = ("Qwen2ForCausalLM",)
    model_type = "qwen2"
    ignored = ("attention_bias", "mlp_bias")

    def qkv(self, weights: Weights, name: str, spec: AttentionSpec, *, bias: bool) -> Affine:
        return super().qkv(weights, name, spec, bias=True)


class Qwen3(_Qwen):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    model_type = "qwen3"
    defaults = {**_Qwen.defaults, "head_dim": 128}
    ignored = ("mlp_bias",)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        return replace(super().attention(weights, index), qk_norms=head_norms(self, weights, index))


class Qwen3Moe(HasExperts, Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)
    model_type = "qwen3_moe"
    defaults = {
        **_Qwen.defaults,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        window = settings.get("sliding_window") if settings.flag("use_sliding_window") else None
        return [window] * layers

    def expert_spec(self, settings: Settings, layers: int) -> ExpertSpec | None:
        spec = super().expert_spec(settings, layers)
        step = settings.size("decoder_sparse_step", 1)
        dense = checks.listed("mlp_only_layers", settings.get("mlp_only_layers", []))
        return spec and replace(spec, layers=frozenset(range(step - 1, layers, step)) - set(dense))


def head_norms(family: Llama, weights: Weights, index: int) -> tuple[Norm, Norm]:
    name = f"model.layers.{index}.self_attn"
    size = family.config.layers[index].head_size
    q_norm = family.norm(weights, f"{name}.q_norm", size)
    k_norm = family.norm(weights, f"{name}.k_norm", size)
    return q_norm, k_norm
