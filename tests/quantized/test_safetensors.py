"""Quantised safetensors give the answers of transformers on the weights that they hold.

The writers here follow the formats' descriptions. `python -m tests.quantized.real_safetensors`
checks the same on files from the formats' own tools.
"""

import random
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve.model.formats import warn_of_unpacking
from tests import checkpoints
from tests.gpu.device import triton_device
from tests.quantized.answers import error_from_transformers

GROUP = 32


def words(codes, bits, order=None):
    """Pack the last dimension into int32, lowest bits first."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    codes = codes[..., order] if order else codes
    return (codes << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def grouped(shape, bits, symmetric=False, shuffled=False, group=GROUP):
    outputs, inputs = shape
    codes, groups = torch.randint(2**bits, shape), torch.arange(inputs) // group
    if shuffled:  # layers that read the same input have the same order
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    scales = ((torch.rand(outputs, -(-inputs // group)) + 0.5) * 3 / 2**bits / inputs**0.5).half()
    zeros = (
        torch.full(scales.shape, 2 ** (bits - 1))
        if symmetric
        else torch.randint(2**bits, scales.shape)
    )
    return (
        codes,
        scales,
        zeros,
        groups.int(),
        (codes - zeros[:, groups]) * scales.float()[:, groups],
    )


def awq(shape):
    (codes, scales, zeros, _, weight), order = grouped(shape, 4), [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weight


def gptq(shape, bits=4, v2=False, **options):
    codes, scales, zeros, groups, weight = grouped(shape, bits, **options)
    stored = words(zeros.T, bits) - (0 if v2 else words(torch.ones(32 // bits), bits))
    parts = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups}
    return parts | {"bias": torch.zeros(shape[0]).half()}, weight


def packed(shape, bits=4, **options):
    codes, scales, zeros, groups, weight = grouped(shape, bits, **options)
    parts = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    parts |= {} if options.get("symmetric") else {"weight_zero_point": words(zeros.T, bits).T}
    return parts | ({"weight_g_idx": groups} if options.get("shuffled") else {}), weight


def one_byte(shape, tile, dtype=torch.float8_e4m3fn, scale_name="weight_scale"):
    levels, tile = (
        (torch.randn(shape) * 30).clamp(-127, 127).to(dtype),
        [t or s for t, s in zip(tile, shape, strict=True)],
    )
    scales = (
        (torch.rand([-(-s // t) for s, t in zip(shape, tile, strict=True)]) + 0.5)
        / 20
        / shape[1] ** 0.5
    )
    spread = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[
        : shape[0], : shape[1]
    ]
    scales = scales.squeeze() if scales.numel() == 1 else scales
    return {
        "weight": levels,
        scale_name: scales,
        "input_scale" if scale_name == "weight_scale" else "activation_scale": torch.ones(1),
    }, levels.float() * spread


def mxfp4(shape):
    codes, exponents = torch.randint(16, shape), torch.randint(121, 125, (shape[0], shape[1] // 32))
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    parts = {
        "weight_packed": (codes[:, ::2] | codes[:, 1::2] << 4).byte(),
        "weight_scale": exponents.byte(),
    }
    return parts, levels * 2.0 ** (exponents - 127).repeat_interleave(32, 1)


def compressed(kind, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": groups,
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
PACKED = compressed("pack", num_bits=4, group_size=GROUP)
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq, {}),
    "gptq": (GPTQ, gptq, {}),
    "gptq, symmetric": (GPTQ, gptq, {"symmetric": True}),
    "gptq, desc_act": (GPTQ | {"desc_act": True}, gptq, {"shuffled": True}),
    "gptq v2, 8 bits": (
        GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        gptq,
        {"bits": 8, "v2": True},
    ),
    "gptq, 2 bits": (GPTQ | {"bits": 2}, gptq, {"bits": 2}),
    "W4A16": (PACKED, packed, {"symmetric": True}),
    "W4A16, asymmetric and reordered": (PACKED, packed, {"shuffled": True}),
    "W8A8": (compressed("int", num_bits=8), one_byte, {"tile": (1, 0), "dtype": torch.int8}),
    "FP8 by tensor": (compressed("float", num_bits=8), one_byte, {"tile": (0, 0)}),
    "FP8 by tile": (compressed("float", block_structure=[48, 64]), one_byte, {"tile": (48, 64)}),
    "MXFP4": (compressed("mxfp4-pack", num_bits=4, group_size=32), mxfp4, {}),
    "block FP8": (
        {"quant_method": "fp8", "weight_block_size": [48, 64]},
        one_byte,
        {"tile": (48, 64), "scale_name": "weight_scale_inv"},
    ),
}


def write(tmp_path, name, family="llama", **settings):
    config, quantize, options = FORMATS[name]
    return write_with(tmp_path, config, partial(quantize, **options), family, **settings)


def write_with(tmp_path, config, quantize, family="llama", **settings):
    """The quantised folder, and one with the same weights as floats. One layer is left alone."""
    floats = tmp_path / "floats"
    checkpoints.save(floats, family, intermediate_size=96, **settings)
    tensors, stored = load_file(floats / "model.safetensors"), {}
    for key, tensor in tensors.items():
        parts = {"weight": tensor}
        if key.endswith("_proj.weight") and "1.mlp.down" not in key:
            parts, weight = quantize(tuple(tensor.shape))
            tensor.copy_(weight)
        stored |= {key.replace("weight", part): x.contiguous() for part, x in parts.items()}
    save_file(tensors, floats / "model.safetensors", {"format": "pt"})
    folder = shutil.copytree(floats, tmp_path / "quantized")
    save_file(stored, folder / "model.safetensors")
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    return folder, floats


@pytest.mark.parametrize("name", FORMATS)
def test_a_format(make_engine, tmp_path, caplog, name):
    folder, floats = write(tmp_path, name)
    assert error_from_transformers(make_engine(folder), floats) < 1e-3
    assert "no use for" not in caplog.text


@pytest.mark.gpu_sim
def test_experts_with_orders_of_their_own_stay_packed_on_triton(make_engine, tmp_path, caplog):
    folder, floats = write(
        tmp_path, "gptq, desc_act", "olmoe", num_experts=3, num_experts_per_tok=2
    )
    warn_of_unpacking.cache_clear()
    options = {"device": triton_device(), "enforce_eager": True, "num_blocks": 8}
    engine = make_engine(folder, backend="triton", **options)
    assert error_from_transformers(engine, floats, length=5) < 1e-3
    assert "kept as floats" not in caplog.text


@pytest.mark.processes
def test_fused_layers_with_reordered_inputs_on_two_ranks(make_engine, tmp_path):
    folder, floats = write(tmp_path, "gptq, desc_act", "phi3")
    with make_engine(folder, tensor_parallel_size=2, quantization="gptq_marlin") as engine:
        assert error_from_transformers(engine, floats) < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("awq", {"version": "gemv"}, "version must be one of gemm; not 'gemv'"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method must be one of .*'bitsandbytes'"),
        ("gptq", {"bits": 3}, "bits=3 is not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "not 'marlin'"),
        (
            "gptq",
            {"quant_method": "awq"},
            "layer model.layers.0.self_attn.q_proj .* qweight has shape",
        ),
        ("W4A16", {"format": "nvfp4-pack-quantized"}, "not 'nvfp4-pack-quantized'"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("block FP8", {"weight_block_size": [16, 16]}, "config.json does not explain"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(make_engine, tmp_path, name, changes, said):
    folder, _ = write(tmp_path, name)
    checkpoints.edit_json(folder / "config.json", quantization_config=FORMATS[name][0] | changes)
    with pytest.raises(ValueError, match=said):
        make_engine(folder)


@pytest.mark.parametrize(
    "name", ["awq", "gptq, desc_act", "W4A16, asymmetric and reordered", "block FP8"]
)
def test_mutated_tensors_load_or_are_refused_by_name(make_engine, tmp_path, name):
    (folder, _), rng, refused = write(tmp_path, name), random.Random(0), 0
    whole = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    changes = [
        lambda x: x.flatten(),
        lambda x: x[1:],
        lambda x: x[..., :1],
        lambda x: x[:0],
        lambda x: x[None],
        lambda x: x.flatten()[0],
        lambda x: x.double(),
        lambda x: torch.cat([x, x]),
        lambda x: (x.float() - 7).to(x.dtype),
        lambda x: None,
    ]
    for _ in range(40):
        key = rng.choice([key for key in whole if "0.mlp.down_proj" in key])
        tensors = whole | {key: rng.choice(changes)(whole[key])}
        save_file(
            {k: x.contiguous() for k, x in tensors.items() if x is not None},
            folder / "model.safetensors",
        )
        try:
            make_engine(folder, backend="reference", num_blocks=4)
        except ValueError as error:
            assert "down_proj" in str(error)
            refused += 1
    assert refused > 15


def test_a_factor_that_is_not_applied_is_refused(make_engine, tiny_copy):
    path, settings = (
        tiny_copy / "model.safetensors",
        {"quant_method": "awq", "bits": 4, "group_size": 32},
    )
    save_file(load_file(path) | {"model.layers.0.mlp.act.scales": torch.ones(88)}, path)
    checkpoints.edit_json(tiny_copy / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match="would change its answers"):
        make_engine(tiny_copy)
