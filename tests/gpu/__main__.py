"""Run the GPU's tests and benchmarks, and write a report to paste into a bug report.

It uses random weights, and needs no network. Each stage ends within eight minutes.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from nanoserve.support.host import usable_cores
from tests.gpu.bare import OPTIONAL
from tests.gpu.stages import ROOT, STAGES, Machine

GRACE_SECONDS = 3  # for an interrupted command to print what it has found
TAIL_LINES = 110  # of each process
LINE_LENGTH = 200
PACKAGES = ["nanoserve", "torch", "triton", "flash-attn", "flash-attn-3", "flashinfer-python"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONUNBUFFERED": "1",
}
# Every Python of a dry run starts with this.
AS_A_BARE_MACHINE = f"""
import sys
sys.modules.update(dict.fromkeys({sorted(OPTIONAL)}))
from tests.gpu.device import triton_device
triton_device()
"""


class Result(NamedTuple):
    status: str
    seconds: float
    outputs: list[str]  # of each process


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


def stop(children):
    """With their workers, which would otherwise keep the GPU's memory from the next command."""
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGINT)
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(deadline - time.monotonic())
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def start(arguments, log, environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def run(command, deadline, environment):
    if command.left_out:
        return Result(f"left out, as {command.left_out}", 0, [])
    began = time.monotonic()
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in command.processes]
        children = []
        try:
            for arguments, log in zip(command.processes, logs, strict=True):
                children.append(start(arguments, log, environment))
            codes = [child.wait(deadline - time.monotonic()) for child in children]
            status = f"failed with exit code {max(codes, key=abs)}" if any(codes) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            stop(children)
        for log in logs:
            log.seek(0)
        outputs = [log.read().decode(errors="replace") for log in logs]
    return Result(status, time.monotonic() - began, outputs)


def markdown(facts, chosen, results):
    lines = ["# nanoserve's GPU report", "", *(f"- {name}: {x}" for name, x in facts.items())]
    lines += ["", "| Command | Status | Seconds |", "|---|---|---|"]
    done = list(zip(chosen, results, strict=False))
    lines += [f"| {c.title} | {result.status} | {result.seconds:.0f} |" for c, result in done]
    lines += [f"| {c.title} | not run | |" for c in chosen[len(results) :]]
    for command, result in done:
        lines += ["", f"## {command.title}"] if result.outputs else []
        for arguments, output in zip(command.processes, result.outputs, strict=False):
            tail = [line[:LINE_LENGTH] for line in output.splitlines()[-TAIL_LINES:]]
            shown = "\n".join([f"$ python {shlex.join(arguments)}", *tail])
            lines += ["", textwrap.indent(shown, "    ")]
    return "\n".join(lines) + "\n"


def write_report(stages, path, environment):
    """Whether none failed. The file is rewritten after each command, in case this one is killed."""
    facts = describe_machine()
    chosen = [command for stage in stages for command in stage]
    results = []
    path.write_text(markdown(facts, chosen, results), "utf-8")
    for stage in stages:
        deadline = time.monotonic()
        for command in stage:
            print(f"{command.title}: ", end="", flush=True)
            deadline += command.seconds
            results.append(run(command, deadline, environment))
            print(results[-1].status)
            path.write_text(markdown(facts, chosen, results), "utf-8")
            if results[-1].status == "interrupted":
                return False
    return all(result.status.startswith(("passed", "left out")) for result in results)


@contextmanager
def dry_run_environment():
    """No card, no optional package, and Triton's interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(AS_A_BARE_MACHINE, "utf-8")
        paths = [folder, str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        no_card = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        yield no_card | {"PYTHONPATH": os.pathsep.join(paths)}


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default="gpu-report.md", help="its file")
    parser.add_argument("--stage", action="append", choices=STAGES, help="only this; repeatable")
    parser.add_argument("--dry-run", action="store_true", help="every step, tiny, with no card")
    options = parser.parse_args()
    with ExitStack() as stack:
        environment = {}
        if options.dry_run:
            machine = Machine(gigabytes=80, cores=2, flashinfer=False, dry_run=True)
            environment = stack.enter_context(dry_run_environment())
        elif torch.cuda.is_available():
            gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9
            machine = Machine(
                gigabytes, usable_cores(), bool(importlib.util.find_spec("flashinfer"))
            )
        else:
            sys.exit("This needs a CUDA device. Without one, try --dry-run.")
        stages = [STAGES[name](machine) for name in options.stage or STAGES]
        passed = write_report(stages, options.report, environment)
    print(f"\n{options.report.read_text('utf-8')}\nThis report is in {options.report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
