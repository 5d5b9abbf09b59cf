"""Phi-3 and Phi-4: Llama with fused weights, and a rope that may be partial or LongRoPE."""

from nanoserve.families.llama import Llama
from nanoserve.model.config import AttentionSpec, Settings
from nanoserve.model.formats import Affine
from nanoserve.model.rope import Rope, read_rope
from nanoserve.model.weights import MlpWeights, Weights


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    model_type = "phi3"
    ignored = ("attention_bias", "mlp_bias")
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        window = settings.size("sliding_window") if "sliding_window" in settings else None
        return [window] * layers

    def rope(self, settings: Settings, head_size: int) -> Rope:
        early_names = {"su": "longrope", "yarn": "longrope"}
        return read_rope(settings, head_size, partial=True, aliases=early_names)

    def qkv(self, weights: Weights, name: str, spec: AttentionSpec, *, bias: bool) -> Affine:
        size = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        return weights.affine(f"{name}.qkv_proj", size, self.config.hidden_size)

    def mlp(self, weights: Weights, index: int) -> MlpWeights:
        name = f"model.layers.{index}"
        hidden = self.config.hidden_size
        inner = self.config.mlp_size
        both = weights.affine(f"{name}.mlp.gate_up_proj", 2 * inner, hidden)
        return MlpWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            gate=both.take_outputs(slice(inner)),
            up=both.take_outputs(slice(inner, None)),
            down=weights.affine(f"{name}.mlp.down_proj", hidden, inner),
        )
