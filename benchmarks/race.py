"""Who races whom, and how they take turns."""

import argparse
import importlib.util
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench import CHATS, Figures, make_work
from benchmarks.contestants import Contestant, on_gpu, quiet_environment, worker

PEER_HOME = Path.home() / ".cache" / "nanoserve" / "peers"


def peer_python(peer: str, packages: list[str], given: str | None) -> str:
    """The interpreter of a peer's own environment, which is made on first use."""
    if given:
        return given
    home = PEER_HOME / peer
    python = str(home / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not (home / "ready").exists():
        print(f"Installing {peer} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        torch = "torch==" + importlib.import_module("torch").__version__.partition("+")[0]
        # Exporting text needs no torchvision, and PyPI's fails to import beside a CPU's torch.
        steps = (
            ["install", torch],
            ["install", torch, *packages],
            ["uninstall", "-y", "torchvision"],
        )
        for step in steps:
            subprocess.run([python, "-m", "pip", "-q", *step], check=True, stdout=sys.stderr)
        (home / "ready").touch()
    return python


def openvino_settings(model: str, given_python: str | None) -> list[Contestant]:
    """Its default keeps KV in 8 bits; single requests are often faster with 16."""
    python = peer_python("openvino", ["openvino-genai", "optimum-intel", "nncf"], given_python)
    exported = PEER_HOME / "openvino-models" / "".join(c if c.isalnum() else "-" for c in model)
    if not (exported / "openvino_model.xml").exists():
        export = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", model]
        export += ["--task", "text-generation-with-past", "--weight-format", "fp16", str(exported)]
        subprocess.run(export, check=True, stdout=sys.stderr, env=quiet_environment())
    f16 = {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    settings = {"openvino": {}, "openvino, f16 KV": f16}
    query = "import openvino as o; print(o.Core().get_property('CPU', 'INFERENCE_PRECISION_HINT'))"
    if "float32" not in subprocess.check_output(
        [python, "-c", query], text=True, env=quiet_environment()
    ):
        # Here it rounds activations to 16 bits by default. nanoserve's are always float32.
        settings["openvino, float32"] = f16 | {"INFERENCE_PRECISION_HINT": "f32"}
    return [Contestant("openvino", str(exported), *setting, python) for setting in settings.items()]


def contestants(ours: Contestant, name: str, args: argparse.Namespace) -> list[Contestant]:
    if name in CHATS:
        ours = replace(ours, options={**ours.options, "max_num_seqs": 1})
    field = [ours]
    if args.int8:
        int8 = {**ours.options, "quantization": "int8"}
        field.append(replace(ours, label="nanoserve, int8", options=int8))
    if args.speculate:  # it comes first, so that speed-ups are those of speculation
        guessing = {**ours.options, "speculative_model": args.speculate}
        field.insert(0, replace(ours, label="nanoserve, speculating", options=guessing))
    elif name == "prefix" and not args.peer:
        uncached = {**ours.options, "enable_prefix_caching": False}
        field.append(replace(ours, label="nanoserve, cache off", options=uncached))
    if "transformers" in args.peer:
        at_hand = sys.executable if importlib.util.find_spec("transformers") else None
        python = peer_python("transformers", ["transformers"], args.peer_python or at_hand)
        field.append(Contestant("transformers", ours.model, "transformers", ours.options, python))
    if "openvino" in args.peer:
        settings = openvino_settings(ours.model, args.peer_python)
        field += [replace(who, lead=int(name == "prefix")) for who in settings]
    return field


def take_turns(field: list[Contestant], name: str, repeats: int) -> list[list[Figures]]:
    """Each contestant's runs."""
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(who)) for who in field]
        for take_turn in workers:
            take_turn("warm-up", make_work("warm-up"))
        works = [make_work(name, turn, field[0].model) for turn in range(repeats)]
        turns = [[take_turn(name, work) for take_turn in workers] for work in works]
    return [list(runs) for runs in zip(*turns, strict=True)]


def race(field: list[Contestant], name: str, repeats: int) -> list[Figures]:
    heats = [[who] for who in field] if on_gpu(field[0]) else [field]
    by_contestant = [runs for heat in heats for runs in take_turns(heat, name, repeats)]
    medians = [sorted(runs, key=lambda run: run["seconds"])[repeats // 2] for runs in by_contestant]
    return [
        {
            "workload": name,
            "engine": who.label,
            **run,
            "our_speedup": run["seconds"] / medians[0]["seconds"],
        }
        for who, run in zip(field, medians, strict=True)
    ]
