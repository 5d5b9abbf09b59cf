"""How a GGUF file stretches RoPE, as the `rope_scaling` of a config.json."""

import math
from typing import Any

from nanoserve.features.quantized.gguf.header import Header
from nanoserve.features.quantized.gguf.keys import Keys
from nanoserve.features.quantized.gguf.weights import read_floats

# Each counts only for the kinds of stretching that have it, in llama.cpp too.
_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "mscale": "mscale",
    "mscale_all_dim": "yarn_log_multiplier",
}


def read_rope_scaling(keys: Keys, header: Header) -> dict[str, Any]:
    """It always names a type, so that no family's default takes the place of a plain RoPE."""
    stated = {name: keys.get(f"rope.scaling.{key}") for name, key in _KEYS.items()}
    stated["factor"] = stated["factor"] or keys.get("rope.scale_linear")  # its name in early files
    stated = {name: x for name, x in stated.items() if x or (name == "truncate" and x is not None)}
    kind = keys.get("rope.scaling.type", "linear")
    if kind == "linear" and stated.get("factor", 1) == 1:
        kind = "none"

    if "rope_factors_long.weight" in header.tensors:
        return _longrope(keys, header, stated)
    if "rope_freqs.weight" in header.tensors:
        if kind != "none":
            raise ValueError("rope.scaling together with rope_freqs.weight is not supported")
        return {"rope_type": "factors", "factors": _factors(header, "rope_freqs")}
    if kind == "yarn":
        return _yarn(keys, header, stated)
    if kind == "none":
        return {"rope_type": "default"}
    return {"rope_type": kind, "factor": stated.get("factor")}


def _factors(header: Header, name: str) -> list[float]:
    tensor = header.tensors.get(f"{name}.weight")
    if tensor is None or tensor.bytes > 1 << 16:
        raise ValueError(f"it has no list of factors named {name}.weight")
    return read_floats(tensor).float().flatten().clamp(max=1e20).tolist()  # 1e30 stops a wave


def _longrope(keys: Keys, header: Header, stated: dict[str, Any]) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "factor": stated.get("factor"),
        "original_max_position_embeddings": stated.get("original_max_position_embeddings"),
        "attention_factor": keys.get("rope.scaling.attn_factor"),
        "short_factor": _factors(header, "rope_factors_short"),
        "long_factor": _factors(header, "rope_factors_long"),
    }


def _yarn(keys: Keys, header: Header, stated: dict[str, Any]) -> dict[str, Any]:
    """`attn_factor` multiplies YaRN's scale of attention, and `attention_factor` replaces it."""
    scaling = {"rope_type": "yarn", "factor": 1, **stated}
    if "mscale_all_dim" in scaling:
        scaling.setdefault("mscale", 1)
    if "rope.scaling.attn_factor" in keys:
        # llama.cpp multiplies by this key, but OLMo 3's converters put the whole scale in it.
        is_olmo = header.metadata["general.architecture"] == "olmo2"
        name = "attention_factor" if is_olmo else "attn_factor"
        scaling[name] = keys.number("rope.scaling.attn_factor")
    if "rope.scaling.yarn_attn_factor" in keys:
        factor = keys.number("rope.scaling.yarn_attn_factor")
        name = _meaning_of(factor, keys)
        if scaling.setdefault(name, factor) != factor:
            raise ValueError("rope.scaling.attn_factor and yarn_attn_factor disagree")
    return scaling


def _meaning_of(factor: float, keys: Keys) -> str:
    """The converter writes either of YaRN's two settings under the key yarn_attn_factor.

    Published models restate the default scale with one, or cancel it with the other. And only
    configs in the words of YaRN's authors have an extrapolation factor beside it.
    """
    default = 1 + 0.1 * math.log(max(keys.number("rope.scaling.factor", 1), 1))
    if "rope.scaling.yarn_ext_factor" in keys or math.isclose(factor * default, 1, rel_tol=1e-3):
        return "attn_factor"
    if math.isclose(factor, default, rel_tol=1e-3):
        return "attention_factor"
    raise ValueError(
        f"rope.scaling.yarn_attn_factor={factor:.6g} is not supported: the file does not say "
        "whether it multiplies YaRN's scale or replaces it. Load the model's safetensors"
    )
