"""Turns a GGUF file's metadata into the config.json that transformers would have had."""

from nanoserve.models.config import Settings
from nanoserve.quantized.gguf.architectures import ARCHITECTURES, NEUTRAL, Json
from nanoserve.quantized.gguf.header import Header
from nanoserve.quantized.gguf.weights import read_floats
from nanoserve.support import checks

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
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_ROPE_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "attn_factor",
    **{name: f"yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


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
    if not any("_exps." in tensor for tensor in tensors):
        own.require("expert_count", 0)
    if rotated := [key for key in metadata if ".hadamard." in key]:
        raise ValueError(f"{checks.brief(rotated[0])} is not supported")
    if "token_embd.weight" not in tensors:
        raise ValueError("it has no token_embd.weight, and so is no whole model")
    heads = own.size("attention.head_count")
    config = {key: own[stored] for key, stored in _KEYS.items() if stored in own}
    size = config["head_dim"] = own.size(
        "attention.key_length", own.size("embedding_length") // heads
    )
    own.require("attention.value_length", size)
    _check_sizes(own, heads * size, header)
    config |= {
        "model_type": name,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(t.endswith(".attn_output.bias") for t in tensors),
        "attention_k_eq_v": any(t.replace(".attn_k.", ".attn_v.") not in tensors for t in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "partial_rotary_factor": own.size("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(_under(own, "rope.scaling."), header),
    }
    config |= ARCHITECTURES[name](own, config)
    for key, value in NEUTRAL.items():
        own.require(key, value)
    return config


def _check_sizes(own: Settings, attended: int, header: Header) -> None:
    """Tables are built from these before any tensor is read, so absurd ones must stop here."""
    own.require("embedding_length", header.tensors["token_embd.weight"].shape[-1])
    if attended > (most := max(max(tensor.shape) for tensor in header.tensors.values())):
        raise ValueError(f"its heads have {attended} channels, and no tensor has more than {most}")


def _rope_scaling(scaling: Settings, header: Header) -> Json | None:
    def factors(name: str) -> list[float]:
        if (tensor := header.tensors.get(f"{name}.weight")) is None or tensor.bytes > 1 << 16:
            raise ValueError(f"it has no list of factors named {name}.weight")
        return read_floats(tensor).float().flatten().clamp(max=1e20).tolist()  # 1e30 stops a wave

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
        stated["attn_factor" if factor < 1 else "attention_factor"] = factor
    if scaling.get("yarn_log_multiplier"):
        stated |= {"mscale": 1, "mscale_all_dim": scaling["yarn_log_multiplier"]}
    return None if kind == "none" else {"rope_type": kind, **stated}


def sampling_defaults(metadata: Json) -> Json:
    """Floats are stored in 32 bits, so they are rounded back to what their author wrote."""
    own = _under(metadata, "general.sampling.")
    found = {key: own[stored] for key, stored in _SAMPLING.items() if stored in own}
    return {key: round(x, 6) if isinstance(x, float) else x for key, x in found.items()}
