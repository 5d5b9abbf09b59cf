"""Safetensors from the formats' own tools, apart from CI:

    python -m tests.quantized.real_safetensors [format ...]

auto-round, GPTQModel and llm-compressor quantise a tiny Llama. The answers are compared with
transformers on the weights that GPTQModel, compressed-tensors or transformers itself reads back
from the files, so activations are not rounded. The tools get an environment of their own, where
this file runs too: hence the imports inside functions.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

PACKAGES = ["auto-round==0.16.1", "gptqmodel==7.6.0", "llmcompressor==0.15.0"]
# On two cores GPTQModel picks too few workers to start. Compiling is wasted on so small a model.
SETTINGS = {"GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
VOCABULARY = 259


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def with_auto_round(source, target, layout, **scheme):
    from auto_round import AutoRound

    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, **scheme)
    _, written = tool.quantize_and_save(str(target.with_suffix(".out")), format=layout)
    Path(written if isinstance(written, str) else written[0]).rename(target)
    if layout == "fp8":
        return read_with_transformers(target, transformers.FineGrainedFP8Config)
    return read_with_gptqmodel(target)


def with_gptqmodel(source, target, **scheme):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(offload_to_disk=False, act_group_aware=False, **scheme)
    model = GPTQModel.load(str(source), config, device="cpu")
    rows = torch.randint(VOCABULARY, (4, 256)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows])
    model.save(str(target))
    return read_with_gptqmodel(target)


def read_with_gptqmodel(folder):
    """It multiplies in the scales' type, so they are widened first."""
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    model = GPTQModel.load(str(folder), device="cpu", backend="torch", dtype=torch.float16).model
    weights = model.float().state_dict()
    for name, layer in model.named_modules():
        if hasattr(layer, "dequantize_weight"):
            weights[f"{name}.weight"] = layer.dequantize_weight().T
        elif hasattr(layer, "qweight"):
            parts = layer.qweight, layer.qzeros, layer.scales, layer.bits, layer.group_size
            weights[f"{name}.weight"] = dequantize_gemm(*parts).T
    return weights


def with_llmcompressor(source, target, scheme):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(source)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(target, save_compressed=True)
    return read_with_transformers(target, transformers.CompressedTensorsConfig)


def read_with_transformers(folder, method):
    config = method(dequantize=True)
    return load(folder, dtype=torch.float32, quantization_config=config).state_dict()


SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16"]
FORMATS = {
    "awq": (with_auto_round, {"layout": "auto_awq", "sym": False}),
    "awq_sym": (with_auto_round, {"layout": "auto_awq"}),
    "gptq": (with_auto_round, {"layout": "auto_gptq"}),
    "gptq_8_bits": (with_auto_round, {"layout": "auto_gptq", "bits": 8}),
    "block_fp8": (with_auto_round, {"layout": "fp8", "scheme": "FP8_BLOCK"}),
    "gptq_desc_act": (with_gptqmodel, {"desc_act": True, "sym": False, "group_size": 64}),
    "gptq_2_bits": (with_gptqmodel, {"bits": 2, "sym": False, "group_size": 32}),
    "gptq_v2": (with_gptqmodel, {"format": "gptq_v2", "sym": False, "group_size": -1}),
    **{scheme: (with_llmcompressor, {"scheme": scheme}) for scheme in SCHEMES},
}


def make(work, names):
    """Save each format, and beside it the floats that it stands for."""
    for name in names:
        torch.manual_seed(0)
        tool, options = FORMATS[name]
        weights = tool(work / "model", work / name, **options)
        oracle = load(work / "model", dtype=torch.float32)
        oracle.load_state_dict({key: weights[key] for key in oracle.state_dict()})
        oracle.save_pretrained(work / f"{name}-floats")


def check(work, name):
    from nanoserve import Engine
    from tests.quantized.answers import error_from_transformers

    with Engine(work / name, kv_cache_dtype="float32", backend="reference", num_blocks=8) as engine:
        error = error_from_transformers(engine, work / f"{name}-floats")
        rounding = error_from_transformers(engine, work / "model")
    print(f"{name}: {error:.1e} ({rounding:.1e} from the unquantised model)", flush=True)
    return error < 1e-3 < rounding


def main(names):
    from benchmarks.peers import peer_python
    from tests import checkpoints
    from tests.quantized.test_gguf import save

    python = peer_python("quantizers", PACKAGES, None)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        save(work / "model", dtype=torch.float16, vocab_size=VOCABULARY)
        checkpoints.save_byte_tokenizer(work / "model")
        command = [python, __file__, "--make", work, *names]
        subprocess.run(command, check=True, cwd=work, env=os.environ | SETTINGS, stdout=sys.stderr)
        passed = [check(work, name) for name in names]
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return not all(passed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--make"]:
        make(Path(sys.argv[2]), sys.argv[3:])
    else:
        sys.exit(main(sys.argv[1:] or list(FORMATS)))
