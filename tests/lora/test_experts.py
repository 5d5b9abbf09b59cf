"""Adapters for routers, experts and the other layers that only some families have."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nanoserve import LoRARequest
from nanoserve.families.registry import FAMILIES
from tests import checkpoints
from tests.gpu.device import triton_device
from tests.helpers import answer, greedy, random_ids
from tests.lora import adapters
from tests.lora.test_answers import PROMPT, assert_as_peft, gap_from, generate

STACKED = ["experts.gate_up_proj", "experts.down_proj"]
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}


def base_of(model_type, folder, layers=2):
    (family,) = (family for family in FAMILIES if family.model_type == model_type)
    settings = GEMMA_EXPERTS if model_type == "gemma4_text" else {}
    return checkpoints.save_family(folder / "base", family, layers=layers, **settings)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """The base model, and peft's all-linear adapter with its model."""
    folder = tmp_path_factory.mktemp("mixtral")
    base = base_of("mixtral", folder)
    return base, *adapters.save(base, folder / "lora", r=16)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4_text", {"target_parameters": STACKED}),
        ("qwen3_5_moe_text", {"target_parameters": [*STACKED, "mlp.gate.weight"]}),
        ("gpt_oss", {"target_parameters": [*STACKED, "router.weight"], "use_rslora": True}),
        ("granitemoe", {"target_parameters": [STACKED[0], "router.weight"]}),
        ("gpt_oss", {"target_parameters": ["1.mlp.experts.down_proj", "0.mlp." + STACKED[0]]}),
        ("olmoe", {"alpha_pattern": {"gate.weight": 20}, "rank_pattern": {"down_proj": 3}}),
    ],
)
def test_routers_and_stacked_experts(make_engine, tmp_path, model_type, settings):
    base = base_of(model_type, tmp_path, layers=4 if model_type == "gemma4_text" else 2)
    saved = adapters.save(base, tmp_path / "lora", **settings)
    for backend in ("cpu", "reference"):
        assert_as_peft(make_engine(base, enable_lora=True, backend=backend), *saved)


@pytest.mark.processes
@pytest.mark.parametrize("ranks", [1, 2])
def test_rank_16_for_all_linear_fits_the_default_room(make_engine, mixtral, ranks):
    base, *saved = mixtral
    with make_engine(base, enable_lora=True, tensor_parallel_size=ranks) as engine:
        assert_as_peft(engine, *saved)


def test_an_adapter_with_tensors_for_each_expert(make_engine, mixtral, tmp_path):
    """As peft saved them with transformers 4, where each expert was a module."""
    base = mixtral[0]
    weights = load_file(base / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in [name for name in weights if "block_sparse_moe" in name and ".3." not in name]:
        a = 0.1 * torch.randn(2, weights[name].shape[1], generator=generator)
        b = 0.1 * torch.randn(len(weights[name]), 2, generator=generator)
        tensors[name.replace(".weight", ".lora_A.weight")] = a
        tensors[name.replace(".weight", ".lora_B.weight")] = b
        weights[name] = weights[name] + 4 * b @ a
    assert any(".experts.4.w3." in name for name in tensors)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    checkpoints.edit_json(tmp_path / "adapter_config.json", r=2, lora_alpha=8)
    merged = shutil.copytree(base, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert_as_peft(make_engine(base, enable_lora=True), LoRARequest("a", 1, tmp_path), model)


@pytest.mark.kernels
@pytest.mark.parametrize("lossy", [{}, {"kv_cache_dtype": "auto"}], ids=["float32", "integers"])
def test_no_neighbour_slot_or_thread_changes_a_bit(make_engine, mixtral, tmp_path, lossy):
    base, first, _ = mixtral
    second, _ = adapters.save(base, tmp_path, seed=1)
    each = [first, adapters.random_for(base, 0), second, None] * 2
    prompts = [random_ids(5 + 19 * i, i) for i in range(len(each))]
    alone = make_engine(base, enable_lora=True, max_loras=1, **lossy)
    expected = [answer(generate(alone, *one)[0]) for one in zip(prompts, each, strict=True)]
    assert answer(generate(make_engine(base, **lossy), prompts[3], None)[0]) == expected[3]
    together = make_engine(base, enable_lora=True, num_threads=2, **lossy)
    assert list(map(answer, generate(together, prompts, each))) == expected


def test_a_rank_that_implies_other_experts_is_refused(make_engine, mixtral, tmp_path):
    base, request, _ = mixtral
    folder = shutil.copytree(request.lora_path, tmp_path / "lora")
    checkpoints.edit_json(folder / "adapter_config.json", rank_pattern={"gate_up_proj": 16})
    with pytest.raises(ValueError, match="for 10 experts in a layer, and this model has 5"):
        generate(make_engine(base, enable_lora=True), PROMPT, LoRARequest("a", 1, folder))


@pytest.mark.gpu_sim
def test_triton_adapts_routers_and_shared_experts_and_refuses_routed_ones(make_engine, tmp_path):
    base = base_of("qwen3_5_moe_text", tmp_path)
    engine = make_engine(
        base, enable_lora=True, backend="triton", device=triton_device(), num_blocks=16
    )
    request, model = adapters.save(base, tmp_path / "dense", target_parameters=["mlp.gate.weight"])
    assert (
        gap_from(
            model,
            generate(engine, PROMPT[:5], request, greedy(1, logprobs=0, prompt_logprobs=0))[0],
        )
        < 1e-3
    )
    request, _ = adapters.save(base, tmp_path / "routed", target_parameters=STACKED)
    with pytest.raises(ValueError, match=r"experts\.0\.\w+ is an expert's layer"):
        generate(engine, PROMPT, request)


def test_an_adapter_of_the_multimodal_model(make_engine, tmp_path):
    base = base_of("gemma4_text", tmp_path)
    request, model = adapters.save(base, tmp_path / "lora")
    path = request.lora_path / "adapter_model.safetensors"
    inside = "base_model.model.model."
    tensors = {
        name.replace(inside, f"{inside}language_model."): x.clone()
        for name, x in load_file(path).items()
    }
    for half in "AB":
        tensors[f"{inside}vision_tower.encoder.q_proj.linear.lora_{half}.weight"] = torch.ones(4, 4)
    save_file(tensors, path)
    assert_as_peft(make_engine(base, enable_lora=True, backend="reference"), request, model)
