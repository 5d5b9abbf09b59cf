"""The CPU kernels on other instruction sets, apart from CI: python -m tests.backends

On an x86-64 machine with AVX2 it tests them as compiled for the baseline and for AVX2. For AVX-512
and Arm's NEON it compiles the code of the largest kernel, and counts its integer multiplies.
Last, it checks the recorded bits with the tiles and layouts of AVX-512.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

TESTS = [
    f"tests/backends/test_{name}.py" for name in ("contract", "integers", "outliers", "layers")
]
TESTS += ["tests/test_int8.py", "tests/quantized/test_products.py"]
RUN = {"generic": "", "haswell": "+avx,+avx2,+fma,+f16c"}
AVX512 = "+avx,+avx2,+f16c,+avx512f,+avx512bw"
COMPILE = {  # a processor; its machine and features; and the integer multiply to look for
    "skylake-avx512": ("x86_64", AVX512, r"vpmaddwd.*zmm"),
    "neoverse-n1": ("aarch64", "+neon", r"smlal2?\s+v\d+\.4s"),
}


def cross_compile(processor):
    """Numba writes the kernel for this host with the other machine's choices; LLVM retargets it."""
    import llvmlite.binding as llvm
    import numba

    machine, features, instruction = COMPILE[processor]
    triple = f"{machine}-linux-gnu"
    with (
        mock.patch("platform.machine", lambda: machine),
        mock.patch.object(numba.config, "CPU_FEATURES", features),
    ):
        from nanoserve.backends.cpu import simd  # noqa: F401 (it reads those once)
    from nanoserve import Engine
    from nanoserve.backends.cpu import layers
    from tests import checkpoints

    with tempfile.TemporaryDirectory() as folder, mock.patch("platform.machine", lambda: machine):
        Engine(checkpoints.save(Path(folder)), backend="cpu", quantization="int8")
    (code,) = layers.forward.inspect_llvm().values()
    # The host's code generator has put an x86 instruction into Numba's own reference counting.
    code = re.sub(
        r"define [^@]*@NRT_decref\(.*?\n}\n", "declare void @NRT_decref(ptr)\n", code, flags=re.S
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple).create_target_machine(processor, features)
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = triple, str(target.target_data)
    count = len(re.findall(instruction, target.emit_assembly(module)))
    print(f"{processor}: compiled, with {count} integer multiplies")
    return int(count < 100)


def main():
    failed = 0
    for name, features in RUN.items():
        env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
        command = ["-m", "pytest", "-n0", *TESTS, "-k", "not triton and not reference"]
        failed |= subprocess.call([sys.executable, *command], env=env)
    for processor in COMPILE:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            failed |= subprocess.call([sys.executable, "-m", "tests.backends", processor], env=env)
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        failed |= subprocess.call([sys.executable, "-m", "tests.backends.as_avx512"], env=env)
    return failed


if __name__ == "__main__":
    sys.exit(cross_compile(sys.argv[1]) if sys.argv[1:] else main())
