"""Turns a GGUF file's metadata into the config.json that transformers would have had."""

from nanoserve.features.quantized.gguf.architectures import ARCHITECTURES, Json
from nanoserve.features.quantized.gguf.header import Header
from nanoserve.features.quantized.gguf.keys import Keys, under
from nanoserve.features.quantized.gguf.rope import read_rope_scaling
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
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_config(header: Header) -> Json:
    metadata = header.metadata
    tensors = header.tensors
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it holds no model, but a {checks.brief(metadata['general.type'])}")
    name = checks.one_of("the architecture", metadata.get("general.architecture"), ARCHITECTURES)
    keys = Keys(metadata, name)
    if not any("_exps." in tensor for tensor in tensors):
        keys.require("expert_count", 0)
    if rotated := [key for key in metadata if ".hadamard." in key]:
        raise ValueError(f"{checks.brief(rotated[0])} is not supported")
    if "token_embd.weight" not in tensors:
        raise ValueError("it has no token_embd.weight, and so is no whole model")
    heads = keys.size("attention.head_count")
    config = {key: keys[stored] for key, stored in _KEYS.items() if stored in keys}
    size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    config["head_dim"] = size
    keys.require("attention.value_length", size)
    _check_sizes(keys, heads * size, header)
    kv_heads = keys.get("attention.head_count_kv", heads)
    if isinstance(kv_heads, list) and len(set(kv_heads)) == 1:  # Granite 4 states each layer's
        kv_heads = kv_heads[0]
    config |= {
        "model_type": name,
        "num_key_value_heads": kv_heads,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(t.endswith(".attn_output.bias") for t in tensors),
        "attention_k_eq_v": any(t.replace(".attn_k.", ".attn_v.") not in tensors for t in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "partial_rotary_factor": keys.size("rope.dimension_count", size) / size,
        "rope_scaling": read_rope_scaling(keys, header),
    }
    config |= ARCHITECTURES[name](keys, config)
    keys.check_all_read(
        {
            "embedding_length_out": config["hidden_size"],
            "rope.freq_base_swa": config.get("rope_theta"),
        }
    )
    return config


def _check_sizes(keys: Keys, attended: int, header: Header) -> None:
    """Tables are built from these before any tensor is read, so absurd ones must stop here."""
    keys.require("embedding_length", header.tensors["token_embd.weight"].shape[-1])
    if attended > (most := max(max(tensor.shape) for tensor in header.tensors.values())):
        raise ValueError(f"its heads have {attended} channels, and no tensor has more than {most}")


def sampling_defaults(metadata: Json) -> Json:
    """Floats are stored in 32 bits, so they are rounded back to what their author wrote."""
    sampling = under(metadata, "general.sampling.")
    for sampler in ("mirostat", "xtc_probability"):
        if sampling.get(sampler):
            raise ValueError(f"general.sampling.{sampler} is not supported")
    if sampling.get("penalty_last_n") == 0:  # the penalty then covers no token
        sampling.pop("penalty_repeat", None)
    found = {key: sampling[stored] for key, stored in _SAMPLING.items() if stored in sampling}
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        found["suppress_tokens"] = suppressed
    return {key: round(x, 6) if isinstance(x, float) else x for key, x in found.items()}
