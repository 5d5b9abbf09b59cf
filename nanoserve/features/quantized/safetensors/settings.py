"""Finds a quantised checkpoint's settings, which each tool keeps in its own place and words."""

import re
from collections.abc import Mapping
from typing import Any

from nanoserve.loading.files import ModelFiles
from nanoserve.loading.shards import locate_tensors
from nanoserve.model.config import Settings
from nanoserve.support import checks

# Most keys only record how the weights were calibrated, or repeat what the tensors show. These
# ask for more arithmetic at run time, and may leave no tensor behind that would be refused.
_MORE_ARITHMETIC = re.compile(
    r"(online_)?rotations?(_configs?)?|(hadamard|spinquant|transform|moe_sparsity)_config|adapter"
)
_OLDER_NAMES = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
}
_INTEGER_TYPES = ("int", "int_sym", "int_asym", "int_sym_gptq", "rtn_int_sym", "opt_rtn_int_sym")
_GPTQ_V1 = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": {"quant_method": "awq"},
    "auto_round:awq": {"quant_method": "awq"},
}


def find_settings(config: Mapping[str, Any], files: ModelFiles) -> tuple[str, Any] | None:
    """Where they are, in words for an error; and what is written there. None for plain floats."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.get(key):
            return f"config.json's {key}", config[key]
    if nested := (config.get("text_config") or {}).get("quantization_config"):
        return "config.json's text_config.quantization_config", nested
    if not any(name.endswith(".qweight") for name in locate_tensors(files)):
        return None  # a file of settings was left behind when the weights were made floats again
    # Before transformers knew them, AutoGPTQ and AutoAWQ each wrote a file, which named no method.
    name = "quantize_config.json" if files.find("quantize_config.json") else "quant_config.json"
    stated = files.json(name)
    if "quant_method" in stated or "method" in stated:
        return name, stated
    is_awq = "zero_point" in stated or "w_bit" in stated
    return name, stated | {"quant_method": "awq" if is_awq else "gptq"}


def read_settings(stated: Any, files: ModelFiles) -> Settings:
    """In the words that the methods read."""
    settings = Settings(stated)
    for older, name in _OLDER_NAMES.items():
        if older in settings:
            settings.setdefault(name, settings[older])
    if "quant_method" not in settings:
        raise ValueError("quant_method is missing, as it is in MLX's checkpoints")
    settings["quant_method"] = str(settings["quant_method"]).lower()
    if settings["quant_method"] == "gptq":
        # GPTQModel reads this file first, and transformers drops some of its keys when it saves.
        beside = Settings(files.json("quantize_config.json"))
        version = settings.get("checkpoint_format")
        if version and beside.get("checkpoint_format", version) != version:
            raise ValueError(
                f"checkpoint_format={checks.brief(version)} is not supported while "
                f"quantize_config.json says {checks.brief(beside['checkpoint_format'])}"
            )
        settings = Settings(beside | settings)
    if settings["quant_method"] == "auto-round":
        packing = checks.one_of("packing_format", settings["packing_format"], _AUTO_ROUND_PACKINGS)
        settings.update(_AUTO_ROUND_PACKINGS[packing])
    for scope in (settings, *overrides(settings)):
        for key, value in scope.items():
            if value and _MORE_ARITHMETIC.fullmatch(key):
                raise ValueError(f"{key}={checks.brief(value)} is not supported")
    return settings


def overrides(settings: Settings) -> list[Settings]:
    """What GPTQModel's `dynamic` and auto-round's `extra_config` state for some of the layers."""
    found = []
    for key in ("dynamic", "extra_config"):
        for override in Settings(settings.get(key) or {}).values():
            found.append(Settings(override or {}))
    return found


def group_sizes(settings: Settings) -> list[int]:
    """All that some layer may have. The shape of a layer's scales shows which it has."""
    scopes = (settings, *overrides(settings))
    return [checks.integer("group_size", scope.get("group_size", -1)) for scope in scopes]


def require_integers(settings: Settings) -> None:
    """auto-round can pack codes that stand for other levels in the same way."""
    for scope in (settings, *overrides(settings)):
        if scope.size("bits", 4) <= 8:  # layers with more bits are left as floats
            checks.one_of("data_type", scope.get("data_type", "int"), _INTEGER_TYPES)
