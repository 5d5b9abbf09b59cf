"""RoPE's frequencies, and the ways of stretching them to contexts longer than those trained on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanoserve.support import checks


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [rotated dimensions / 2] float32, in radians per position
    scale: float = 1.0  # multiplies queries and keys
    reach: int = 0  # the context length that the stretching states, if it states one
    beyond: "tuple[int, Rope] | None" = None  # a length, and the rope for longer contexts
    query_scales: Tensor | None = None  # multiplies queries alone, by position // `query_span`
    query_span: int = 1


NO_ROPE = Rope(torch.empty(0))


Stated = dict[str, Any]  # the rope's settings, as config.json names them


def _positive(settings: Stated, name: str, default: float | None = None) -> float:
    return checks.number(f"the rope setting {name}", settings.get(name, default), 1e-9)


def _unscaled(frequencies: Tensor, _: Stated) -> Rope:
    return Rope(frequencies)


def _linear(frequencies: Tensor, settings: Stated) -> Rope:
    return Rope(frequencies / _positive(settings, "factor"))


def _llama3(frequencies: Tensor, settings: Stated) -> Rope:
    """Slow the waves that turn few times in the trained context; keep those that turn often."""
    low = _positive(settings, "low_freq_factor")
    high = _positive(settings, "high_freq_factor")
    turns = _positive(settings, "original_max_position_embeddings") / (2 * math.pi / frequencies)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return Rope((1 - kept) * frequencies / _positive(settings, "factor") + kept * frequencies)


def _yarn(frequencies: Tensor, settings: Stated) -> Rope:
    """As llama3, but blended by index, and with attention sharpened to match."""
    trained = _positive(settings, "original_max_position_embeddings")
    factor = _positive(settings, "factor", settings["max_position_embeddings"] / trained)
    count = len(frequencies)

    def index_turning(name: str, default: float) -> float:
        turns = _positive(settings, name) if settings.get(name) else default
        return count * math.log(trained / (2 * math.pi * turns)) / math.log(settings["rope_theta"])

    low = index_turning("beta_fast", 32)
    high = index_turning("beta_slow", 1)
    if settings.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * count - 1)
    slowed = ((torch.arange(count, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = sharpening(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = sharpening(_positive(settings, "mscale"))
        scale /= sharpening(_positive(settings, "mscale_all_dim"))
    scale = _positive(settings, "attention_factor", scale)
    scale *= _positive(settings, "attn_factor", 1)  # vLLM reads this, and transformers does not
    blended = frequencies / factor * slowed + frequencies * (1 - slowed)
    return Rope(blended, scale, int(trained * factor))


def _longrope(frequencies: Tensor, settings: Stated) -> Rope:
    """A learned factor for each frequency: one set within the trained context, another beyond."""
    trained = _positive(settings, "original_max_position_embeddings")
    factor = _positive(settings, "factor", settings["max_position_embeddings"] / trained)
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    scale = _positive(settings, "attention_factor", scale)
    short = _slowed(frequencies, settings, "short_factor")
    long = _slowed(frequencies, settings, "long_factor")
    return Rope(short, scale, beyond=(int(trained), Rope(long, scale)))


def _factors(frequencies: Tensor, settings: Stated) -> Rope:
    """One factor for each frequency, which is how GGUF records llama3's stretching."""
    return Rope(_slowed(frequencies, settings, "factors"))


def _proportional(frequencies: Tensor, settings: Stated) -> Rope:
    """Only the fastest waves turn. Unlike in a partial rope, they are spaced as if all did."""
    count = int(settings["partial_rotary_factor"] * len(frequencies))
    is_turning = torch.arange(len(frequencies)) < count
    return Rope(frequencies.where(is_turning, 0) / _positive(settings, "factor", 1))


def _slowed(frequencies: Tensor, settings: Stated, name: str) -> Tensor:
    factors = [checks.number(name, x, 1e-9) for x in checks.listed(name, settings.get(name))]
    if len(factors) != len(frequencies):
        raise ValueError(f"{name} must have {len(frequencies)} entries, not {len(factors)}")
    return frequencies / torch.tensor(factors, dtype=torch.float32)


ROPE_TYPES: dict[str, Callable[[Tensor, Stated], Rope]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "factors": _factors,
    "proportional": _proportional,
}
_COMMON_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
}
_KEYS_BY_TYPE: dict[object, set[str]] = {
    _linear: {"factor"},
    _llama3: {"factor", "low_freq_factor", "high_freq_factor"},
    _yarn: {
        "factor",
        "beta_fast",
        "beta_slow",
        "truncate",
        "attention_factor",
        "attn_factor",
        "mscale",
        "mscale_all_dim",
    },
    _longrope: {"factor", "attention_factor", "short_factor", "long_factor"},
    _factors: {"factors"},
    _proportional: {"factor"},
}
# Keys that no type reads, each with the value at which it changes nothing.
_NEUTRAL = {"factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True, "finetuned": True}


def _refuse_unread(stated: Stated, read: set[str], kind: str) -> None:
    for key, value in stated.items():
        is_for_images = key.startswith("mrope_")  # in text, a token's positions are all the same
        if key not in read and value not in (None, _NEUTRAL.get(key)) and not is_for_images:
            given = checks.brief({key: value})
            raise ValueError(f"the rope setting {given} is not supported with rope_type={kind!r}")


def read_rope(
    raw: Mapping[str, Any],
    head_size: int,
    *,
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    stated = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise ValueError(f"the rope settings must be an object, not {checks.brief(stated)}")
    max_length = raw.get("max_position_embeddings", 2048)
    settings = {
        "rope_theta": raw.get("rope_theta", 10_000),
        "partial_rotary_factor": raw.get("partial_rotary_factor", 1),
        "max_position_embeddings": max_length,
        "original_max_position_embeddings": max_length,
        **{name: value for name, value in stated.items() if value is not None},
    }
    if "original_max_position_embeddings" in raw:
        settings["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    share = checks.number("partial_rotary_factor", settings["partial_rotary_factor"], 0, 1)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind == "proportional":  # it applies the share itself
        share = 1
    rotated = int(head_size * share)
    if rotated % 2:
        raise ValueError(f"RoPE turns pairs, and head_dim gives it {rotated} dimensions")
    if share != 1 and not partial:
        raise ValueError(f"partial_rotary_factor={share} is not supported for this model")
    rope_type = aliases.get(str(kind), kind) if aliases else kind
    stretch = ROPE_TYPES[checks.one_of("rope_type", rope_type, ROPE_TYPES)]
    _refuse_unread(stated, _COMMON_KEYS | _KEYS_BY_TYPE.get(stretch, set()), kind)
    theta = checks.number("rope_theta", settings["rope_theta"], 1.001)
    exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
    # In float32, the last bit of a power depends on the processor.
    powers = (torch.tensor(theta, dtype=torch.float32).double() ** exponents.double()).float()
    return stretch(1 / powers, settings)


def read_rope_of(layer_type: str, raw: Mapping[str, Any], head_size: int, **defaults: Any) -> Rope:
    """For a model that has a rope for each type of layer. `rope_scaling` is for full attention."""
    by_layer_type = raw.get("rope_parameters") or {}
    stated = defaults | (by_layer_type.get(layer_type) or {})
    if layer_type == "full_attention":
        stated |= raw.get("rope_scaling") or {}
    return read_rope({**raw, "rope_parameters": stated, "rope_scaling": None}, head_size)
