"""What only Triton's compiler can tell: that the kernels are legal, and fit each card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import bench
from bench import SHAPES
from tests.gpu.device import stands_in_for_gpu

pytestmark = stands_in_for_gpu
pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most for one program


DEFAULT = {"_attend", "_dense", "_norm", "_rotate_and_store", "_sample"}
# A folder with the oldest Triton that pyproject.toml allows. .ci/run installs one.
OLDEST = os.environ.get("OLDEST_TRITON")


def compiled(capability, *shapes, triton=None):
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability), *shapes]
    env = os.environ | {"TRITON_INTERPRET": "0"} | ({"PYTHONPATH": triton} if triton else {})
    lines = subprocess.check_output(command, env=env, cwd=Path(bench.__file__).parent, text=True)
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    return kernels


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_default_kernels_spill_nothing_and_fetch_ahead_for_tensor_cores(capability, oldest):
    if oldest and not OLDEST:
        pytest.skip("OLDEST_TRITON names no folder")
    kernels = compiled(capability, *SHAPES, triton=OLDEST if oldest else None)
    assert {kernel["name"] for kernel in kernels} == DEFAULT
    assert sum(kernel["name"] == "_attend" for kernel in kernels) == 4  # two shapes, two tiles
    for kernel in kernels:
        assert not kernel["spilled"], kernel
        assert kernel["triton"].startswith("3.6.") or not oldest
        if kernel["name"] in ("_attend", "_dense"):
            assert kernel["tensor_core_ops"] and kernel["buffers"] >= 2, kernel
            assert kernel["wide_loads"] and not kernel["narrow_loads"], kernel


def test_all_other_kernels_compile_for_the_card_with_least_room():
    kernels = compiled(89, "variants", "families", "invariant")
    others = {"_activate", "_grouped_product", "_quantized_product", "_recur", "_log_softmax"}
    assert {kernel["name"] for kernel in kernels} == DEFAULT | others
    assert max(k["spilled"] for k in kernels if k["name"] == "_attend") <= 256  # float32 included
