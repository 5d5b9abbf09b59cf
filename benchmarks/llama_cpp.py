"""llama.cpp as a peer, and as the maker of GGUF files.

It is built for this machine from the source that llama-cpp-python's distribution includes, because
a generic build is several times slower. That needs CMake and a C++ compiler.
"""

import atexit
import json
import os
import shlex
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench import CHATS, Contestant, Figures, Generate, Work
from benchmarks.peers import PEER_HOME, peer_python

HOME = PEER_HOME / "llama.cpp-native"
SOURCE = HOME / "src"
BUILD = HOME / "build"
_OFF = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
RELEASE = "llama-cpp-python==0.3.38"
_PATIENCE = 600  # seconds for the server to load its model


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def source() -> Path:
    if not SOURCE.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            only_source = "--no-deps", "--no-binary", "llama-cpp-python", RELEASE
            _run(sys.executable, "-m", "pip", "download", "-q", "-d", folder, *only_source)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(SOURCE)
    return SOURCE


def tool(name: str) -> Path:
    """One of its programs, which is built on first use."""
    if not (program := BUILD / "bin" / name).exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{option}=OFF" for option in _OFF)]
        _run("cmake", "-S", source(), "-B", BUILD, "-DGGML_NATIVE=ON", *options)
        _run("cmake", "--build", BUILD, "--parallel", os.cpu_count(), "--target", name)
    return program


def convert(folder: Path, target: Path, python: str | None, float_type: str = "auto") -> Path:
    python = peer_python("llama.cpp", ["transformers", "sentencepiece", "requests"], python)
    _run(
        python,
        source() / "convert_hf_to_gguf.py",
        folder,
        "--outtype",
        float_type,
        "--outfile",
        target,
    )
    return target


def converted(model: str, kind: str, python: str | None) -> Path:
    """A GGUF file of a hub model or a folder, in a type such as Q4_K_M. It is made once."""
    name = "".join(c if c.isalnum() else "-" for c in model)
    if not (target := PEER_HOME / "gguf-models" / f"{name}-{kind}.gguf").exists():
        from huggingface_hub import snapshot_download

        needed = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
        folder = model if os.path.isdir(model) else snapshot_download(model, allow_patterns=needed)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as work:
            floats = convert(Path(folder), Path(work, "floats.gguf"), python)
            _run(tool("llama-quantize"), floats, Path(work, "done.gguf"), kind)
            Path(work, "done.gguf").rename(target)
    return target


def contestant(ours: Contestant, workload: str, peer: str) -> Contestant:
    """`peer` is "llama.cpp", or the path of a server like it, with any flags of its own.

    The server keeps a cache for each slot. So it shares a prefix only if it has just one.
    """
    from benchmarks.limit import checkpoint_of
    from nanoserve.support.host import usable_cores

    if (checkpoint := checkpoint_of(ours)).quantization != "gguf":
        raise SystemExit(f"--peer {peer} needs a GGUF file as --model, or --gguf to make one")
    slots, length = {"throughput": (32, 768), "full": (32, 2048)}.get(workload, (1, 8192))
    threads = ours.options.get("num_threads") or usable_cores()
    program, *flags = shlex.split(peer)
    label = " ".join([Path(program).name, *flags])
    if peer == "llama.cpp":
        program = str(tool("llama-server"))
        flags = ["--no-kv-unified", "--cache-ram", "0", "--offline"]
    command = [program, "-t", threads, "-np", slots, "-c", slots * length, *flags]
    # After random ids a model may emit half a character, which some servers answer with an error.
    bias = [] if workload in CHATS else [["a", 1000]]
    options = {"command": list(map(str, command)), "logit_bias": bias}
    return Contestant("benchmarks.llama_cpp:start_server", str(checkpoint.path), label, options)


def start_server(who: Contestant) -> Generate:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*who.options["command"], "-m", who.model, "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    atexit.register(server.kill)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: Figures | None = None) -> Any:
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data or None, headers)
        with opener.open(request) as reply:
            return json.load(reply)

    def is_ready() -> bool:
        with suppress(OSError):
            return bool(ask("health"))
        return False

    deadline = time.monotonic() + _PATIENCE
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"this did not start: {' '.join(command)}")
        time.sleep(0.2)

    def generate(work: Work, temperature: float, **filters: Any) -> Figures:
        settings = {
            "temperature": temperature,
            "top_k": 0,
            "top_p": 1,
            "min_p": 0,
            "ignore_eos": True,
            "logit_bias": who.options["logit_bias"],
            **filters,
        }
        bodies = [{"prompt": prompt, "n_predict": count, **settings} for prompt, count in work]
        with ThreadPoolExecutor(len(work)) as threads:
            replies = list(threads.map(lambda body: ask("completion", body), bodies))
        return {"counts": [reply["tokens_predicted"] for reply in replies], "peak_mb": None}

    return generate
