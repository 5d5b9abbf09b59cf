"""Compile, with no GPU, each kernel that the engine launches on a card; print a JSON line for each.

    python -m tests.gpu.compile_kernels CAPABILITY [SHAPE ...]

A shape is one of the benchmark's, "variants" for other head sizes, types and switches, "families"
for the kernels that only some families need, "formats" for the products of experts and of quantised
weights at real sizes, or "invariant" for those of `batch_invariant`.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench import SHAPES
from nanoserve import Engine
from nanoserve.backends.gpu import grouped
from nanoserve.backends.gpu.elementwise import form_of
from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.features.quantized import gpu as quantized_gpu
from nanoserve.features.quantized.rounding import QuantizeInt4, round_to_int8
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.policies.kernels.reference import SelectedPages
from nanoserve.policies.kernels.select import pages_for
from nanoserve.runner.batch import build_batch
from tests.gpu.cases import PARAMS, PROMPTS, shuffled_chunks
from tests.gpu.fake_card import META, FakeGpu
from tests.helpers import greedy, random_ids, run
from tests.quantized import forms

# Shared memory that asynchronous copies fill. With two buffers or more, a loop fetches ahead.
RING_BUFFER = r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f16"
PRODUCTS = {"_attend", "_dense", "_grouped_product", "_quantized_product"}
GGUF_TYPES = ["Q6_K", "MXFP4"]  # with two planes, and with a table. Q4_K has the form of int4
INSTRUCTION_BYTES = 16
SHORTEST_LOOP = 20  # instructions. Shorter loops only wait


def exercise_engine(shape, folder, compiled, **options):
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"num_hidden_layers": 1}))
    engine = Engine(folder, load_format="dummy", **options)
    at_start = set(compiled)
    run(engine, PROMPTS, PARAMS)
    for lengths in ([1], [2], [17], [300], [9000], [3] * 40, [700] * 20):
        run(engine, [random_ids(n, seed) for seed, n in enumerate(lengths)], greedy(2))
    run(engine, [*random_ids(9000)[:8192], 1, 2], greedy(1))  # a short chunk with a long context
    assert set(compiled) == at_start, "a kernel was compiled in the middle of serving"


def exercise_variants():
    backend, switches = select_backend(EngineConfig()), {"window": 512, "soft_cap": 50.0}
    for spec, dtype in [
        (AttentionSpec(8, 4, 256, 0.1, **switches), torch.bfloat16),
        (AttentionSpec(8, 4, 256, 0.1), torch.float32),
        (AttentionSpec(8, 8, 96, 0.1, alibi_slopes=(0.5,) * 8), torch.float16),
        (AttentionSpec(14, 2, 80, 0.1), torch.float32),
        (AttentionSpec(9, 3, 64, 0.1), torch.bfloat16),
        (AttentionSpec(8, 2, 128, 0.1), torch.float8_e4m3fn),
    ]:
        norm = Norm(torch.ones(spec.head_size), 1e-6)
        attention = backend.attention(spec, (norm, norm))
        cache = backend.empty((9, *backend.block_shape(spec, 16)), dtype)
        batch = build_batch(shuffled_chunks([(600, 99)], 16)[0], 16, META)
        qkv = cache.new_empty(99, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
        qkv = qkv.bfloat16() if dtype.itemsize == 1 else qkv
        pairs = 0 if spec.alibi_slopes else spec.head_size * 3 // 8
        cos_sin = backend.rotary(torch.ones(pairs), 1.0)(batch.positions)
        attention.attend(
            attention.rotate_and_store(qkv, cos_sin, cache, batch.slot_mapping[0]),
            cache,
            batch.context(0),
        )
    spec = AttentionSpec(8, 2, 128, 0.1)
    cache = backend.empty((9, *backend.block_shape(spec, 16)), torch.bfloat16)
    queries = cache.new_empty(99, 8, 128)
    backend.attention(replace(spec, window=64, sinks=4), None).attend(
        queries, cache, batch.context(0)
    )
    for rows, heads, tile, page in [(1, 2, 1, 16), (64, 8, 64, 1)]:
        mask = queries.new_empty((1, heads, 700), dtype=torch.bool)
        selected = SelectedPages(mask, 600, tile, page)
        pages_for(backend, spec).attend(queries[:rows], cache, batch.tables[0, 0], selected)
    x = backend.empty((3, 768), torch.float16)
    layer_norm = Norm(torch.ones(768), 1e-5, torch.ones(768))
    backend.norm(layer_norm)(x, x)
    int8 = backend.linear(Affine(round_to_int8(x.new_empty((4096, 768)), META)))
    int8(x), int8(x.new_empty((99, 768)))
    for name in ("Q4_K", "Q6_K", "IQ4_NL", "fp8"):
        quantized = backend.linear(Affine(forms.matrix(name, 32, 768)))
        quantized(x), quantized(x.new_empty((99, 768)))
    backend.linear(Affine(torch.ones(8, 768).half()), activation="gelu_tanh")(x)
    gate = Affine(torch.ones(64, 768).half())
    gated = backend.linear(gate, gate=gate, activation="silu")
    replace(gated, addend=lambda x: x.new_empty((len(x), 128)))(x)  # as with an adapter


def exercise_formats():
    backend = select_backend(EngineConfig())
    dtype = torch.bfloat16 if backend.gpu.capability >= (8, 0) else torch.float16
    x = backend.empty((2048, 2048), dtype)
    int4 = QuantizeInt4(META).transform(Affine(x), SimpleNamespace(role="up")).matrix
    for matrix in (int4, round_to_int8(x, META), *(forms.matrix(n, 32, 2048) for n in GGUF_TYPES)):
        backend.linear(Affine(matrix))(x[:1])
    backend.linear(Affine(int4))(x)
    pairs = backend.empty((8, 2048), torch.int32)
    for tokens in (1, 2048):
        groups = grouped.Groups(pairs[:, :tokens], pairs[:, 0], 2)
        for product, stack in [(grouped.product, x), (quantized_gpu.grouped_product, int4)]:
            product(backend.gpu, x[:tokens], Affine(stack), groups, None, form_of(None))


def exercise_families(folder):
    """Experts in each form of weights, sinks, the widest heads and the recurrence."""
    usual = SHAPES["qwen3-0.6b"] | {
        "num_hidden_layers": 2,
        "vocab_size": 512,
        "intermediate_size": 512,
    }
    sparse = {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 64,
    }
    for settings, quantization in [
        *((sparse, quantization) for quantization in (None, "int8", "int4")),
        ({"model_type": "qwen3_5_text", "full_attention_interval": 2}, None),
        ({"model_type": "gemma4_text", "head_dim": 256}, None),
    ]:
        (folder / "config.json").write_text(json.dumps(usual | settings))
        Engine(folder, load_format="dummy", quantization=quantization, enforce_eager=True)


def dump(cubin, option):
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def innermost_loops(code):
    """The instructions of each loop that has no other long loop in it, as their names."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\S+)(.*?);", code)
    spans = []
    for address, name, operands in lines:
        target = re.search(r"0x([0-9a-f]+)", operands) if name.startswith("BRA") else None
        if target and int(address, 16) - int(target[1], 16) > SHORTEST_LOOP * INSTRUCTION_BYTES:
            spans.append(range(int(target[1], 16), int(address, 16) + 1))
    spans = spans or [range(2**32)]  # the compiler has unrolled a short loop
    inner = [a for a in spans if not any(a != b and b[0] in a and b[-1] in a for b in spans)]
    return [[name for address, name, _ in lines if int(address, 16) in span] for span in inner]


def describe_loop(names):
    def count(pattern):
        return sum(bool(re.match(pattern, name)) for name in names)

    return {
        "instructions": len(names),
        "tensor_core_ops": count(r"HG?MMA"),
        "wide_loads": count(r"LDG(STS)?\S*\.128"),
        "narrow_loads": count(r"LDG(STS)?\S*\.[US](8|16)"),
    }


def describe(kernel, constants, folder, disassemble):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = dump(cubin, "-res-usage")
    description = {
        "name": kernel.name,
        "triton": triton.__version__,
        "constants": constants,
        "multiplies": "tt.dot" in kernel.asm["ttir"],
        "warps": kernel.metadata.num_warps,
        "buffers": max(map(int, re.findall(RING_BUFFER, kernel.asm["ttgir"])), default=0),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }
    if disassemble:
        description["loops"] = list(map(describe_loop, innermost_loops(dump(cubin, "-sass"))))
    return description


def main(capability, *shapes):
    target, compiled, compile_and_run = GPUTarget("cuda", int(capability), 32), {}, JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )

    def compile_only(function, *args, grid, warmup, **options):
        kernel = compile_and_run(function, *args, grid=grid, warmup=True, **options)
        named = zip(function.arg_names, args, strict=False)
        constants = {name: value for name, value in named if name.isupper()}
        compiled[kernel.hash] = kernel, constants

    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            with FakeGpu(divmod(target.arch, 10)).installed(JITFunction, compile_only):
                if shape == "variants":
                    exercise_variants()
                elif shape == "formats":
                    exercise_formats()
                elif shape == "families":
                    exercise_families(Path(folder))
                elif shape == "invariant":
                    exercise_engine("qwen3-0.6b", Path(folder), compiled, batch_invariant=True)
                else:
                    exercise_engine(shape, Path(folder), compiled)
        for kernel, constants in compiled.values():
            # Disassembling is slow, and only the products of real shapes are judged by their code.
            disassemble = kernel.name in PRODUCTS and set(shapes) <= {*SHAPES, "formats"}
            print(json.dumps(describe(kernel, constants, Path(folder), disassemble)))


if __name__ == "__main__":
    main(*sys.argv[1:])
