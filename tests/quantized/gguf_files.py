"""Writes a transformers checkpoint as GGUF, with the `gguf` package's writer and tensor names.

`python -m tests.quantized.real_gguf` checks the same against llama.cpp's own converter.
"""

import json

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.quantized import forms

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def _metadata(writer, config, architecture):
    heads, rope = config.num_attention_heads, getattr(config, "rope_parameters", None) or {}
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(heads)
    if architecture in ("gpt2", "bloom"):
        return writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = rope.get("full_attention", rope)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, cap, None):
            getattr(writer, f"add_{cap}")(getattr(config, cap))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        for side in ("long", "short"):
            factors = torch.tensor(rope[f"{side}_factor"]).float().numpy()
            writer.add_tensor(f"rope_factors_{side}.weight", factors)
    if rope["rope_type"] == "llama3":
        slowed, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / slowed).numpy())


def add_byte_level_vocabulary(writer, folder, pre="gpt-2"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([(3 if added[i].special else 4) if i in added else 1 for i in ids])
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def converters_rows(name, count, config, architecture):
    rows, heads = torch.arange(count), config.num_attention_heads
    if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
        heads = heads if ".q_proj." in name else config.num_key_value_heads
        return rows.view(heads, 2, -1).transpose(1, 2).flatten()
    return rows.view(heads, 3, -1).transpose(0, 1).flatten() if "query_key_value" in name else rows


def write(folder, path, type_of=lambda name: "F32", parts=1, edit=lambda writer: None):
    """Quantised matrices are random, and the folder's become what the `gguf` package reads in them.

    Returns the path of the first part.
    """
    config, tensors = (
        transformers.AutoConfig.from_pretrained(folder),
        load_file(folder / "model.safetensors"),
    )
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(tensors) // parts) * (parts > 1)
    )
    _metadata(writer, config, architecture)
    if (folder / "tokenizer.json").exists():
        add_byte_level_vocabulary(writer, folder)
    for seed, (name, tensor) in enumerate(tensors.items()):
        short = name.removeprefix("transformer.") if architecture == "bloom" else name
        stored = names.get_name(short, try_suffixes=(".weight", ".bias"))
        value = (
            tensor.T if architecture == "gpt2" and ".c_" in name and tensor.ndim == 2 else tensor
        )
        kind = type_of(stored) if tensor.ndim == 2 else "F32"
        if kind in forms.GGUF:
            data = forms.blocks(kind, *value.shape, seed)
            value.copy_(forms.dequantized(kind, data))
        else:
            shift = architecture.startswith("gemma") and name.endswith("norm.weight")
            data = gguf.quantize(
                (value + shift).contiguous().numpy(), gguf.GGMLQuantizationType[kind]
            )
            value.copy_(forms.dequantized(kind, data) - int(shift))
        rows = converters_rows(name, len(value), config, architecture).numpy()
        writer.add_tensor(stored, data[rows], raw_dtype=gguf.GGMLQuantizationType[kind])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_stem(f"{path.stem}-00001-of-{parts:05}")
