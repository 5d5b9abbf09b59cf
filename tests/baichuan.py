"""transformers has no Baichuan. So here is a writer, and a plain dense model as the oracle."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.models.bloom.modeling_bloom import build_alibi_tensor


def convert(folder, alibi=False):
    """From a Llama. Like the 13B models, one with ALiBi states no `max_position_embeddings`."""
    tensors, path = load_file(folder / "model.safetensors"), folder / "config.json"
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "W_pack")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(path.read_text()) | {
        "model_type": "baichuan",
        "architectures": ["BaichuanForCausalLM"],
    }
    config["model_max_length"] = config.pop("max_position_embeddings") if alibi else 1024
    path.write_text(json.dumps(config))
    return folder


def is_one(model):
    return (path := Path(model, "config.json")).exists() and '"baichuan"' in path.read_text()


def logprobs(folder, token_ids):
    config, w = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    heads, count = config["num_attention_heads"], len(token_ids)
    size, bias = config["hidden_size"] // heads, torch.full((count, count), -torch.inf).triu(1)
    angles = torch.outer(torch.arange(count), 10_000 ** -(torch.arange(0, size, 2) / size))
    if "max_position_embeddings" not in config:
        angles, bias = (
            angles * 0,
            bias + build_alibi_tensor(torch.ones(1, count), heads, torch.float32),
        )

    def normed(x, name):
        return F.rms_norm(x, x.shape[1:], w[f"{name}.weight"], config["rms_norm_eps"])

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = w["model.embed_tokens.weight"][token_ids]
    for name in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        qkv = normed(x, f"{name}.input_layernorm") @ w[f"{name}.self_attn.W_pack.weight"].T
        q, k, v = qkv.view(count, 3, heads, size).permute(1, 2, 0, 3)
        attended = (turned(q) @ turned(k).mT / size**0.5 + bias).softmax(-1) @ v
        x = x + attended.transpose(0, 1).flatten(1) @ w[f"{name}.self_attn.o_proj.weight"].T
        gate, up, down = (w[f"{name}.mlp.{part}_proj.weight"].T for part in ("gate", "up", "down"))
        y = normed(x, f"{name}.post_attention_layernorm")
        x = x + (F.silu(y @ gate) * (y @ up)) @ down
    head = w["lm_head.weight"]
    head = head / head.norm(dim=1, keepdim=True) if len(head) == 125_696 else head
    return (normed(x, "model.norm") @ head.T).log_softmax(-1)
