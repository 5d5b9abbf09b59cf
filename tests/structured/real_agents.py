"""Runs a two-tool loop with typed output on real models, through real agent frameworks.

    python -m tests.structured.real_agents [MODEL ...]

The frameworks get an environment of their own, in which `agent_clients.py` runs against a server
on loopback. It fails unless every agent returns the values that only its tools know.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HOME = Path.home() / ".cache" / "nanoserve" / "agents"
PACKAGES = ["pydantic-ai-slim[openai]==2.84.0", "openai-agents==0.30.0"]
# For each model: the server's flags, and the thinking budgets. "off" turns thinking off.
MODELS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": ([], ["off"]),
    "HuggingFaceTB/SmolLM3-3B": (["--quantization", "int8"], ["48", "off"]),
}


def clients_python():
    python = str(HOME / ("Scripts" if os.name == "nt" else "bin") / "python")
    ready = HOME / "ready"
    if not ready.exists() or ready.read_text() != " ".join(PACKAGES):
        print(f"Installing the clients into {HOME}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
        subprocess.run([python, "-m", "pip", "-q", "install", *PACKAGES], check=True)
        ready.write_text(" ".join(PACKAGES))
    return python


@contextmanager
def serving(model, flags):
    """Yields the port, once the server listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "nanoserve", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--max-model-len", "2048", "--kv-cache-memory-bytes", "1G"]
    with subprocess.Popen([*command, *flags]) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit(f"The server for {model} did not start.")
                time.sleep(1)
            yield port
        finally:
            server.terminate()


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    chosen = parser.parse_args().models or list(MODELS)
    if unknown := set(chosen) - set(MODELS):
        parser.error(f"{min(unknown)} is not among {', '.join(MODELS)}")
    clients = [clients_python(), "-I", Path(__file__).with_name("agent_clients.py")]
    failed = []
    for model in chosen:
        flags, budgets = MODELS[model]
        with serving(model, flags) as port:
            if subprocess.run([*clients, str(port), model, *budgets], check=False).returncode:
                failed.append(model)
    if failed:
        sys.exit(f"Agents failed on {' and '.join(failed)}.")
    print("Every agent returned its tools' values.")


if __name__ == "__main__":
    main()
