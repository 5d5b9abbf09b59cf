"""Log-probabilities are within 1e-3 of transformers'."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve.families.registry import FAMILIES
from tests import checkpoints
from tests.helpers import greedy, random_ids, run, worker_of

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
ROPES = {
    "theta": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", **LLAMA3, **TRAINED},
    "yarn": {"rope_type": "yarn", "factor": 16.0, **TRAINED},
    "yarn tuned": {
        "rope_type": "yarn",
        "factor": 16.0,
        **TRAINED,
        "beta_fast": 8,
        "beta_slow": 2,
        "attention_factor": 1.1,
        "truncate": False,
    },
    "yarn mscale": {
        "rope_type": "yarn",
        "factor": 16.0,
        **TRAINED,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
VARIANTS = {
    "grouped queries": {},
    "one KV head each": {"num_key_value_heads": 4},
    "one KV head in all": {"num_key_value_heads": 1},
    "head_dim": {"head_dim": 24},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied head": {"tie_word_embeddings": True},
    "large eps": {"rms_norm_eps": 0.1},
    "bfloat16 shards": {"dtype": torch.bfloat16, "shard_size": "40KB"},
    "float16": {"dtype": torch.float16},
    "mistral without a window": {"family": "mistral", "sliding_window": None},
    "ministral": {
        "family": "ministral",
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "gemma2 with tight caps": {
        "family": "gemma2",
        "head_dim": 24,
        "sliding_window": 8,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "phi3 partial rotary": {
        "family": "phi3",
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
    },
    "gpt2 scaled by depth": {
        "family": "gpt2",
        "n_inner": 50,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "gpt2 unscaled": {"family": "gpt2", "scale_attn_weights": False},
    "bloom with six heads": {"family": "bloom", "hidden_size": 48, "num_attention_heads": 6},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3 tied with biases": {
        "family": "qwen3",
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
}


def assert_matches_transformers(make_engine, model, prompt, top=101, **options):
    for backend in ("cpu", "reference"):  # tests/gpu compares the others with the reference
        engine = make_engine(
            model, backend=backend, device="cpu", max_num_batched_tokens=37, **options
        )
        (out,) = run(engine, [prompt], greedy(6, logprobs=top, prompt_logprobs=top))
        expected = checkpoints.oracle_logprobs(model, out.prompt_token_ids + out.token_ids[:-1])
        assert out.prompt_logprobs[0] is None
        for row, oracle in zip(out.prompt_logprobs[1:] + out.logprobs, expected, strict=True):
            assert len(row) >= top
            ours = torch.tensor([entry.logprob for entry in row.values()])
            torch.testing.assert_close(ours, oracle[list(row)], atol=1e-3, rtol=0)
        assert out.token_ids == expected[-6:].argmax(-1).tolist()


@pytest.mark.kernels
@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants(make_engine, tmp_path, variant):
    model = checkpoints.save(tmp_path, **VARIANTS[variant])
    assert ("shard" in variant) == (model / "model.safetensors.index.json").exists()
    assert_matches_transformers(make_engine, model, random_ids(90))


@pytest.mark.parametrize("writer", ["transformers 5", "transformers 4", "early transformers 4"])
@pytest.mark.parametrize("rope", ROPES)
def test_rope_variants(make_engine, tmp_path, rope, writer):
    model = checkpoints.save(tmp_path, rope_parameters={"rope_theta": 500_000.0, **ROPES[rope]})
    assert "rope_parameters" in json.loads((model / "config.json").read_text())
    if writer != "transformers 5":
        scaling = dict(ROPES[rope])
        if writer.startswith("early"):
            scaling["type"] = scaling.pop("rope_type")
        checkpoints.edit_json(
            model / "config.json",
            drop=["rope_parameters", "dtype", "head_dim"],
            rope_theta=500_000.0,
            rope_scaling=None if rope == "theta" else scaling,
            torch_dtype="float32",
        )
    assert_matches_transformers(make_engine, model, random_ids(150))


def test_a_llama_1_config_that_states_little(make_engine, tmp_path):
    model = checkpoints.save(tmp_path, num_key_value_heads=4)
    unstated = ["num_key_value_heads", "head_dim", "rope_parameters", "max_position_embeddings"]
    checkpoints.edit_json(model / "config.json", drop=unstated, architectures=["LLaMAForCausalLM"])
    assert make_engine(model).max_model_len == 2048
    assert_matches_transformers(make_engine, model, random_ids(40))


@pytest.mark.parametrize("scale", [1, -1, None])
def test_a_tied_config_whose_checkpoint_stores_a_head(make_engine, tmp_path, scale):
    model = checkpoints.save(tmp_path, tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    name = "model.embed_tokens.weight"
    tensors["lm_head.weight"] = tensors[name] * scale if scale else tensors.pop(name)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(make_engine, model, random_ids(10))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_every_family_with_a_prompt_several_windows_long(make_engine, tmp_path, family):
    assert_matches_transformers(
        make_engine, checkpoints.save_family(tmp_path, family), random_ids(90)
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("switched_on", [False, True])
def test_qwen_has_windows_only_where_transformers_has_them(
    make_engine, tmp_path, family, switched_on
):
    model = checkpoints.save(tmp_path, family, num_hidden_layers=3)
    settings = {"sliding_window": 8, "use_sliding_window": switched_on, "max_window_layers": 1}
    checkpoints.edit_json(model / "config.json", drop=["layer_types"], **settings)
    windows = [spec.window for spec in worker_of(make_engine(model)).model.config.layers]
    assert windows == ([None, 8, 8] if switched_on else [None] * 3)
    assert_matches_transformers(make_engine, model, random_ids(40))


@pytest.mark.parametrize("layout", ["text", "multimodal"])
def test_gemma3_as_the_hub_stores_it(make_engine, tmp_path, layout):
    text = {**checkpoints.SHAPE, "num_hidden_layers": 3, "head_dim": 16, "sliding_window": 8}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    text |= {"sliding_window_pattern": 3, "query_pre_attn_scalar": 16, "model_type": "gemma3_text"}
    stated = text
    if layout == "text":
        checkpoints.save(
            tmp_path, "gemma3_text", **{k: v for k, v in text.items() if k != "model_type"}
        )
    else:
        vision = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        stated = {
            "text_config": text,
            "vision_config": vision | {"image_size": 32},
            "mm_tokens_per_image": 4,
        }
        checkpoints.save(tmp_path, "gemma3", shape={}, **copy.deepcopy(stated))
    config = json.loads((tmp_path / "config.json").read_text())
    named = {key: config[key] for key in ("architectures", "model_type")}
    (tmp_path / "config.json").write_text(json.dumps(stated | named))
    assert_matches_transformers(make_engine, tmp_path, random_ids(50))


@pytest.mark.parametrize("name", ["longrope", "su"])
def test_longrope_is_short_by_default_and_long_throughout_on_request(make_engine, tmp_path, name):
    factors = {
        "short_factor": [1 + i / 9 for i in range(8)],
        "long_factor": [2.0 + i for i in range(8)],
    }
    model = checkpoints.save(tmp_path, "phi3")
    checkpoints.edit_json(
        model / "config.json",
        drop=["rope_parameters"],
        rope_scaling={"type": name, **factors},
        **TRAINED,
    )
    assert make_engine(model).max_model_len == 64
    assert_matches_transformers(make_engine, model, random_ids(50))
    assert_matches_transformers(make_engine, model, random_ids(90), max_model_len=200)


@pytest.mark.hub
@pytest.mark.parametrize(
    "model", [checkpoints.REAL, "openai-community/gpt2", "distilbert/distilgpt2"]
)
def test_real_weights(make_engine, model):
    text = "".join(f"On day {day} the river rose by {day * 7 % 23} cm. " for day in range(19))
    assert_matches_transformers(make_engine, model, text, top=20, block_size=16)
