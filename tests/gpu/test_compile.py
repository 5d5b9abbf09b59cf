"""What only Triton's compiler can tell: that the kernels are legal, and fit each card."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bench
from bench import SHAPES
from tests.gpu.device import stands_in_for_gpu

pytestmark = stands_in_for_gpu
pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most for one program


@pytest.fixture(scope="module")
def kernels():
    def compile_for(capability):
        shapes = [*SHAPES, *["variants", "families"] * (capability == 89)]  # 89 has the least room
        command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability), *shapes]
        env = os.environ | {"TRITON_INTERPRET": "0"}
        lines = subprocess.check_output(
            command, env=env, cwd=Path(bench.__file__).parent, text=True
        )
        return [json.loads(line) for line in lines.splitlines()]

    with ThreadPoolExecutor(len(SHARED_MEMORY)) as threads:
        return dict(zip(SHARED_MEMORY, threads.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_within_shared_memory(kernels, capability):
    names = {"_attend", "_merge", "_norm", "_activate", "_rotate_and_store", "_sample"}
    names |= {"_product", "_widen", "_quantized_product", "_recur"} if capability == 89 else set()
    assert {kernel["name"] for kernel in kernels[capability]} == names
    assert max(kernel["shared"] for kernel in kernels[capability]) <= SHARED_MEMORY[capability]


def test_on_an_h100_attention_uses_tensor_cores_and_wide_loads_and_spills_nothing(kernels):
    attention = [kernel for kernel in kernels[90] if kernel["name"] == "_attend"]
    assert len(attention) == 8  # two shapes, two tile heights, split or not
    for kernel in attention:
        assert kernel["tensor_core_ops"] and kernel["wide_loads"], kernel
        assert not kernel["spilled"] and not kernel["narrow_loads"], kernel
