"""What each of GGUF's architectures adds to the config that all share, or changes in it.

Each function gets the architecture's keys. A key that none reads is refused: see keys.py.
"""

from collections.abc import Callable
from typing import Any

from nanoserve.features.quantized.gguf.keys import Keys
from nanoserve.support import checks

Json = dict[str, Any]

_GRANITE = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# Of Mistral 7B v0.1 and its fine-tunes. Later versions have another base, and no window.
_FIRST_MISTRAL = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rope_theta": 10_000,
}


def _window(keys: Keys, unless_stated: int | None = None) -> Json:
    changes = {"sliding_window": keys.get("attention.sliding_window", unless_stated) or None}
    if isinstance(pattern := keys.get("attention.sliding_window_pattern"), list):
        changes["layer_types"] = [f"{'sliding' if s else 'full'}_attention" for s in pattern]
    elif pattern:
        layers = range(1, keys.size("block_count", most=10_000) + 1)
        period = keys.size("attention.sliding_window_pattern")
        changes["layer_types"] = [
            f"{'sliding' if i % period else 'full'}_attention" for i in layers
        ]
    return changes


def _two_ropes(full: float, sliding: float) -> Json:
    ropes = {"full_attention": {"rope_theta": full}, "sliding_attention": {"rope_theta": sliding}}
    return {"rope_parameters": ropes}


def _llama(keys: Keys, config: Json) -> Json:
    """GGUF calls Mistral and Mixtral Llamas too. Its converter leaves the window out."""
    if keys.get("expert_count"):
        keys.require("expert_weights_norm", True)
        return {"model_type": "mixtral", **_window(keys)}
    is_first_mistral = all(config.get(key) == value for key, value in _FIRST_MISTRAL.items())
    window = _window(keys, 4096 if is_first_mistral else None)
    return {"model_type": "mistral", **window} if window["sliding_window"] else {}


def _mistral3(keys: Keys, config: Json) -> Json:
    trained = keys.get("rope.scaling.original_context_length") or keys.get("context_length")
    scaling = config["rope_scaling"] | {
        "llama_4_scaling_beta": keys.get("attention.temperature_scale", 0),
        "original_max_position_embeddings": trained,
    }
    return {"model_type": "ministral3", "rope_scaling": scaling, **_window(keys)}


def _granite(keys: Keys, config: Json) -> Json:
    keys.require("rope.scaling.finetuned", True)  # here it says whether there is a RoPE at all
    scales = {key: keys.get(stored, 0) or None for key, stored in _GRANITE.items()}
    scales["attention_multiplier"] = scales["attention_multiplier"] or config["head_dim"] ** -0.5
    return {"model_type": "granitemoe" if keys.get("expert_count") else "granite", **scales}


def _olmo2(keys: Keys, config: Json) -> Json:
    """OLMo 3 is the one with a window."""
    if not keys.get("attention.sliding_window"):
        return {}
    base = keys.number("rope.freq_base")
    ropes = _two_ropes(base, keys.get("rope.freq_base_swa", base))
    return {"model_type": "olmo3", **_window(keys), **ropes}


def _gpt_oss(keys: Keys, config: Json) -> Json:
    """Older files do not say that its YaRN is not truncated."""
    scaling = config["rope_scaling"]
    defaults = {"truncate": False} if scaling["rope_type"] == "yarn" else {}
    return {"model_type": "gpt_oss", "rope_scaling": defaults | scaling, **_window(keys)}


def _qwen35(keys: Keys, config: Json) -> Json:
    keys.require("ssm.v_head_reordered", True)
    drafting = checks.integer("nextn_predict_layers", keys.get("nextn_predict_layers", 0), 0)
    layers = keys.size("block_count") - drafting
    heads = keys.size("ssm.time_step_rank")
    changes = {
        "model_type": "qwen3_5_moe_text" if keys.get("expert_count") else "qwen3_5_text",
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": drafting,
        "full_attention_interval": keys.get("full_attention_interval"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
    }
    if (key := "attention.recurrent_layers") in keys:
        stated = checks.listed(key, keys[key])[:layers]
        changes["layer_types"] = [f"{'linear' if s else 'full'}_attention" for s in stated]
    return changes


def _gemma(keys: Keys, config: Json, layers_of_27b: int) -> Json:
    """The file lacks the attention scale, which is the default in all sizes but the largest."""
    scalar = config.get("head_dim")
    if keys.size("block_count") == layers_of_27b:
        scalar = keys.size("embedding_length") / keys.size("attention.head_count")
    return {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Keys, config: Json) -> Json:
    """The earliest files lack the caps and the window, which all sizes share."""
    return {
        **_gemma(keys, config, 46),
        **_window(keys, 4096),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Keys, config: Json) -> Json:
    keys.get("attn_logit_softcapping")  # Gemma 3 applies none, in transformers or in llama.cpp
    return {
        "model_type": "gemma3_text",
        **_gemma(keys, config, 62),
        **_window(keys),
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 10_000),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gemma4(keys: Keys, config: Json) -> Json:
    """The plain keys are those of the full layers. Two may have a value for each layer."""
    slides = checks.listed("sliding_window_pattern", keys["attention.sliding_window_pattern"])
    kv_heads, widths = (
        x if isinstance(x := config.get(key), list) else [x] * len(slides)
        for key in ("num_key_value_heads", "intermediate_size")
    )
    if not keys.size("block_count") == len(slides) == len(kv_heads) == len(widths):
        raise ValueError("its lists do not have one entry for each layer")
    size = keys.size("attention.key_length_swa")
    keys.require("attention.value_length_swa", size)
    keys.require("rope.dimension_count_swa", size)
    if config["rope_scaling"]["rope_type"] != "factors":
        raise ValueError("it lacks rope_freqs.weight, which says which of RoPE's waves turn")
    return {
        "model_type": "gemma4_text",
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            i: {"head_dim": size if sliding else config["head_dim"], "num_key_value_heads": heads}
            for i, (sliding, heads) in enumerate(zip(slides, kv_heads, strict=True))
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(keys.get("expert_count")),
        "top_k_experts": keys.get("expert_used_count"),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        **_window(keys),
        **_two_ropes(keys.get("rope.freq_base", 1e6), keys.get("rope.freq_base_swa", 10_000)),
    }


def _phi3(keys: Keys, config: Json) -> Json:
    """Early files of Phi-3 mini and medium with 4,096 positions lack their window."""
    length = keys.get("context_length")
    trained = keys.get("rope.scaling.original_context_length", length)
    is_4k = length == 4096 and keys.size("block_count") in (32, 40)
    window = keys.get("attention.sliding_window", 2047 if is_4k else None)
    return {"original_max_position_embeddings": trained, "sliding_window": window or None}


def _bloom(keys: Keys, config: Json) -> Json:
    keys.require("attention.max_alibi_bias", 8)
    return {}


def _gpt2(keys: Keys, config: Json) -> Json:
    return {"n_inner": keys.get("feed_forward_length")}


ARCHITECTURES: dict[str, Callable[[Keys, Json], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda *_: {},
    "qwen3": lambda *_: {},
    "qwen3moe": lambda keys, _: {
        "model_type": "qwen3_moe",
        "norm_topk_prob": keys.get("expert_weights_norm", True),
    },
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "granite": _granite,
    "granitemoe": _granite,
    "gpt-oss": _gpt_oss,
    "smollm3": lambda keys, _: {"no_rope_layers": keys.get("attention.rope_pattern", None)},
    "olmo2": _olmo2,
    "olmoe": lambda keys, _: {"norm_topk_prob": keys.get("expert_weights_norm", False)},
    "baichuan": lambda keys, _: {"model_max_length": keys.get("context_length")},
    "phi3": _phi3,
    "gpt2": _gpt2,
    "bloom": _bloom,
}
