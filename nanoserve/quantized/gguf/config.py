"""Turns a GGUF file's metadata into the config.json that transformers would have had."""

from collections.abc import Callable
from typing import Any

from nanoserve.models.config import Settings
from nanoserve.quantized.gguf.header import Header
from nanoserve.quantized.gguf.weights import read_floats
from nanoserve.support import checks

Json = dict[str, Any]

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    "is_causal": "attention.causal",
}
_ROPE_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "attn_factor",
    **{name: f"yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


def _window(own: Settings) -> Json:
    return {"sliding_window": own.get("attention.sliding_window") or None}


def _llama(own: Settings, config: Json) -> Json:
    """GGUF calls Mistral a Llama too. Its converter leaves the window out."""
    return {"model_type": "mistral", **_window(own)} if own.get("attention.sliding_window") else {}


def _gemma(own: Settings, config: Json, layers_of_27b: int) -> Json:
    """The file lacks the attention scale, which is the usual one in all sizes but the largest."""
    scalar = config.get("head_dim")
    if own.size("block_count") == layers_of_27b:
        scalar = own.size("embedding_length") / own.size("attention.head_count")
    caps = {name: own.get(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    changes = {"query_pre_attn_scalar": scalar, **caps, **_window(own)}
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        changes["layer_types"] = [f"{'sliding' if s else 'full'}_attention" for s in pattern]
    elif pattern:
        changes["sliding_window_pattern"] = pattern
    return changes


def _gemma3(own: Settings, config: Json) -> Json:
    local = {"rope_local_base_freq": own.get("rope.freq_base_swa", 10_000)}
    return _gemma(own, config, 62) | local | {"model_type": "gemma3_text"}


def _phi3(own: Settings, config: Json) -> Json:
    trained = own.get("rope.scaling.original_context_length", own.get("context_length"))
    return {"original_max_position_embeddings": trained, **_window(own)}


def _gpt2(own: Settings, config: Json) -> Json:
    return {"n_inner": own.get("feed_forward_length")}


# Each architecture's differences from the keys above.
ARCHITECTURES: dict[str, Callable[[Settings, Json], Json]] = {
    "llama": _llama,
    "qwen2": lambda *_: {},
    "qwen3": lambda *_: {},
    "gemma2": lambda own, config: _gemma(own, config, 46),
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "bloom": lambda *_: {},
}


def _under(metadata: Json, prefix: str) -> Settings:
    return Settings(
        {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    )


def read_config(header: Header) -> Json:
    metadata, tensors = header.metadata, header.tensors
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it holds no model, but a {checks.brief(metadata['general.type'])}")
    name = checks.one_of("the architecture", metadata.get("general.architecture"), ARCHITECTURES)
    own = _under(metadata, f"{name}.")
    own.require("expert_count", 0)
    if "token_embd.weight" not in tensors:
        raise ValueError("it has no token_embd.weight, and so is no whole model")
    heads = own.size("attention.head_count")
    config = {key: own[stored] for key, stored in _KEYS.items() if stored in own}
    size = config["head_dim"] = own.size(
        "attention.key_length", own.size("embedding_length") // heads
    )
    own.require("attention.value_length", size)
    config |= {
        "model_type": name,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "partial_rotary_factor": own.size("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(_under(own, "rope.scaling."), header),
    }
    return config | ARCHITECTURES[name](own, config)


def _rope_scaling(scaling: Settings, header: Header) -> Json | None:
    def factors(name: str) -> list[float]:
        if (tensor := header.tensors.get(f"{name}.weight")) is None or tensor.bytes > 1 << 16:
            raise ValueError(f"it has no list of factors named {name}.weight")
        return read_floats(tensor).flatten().tolist()

    stated = {key: scaling[stored] for key, stored in _ROPE_KEYS.items() if stored in scaling}
    kind = scaling.get("type", "linear" if scaling.get("factor") else "none")
    if "rope_factors_long.weight" in header.tensors:
        lists = {f"{side}_factor": factors(f"rope_factors_{side}") for side in ("short", "long")}
        return {"rope_type": "longrope", **stated, **lists}
    if "rope_freqs.weight" in header.tensors:
        scaling.require("type", "none")
        return {"rope_type": "factors", "factors": factors("rope_freqs")}
    if "yarn_attn_factor" in scaling:
        # Two settings share this key. One multiplies the usual scale, and is under 1 where it is
        # used. The other replaces that scale, which is never under 1.
        factor = scaling.number("yarn_attn_factor")
        stated["attn_factor" if factor <= 1 else "attention_factor"] = factor
    return None if kind == "none" else {"rope_type": kind, **stated}


def sampling_defaults(metadata: Json) -> Json:
    """Floats are stored in 32 bits, so they are rounded back to what their author wrote."""
    own = _under(metadata, "general.sampling.")
    found = {key: own[stored] for key, stored in _SAMPLING.items() if stored in own}
    return {key: round(x, 6) if isinstance(x, float) else x for key, x in found.items()}
