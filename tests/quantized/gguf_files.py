"""Writes a transformers checkpoint as GGUF, with the `gguf` package's writer and tensor names.

`python -m tests.quantized.real_gguf` checks the same against llama.cpp's own converter.
"""

import json
import re

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import baichuan
from tests.quantized import forms

ARCHITECTURES = {
    **{"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "olmo3": "olmo2"},
    **{"gemma3_text": "gemma3", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss"},
    **{"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"},
}
PAIRS_MOVED = ("llama", "granite", "granitemoe", "smollm3", "mistral3", "baichuan")
KEYS = {
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "embedding_scale": ("embedding_multiplier",),
    "attention.scale": ("attention_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "attention.rope_pattern": ("no_rope_layers",),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
}
RENAMED = {
    r"language_model\.": "",
    r"block_sparse_moe": "mlp",
    r"router\.layer": "gate",
    r"input_linear\.weight": "experts.gate_up_proj",
    r"output_linear\.weight": "experts.down_proj",
    **{rf"\.w{n}\.": f".{part}_proj." for n, part in [(1, "gate"), (2, "down"), (3, "up")]},
    r"dt_bias": "dt_proj.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
}
UNMAPPED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def _read_config(folder):
    """And the architecture."""
    if baichuan.is_one(folder):
        stated = json.loads((folder / "config.json").read_text()) | {"model_type": "llama"}
        return transformers.LlamaConfig.from_dict(stated), "baichuan"
    config = transformers.AutoConfig.from_pretrained(folder)
    return config, ARCHITECTURES.get(config.model_type, config.model_type)


def _gemma4_metadata(writer, config):
    layers, shared = config.per_layer_config, config.num_kv_shared_layers
    size, local = layers[-1].head_dim, layers[0].head_dim
    widths = [1] * (len(layers) - shared) + [1 + config.use_double_wide_mlp] * shared
    writer.add_feed_forward_length([config.intermediate_size * width for width in widths])
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_key_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_key_length_swa(local)
    factors = torch.tensor([1.0] * (size // 8) + [1e30] * (3 * size // 8))
    writer.add_tensor("rope_freqs.weight", factors.numpy())


def _own_metadata(writer, config, architecture, rope):
    """What only some families have."""
    stated = {
        key: next(filter(None, (getattr(config, name, None) for name in names)), None)
        for key, names in KEYS.items()
    }
    stated["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    stated["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    if architecture.startswith("qwen35"):
        stated["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        stated["attention.recurrent_layers"] = ["linear" in kind for kind in config.layer_types]
    if config.model_type in ("olmo3", "gemma4_text"):
        stated["attention.sliding_window_pattern"] = ["slid" in kind for kind in config.layer_types]
        stated["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    for key, value in stated.items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))


def _metadata(writer, config, architecture):
    whole = config
    if architecture == "gemma4":
        config = config.per_layer_config[0]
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
    _own_metadata(writer, whole, architecture, rope)
    if architecture == "gemma4":
        _gemma4_metadata(writer, whole)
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


def _moved(name, x, config, architecture):
    """The converter's order of a tensor's rows and columns."""

    def swapped(x, *sizes):
        return x.unflatten(0, (*sizes, -1)).transpose(0, 1).flatten(0, 2)

    if architecture in PAIRS_MOVED and re.search(r"\.[qk]_proj", name):
        heads = config.num_attention_heads if ".q_" in name else config.num_key_value_heads
        return x.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "query_key_value" in name:
        return swapped(x, config.num_attention_heads, 3)
    if "linear_attn" in name and ".norm" not in name:
        keys = config.linear_num_key_heads
        sizes = keys, config.linear_num_value_heads // keys
        if "out_proj" in name:
            return swapped(x.T, *sizes).T
        first = 2 * keys * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
        return torch.cat([x[:first], swapped(x[first:], *sizes)]).squeeze()
    if "shared_expert_gate" in name:
        return x[0]
    return x.T if architecture == "gpt2" and ".c_" in name and x.ndim == 2 else x


def _stacked_experts(part, x, architecture):
    kind = "bias" if part.endswith("_bias") else "weight"
    x = x.mT if architecture == "gpt-oss" and kind == "weight" else x
    if part.startswith("down") or architecture == "gemma4":
        return {f"ffn_{part.partition('_proj')[0]}_exps.{kind}": x}
    gate, up = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else x.chunk(2, 1)
    return {f"ffn_gate_exps.{kind}": gate, f"ffn_up_exps.{kind}": up}


def _converted(tensors, config, architecture):
    """Under GGUF's names, and moved as the converter moves them."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found, experts = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}, {}

    def add(name, x):
        short = name.removeprefix("transformer.") if architecture == "bloom" else name
        stored = names.get_name(short, try_suffixes=(".weight", ".bias"))
        assert stored, name
        found[stored] = _moved(name, x, config, architecture)

    for name, x in tensors.items():
        if name.startswith("mtp."):
            continue
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        layer, rest = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
        if match := re.search(r"experts\.(\d+)\.(\w+)_proj", rest):
            experts.setdefault(f"blk.{layer}.ffn_{match[2]}_exps.weight", {})[int(match[1])] = x
        elif match := re.search(r"experts\.(\w+)", rest):
            parts = _stacked_experts(match[1], x, architecture)
            found |= {f"blk.{layer}.{part}": value for part, value in parts.items()}
        elif rest in UNMAPPED:
            found[f"blk.{layer}.{UNMAPPED[rest]}"] = x
        elif "W_pack" in name:
            for part, third in zip("qkv", x.chunk(3), strict=True):
                add(name.replace("W_pack", f"{part}_proj"), third)
        else:
            add(name, x)
    found |= {name: torch.stack([x[i] for i in range(len(x))]) for name, x in experts.items()}
    merged = [
        ("attn_qkv", "attn_gate", "attn_qkv_gate"),
        ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
    ]
    for layer in range(config.num_hidden_layers * (architecture == "qwen35")):
        for first, second, both in ([f"blk.{layer}.{n}.weight" for n in row] for row in merged):
            if first in found:
                found[both] = torch.cat([found.pop(first), found.pop(second)])
    return found


class Layout:
    """A folder's weights in one vector, and the `places` in it of each tensor of its GGUF file."""

    def __init__(self, folder):
        self.config, self.architecture = _read_config(folder)
        tensors = load_file(folder / "model.safetensors")
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.weights = torch.cat([tensor.flatten() for tensor in tensors.values()]).float()
        places = self._cut(torch.arange(len(self.weights), dtype=torch.int32))
        self.places = _converted(places, self.config, self.architecture)

    def _cut(self, vector):
        parts = vector.split([shape.numel() for shape in self.shapes.values()])
        return {name: x.view(self.shapes[name]) for name, x in zip(self.shapes, parts, strict=True)}

    def save(self, folder):
        tensors = {name: x.clone() for name, x in self._cut(self.weights).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _fuse_qkv(places):
    """As the converter's --fuse-qkv does."""
    for name in [name for name in places if ".attn_v." in name]:
        thirds = [places.pop(name.replace("attn_v", f"attn_{part}")) for part in "qkv"]
        places[name.replace("attn_v", "attn_qkv")] = torch.cat(thirds)


def set_keys(writer, keys):
    """Within the file's architecture. None removes a key."""
    for key, value in keys.items():
        name = f"{writer.arch}.{key}"
        writer.kv_data[0].pop(name, None)
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))


def write(
    folder, path, type_of=lambda name: "F32", parts=1, edit=lambda writer: None, fuse_qkv=False
):
    """Quantised matrices are random, and the folder's become what the `gguf` package reads in them.

    Returns the path of the first part.
    """
    layout = Layout(folder)
    if fuse_qkv:
        _fuse_qkv(layout.places)
    architecture, most = layout.architecture, -(-len(layout.places) // parts) * (parts > 1)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    _metadata(writer, layout.config, architecture)
    if (folder / "tokenizer.json").exists():
        add_byte_level_vocabulary(writer, folder)
    for seed, (name, places) in enumerate(layout.places.items()):
        value = layout.weights[places]
        is_matrix = value.ndim > 1 and not re.search("bias|conv1d|ffn_gate_inp", name)
        kind = type_of(name) if is_matrix else "F32"
        if kind in forms.GGUF:
            data = forms.blocks(kind, value.shape[:-1].numel(), value.shape[-1], seed)
            data = data.reshape(*value.shape[:-1], -1)
        else:
            shifted = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
            value += shifted and name.endswith("norm.weight") and "ssm_norm" not in name
            value = -value.exp() if name.endswith("ssm_a") else value
            data = gguf.quantize(value.contiguous().numpy(), gguf.GGMLQuantizationType[kind])
        if is_matrix:
            layout.weights[places] = forms.dequantized(kind, data)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    layout.save(folder)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_stem(f"{path.stem}-00001-of-{parts:05}")
