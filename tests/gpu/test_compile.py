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

SHARED_MEMORY = {
    75: 64 * 1024,
    80: 163 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
}  # the most for one program


DEFAULT = {"_attend", "_dense", "_activate", "_norm", "_rotate_and_store", "_sample"}
# A folder with the oldest Triton that pyproject.toml allows. .ci/run installs one.
OLDEST = os.environ.get("OLDEST_TRITON")


def compiled(capability, *shapes, triton=None):
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability), *shapes]
    env = os.environ | {"TRITON_INTERPRET": "0"} | ({"PYTHONPATH": triton} if triton else {})
    lines = subprocess.check_output(command, env=env, cwd=Path(bench.__file__).parent, text=True)
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    return kernels


FORMATS = {"_grouped_product", "_quantized_product"}
LONGEST_PREFILL_TURN = 600  # instructions, on sm_90
MOST_PER_QUANTIZED_WEIGHT = 14  # instructions in a decode


# Each takes half a minute, so the oldest Triton compiles for one card alone.
COMPILED_FOR = [*((capability, "installed") for capability in SHARED_MEMORY), (90, "oldest")]


@pytest.fixture(scope="module", params=COMPILED_FOR, ids=str)
def card(request):
    """A capability, and all that is compiled for it at real shapes."""
    capability, version = request.param
    if version == "oldest" and not OLDEST:
        pytest.skip("OLDEST_TRITON names no folder")
    kernels = compiled(
        capability, *SHAPES, "formats", triton=OLDEST if version == "oldest" else None
    )
    assert version != "oldest" or kernels[0]["triton"].startswith("3.6.")
    return capability, kernels


def named(kernels, name):
    return [kernel for kernel in kernels if kernel["name"] == name]


def product_loops(kernel):
    return [loop for loop in kernel["loops"] if loop["tensor_core_ops"]]


def test_no_kernel_spills_and_no_loop_of_a_product_has_a_narrow_load(card):
    _, kernels = card
    for kernel in kernels:
        assert not kernel["spilled"], kernel
        assert kernel.get("loops") or kernel["name"] not in {"_attend", "_dense", *FORMATS}, kernel
        assert not any(loop["narrow_loads"] for loop in kernel.get("loops", ())), kernel


def test_products_fetch_ahead_for_tensor_cores_or_are_left_to_cublas(card):
    capability, kernels = card
    names = {kernel["name"] for kernel in kernels}
    if capability == 75:  # for which Triton makes no tensor-core instruction
        assert names == (DEFAULT | FORMATS) - {"_dense"}
        return
    assert names == DEFAULT | FORMATS
    assert len(named(kernels, "_attend")) == 4  # two shapes, two tiles
    assert {kernel["constants"]["ROWS"] for kernel in named(kernels, "_dense")} == {16}
    for name in FORMATS:  # the experts' prefill has a tile of its own
        assert max(kernel["constants"]["ROWS"] for kernel in named(kernels, name)) >= 64
    for kernel in kernels:
        if "loops" in kernel and kernel["multiplies"]:
            assert product_loops(kernel) and kernel["buffers"] >= 2, kernel
            assert all(loop["wide_loads"] for loop in product_loops(kernel)), kernel


def test_attention_keeps_eight_warps_on_a_core_and_its_prefill_turns_are_short(card):
    capability, kernels = card
    for kernel in named(kernels, "_attend"):
        programs = SHARED_MEMORY[capability] // kernel["shared"]
        assert programs * kernel["warps"] >= 8, kernel
        if capability == 90 and kernel["constants"]["ROWS"] > 16:
            unmasked, masked = (loop["instructions"] for loop in product_loops(kernel))
            assert unmasked < masked <= LONGEST_PREFILL_TURN, kernel


def test_a_quantized_decode_spends_few_instructions_on_a_weight(card):
    """Without tensor cores, each weight also takes a multiplication for each row of the tile."""
    capability, kernels = card
    decodes = [k for k in named(kernels, "_quantized_product") if k["constants"]["ROWS"] == 16]
    assert len(decodes) >= 5
    for kernel in decodes:
        tile = kernel["constants"]
        weights = tile["COLUMNS"] * tile["STEP"] / (32 * kernel["warps"])  # of a thread, in a turn
        (loop,) = kernel["loops"]
        most = MOST_PER_QUANTIZED_WEIGHT + (2 * tile["ROWS"] if capability == 75 else 0)
        assert loop["instructions"] / weights <= most, kernel


def test_all_other_kernels_compile_for_the_card_with_least_room():
    kernels = compiled(89, "variants", "families", "invariant")
    others = FORMATS | {"_route", "_combine", "_recur", "_log_softmax"}
    assert {kernel["name"] for kernel in kernels} == DEFAULT | others
    assert max(k["spilled"] for k in kernels if k["name"] == "_attend") <= 256  # float32 included
