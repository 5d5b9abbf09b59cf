"""Mistral: Llama, with a sliding window unless the config sets it to null."""

from nanoserve.families.llama import Llama
from nanoserve.families.windows import windows_by_type
from nanoserve.models.config import Settings


class Mistral(Llama):
    architectures = ("MistralForCausalLM", "MinistralForCausalLM")
    model_type = "mistral"
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    ignored = ("attention_bias", "mlp_bias")

    def windows(self, settings: Settings, layers: int) -> list[int | None]:
        return windows_by_type(settings, [True] * layers)
