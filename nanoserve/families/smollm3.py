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
        # A rope that turns nothing. Unlike NO_ROPE it has the same shape, so layers can be fused.
        still = Rope(rope.frequencies * 0)
        rotating = _rotates(settings, len(config.layers))
        return replace(config, ropes=tuple(rope if rotates else still for rotates in rotating))

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        if not settings.flag("use_sliding_window"):
            return [None] * layers
        return windows_by_type(settings, [not rotates for rotates in _rotates(settings, layers)])


def _rotates(settings: Settings, layers: int) -> list[int]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    period = settings.size("no_rope_layer_interval", 4)
    default = [0 if (index + 1) % period == 0 else 1 for index in range(layers)]
    stated = checks.listed("no_rope_layers", settings.get("no_rope_layers", default))
    if len(stated) < layers:
        raise ValueError(f"no_rope_layers has {len(stated)} entries for {layers} layers")
    return stated[:layers]
