"""Tiny random checkpoints that transformers saves, and transformers as the oracle."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests import baichuan

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, END_OF_TURN = 256, 257, 258
CURSED = 77  # the token whose weights tests `spoil`
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WORDS = ["<unk>", "<s>", "</s>", "▁", "▁Hello", "▁world", "ab", "cd", "a", "b"]
PIECES = {word: i for i, word in enumerate(WORDS + [f"<0x{byte:02X}>" for byte in range(256)])}
SHAPE = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def save(folder, family="llama", dtype=torch.float32, shard_size="1GB", shape=SHAPE, **settings):
    config = transformers.AutoConfig.for_model(family, **{**shape, **settings})
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def randomize(model):
    """Weights are scaled up so that attention is not flat, and no norm or bias is neutral."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that a state lasts for many tokens
            parameter.data.normal_(-2.5, 1)
        elif parameter.ndim == 1:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.7, 1.3)
    return model


def peculiar(model_type, layers):
    """Settings that make a tiny model use all that its family has."""
    granite = {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "logits_scaling": 0.8,
        "attention_multiplier": 0.2,
    }
    experts = {"num_experts_per_tok": 2, "num_local_experts": 5}
    named = {"num_experts_per_tok": 2, "num_experts": 5, "moe_intermediate_size": 24}
    mixed = ["sliding_attention", "full_attention"] * layers
    hybrid = {
        "layer_types": (["linear_attention", "full_attention", "linear_attention"] * layers)[
            :layers
        ],
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    }
    yarn = {
        "rope_type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 16,
        "rope_theta": 500.0,
    }
    return {
        "granite": granite,
        "granitemoe": granite | experts,
        "smollm3": {"no_rope_layer_interval": 2},
        "olmo3": {
            "layer_types": mixed[-layers:],
            "rope_parameters": {
                "full_attention": yarn,
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
        "olmoe": {"num_experts_per_tok": 2, "num_experts": 5},
        "ministral3": {"rope_parameters": yarn | {"llama_4_scaling_beta": 0.3}},
        "mixtral": experts,
        "qwen3_moe": named | {"head_dim": 16, "norm_topk_prob": True, "mlp_only_layers": [2]},
        "gpt_oss": experts,
        "gemma4_text": {
            **{
                "layer_types": mixed[-layers:],
                "global_head_dim": 32,
                "final_logit_softcapping": 30.0,
            },
            **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": SHAPE["vocab_size"]},
            **{"num_kv_shared_layers": 2 * (layers > 3), "use_double_wide_mlp": True},
        },
        "qwen3_5_text": hybrid,
        "qwen3_5_moe_text": hybrid | named | {"shared_expert_intermediate_size": 40},
    }.get(model_type, {})


def save_family(folder, family, layers=7, **settings):
    """With a window of 8 wherever the family can have one."""
    if family.model_type == "baichuan":
        return baichuan.convert(
            save(folder, num_hidden_layers=layers, num_key_value_heads=4, **settings)
        )
    known = transformers.AutoConfig.for_model(family.model_type)
    extras = {
        "sliding_window": 8,
        "use_sliding_window": True,
        "max_window_layers": layers // 2,
        "head_dim": 16,
    }
    keys = known.to_dict().keys() | known.attribute_map.keys() | set(dir(type(known)))
    extras = {name: value for name, value in extras.items() if name in keys}
    extras |= peculiar(family.model_type, layers) | settings
    has = {name: value for name, value in SHAPE.items() if name in keys}
    return save(folder, family.model_type, shape=has, num_hidden_layers=layers, **extras)


def spoil(folder, name, index, value=torch.nan):
    tensors = load_file(folder / "model.safetensors")
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text("utf-8")) if path.exists() else {}
    kept = {name: value for name, value in content.items() if name not in drop}
    path.write_text(json.dumps(kept | changes), "utf-8")


def save_byte_tokenizer(folder):
    """One token for each byte, and three special ones. Encoding adds BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def sentencepiece_tokenizer():
    """A mark for spaces, bytes for the unknown, and no leading space, as in Llama 2's file."""
    tokenizer = Tokenizer(models.BPE(PIECES, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    spaces = decoders.Replace("▁", " ")
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def oracle_logprobs(model, token_ids):
    """[positions, vocabulary] from transformers in float32 with eager attention."""
    if baichuan.is_one(model):
        return baichuan.logprobs(model, token_ids)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.inference_mode():
        return oracle(torch.tensor([token_ids])).logits[0].log_softmax(-1)
