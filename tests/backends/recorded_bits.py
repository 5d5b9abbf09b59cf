"""Promise 1 across processors: python -m tests.backends.recorded_bits [--record] [CASE ...]

Each case runs a small model on the `cpu` back end, and hashes its tokens and log-probabilities. The
weights come from a hash function, so they are the same everywhere. It needs only nanoserve, so it
also runs under an emulator. After a change to the arithmetic, record the hashes again.
"""

import hashlib
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from nanoserve import Engine, SamplingParams
from nanoserve.features.quantized.gguf.blocks import TYPES
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.loading.checkpoint import DummyWeights

RECORD = Path(__file__).with_suffix(".json")
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rope_theta": 500_000.0,
}
GPT2 = {"model_type": "gpt2", "dtype": "float32", "vocab_size": 320, "n_positions": 512}
GPT2 |= {"n_embd": 96, "n_layer": 2, "n_head": 3}
GEMMA = LLAMA | {"model_type": "gemma2", "sliding_window": 40, "query_pre_attn_scalar": 64}
GEMMA |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "moe_intermediate_size": 64}
EXPERTS |= {"num_experts": 5, "num_experts_per_tok": 2, "norm_topk_prob": True}
RECURRENT = LLAMA | {"model_type": "qwen3_5_text", "partial_rotary_factor": 0.25}
RECURRENT |= {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
RECURRENT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
# Where a block of each GGUF type has its float16 numbers.
HALVES_AT = {"Q4_0": [0], "Q8_0": [0], "IQ4_NL": [0], "Q2_K": [80, 82], "Q3_K": [108]}
HALVES_AT |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}

# Each has a config, the engine's options, and the GGUF types of values and of other matrices.
CASES = {
    "llama": (LLAMA, {}, None),
    "gpt2": (GPT2, {}, None),
    "gemma2": (GEMMA, {}, None),
    "int4": (LLAMA, {"quantization": "int4"}, None),
    "Q4_K and Q6_K": (LLAMA, {}, ("Q6_K", "Q4_K")),
    **{name: (LLAMA, {}, (name, name)) for name in ("Q4_0", "Q2_K", "Q3_K", "Q5_K")},
    **{name: (LLAMA, {}, (name, name)) for name in ("Q8_0", "IQ4_NL")},
    "int8": (LLAMA, {"quantization": "int8"}, None),
    "experts": (EXPERTS, {}, None),
    "recurrent": (RECURRENT, {}, None),
    "float32": (LLAMA, {"kv_cache_dtype": "float32"}, None),
}


def hashed_bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8).copy()


def hashed_tensor(weights, name, *shape):
    """A norm's weights are near 1, but for one that makes an outlier."""
    fractions = hashed_bytes(name, 2 * math.prod(shape)).view("<i2") / 2**15
    values = fractions.reshape(shape) / 8
    if len(shape) == 1 and name.endswith("weight"):
        values += 1
        values[5] = 400 if "post_attention" in name else values[5]
    return torch.from_numpy(values).float().to(weights.dtype or weights.stored_dtype)


def hashed_matrix(type_name, name, outputs, inputs):
    (kind,) = [each for each in TYPES.values() if each.name == type_name]
    count = outputs * inputs // kind.block
    data = hashed_bytes(name, count * kind.block_bytes).reshape(count, -1)
    for at in HALVES_AT[type_name]:
        data[:, at + 1] = 0x10  # the high byte of a float16 of about 0.0005
    codes = kind.decode(torch.from_numpy(data).view(outputs, -1))
    return QuantizedMatrix((codes,), inputs, torch.float32)


def digest(case):
    config, options, types = CASES[case]

    def packed(_, name, outputs, inputs):
        return types and hashed_matrix(types["v_proj" not in name], name, outputs, inputs)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(DummyWeights, tensor=hashed_tensor, packed=packed),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        fixed = {"load_format": "dummy", "backend": "cpu", "use_tqdm_on_load": False}
        engine = Engine(folder, num_blocks=128, **fixed, **options)
    prompts = [hashed_bytes("prompt", length).tolist() for length in (270, 7, 2)]
    params = SamplingParams(max_tokens=6, logprobs=0, prompt_logprobs=0, detokenize=False, seed=1)
    each = [replace(params, temperature=0), params, replace(params, top_p=0.9, max_tokens=9)]
    found = []
    for output in engine.generate(prompts, each, use_tqdm=False):
        assert output.outputs[0].finish_reason == "length"
        for row in [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]:
            found += [(token, entry.logprob.hex()) for token, entry in row.items()]
    assert len({logprob for _, logprob in found}) > 100  # the model has not degenerated
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def main(arguments):
    if arguments == ["--record"]:
        RECORD.write_text(json.dumps({case: digest(case) for case in CASES}, indent=2) + "\n")
        return 0
    recorded = json.loads(RECORD.read_text())
    differing = 0
    for case in arguments or CASES:
        is_same = digest(case) == recorded[case]
        differing += not is_same
        print(f"{case}: {'the same bits' if is_same else 'OTHER BITS'}", flush=True)
    return differing


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
