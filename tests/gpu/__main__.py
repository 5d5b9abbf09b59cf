"""Run the GPU's tests and benchmarks, and write a report to paste into a bug report.

It takes under ten minutes, uses random weights, and needs no network.
"""

import argparse
import ast
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS = 540  # for all commands. The rest of the ten minutes is for starting and stopping
GRACE_SECONDS = 3  # for an interrupted command to print what it has found
TAIL_LINES, LINE_LENGTH = 40, 200
PACKAGES = ["nanoserve", "torch", "triton", "flash-attn", "flash-attn-3", "flashinfer-python"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "FLASHINFER_NO_DOWNLOAD": "1"}


class Command(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    seconds: float  # it also gets the time that earlier commands have left over


class Result(NamedTuple):
    status: str
    seconds: float
    output: str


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


def commands(flashinfer):
    """The tests come last, so that they get all the time that the benchmarks do not need."""

    def bench(shape, workload, seconds, **options):
        arguments = ["bench.py", workload, "--shape", shape, "--repeats", "1"]
        arguments += ["--options", json.dumps(options)] if options else []
        named = [f"{name}={value!r}" for name, value in options.items()]
        return Command(", ".join([f"{workload} on {shape}", *named]), arguments, seconds)

    chosen = [
        bench("qwen3-0.6b", "full", 80),
        bench("qwen3-0.6b", "full", 70, batch_invariant=True),
        bench("llama-3.1-8b", "latency", 70),
    ]
    if flashinfer:
        chosen.append(bench("qwen3-0.6b", "full", 80, backend="flashinfer"))
    # An engine takes most of the GPU, so tests run one at a time. Outside tests/gpu, those that
    # use the GPU have their back end in their name.
    pytest = ["-m", "pytest", "-n0", "--tb=short", "-k", "gpu or triton or flash"]
    files = sorted(files_for_gpu(), key=lambda name: ("combinations" in name, "/gpu/" not in name))
    left = TOTAL_SECONDS - sum(command.seconds for command in chosen)
    return [*chosen, Command("tests", pytest + files, left)]


def output_of(*command):
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    return done.stdout.strip() if done.returncode == 0 else "unknown"


def describe_machine():
    facts = {"GPU": "none"}
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        size = f"{gpu.total_memory / 1e9:.0f} GB"
        facts["GPU"] = f"{gpu.name}, {size}, compute capability {gpu.major}.{gpu.minor}"
    drivers = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    facts |= {"Driver": drivers.partition("\n")[0], "PyTorch's CUDA": torch.version.cuda or "none"}
    facts |= {"System": platform.platform(), "Python": platform.python_version()}
    facts["Commit"] = output_of("git", "describe", "--always", "--dirty", "--exclude=*")
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def stop(child):
    """With its workers, which would otherwise keep the GPU's memory from the next command."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGINT)
        child.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def run(command, seconds):
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, *command.arguments],
            cwd=ROOT,
            env=os.environ | OFFLINE | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            code = child.wait(seconds)
            status = f"failed with exit code {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            stop(child)
        log.seek(0)
        return Result(status, time.monotonic() - start, log.read())


def markdown(facts, chosen, results):
    lines = ["# nanoserve's GPU report", "", *(f"- {name}: {x}" for name, x in facts.items())]
    lines += ["", "| Command | Status | Seconds |", "|---|---|---|"]
    done = list(zip(chosen, results, strict=False))
    lines += [f"| {c.title} | {result.status} | {result.seconds:.0f} |" for c, result in done]
    lines += [f"| {c.title} | not run | |" for c in chosen[len(results) :]]
    for command, result in done:
        tail = [line[:LINE_LENGTH] for line in result.output.splitlines()[-TAIL_LINES:]]
        shown = "\n".join([f"$ python {shlex.join(command.arguments)}", *tail])
        lines += ["", f"## {command.title}", "", textwrap.indent(shown, "    ")]
    return "\n".join(lines) + "\n"


def write_report(chosen, path):
    """Whether all passed. The file is rewritten after each command, in case this one is killed."""
    facts, results = describe_machine(), []
    path.write_text(markdown(facts, chosen, results), "utf-8")
    deadline = time.monotonic()
    for command in chosen:
        print(f"{command.title}: ", end="", flush=True)
        deadline += command.seconds
        results.append(run(command, deadline - time.monotonic()))
        print(results[-1].status)
        path.write_text(markdown(facts, chosen, results), "utf-8")
        if results[-1].status == "interrupted":
            break
    return all(result.status == "passed" for result in results)


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default="gpu-report.md", help="its file")
    path = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device. Without one, `pytest` checks the GPU path another way.")
    passed = write_report(commands(importlib.util.find_spec("flashinfer")), path)
    print(f"\n{path.read_text('utf-8')}\nThis report is in {path}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
