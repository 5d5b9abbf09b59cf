"""The shapes of settings that the quantising tools publish, on tiny checkpoints.

The keys and kinds of values follow those tools' sources, and configs that their users have quoted.
"""

import json

import pytest
import torch
from safetensors.torch import load_file

from nanoserve.builder import open_checkpoint
from nanoserve.runner import memory
from tests import checkpoints
from tests.quantized.answers import error_from_transformers
from tests.quantized.test_safetensors import (
    GROUP,
    awq,
    gptq,
    one_byte,
    packed,
    write_with,
)

AUTO_GPTQ = {
    "bits": 4,
    "group_size": GROUP,
    "damp_percent": 0.01,
    "desc_act": True,
    "static_groups": False,
    "sym": True,
    "true_sequential": True,
    "model_name_or_path": None,
    "model_file_base_name": "model",
}
OPTIMUM = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": GROUP,
    "batch_size": 1,
    "block_name_to_quantize": None,
    "cache_block_outputs": True,
    "dataset": "c4",
    "exllama_config": {"version": 1},
    "modules_in_block_to_quantize": None,
    "use_cuda_fp16": False,
    "use_exllama": True,
}
GPTQ_MODEL = {
    "quant_method": "gptq",
    "method": "gptq",
    "checkpoint_format": "gptq",
    "format": "gptq",
    "bits": 4,
    "group_size": GROUP,
    "lm_head": False,
    "pack_dtype": "int32",
    "meta": {"quantizer": ["gptqmodel:7.6.0"], "damp_percent": 0.05},
}
OLD_AWQ = {"zero_point": True, "q_group_size": GROUP, "w_bit": 4, "version": "GEMM"}
AUTO_AWQ = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": GROUP,
    "version": "gemm",
    "zero_point": True,
    "backend": "autoawq",
    "do_fuse": False,
    "modules_to_not_convert": None,
}
AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "autoround_version": "0.16.1",
    "bits": 4,
    "group_size": GROUP,
    "data_type": "int",
    "sym": True,
    "extra_config": {"model.layers.1.mlp.down_proj": {"bits": 16, "data_type": "float"}},
}
WEIGHTS = {
    "num_bits": 4,
    "type": "int",
    "strategy": "group",
    "group_size": GROUP,
    "symmetric": True,
    "actorder": None,
    "block_structure": None,
    "dynamic": False,
    "observer": "minmax",
    "observer_kwargs": {},
}
BYTES = {"num_bits": 8, "type": "float", "strategy": "tensor"}
W4A16 = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": None}
COMPRESSOR = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": W4A16},
    "global_compression_ratio": None,
    "ignore": ["lm_head"],
    "kv_cache_scheme": None,
    "quantization_status": "compressed",
    "sparsity_config": {},
    "transform_config": {},
    "version": "0.21.0",
}
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


def symmetric(shape):
    return packed(shape, symmetric=True)


def with_desc_act(shape):
    return gptq(shape, shuffled=True, symmetric=True)


def without_g_idx(shape):
    parts, weight = gptq(shape, symmetric=True)
    del parts["g_idx"]
    return parts, weight


def with_another_mlp(shape):
    """The down projection has 8 bits, in a group of 64 inputs and a shorter one."""
    return gptq(shape, bits=8, group=64) if shape[1] == 96 else gptq(shape)


def floats(shape):
    weight = torch.randn(shape) / shape[1] ** 0.5
    return {"weight": weight, "k_scale": torch.tensor(0.1)}, weight


def fp8(tile, scale_name="weight_scale_inv"):
    return lambda shape: one_byte(shape, tile, scale_name=scale_name)


def divided_fp8(shape):
    parts, weight = one_byte(shape, (1, 0))
    inverse = 1 / parts["weight_scale"].flatten()
    return {"weight": parts["weight"], "weight_scale_inv": inverse}, weight


IN_CONFIG = {
    "AutoGPTQ": (AUTO_GPTQ | {"quant_method": "gptq", "is_marlin_format": False}, with_desc_act),
    "Optimum": (OPTIMUM, gptq),
    "GPTQModel": (GPTQ_MODEL, gptq),
    "GPTQModel, with overrides": (
        GPTQ_MODEL | {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}, "-:.*mtp": {}}},
        with_another_mlp,
    ),
    "GPTQModel's FP8": (
        {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"},
        divided_fp8,
    ),
    "AutoAWQ": (AUTO_AWQ, awq),
    "auto-round": (AUTO_ROUND, without_g_idx),
    "auto-round, asymmetric": (
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
        lambda shape: gptq(shape, v2=True),
    ),
    "auto-round, as AWQ": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq),
    "llm-compressor": (COMPRESSOR, symmetric),
    "llm-compressor, with zeros left in place": (
        COMPRESSOR | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        symmetric,
    ),
    "llm-compressor, with a group for attention's activations": (
        COMPRESSOR
        | {
            "format": "mixed-precision",
            "config_groups": {
                "group_0": W4A16 | {"format": "pack-quantized"},
                "group_1": {"weights": None, "input_activations": BYTES, "format": "dense"},
            },
        },
        symmetric,
    ),
    "llm-compressor, for KV alone": (
        COMPRESSOR | {"format": "dense", "config_groups": None, "kv_cache_scheme": BYTES},
        floats,
    ),
    "AutoFP8": (FP8 | {"ignored_layers": ["lm_head"]}, fp8((0, 0), "weight_scale")),
    "Mistral's FP8": (
        FP8 | {"weight_block_size": None, "modules_to_not_convert": ["lm_head"]},
        fp8((0, 0)),
    ),
    "Qwen's FP8": (
        FP8 | {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [32, 32]},
        fp8((32, 32)),
    ),
}


@pytest.mark.parametrize("name", IN_CONFIG)
def test_a_quantization_config(make_engine, tmp_path, name):
    folder, original = write_with(tmp_path, *IN_CONFIG[name])
    assert error_from_transformers(make_engine(folder, backend="reference"), original) < 1e-3


@pytest.mark.parametrize(
    ("place", "settings", "quantize"),
    [
        ("quantize_config.json", AUTO_GPTQ, with_desc_act),
        ("quantize_config.json", GPTQ_MODEL, gptq),
        ("quant_config.json", OLD_AWQ, awq),
    ],
)
def test_settings_in_a_file_of_their_own(make_engine, tmp_path, place, settings, quantize):
    folder, original = write_with(tmp_path, None, quantize)
    (folder / place).write_text(json.dumps(settings))
    assert error_from_transformers(make_engine(folder, backend="reference"), original) < 1e-3


def test_weights_under_autogptqs_own_name(make_engine, tmp_path):
    folder, original = write_with(tmp_path, None, gptq)
    settings = AUTO_GPTQ | {"model_file_base_name": "gptq_model-4bit"}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
    assert error_from_transformers(make_engine(folder, backend="reference"), original) < 1e-3


def test_the_memory_for_weights_is_taken_from_the_headers(make_engine, tmp_path, monkeypatch):
    """The embedding and the head are floats, which config.json does not say."""
    folder, _ = write_with(tmp_path, OPTIMUM, gptq)
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    monkeypatch.setattr(memory, "available_memory", lambda: size - 8)
    with pytest.raises(MemoryError, match="for its weights"):
        make_engine(folder, backend="reference")


def test_floats_beside_a_leftover_file_of_settings_can_be_rounded(make_engine, tiny_copy):
    (tiny_copy / "quantize_config.json").write_text(json.dumps(AUTO_GPTQ))
    engine = make_engine(tiny_copy, backend="reference", quantization="int8")
    assert 1e-3 < error_from_transformers(engine, tiny_copy) < 0.3


@pytest.mark.parametrize(
    "stated",
    [{"compression_config": COMPRESSOR}, {"text_config": {"quantization_config": COMPRESSOR}}],
)
def test_settings_under_another_key(tiny_copy, stated):
    checkpoints.edit_json(tiny_copy / "config.json", **stated)
    assert open_checkpoint(tiny_copy).quantization == "compressed-tensors"


REFUSED = {
    "rotation='hadamard'": GPTQ_MODEL | {"rotation": "hadamard"},
    "adapter=": GPTQ_MODEL | {"adapter": {"name": "lora", "path": "eora", "rank": 32}},
    "format='gptq_v2'": GPTQ_MODEL | {"format": "gptq_v2"},
    "not 'gptq_p'": GPTQ_MODEL | {"checkpoint_format": "gptq_p"},
    "is_marlin_format": OPTIMUM | {"is_marlin_format": True},
    "llm-awq": AUTO_AWQ | {"backend": "llm-awq"},
    "rotation_config=": AUTO_ROUND | {"rotation_config": {"block_size": 32}},
    "spinquant_config=": AUTO_ROUND | {"spinquant_config": {"r4": True}},
    "not 'mx_fp'": AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 4, "data_type": "mx_fp"}}},
    "not 'auto_round:llm_compressor'": AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"},
    "transform_config=": COMPRESSOR | {"transform_config": {"config_groups": {"R4": {}}}},
    "not 'sparse-24-bitmask'": COMPRESSOR | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "moe_sparsity_config=": COMPRESSOR | {"moe_sparsity_config": {"method": "novice"}},
    "not 'dense'": COMPRESSOR | {"format": "dense", "quantization_status": "frozen"},
    "num_bits=3": COMPRESSOR | {"config_groups": {"group_0": {"weights": {"num_bits": 3}}}},
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_setting_that_is_not_applied_is_refused_by_name(make_engine, tiny_copy, said):
    checkpoints.edit_json(tiny_copy / "config.json", quantization_config=REFUSED[said])
    with pytest.raises(ValueError, match=f"quantization_config: .*{said}"):
        make_engine(tiny_copy)


@pytest.mark.parametrize("beside", [{"rotation": "random"}, {"checkpoint_format": "gptq_v2"}])
def test_a_setting_that_only_quantize_config_has_is_not_passed_over(make_engine, tiny_copy, beside):
    checkpoints.edit_json(tiny_copy / "config.json", quantization_config=GPTQ_MODEL)
    (tiny_copy / "quantize_config.json").write_text(json.dumps(GPTQ_MODEL | beside))
    with pytest.raises(ValueError, match=f"{next(iter(beside))}=.* is not supported"):
        make_engine(tiny_copy)
