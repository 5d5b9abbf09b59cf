import json
import logging
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve import Engine, SamplingParams
from tests import checkpoints
from tests.checkpoints import edit_json
from tests.helpers import answer, greedy, run


def edit_tensors(model, edit):
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.*supported are LlamaForCausalLM",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architecture"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"hidden_act": "relu"}, "hidden_act must be one of silu.*relu"),
        ({"rope_parameters": {"rope_type": "novel"}}, "rope_type must be one of.*yarn.*novel"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers must be an integer"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 80}, r"gate_proj.weight.*\[88, 64\].*\[80, 64\]"),
        (
            {"model_type": "mistral", "layer_types": ["full_attention", "chunked"]},
            "layer_types.*chunked",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        Engine(tiny_copy)


def test_a_missing_tensor_is_named(tiny_copy):
    edit_tensors(tiny_copy, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(
        ValueError, match=r"lacks the tensor model\.layers\.1\.mlp\.up_proj\.weight"
    ):
        Engine(tiny_copy)


def test_integer_tensors_are_refused(tiny_copy):
    edit_tensors(
        tiny_copy, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)})
    )
    with pytest.raises(ValueError, match=r"lm_head\.weight.*int8.*Quantised"):
        Engine(tiny_copy)


def test_layers_that_config_json_leaves_out_get_a_warning(tiny_copy, caplog):
    edit_json(tiny_copy / "config.json", num_hidden_layers=1)
    Engine(tiny_copy)
    assert "no use for 9 tensors" in caplog.text


def test_a_missing_or_truncated_shard_is_named(tmp_path):
    shard = sorted(checkpoints.save(tmp_path, shard_size="80KB").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        Engine(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        Engine(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy.parent / "outside.safetensors")
    edit_json(
        tiny_copy / "model.safetensors.index.json", weight_map={"x": "../outside.safetensors"}
    )
    with pytest.raises(ValueError, match="own folder"):
        Engine(tiny_copy)


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "tokenizer_config"])
def test_a_truncated_json_file_is_named(tiny_copy, name):
    path = tiny_copy / f"{name}.json"
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ValueError, match=path.name):
        Engine(tiny_copy)


def test_paths_that_are_no_model(tmp_path, tiny):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        Engine(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        Engine(str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match="not a folder"):
        Engine(tiny / "model.safetensors")


def test_pickled_weights_are_never_opened(tiny_copy):
    class Payload:
        def __reduce__(self):
            return (tiny_copy / "ran").touch, ()

    (tiny_copy / "model.safetensors").unlink()
    (tiny_copy / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(FileNotFoundError, match=r"Pickled weights.*convert"):
        Engine(tiny_copy, trust_remote_code=True)
    assert not (tiny_copy / "ran").exists()


def test_a_model_or_pool_too_large_for_memory_is_refused(tiny, tiny_copy):
    edit_json(tiny_copy / "config.json", hidden_size=2**20, intermediate_size=2**22)
    with pytest.raises(MemoryError, match=r"needs .* GB for its weights.*quantization='int8'"):
        Engine(tiny_copy, load_format="dummy")
    with pytest.raises(MemoryError, match="lower num_blocks"):
        Engine(tiny, num_blocks=2**40)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_answer(make_engine, tiny_copy, encoding):
    for path in tiny_copy.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    first, second = (
        run(engine, "héllo", greedy()) for engine in (make_engine(), make_engine(tiny_copy))
    )
    assert answer(first[0]) == answer(second[0])


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    engines = [Engine(tmp_path, load_format="dummy") for _ in range(2)]
    first, second = (run(engine, [1, 2, 3], greedy(logprobs=2))[0] for engine in engines)
    assert answer(first) == answer(second)
    assert (len(first.token_ids), first.text) == (8, "")
    assert -100 < first.outputs[0].cumulative_logprob < 0
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        run(engines[0], "text", None)
    with pytest.raises(ValueError, match="stop strings need a tokenizer"):
        run(engines[0], [1], greedy(stop="x"))


@pytest.mark.kernels
def test_dtype_rounds_the_weights(make_engine, tiny_copy):
    asked = run(make_engine(dtype=torch.bfloat16), "abc", greedy(logprobs=1))[0]
    assert answer(asked) != answer(run(make_engine(), "abc", greedy(logprobs=1))[0])
    edit_tensors(tiny_copy, lambda t: t.update({name: x.bfloat16() for name, x in t.items()}))
    assert answer(asked) == answer(run(make_engine(tiny_copy), "abc", greedy(logprobs=1))[0])


def test_generation_config_gives_the_defaults_and_every_eos(make_engine, tiny_copy):
    tokens = run(make_engine(), "abc", greedy())[0].token_ids
    assert tokens[2] not in tokens[:2]
    stated = {"temperature": 0.6, "top_p": 0.9, "top_k": 1, "do_sample": False}
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[258, tokens[2]], **stated)
    engine = make_engine(tiny_copy)
    assert engine.get_default_sampling_params() == SamplingParams(
        temperature=0.6, top_p=0.9, top_k=1
    )
    (out,) = run(engine, "abc", None)
    assert (out.token_ids, out.finish_reason) == (tokens[:3], "stop")


def test_the_pool_lowers_max_model_len_and_says_so(make_engine, caplog):
    with caplog.at_level(logging.INFO):
        engine = make_engine(kv_cache_memory_bytes=10 * 4 * 512 + 1)  # 512 bytes a token
    assert engine.max_model_len == 40
    assert "lowered from 1024 to the 40 tokens" in caplog.text
    assert "with the cpu back end" in caplog.text


def test_yarn_extends_the_length_that_the_config_states(make_engine, tiny_copy):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1000}
    edit_json(tiny_copy / "config.json", rope_scaling=yarn)
    assert json.loads((tiny_copy / "config.json").read_text())["max_position_embeddings"] == 1024
    assert make_engine(tiny_copy).max_model_len == 4000
