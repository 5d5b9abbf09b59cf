"""OLMo 2: Llama with its norms after each sublayer, and norms over all of q and of k.

OLMo 3 has three window layers to each full one. OLMoE has experts, and Llama's order of norms.
"""

from dataclasses import replace
from typing import ClassVar

from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasExperts
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.ops import Norm
from nanoserve.model.rope import Rope, read_rope_of
from nanoserve.model.weights import AttentionWeights, MlpWeights, Weights


class _Olmo(Llama):
    defaults = {"rms_norm_eps": 1e-5}
    ignored = ("mlp_bias",)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        name = f"model.layers.{index}.self_attn"
        spec = self.config.layers[index]
        q = self.norm(weights, f"{name}.q_norm", spec.heads * spec.head_size)
        k = self.norm(weights, f"{name}.k_norm", spec.kv_heads * spec.head_size)
        return replace(super().attention(weights, index), whole_qk_norms=(q, k))


class Olmo2(_Olmo):
    architectures: ClassVar[tuple[str, ...]] = ("Olmo2ForCausalLM",)
    model_type = "olmo2"

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        """Where Llama reads the norm before a sublayer, read the one that OLMo has after it."""
        name = name.replace("post_attention_", "post_feedforward_")
        return super().norm(weights, name.replace("input_", "post_attention_"), size)

    def attention(self, weights: Weights, index: int) -> AttentionWeights:
        pre_normed = super().attention(weights, index)
        return replace(pre_normed, norm=None, post_norm=pre_normed.norm)

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        pre_normed = super().mlp(weights, index)
        return replace(pre_normed, norm=None, post_norm=pre_normed.norm)


class Olmo3(Olmo2):
    architectures = ("Olmo3ForCausalLM",)
    model_type = "olmo3"
    defaults = {**Olmo2.defaults, "sliding_window": 4096, "rope_theta": 500_000}

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        return windows_by_type(settings, [(index + 1) % 4 > 0 for index in range(layers)])

    def rope(self, settings: Settings, head_size: int) -> Rope:
        return read_rope_of("full_attention", _by_layer_type(settings), head_size)

    def read_config(self, settings: Settings) -> ModelConfig:
        config = super().read_config(settings)
        size = config.layers[0].head_size
        local = read_rope_of("sliding_attention", _by_layer_type(settings), size)
        ropes = tuple(local if spec.window else config.ropes[0] for spec in config.layers)
        return replace(config, ropes=ropes)


def _by_layer_type(settings: Settings) -> Settings:
    """Some files have one set of `rope_parameters`, whose scaling is for full attention alone."""
    stated = settings.get("rope_parameters", {})
    if "full_attention" in stated or not stated:
        return settings
    theta = stated.get("rope_theta", settings["rope_theta"])
    return Settings(
        {**settings, "rope_theta": theta, "rope_parameters": {"full_attention": stated}}
    )


class Olmoe(HasExperts, _Olmo):
    architectures = ("OlmoeForCausalLM",)
    model_type = "olmoe"
    defaults = {
        **_Olmo.defaults,
        "max_position_embeddings": 4096,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }

    def read_config(self, settings: Settings) -> ModelConfig:
        settings.require("clip_qkv", None)
        return super().read_config(settings)
