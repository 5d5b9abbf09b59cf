"""Translates the files of Ollama's own converter into the keys and names that llama.cpp uses.

Ollama does the same whenever it loads one. Such a file may hold a vision encoder too, and lack
settings that Ollama's engine had built in. The header of any other file is returned as it is.
"""

import re
from typing import Any

from nanoserve.features.quantized.gguf.header import Header, StoredTensor
from nanoserve.features.quantized.gguf.keys import under

Tensors = dict[str, StoredTensor]

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.attn_out\.": ".attn_output.",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
# Encoders of images and sound, their projector, and Qwen3.5's layer for multi-token prediction.
_NOT_THE_TEXT_MODEL = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_GEMMA3_MARKS = {
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
}
_GEMMA3_LARGER_LAYERS = (34, 48, 62)


def from_ollama(header: Header) -> Header:
    stored = header.metadata.get("general.architecture")
    if not isinstance(stored, str):
        return header
    keys = _renamed_keys(under(header.metadata, f"{stored}."))
    tensors = _renamed_tensors(header.tensors, stored)
    metadata = {k: v for k, v in header.metadata.items() if not k.startswith(f"{stored}.")}
    if stored == "gemma3" and _is_ollamas_gemma3(header):
        _complete_gemma3(keys, tensors)
        _drop_tokens_without_embedding(metadata, tensors)
    elif stored == "gptoss":
        _complete_gpt_oss(keys, tensors)
    elif stored in ("qwen35", "qwen35moe"):
        _complete_qwen35(keys)
    name = _ARCHITECTURES.get(stored, stored)
    metadata["general.architecture"] = name
    metadata |= {f"{name}.{key}": value for key, value in keys.items()}
    return Header(metadata, tensors)


def _renamed_keys(keys: dict[str, Any]) -> dict[str, Any]:
    for ollama_key, standard_key in _KEYS.items():
        if ollama_key in keys:
            value = keys.pop(ollama_key)
            if keys.setdefault(standard_key, value) != value:
                raise ValueError(f"{ollama_key} and {standard_key} disagree")
    # Where config.json lacks a setting, the converter writes an empty value.
    if keys.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    if keys.get("feed_forward_length") == 0:
        del keys["feed_forward_length"]
    return keys


def _renamed_tensors(tensors: Tensors, architecture: str) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        if name.startswith(_NOT_THE_TEXT_MODEL):
            continue
        for pattern, replacement in _TENSORS.items():
            name = re.sub(pattern, replacement, name)
        if architecture == "gptoss":
            name = name.replace(".ffn_norm.", ".post_attention_norm.")
        if name in renamed:
            raise ValueError(f"it has the tensor {name[:200]} under two names")
        renamed[name] = tensor
    return renamed


def _is_ollamas_gemma3(header: Header) -> bool:
    return (
        not _GEMMA3_MARKS.isdisjoint(header.metadata)
        or "gemma3.attention.layer_norm_rms_epsilon" not in header.metadata
        or any(name.startswith(("v.", "mm.")) for name in header.tensors)
    )


def _complete_gemma3(keys: dict[str, Any], tensors: Tensors) -> None:
    """Sizes above 1B slow their RoPE eightfold. No size has the cap that some files state."""
    if "dense.0.weight" in tensors:
        raise ValueError("it holds EmbeddingGemma, which is not supported")
    layers = keys.get("block_count")
    is_larger = layers in _GEMMA3_LARGER_LAYERS or keys.get("context_length", 0) >= 131_072
    if is_larger and "rope.scaling.type" not in keys:
        keys.setdefault("rope.scaling.factor", 8.0)
    keys.pop("final_logit_softcapping", None)


def _drop_tokens_without_embedding(metadata: dict[str, Any], tensors: Tensors) -> None:
    """The vocabulary ends with a token for images, which the text model has no row for."""
    if embedding := tensors.get("token_embd.weight"):
        for name in ("tokens", "scores", "token_type"):
            if (key := f"tokenizer.ggml.{name}") in metadata:
                metadata[key] = metadata[key][: embedding.shape[0]]


def _complete_gpt_oss(keys: dict[str, Any], tensors: Tensors) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in tensors:
        raise ValueError(
            "it is an early gpt-oss from Ollama, whose ffn_gate_up_exps interleaves two matrices. "
            "That is not supported; pull the model again"
        )
    keys.setdefault("rope.scaling.type", "yarn")
    if gates := tensors.get("blk.0.ffn_gate_exps.weight"):
        keys.setdefault("feed_forward_length", gates.shape[-2:][0])


def _complete_qwen35(keys: dict[str, Any]) -> None:
    """A list of KV heads has a 0 for each recurrent layer."""
    keys.pop("expert_weights_norm", None)  # Qwen3.5 normalises, whatever its config says
    heads = keys.get("attention.head_count_kv")
    if isinstance(heads, list):
        counts = set(heads) - {0}
        if len(counts) != 1:
            raise ValueError("attention.head_count_kv must be the same for all attention layers")
        keys["attention.head_count_kv"] = counts.pop()
        if 0 in heads:
            keys.setdefault("attention.recurrent_layers", [count == 0 for count in heads])
