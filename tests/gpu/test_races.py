"""The interpreter's checks find planted faults, which would give right answers if run in order."""

import pytest
import torch

from tests.gpu.device import stands_in_for_gpu, triton_device
from tests.gpu.races import UnsafeKernel

pytestmark = stands_in_for_gpu
triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture(autouse=True)
def interpreter():
    triton_device()


@triton.jit
def last_one_adds_up(parts, arrivals, out, SEMANTICS: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.program_id(0))
    if tl.atomic_add(arrivals, 1, sem=SEMANTICS) == 7:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8)), 0))


@triton.jit
def copy(source, target, SOURCE_SHIFT: tl.constexpr, TARGET_SHIFT: tl.constexpr):
    i = tl.program_id(0)
    tl.store(target + i + TARGET_SHIFT, tl.load(source + i + SOURCE_SHIFT))


@triton.jit
def note_turns(counter, turns):
    tl.store(turns + tl.program_id(0), tl.atomic_add(counter, 1))


@triton.jit
def all_write_one_place(out):
    tl.store(out, 1)


def zeros(*sizes):
    return [torch.zeros(size, dtype=torch.int32) for size in sizes]


def test_programs_run_in_a_shuffled_order():
    counter, turns = zeros(1, 20)
    note_turns[(20,)](counter, turns)
    assert turns.tolist() != sorted(turns.tolist()) == list(range(20))


def test_a_merge_is_a_race_unless_its_counter_orders_the_parts():
    parts, arrivals, out = zeros(8, 1, 1)
    last_one_adds_up[(8,)](parts, arrivals, out, "acq_rel")
    assert out == 28
    for semantics in ("relaxed", "acquire", "release"):
        with pytest.raises(UnsafeKernel, match="race"):
            last_one_adds_up[(8,)](*zeros(8, 1, 1), semantics)


def test_reading_what_a_neighbour_overwrites_is_a_race():
    (row,) = zeros(9)
    copy[(8,)](row, row, 0, 0)
    with pytest.raises(UnsafeKernel, match="race"):
        copy[(8,)](row, row, 1, 0)


def test_two_writes_to_one_place_are_a_race():
    with pytest.raises(UnsafeKernel, match="race"):
        all_write_one_place[(2,)](*zeros(1))


@pytest.mark.parametrize(("shifts", "kind"), [((1, 0), "read"), ((0, -1), "write")])
def test_an_access_just_outside_a_tensor_is_stray(shifts, kind):
    source, target = zeros(10, 10)
    with pytest.raises(UnsafeKernel, match=f"stray {kind}"):
        copy[(8,)](source[1:9], target[1:9], *shifts)
