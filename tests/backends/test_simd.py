"""The vector operations, on this machine's instructions and on their portable twins."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from nanoserve.backends.cpu import simd


@numba.njit
def convert(source, target):
    for i in range(0, len(source), simd.LANES):
        simd.store(simd.load(source, i), target, i)
    return target


@numba.njit
def exp(source):
    target = np.empty_like(source)
    for i in range(0, len(source), simd.LANES):
        simd.store(simd.exp(simd.load(source, i)), target, i)
    return target


def hard_floats():
    """Every float16, the midpoints between neighbours, and the floats on either side of those."""
    halves = np.arange(0x7C00, dtype=np.int16).view(np.float16).astype(np.float32)
    middles = (halves + np.roll(halves, 1)) / 2
    sizes = np.concatenate([halves, middles, np.nextafter(middles, 0), np.nextafter(middles, 1e9)])
    return np.concatenate([sizes, -sizes, np.float32([1e9, -1e9, np.inf, -np.inf] * 4)])


def test_every_float16_widens_exactly():
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    np.testing.assert_array_equal(convert(bits, np.empty(2**16, np.float32)), bits.view(np.float16))


def test_float16_rounds_to_nearest_even_and_overflows_to_nan():
    x = hard_floats()
    fits = np.abs(x) <= 65504
    halves = convert(x, np.empty(len(x), np.int16))
    np.testing.assert_array_equal(halves[fits], x[fits].astype(np.float16).view(np.int16))
    assert np.isnan(halves[~fits].view(np.float16)).sum() == 16


def test_bfloat16_rounds_as_torch_does():
    x = hard_floats()
    expected = torch.from_numpy(x).bfloat16().view(torch.uint16).numpy()
    np.testing.assert_array_equal(convert(x, np.empty(len(x), np.uint16)), expected)


def test_fp8_saturates_rounds_and_widens_as_torch_does():
    x = hard_floats()
    expected = torch.from_numpy(x).clamp(-448, 448).to(torch.float8_e4m3fn)
    codes = convert(x, np.empty(len(x), np.uint8))
    np.testing.assert_array_equal(codes, expected.view(torch.uint8).numpy())
    np.testing.assert_array_equal(convert(codes, np.empty_like(x)), expected.float().numpy())


def test_exp_is_accurate_and_exactly_zero_where_masked():
    x = np.linspace(-80, 88, 16_000, dtype=np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(np.float64)), rtol=5e-7)
    assert exp(np.float32([-np.inf, -1e30, -81, 0] * 4)).tolist() == [0, 0, 0, 1] * 4


@pytest.mark.processes
def test_all_of_this_holds_on_a_baseline_processor():
    command = [sys.executable, "-m", "pytest", __file__, "-n0", "-k", "not baseline"]
    done = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True
    )
    assert "5 passed" in done.stdout, done.stdout
