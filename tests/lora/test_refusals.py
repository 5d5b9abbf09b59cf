"""What cannot be applied whole is refused by name, and never served as the base model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve import LoRARequest
from tests.checkpoints import edit_json
from tests.helpers import assert_idle, greedy

LAYER = "base_model.model.model.layers.0"
A, B = (f"{LAYER}.self_attn.q_proj.lora_{half}.weight" for half in "AB")


@pytest.fixture
def folder(loras, tmp_path):
    return shutil.copytree(loras[0].lora_path, tmp_path / "adapter")


@pytest.fixture
def refused(make_engine, folder):
    def check(words, kind=ValueError, **options):
        engine = make_engine(enable_lora=True, **options)
        with pytest.raises(kind, match=words):
            engine.generate([1], greedy(1), lora_request=LoRARequest("a", 1, folder))
        assert_idle(engine)

    return check


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [3]},
        {"target_parameters": ["experts.down_proj_bias"]},
        {"a_future_setting": 2},
        {"lora_alpha": "high"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting(refused, folder, setting):
    edit_json(folder / "adapter_config.json", **setting)
    refused(next(iter(setting)))


def moved(old, new):
    return lambda stored: {name.replace(old, new): x for name, x in stored.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (moved("layers.0", "layers.7"), r"layers\.7.* matches no linear layer"),
        (moved("q_proj", "query"), "query matches no linear layer"),
        (moved("model.layers.0.self_attn.q_proj", "lm_head"), "lm_head matches no linear layer"),
        (moved("q_proj.lora_A", "q_proj.lora_embedding_A"), "lora_embedding_A.weight is no lora_A"),
        (lambda stored: {A: stored[A]}, "q_proj needs both"),
        (lambda stored: stored | {A: torch.ones(4, 7)}, "q_proj is for a layer of shape"),
        (lambda stored: stored | {A: stored[A][:3]}, "has rank 3, and adapter_config.json says 4"),
        (lambda stored: stored | {B: stored[B] / 0}, "not finite"),
        (lambda stored: {}, "no tensors"),
        (lambda stored: stored | {A.removeprefix("base_model.model."): stored[A] + 1}, "two sets"),
        (moved("self_attn.q_proj", "mlp.experts"), "target_parameters does not account for"),
    ],
)
def test_a_tensor(refused, folder, change, words):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)
    refused(words)


def test_files_and_limits(refused, folder):
    refused("needs max_lora_rank=4", max_lora_rank=2)
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    refused("truncated or damaged")
    path.rename(folder / "adapter_model.bin")
    refused("never loaded", FileNotFoundError)


def test_wrong_calls(make_engine, loras):
    with pytest.raises(ValueError, match="enable_lora=True"):
        make_engine().generate([1], lora_request=loras[0])
    engine = make_engine(enable_lora=True)
    with pytest.raises(ValueError, match="2 prompts and 3 in lora_request"):
        engine.generate([[1], [2]], lora_request=loras)
    with pytest.raises(TypeError, match="must be a LoRARequest"):
        engine.generate([1], lora_request="a folder")
    with pytest.raises(ValueError, match="where they have no adapter"):
        make_engine(enable_lora=True, kv_policy="blend")


@pytest.mark.parametrize("base", [None, "/no/such/model", "itself"])
def test_an_adapter_whose_base_cannot_be_found(make_engine, folder, base):
    name = str(folder) if base == "itself" else base
    edit_json(folder / "adapter_config.json", base_model_name_or_path=name)
    with pytest.raises((ValueError, FileNotFoundError), match="Give Engine the base model"):
        make_engine(folder)
