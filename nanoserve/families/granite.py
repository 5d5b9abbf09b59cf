"""Granite 3: Llama with four multipliers. GraniteMoE has Mixtral's experts too."""

from dataclasses import replace
from typing import ClassVar

from nanoserve.families.llama import Llama
from nanoserve.families.variants import HasExperts
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.weights import OuterWeights, Weights


class Granite(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)
    model_type = "granite"

    def read_config(self, settings: Settings) -> ModelConfig:
        """Each sublayer's output is multiplied by r. Only norms read the sum of those, so the
        whole sum is kept divided by r instead, and the norms' epsilon by its square."""
        config = super().read_config(settings)
        r = settings.number("residual_multiplier", 1)
        scale = settings.number("attention_multiplier", 1)
        settings.number("logits_scaling", 1)
        return replace(
            config,
            layers=tuple(replace(spec, scale=scale) for spec in config.layers),
            embedding_scale=settings.number("embedding_multiplier", 1) / r,
            norm_eps=config.norm_eps / r**2,
            overflows_float16=r < 1,
        )

    def outer(self, weights: Weights) -> OuterWeights:
        outer = super().outer(weights)
        divisor = self.settings.number("logits_scaling", 1)
        return replace(outer, norm=replace(outer.norm, weight=outer.norm.weight.float() / divisor))


class GraniteMoe(HasExperts, Granite):
    architectures = ("GraniteMoeForCausalLM",)
    model_type = "granitemoe"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}
    ignored = ("norm_topk_prob",)

    def rename(self, stored_name: str) -> str | None:
        name = stored_name.replace(".input_linear.weight", ".experts.gate_up_proj")
        name = name.replace(".output_linear.weight", ".experts.down_proj")
        name = name.replace(".router.layer.", ".gate.").replace(".router.", ".gate.")
        return super().rename(name.replace(".block_sparse_moe.", ".mlp."))
