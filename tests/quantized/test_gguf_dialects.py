"""Other converters, options and years write a model differently, and the answer is the same."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from nanoserve.features.quantized.gguf.blocks import TYPES
from nanoserve.features.quantized.gguf.config import read_config, sampling_defaults
from nanoserve.features.quantized.gguf.header import Header, StoredTensor
from tests import checkpoints
from tests.quantized import gguf_files
from tests.quantized.answers import error_from_transformers
from tests.quantized.test_gguf import CHANGES, GEMMA4_WITH_EXPERTS, MINISTRAL, TRAINED, save

SMALL = {"hidden_size": 32, "intermediate_size": 32}
GEMMA3 = {**CHANGES["gemma3_text"], **SMALL, "head_dim": 8, "query_pre_attn_scalar": 8}
SLOWED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
YARN = {"rope_type": "yarn", "factor": 64.0, **TRAINED}
USUAL_SCALE = 1 + 0.1 * math.log(64)


def write(folder, keys, *, architecture=None, renames=None, tensors=()):
    """A file from llama.cpp's converter, with these changes."""

    def edit(writer):
        gguf_files.set_keys(writer, keys)
        for name in tensors:
            writer.add_tensor(name, np.ones((4, 4), "f"))
        for pattern, replacement in (renames or {}).items():
            before = writer.tensors[0]
            writer.tensors[0] = {re.sub(pattern, replacement, n): x for n, x in before.items()}
            assert writer.tensors[0].keys() != before.keys()
        if architecture:
            stated = writer.kv_data[0].items()
            writer.kv_data[0] = {k.replace(writer.arch, architecture): x for k, x in stated}
            writer.kv_data[0]["general.architecture"].value = architecture

    return gguf_files.write(folder, folder / "m.gguf", edit=edit)


@pytest.fixture
def error_of(make_engine):
    def measure(path):
        engine = make_engine(path, backend="reference", max_model_len=64, num_blocks=16)
        return error_from_transformers(engine, path.parent)

    return measure


GEMMA3_OMITS = dict.fromkeys(
    ["rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "rope.dimension_count"]
)
QWEN35 = {
    "attention.head_count_kv": [0, 2],
    "attention.recurrent_layers": None,
    "ssm.v_head_reordered": True,
    "rope.mrope_interleaved": True,
    "mrope_sections": [3, 3, 2],
    "rope.mrope_section": [3, 3, 2],
    "rope.dimension_sections": [3, 3, 2],
    "image_token_id": 7,
    "vision.block_count": 1,
}
QWEN35_TENSORS = {"renames": {r"ssm_dt\.bias": "ssm_dt"}, "tensors": ["mtp.fc.weight", "v.pos"]}
# The family and its settings; then the keys and whatever else differs in Ollama's file.
OLLAMA = {
    "Gemma 3 without its rope factor": (
        "gemma3_text",
        GEMMA3 | {"rope_parameters": SLOWED, "max_position_embeddings": 131_072},
        GEMMA3_OMITS | {"attention.layer_norm_rms_epsilon": None, "mm.tokens_per_image": 256},
        {"tensors": ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"]},
    ),
    "A small Gemma 3, with nested bases and a cap that it does not have": (
        "gemma3_text",
        GEMMA3 | {"rope_theta": 900.0, "rope_local_base_freq": 70.0},
        {
            **GEMMA3_OMITS,
            "rope.global.freq_base": 900.0,
            "rope.local.freq_base": 70.0,
            "final_logit_softcapping": 30.0,
        },
        {},
    ),
    "Ministral 3": (
        "ministral3",
        {"rope_parameters": MINISTRAL | {"mscale": 0.9, "mscale_all_dim": 0.7, "beta_slow": 0.2}},
        {
            "attention.temperature_scale": None,
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling_beta": 0.3,
            "rope.scaling.mscale": 0.9,
            "rope.scaling.mscale_all_dim": 0.7,
            "rope.scaling.beta_fast": 32.0,
            "rope.scaling.beta_slow": 0.2,
            "image_token_index": 10,
            "spatial_merge_size": 2,
        },
        {"tensors": ["v.patch_conv.weight", "mm.norm.weight"]},
    ),
    "Mistral Small 3.1, whose RoPE is plain": (
        "mistral",
        {"sliding_window": None},
        {
            "rope.scaling.type": "default",
            "rope.scaling.factor": 0.0,
            "rope.scaling.beta_fast": 0.0,
        },
        {"architecture": "mistral3"},
    ),
    "gpt-oss": (
        "gpt_oss",
        CHANGES["gpt_oss"],
        {"rope.scaling.type": None, "feed_forward_length": None, "pooling_type": 0},
        {
            "architecture": "gptoss",
            "renames": {
                "attn_output": "attn_out",
                r"sinks\.weight": "sinks",
                "post_attention_norm": "ffn_norm",
            },
        },
    ),
    "OLMo 3": (
        "olmo3",
        CHANGES["olmo3"],
        {"rope.scaling.attn_factor": USUAL_SCALE},
        {"architecture": "olmo3"},
    ),
    "Qwen3-MoE that does not normalise": (
        "qwen3_moe",
        {"norm_topk_prob": False},
        {"norm_top_k_prob": False},
        {},
    ),
    "Qwen3.5": ("qwen3_5_text", CHANGES["qwen3_5_text"], QWEN35, QWEN35_TENSORS),
    "Qwen3.5 with experts": (
        "qwen3_5_moe_text",
        {"head_dim": 64},
        QWEN35 | {"feed_forward_length": 0, "norm_top_k_prob": True},
        QWEN35_TENSORS,
    ),
    "Gemma 4": (
        "gemma4_text",
        GEMMA4_WITH_EXPERTS,
        {"audio.block_count": 1},
        {
            "renames": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
            "tensors": ["a.conv1d.0.weight", "model.vision_tower.std_bias"],
        },
    ),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_a_file_from_ollama(error_of, tmp_path, name):
    family, settings, keys, changes = OLLAMA[name]
    path = write(save(tmp_path, family, **settings), keys, **changes)
    assert error_of(path.rename(tmp_path / "sha256-0a1b")) < 1e-3


def test_kv_heads_that_are_stated_for_each_layer(error_of, tmp_path):
    assert error_of(write(save(tmp_path, "granite"), {"attention.head_count_kv": [2, 2]})) < 1e-3


def test_a_gemma3_from_llama_cpp_gets_no_rope_factor(error_of, tmp_path):
    folder = save(tmp_path, "gemma3_text", **GEMMA3, max_position_embeddings=131_072)
    assert error_of(write(folder, {})) < 1e-3


def test_ollamas_gemma3_has_no_token_beyond_its_embedding(make_engine, tmp_path):
    folder = save(tmp_path, "gemma3_text", **GEMMA3, vocab_size=259)
    checkpoints.save_byte_tokenizer(folder)

    def edit(writer):
        gguf_files.set_keys(writer, {"mm.tokens_per_image": 256})
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(3)

    path = gguf_files.write(folder, folder / "m.gguf", edit=edit)
    tokenizer = make_engine(path, backend="reference").get_tokenizer()
    assert max(tokenizer.encode("<image_soft_token>")) < 259


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "gemma4_text", "qwen3_5_text", "gpt_oss", "baichuan"]
)
def test_fused_qkv(error_of, tmp_path, family):
    folder = save(tmp_path, family, **CHANGES[family])
    path = gguf_files.write(folder, folder / "m.gguf", lambda _: "Q4_K", fuse_qkv=True)
    assert b"attn_v." not in path.read_bytes()
    assert error_of(path) < 1e-3


# The original's rope, and the keys that differ from the usual.
ROPES = {
    "the early name of a linear factor": (
        {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
        {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0},
    ),
    "the usual scale, restated": (YARN, {"rope.scaling.yarn_attn_factor": USUAL_SCALE}),
    "the usual scale, cancelled": (
        YARN | {"attention_factor": 1.0},
        {"rope.scaling.yarn_attn_factor": 1 / USUAL_SCALE},
    ),
    "the usual scale, times one": (
        YARN,
        {"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_ext_factor": 1.0},
    ),
    "a factor on the usual scale": (
        YARN | {"attention_factor": 0.8 * USUAL_SCALE},
        {"rope.scaling.attn_factor": 0.8},
    ),
}


@pytest.mark.parametrize("name", ROPES)
def test_a_way_of_stating_the_rope(error_of, tmp_path, name):
    rope, keys = ROPES[name]
    assert error_of(write(save(tmp_path, rope_parameters=rope, **SMALL), keys)) < 1e-3


def test_an_early_gemma2_gets_its_caps(error_of, tmp_path):
    folder = save(tmp_path, "gemma2", **CHANGES["gemma2"])
    keys = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    assert error_of(write(folder, keys)) < 1e-3


def test_keys_that_change_nothing_are_accepted(error_of, tmp_path):
    keys = {
        "vocab_size": 101,
        "use_parallel_residual": True,
        "tensor_data_layout": "Meta AI original pth",
        "rope.scaling.finetuned": False,
        "attention.causal": True,
        "attention.sliding_window": 0,
        "expert_count": 0,
        "expert_shared_feed_forward_length": 0,
    }
    assert error_of(write(save(tmp_path, "qwen2", **SMALL), keys)) < 1e-3


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"a_key_of_next_year": 1}),
        ("llama", {"final_logit_softcapping": 30.0}),
        ("llama", {"attention.max_alibi_bias": 8.0}),
        ("llama", {"rope.scaling.alpha": 1000.0}),
        ("llama", {"rope.scaling.attn_factor": 1.2}),
        (
            "llama",
            {
                "rope.scaling.yarn_attn_factor": 1.0,
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
            },
        ),
        ("mistral", {"rope.freq_base_swa": 50.0}),
        ("qwen2", {"attention.sliding_window": 8}),
        ("qwen3", {"classifier.output_labels": ["yes", "no"]}),
        ("gpt2", {"attention.causal": False}),
        ("bloom", {"attention.max_alibi_bias": 4.0}),
        ("qwen3_5_text", {"ssm.v_head_reordered": False}),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(make_engine, tmp_path, family, keys):
    path = write(save(tmp_path, family, **SMALL), keys)
    with pytest.raises(ValueError, match=f"{next(iter(keys))}=.* is not supported"):
        make_engine(path)


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("gemma3_text", {"tensors": ["dense.0.weight", "mm.x"]}, "EmbeddingGemma"),
        (
            "gpt_oss",
            {"architecture": "gptoss", "tensors": ["blk.0.ffn_gate_up_exps.weight"]},
            "interleaves",
        ),
    ],
)
def test_a_file_from_ollama_that_is_refused(make_engine, tmp_path, family, changes, said):
    path = write(save(tmp_path, family, **SMALL), {}, **changes)
    with pytest.raises(ValueError, match=said):
        make_engine(path)


MISTRAL_7B = {
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count_kv": 8,
    "context_length": 32768,
}


@pytest.mark.parametrize(
    ("architecture", "keys", "window"),
    [
        ("llama", MISTRAL_7B | {"rope.freq_base": 1e4}, 4096),  # v0.1
        ("llama", MISTRAL_7B | {"rope.freq_base": 1e6}, None),  # v0.2 and v0.3
        ("llama", MISTRAL_7B | {"rope.freq_base": 5e5}, None),  # Llama 3 8B
        ("phi3", {"embedding_length": 3072, "context_length": 4096}, 2047),
        ("phi3", {"embedding_length": 3072, "context_length": 131_072}, None),
    ],
)
def test_a_window_that_the_converter_dropped_is_known_by_the_sizes(architecture, keys, window):
    keys = keys | {"block_count": 32, "attention.head_count": 32}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    embedding = StoredTensor(Path(), 0, (32000, keys["embedding_length"]), TYPES[0])
    header = Header(
        metadata | {"general.architecture": architecture}, {"token_embd.weight": embedding}
    )
    assert read_config(header).get("sliding_window") == window


@pytest.mark.parametrize(("last", "defaults"), [(-1, {"repetition_penalty": 1.5}), (0, {})])
def test_a_penalty_over_no_tokens_is_off(last, defaults):
    metadata = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": last}
    assert sampling_defaults(metadata) == defaults
