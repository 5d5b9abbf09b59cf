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
        """Granite multiplies each sublayer's output by `residual_multiplier`. We need not.

        Only norms read the residual stream, and they ignore its scale. So the whole stream is kept
        divided by the multiplier, and the norms' epsilon is divided by its square.
        """
        config = super().read_config(settings)
        multiplier = settings.number("residual_multiplier", 1)
        scale = settings.number("attention_multiplier", 1)
        settings.number("logits_scaling", 1)  # refuses a bad value before any weights are read
        return replace(
            config,
            layers=tuple(replace(spec, scale=scale) for spec in config.layers),
            embedding_scale=settings.number("embedding_multiplier", 1) / multiplier,
            norm_eps=config.norm_eps / multiplier**2,
            overflows_float16=multiplier < 1,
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
