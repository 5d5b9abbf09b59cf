"""A tensor or setting that changes the answer is applied or refused, and never passed over."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nanoserve import Engine, SamplingParams
from nanoserve.families.mistral import Ministral3
from nanoserve.loading import loader
from nanoserve.loading.safetensors_file import SafetensorsFile
from tests import checkpoints
from tests.helpers import answer, greedy, run
from tests.models.test_loading import edit_json, edit_tensors
from tests.quantized.answers import error_from_transformers

PROMPT = [1, 2, 3]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def start(make_engine, tiny_copy):
    return lambda **options: make_engine(tiny_copy, **{"backend": "reference"} | options)


def scores(engine):
    return answer(run(engine, PROMPT, greedy(logprobs=2))[0])


def with_a_stale_shard(folder, stale_name, index_names_it=True):
    """Two shards that both hold one tensor. The one in `stale_name` is wrong."""
    tensors = load_file(folder / "model.safetensors")
    stale = {UP: -tensors[UP], "lm_head.weight": tensors.pop("lm_head.weight")}
    save_file(tensors, folder / "m.safetensors")
    save_file(stale, folder / stale_name)
    (folder / "model.safetensors").unlink()
    weight_map = dict.fromkeys(tensors, "m.safetensors") | {"lm_head.weight": stale_name}
    if not index_names_it:
        del weight_map[UP]
    edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)


@pytest.mark.parametrize("stale_name", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_shards(start, tiny_copy, stale_name):
    expected = scores(start())
    with_a_stale_shard(tiny_copy, stale_name)
    assert scores(start()) == expected


def test_two_copies_are_refused_if_nothing_decides(start, tiny_copy):
    with_a_stale_shard(tiny_copy, "z.safetensors", index_names_it=False)
    with pytest.raises(ValueError, match=r"m\.safetensors and z\.safetensors .* both hold"):
        start()


def test_so_is_a_tensor_that_only_the_wrong_shard_holds(start, tiny_copy):
    with_a_stale_shard(tiny_copy, "z.safetensors")
    tensors = {name: x.clone() for name, x in load_file(tiny_copy / "m.safetensors").items()}
    del tensors[UP]
    save_file(tensors, tiny_copy / "m.safetensors")
    with pytest.raises(ValueError, match="only another shard does"):
        start()


def test_so_are_two_spellings_of_one_name(start, tiny_copy):
    edit_tensors(tiny_copy, lambda t: t.update({UP.removeprefix("model."): -t[UP]}))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj"):
        start()


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.residual_gate",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_further_tensor_in_a_part_that_runs_is_refused(start, tiny_copy, name):
    edit_tensors(tiny_copy, lambda tensors: tensors.update({name: torch.ones(64)}))
    with pytest.raises(ValueError, match=f"has the tensor {name}, which would change"):
        start()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.self_attn.q_proj.bias", 0.0),
        ("model.layers.0.self_attn.rotary_emb.cos_cached", 1.0),
        ("model.layers.0.self_attn.k_scale", 1.0),
        ("model.layers.2.mlp.up_proj.weight", 1.0),
        ("v_head.summary.weight", 1.0),
    ],
)
def test_one_that_changes_nothing_is_accepted(start, tiny_copy, name, value):
    expected = scores(start())
    edit_tensors(tiny_copy, lambda tensors: tensors.update({name: torch.full((64,), value)}))
    assert scores(start()) == expected


def test_an_unknown_model_type_is_refused(start, tiny_copy):
    edit_json(tiny_copy / "config.json", model_type="llama_pro")
    with pytest.raises(ValueError, match=r"unknown model_type 'llama_pro'.*model_type to 'llama'"):
        start()


def test_a_load_format_must_be_that_of_the_files(start):
    with pytest.raises(ValueError, match=r"load_format='gguf', but .* format 'safetensors'"):
        start(load_format="gguf")
    assert scores(start(load_format="safetensors")) == scores(start())


def test_ministral_3_has_the_rope_of_transformers_by_default(make_engine, tmp_path):
    model = checkpoints.save_family(tmp_path, Ministral3, 2)
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    (model / "config.json").write_text(json.dumps(config))
    assert error_from_transformers(make_engine(model, backend="reference"), model, 40) < 1e-3

    edit_json(model / "config.json", sliding_window=8, layer_types=["full_attention"] * 2)
    with pytest.raises(ValueError, match=r"layer_types.*sliding_window"):
        make_engine(model)


def by_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=8)[0, 3:].tolist()


@pytest.mark.parametrize("drafts", [{}, {"speculative_model": "ngram"}, {"async_scheduling": True}])
@pytest.mark.parametrize("key", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_suppressed_tokens_are_never_sampled(start, tiny_copy, key, drafts):
    free = run(start(), PROMPT, greedy())[0].token_ids
    ids = [free[0], free[3]]
    stated = [[token] for token in ids] if key == "bad_words_ids" else ids
    edit_json(tiny_copy / "generation_config.json", **{key: stated})
    engine = start(**drafts)
    assert free != run(engine, PROMPT, greedy())[0].token_ids == by_transformers(tiny_copy)
    with pytest.raises(ValueError, match="suppresses every allowed token"):
        run(engine, PROMPT, greedy(allowed_token_ids=ids))
    assert run(start(generation_config="vllm"), PROMPT, greedy())[0].token_ids == free


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_the_models_recommendations_are_the_default_sampling(start, tiny_copy, name):
    (tiny_copy / "generation_config.json").unlink()
    stated = {"do_sample": False, "presence_penalty": 1.5, "stop_strings": "x", "min_new_tokens": 3}
    edit_json(tiny_copy / name, **stated, num_beams=1, length_penalty=2.0, use_cache=False)
    expected = SamplingParams(temperature=0, presence_penalty=1.5, stop="x", min_tokens=3)
    assert start().get_default_sampling_params() == expected


@pytest.mark.parametrize(
    "stated",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"forced_eos_token_id": 2},
        {"bad_words_ids": [[4, 5]]},
        {"sequence_bias": [[[4], -1.0]]},
        {"suppress_tokens": "4"},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_with_a_way_out(start, tiny_copy, stated):
    edit_json(tiny_copy / "generation_config.json", **stated)
    with pytest.raises(ValueError, match=f"{min(stated)}.*generation_config='vllm'"):
        start()
    assert start(generation_config="vllm").get_default_sampling_params() == SamplingParams()


@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_copying_over_a_checkpoint_while_it_loads_is_an_error(
    tiny_copy, tmp_path, monkeypatch, change
):
    other = shutil.copytree(tiny_copy, tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors[UP].neg_())
    path, read = tiny_copy / "model.safetensors", SafetensorsFile.read

    def read_and_copy(self, name):
        tensor = read(self, name)
        if name == UP:
            path.write_bytes(b"" if change == "truncate" else (other / path.name).read_bytes())
        return tensor

    monkeypatch.setattr(SafetensorsFile, "read", read_and_copy)
    with pytest.raises(ValueError, match=r"model\.safetensors.* changed"):
        Engine(tiny_copy, backend="reference")


@pytest.mark.parametrize(
    "header",
    [
        "[]",
        '{"a": 1}',
        '{"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}',
        '{"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}}',
        '{"a": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]}}',
        '{"a": {"dtype": "Q9", "shape": [2], "data_offsets": [0, 8]}}',
    ],
)
def test_a_damaged_header_is_refused(tmp_path, header):
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(8))
    with pytest.raises(ValueError, match="truncated or damaged"):
        SafetensorsFile(path)


def test_tensors_of_any_shape_and_type_read_as_the_library_wrote_them(tmp_path):
    tensors = {"none": torch.ones(0, 3), "one": torch.tensor(2.5), "odd": torch.arange(3).char()}
    tensors["fp8"] = torch.ones(2, 3).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "x")
    file = SafetensorsFile(tmp_path / "x")
    for name, tensor in tensors.items():
        assert file.read(name).dtype == tensor.dtype
        assert file.read(name).float().equal(tensor.float())


def test_a_terminal_shows_the_progress_of_loading(start, capsys, monkeypatch):
    monkeypatch.setattr(loader.sys.stderr, "isatty", lambda: True)
    start()
    assert "Loading:" in (shown := capsys.readouterr().err) and "/2" in shown
    start(use_tqdm_on_load=False)
    assert "Loading:" not in capsys.readouterr().err
