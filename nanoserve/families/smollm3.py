"""SmolLM3: Llama, but every fourth layer has no RoPE."""

from dataclasses import replace

from nanoserve.families.llama import Llama
from nanoserve.families.windows import windows_by_type
from nanoserve.model.config import ModelConfig, Settings
from nanoserve.model.rope import Rope
from nanoserve.support import checks


class SmolLM3(Llama):
    architectures = ("SmolLM3ForCausalLM",)
    model_type = "smollm3"
    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
    }

    def read_config(self, settings: Settings) -> ModelConfig:
        config = super().read_config(settings)
        rope = config.ropes[0]
        still = Rope(rope.frequencies * 0)  # it has the other's shape, so the layers can be fused
        return replace(
            config,
            ropes=tuple(rope if x else still for x in _rotates(settings, len(config.layers))),
        )

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        if not settings.flag("use_sliding_window"):
            return [None] * layers
        return windows_by_type(settings, [not rotates for rotates in _rotates(settings, layers)])


def _rotates(settings: Settings, layers: int) -> list[int]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    usual = [(i + 1) % settings.size("no_rope_layer_interval", 4) for i in range(layers)]
    stated = checks.listed("no_rope_layers", settings.get("no_rope_layers", usual))
    if len(stated) < layers:
        raise ValueError(f"no_rope_layers has {len(stated)} entries for {layers} layers")
    return stated[:layers]
