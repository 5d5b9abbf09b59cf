"""The other engines that nanoserve can race: how each is installed, and its settings."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from bench import Contestant, quiet_environment

PEER_HOME = Path.home() / ".cache" / "nanoserve" / "peers"


def peer_python(peer: str, packages: list[str], given: str | None) -> str:
    """The interpreter of a peer's own virtual environment, which is created on first use."""
    if given:
        return given
    home = PEER_HOME / peer
    python = str(home / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not (home / "ready").exists():
        print(f"Installing {peer} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        torch = "torch==" + importlib.import_module("torch").__version__.partition("+")[0]
        # Exporting a text model does not need torchvision, and the build on PyPI fails to import
        # next to a CPU-only torch, so it is removed.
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
    """OpenVINO stores KV in 8 bits by default. 16 bits is often faster for single requests."""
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
        # On this CPU, OpenVINO rounds activations to 16 bits by default. Add a setting that
        # does not, to compare with `compute_dtype="float32"`.
        settings["openvino, float32"] = f16 | {"INFERENCE_PRECISION_HINT": "f32"}
    start = "benchmarks.contestants:start_openvino"
    return [
        Contestant(start, str(exported), label, options, python)
        for label, options in settings.items()
    ]


def peer_contestants(
    ours: Contestant, workload: str, peers: list[str], given_python: str | None
) -> list[Contestant]:
    chosen = []
    if "transformers" in peers:
        installed = sys.executable if importlib.util.find_spec("transformers") else None
        python = peer_python("transformers", ["transformers"], given_python or installed)
        start = "benchmarks.contestants:start_transformers"
        chosen.append(Contestant(start, ours.model, "transformers", ours.options, python))
    if "openvino" in peers:
        settings = openvino_settings(ours.model, given_python)
        chosen += [replace(who, lead=int(workload == "prefix")) for who in settings]
    for peer in peers:
        if peer not in ("transformers", "openvino", "embedders"):
            from benchmarks import llama_cpp

            chosen.append(llama_cpp.contestant(ours, workload, peer))
    return chosen
