"""A tiny checkpoint that is the same with any library version: NumPy froze `RandomState`."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["</s>", "user", "assistant", *(f"w{i}" for i in range(3, 96))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "torch_dtype": "float32",
}
LAYER = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
SHAPES = {
    "model.embed_tokens": (96, 64),
    **{f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()},
    "model.norm": (64,),
    "lm_head": (96, 64),
}


def save(folder, architecture="LlamaForCausalLM", jitter=0.0):
    """`jitter` moves each weight by about that share, as another CPU's rounding might."""
    values, noise, tensors = np.random.RandomState(0), np.random.RandomState(1), {}
    for name, shape in SHAPES.items():
        mean, spread = (1, 0.2) if len(shape) == 1 else (0, 1.5 / shape[1] ** 0.5)
        weight = values.normal(mean, spread, shape) * (1 + jitter * noise.normal(size=shape))
        if architecture == "AcmeForCausalLM":  # the same model, stored as the manual's example is
            name, weight = name.replace(".mlp.", ".feed_forward."), weight - mean
        tensors[f"{name}.weight"] = weight.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w3"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {**CONFIG, "architectures": [architecture]},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    return folder
