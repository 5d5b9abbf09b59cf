"""The keys of adapter_config.json. Each is applied, known to be harmless, or refused."""

import math
import re
from typing import Any

from nanoserve.support import checks

MERGE = "merge the adapter into its base model with peft's merge_and_unload()"
# The stacked weights of a layer's experts, in the order in which peft wraps them.
STACKED = ("gate_up_proj", "down_proj")

_APPLIED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("base_model_name_or_path", "revision"),
}
_SHOWN_BY_THE_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "ensure_weight_tying", "enable_lora"),
}
_FOR_TRAINING = {"inference_mode", "lora_dropout", "runtime_config", "merge_weights"}
_NOTES = {"auto_mapping", "peft_version"}
# These count only with a value of init_lora_weights, use_qalora or megatron_config that is checked.
_DETAILS = {
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("qalora_group_size", "megatron_core"),
}
_KNOWN = _APPLIED | _SHOWN_BY_THE_TENSORS | _FOR_TRAINING | _NOTES | _DETAILS
# Any other key must be empty or have one of these values. PiSSA and the like change the base.
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal", "mica", "nora"],
}
# The file does not say which of a module's parameters a tensor is for, or which way round it lies.
_EXPERTS_OR_ROUTER = re.compile(
    r"(.*\.)?(gate_up_proj|down_proj|(gate|router|router\.proj)\.weight)"
)


class AdapterSettings:
    def __init__(self, stated: dict[str, Any]) -> None:
        for key, value in stated.items():
            is_known = key in _KNOWN or key.startswith("unsloth_")
            if value and not is_known and value not in _ALLOWED.get(key, []):
                raise ValueError(
                    f"{key}={checks.brief(value)} is not supported; {MERGE}, or remove the key if "
                    "it is only a note"
                )
        self._stated = stated
        self._parameters = checks.listed("target_parameters", stated.get("target_parameters") or [])
        for target in self._parameters:
            if not _EXPERTS_OR_ROUTER.fullmatch(checks.text("each of target_parameters", target)):
                raise ValueError(
                    f"target_parameters has {checks.brief(target)}, and may name only experts' "
                    f"and routers' weights; {MERGE}"
                )

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    def rank(self, name: str) -> int:
        return checks.integer("r", self._for_module(name, "r", "rank_pattern"), 1)

    def scale(self, name: str) -> float:
        stated = self._for_module(name, "lora_alpha", "alpha_pattern")
        alpha = checks.number("lora_alpha", stated, 0)
        rank = self.rank(name)
        return alpha / (math.sqrt(rank) if self._stated.get("use_rslora") else rank)

    def _for_module(self, name: str, default_key: str, patterns_key: str) -> Any:
        """A pattern is a regular expression for the end of a name. The first match counts."""
        if self.targets_parameter(f"{name}.weight"):
            name = f"{name}.weight"
        for pattern, value in dict(self._stated.get(patterns_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self._stated.get(default_key, 8)  # peft's default for both
