"""What the GPU report runs. Each stage stands alone, and the most telling comes first."""

import ast
import json
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
STAGE_SECONDS = 450  # for all of a stage's commands. It then ends within eight minutes
LLAMA_GB = 22  # its 16-bit weights, a pool, and a step's activations
LLAMA_INT4_GB = 11
GB_PER_TEST_PROCESS = 7
MOST_TEST_PROCESSES = 8
DRY_RUN_TESTS = (
    "test_norm_gate_and_residual or (test_a_product_and_an_embedding and triton and Q4_K)"
)


class Machine(NamedTuple):
    gigabytes: float  # of the card
    cores: int
    flashinfer: bool
    dry_run: bool = False


class Command(NamedTuple):
    title: str
    processes: list[list[str]]  # the arguments of each Python that runs at once
    seconds: float  # it also gets the time that earlier commands of its stage have left over
    left_out: str = ""  # why it cannot run on this machine


def bench(machine, names, seconds, shape="qwen3-0.6b", needs_gb=0, **options):
    arguments = ["bench.py", *names.split(), "--shape", shape, "--repeats", "1"]
    arguments += ["--options", json.dumps(options)] if options else []
    arguments += ["--dry-run"] if machine.dry_run else []
    title = ", ".join([f"{names} on {shape}", *(f"{k}={v!r}" for k, v in options.items())])
    left_out = f"it needs {needs_gb} GB" if machine.gigabytes < needs_gb else ""
    if options.get("backend") == "flashinfer" and not machine.flashinfer:
        left_out = "flashinfer is missing"
    return Command(title, [arguments], seconds, left_out)


def accuracy(machine):
    arguments = ["-m", "tests.gpu.accuracy", *(["--dry-run"] if machine.dry_run else [])]
    return [Command("accuracy on qwen3-0.6b", [arguments], STAGE_SECONDS)]


def workloads(machine):
    llama = "llama-3.1-8b"
    return [
        bench(machine, "full sampling", 140),
        bench(machine, "latency long", 120, llama, LLAMA_GB),
        bench(machine, "latency", 80, llama, LLAMA_INT4_GB, quantization="int4"),
        bench(machine, "full", 70, batch_invariant=True),
        bench(machine, "full", 40, backend="flashinfer"),
    ]


def kernels(machine):
    return [bench(machine, "kernels", STAGE_SECONDS)._replace(title="kernels beside PyTorch's")]


def profile(machine):
    return [bench(machine, "profile", STAGE_SECONDS)]


def imports_of(path):
    """For each `from a import b`, both "a" and "a.b"."""
    nodes = [n for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ImportFrom)]
    return {n.module for n in nodes} | {f"{n.module}.{x.name}" for n in nodes for x in n.names}


def files_for_gpu():
    """The test files that import `triton_device`, or anything from a file that does."""
    paths = [path.relative_to(ROOT) for path in ROOT.glob("tests/**/*.py")]
    imports = {".".join(path.with_suffix("").parts): imports_of(ROOT / path) for path in paths}
    users = {"tests.gpu.device.triton_device"}
    while more := {name for name, imported in imports.items() if imported & users} - users:
        users |= more
    return [name.replace(".", "/") + ".py" for name in sorted(users) if ".test_" in name]


def tests(machine):
    """Outside tests/gpu, the tests that use the GPU have their back end in their name."""
    chosen = DRY_RUN_TESTS if machine.dry_run else "gpu or triton or flash"
    pytest = ["-m", "pytest", "-p", "tests.gpu.bare", "-o", "addopts=", "-p", "no:cacheprovider"]
    pytest += ["-q", "-rsfE", "--tb=short", "--show-capture=no", "-k", chosen]
    files = sorted(files_for_gpu(), key=lambda name: ("combinations" in name, "/gpu/" not in name))
    count = min(machine.cores, int(machine.gigabytes / GB_PER_TEST_PROCESS), MOST_TEST_PROCESSES)
    shares = [f"--share={first}/{max(count, 1)}" for first in range(max(count, 1))]
    return [Command("tests", [[*pytest, share, *files] for share in shares], STAGE_SECONDS)]


STAGES = {stage.__name__: stage for stage in (accuracy, workloads, kernels, profile, tests)}
