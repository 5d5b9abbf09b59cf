"""Every processor with fused multiply-add gives the bits that `recorded_bits.py` has recorded."""

import json
import os
import subprocess
import sys

import pytest

from nanoserve.backends.cpu import simd
from tests.backends import recorded_bits

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not (simd.ARM or "+avx2" in simd.FEATURES), reason="it has no FMA"),
]


@pytest.mark.parametrize("case", recorded_bits.CASES)
def test_this_processor_gives_the_recorded_bits(case):
    assert recorded_bits.digest(case) == json.loads(recorded_bits.RECORD.read_text())[case]


@pytest.mark.processes
@pytest.mark.skipif("+avx512f" not in simd.FEATURES, reason="the test above has checked AVX2")
def test_so_does_avx2_on_a_processor_that_has_more():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", recorded_bits.__name__, "llama", "Q4_K and Q6_K"]
    done = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
