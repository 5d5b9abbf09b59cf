"""pyproject.toml declares every package that the code imports, in an extra that installs it."""

import ast
import re
import sys
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
OWN = {"nanoserve", "tests", "benchmarks", "bench", "examples", "course"}
# The extras that each part may use, beside the required packages. The longest match counts.
EXTRAS = {
    "nanoserve": [],
    "nanoserve/backends/gpu/flash.py": ["flash"],
    "nanoserve/ray_data": ["ray"],
    "nanoserve/server": ["server"],
    "examples": ["charts", "ray"],
    "examples/reinforce.py": ["dev"],  # for transformers, which its trainer uses
    "benchmarks/training.py": ["dev"],
    "bench.py": [],
    "course": [],
    "benchmarks": ["charts"],
    "tests": ["dev", "ray"],
}
# What one file imports though we cannot or should not install it.
INSTALLED_APART = {
    "nanoserve/backends/gpu/flash.py": {"flash_attn_interface"},  # flash-attn 3, built from source
    "nanoserve/backends/gpu/flashinfer.py": {"flashinfer"},  # its package is flashinfer-python
    # The peers run in an environment of their own.
    "benchmarks/embedding.py": {"onnxruntime", "openvino", "sentence_transformers", "transformers"},
    "tests/server/lm_eval_check.py": {"lm_eval"},  # it runs in an environment of its own
    "tests/policies/kvpress_check.py": {"kvpress"},  # so does this
    "tests/structured/agent_clients.py": {"agents", "pydantic_ai"},  # and this
    "tests/quantized/real_gguf.py": {"sentencepiece"},  # for llama.cpp's converter
    "tests/quantized/real_safetensors.py": {"auto_round", "gptqmodel", "llmcompressor"},
}


def imported(source):
    """The top-level packages that it imports anywhere, also by `import_module("name")`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom(level=0):
                names.append(node.module)
            case ast.Call(args=[ast.Constant(str(name))]):
                if ast.unparse(node.func).endswith("import_module"):
                    names.append(name)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - OWN - {"tomllib"}


def declared(extras):
    """The import names of what `pip install "nanoserve[extras]"` asks for by name."""
    optional = PROJECT["optional-dependencies"]
    names = set()
    for requirement in PROJECT["dependencies"] + [r for extra in extras for r in optional[extra]]:
        name, inner = re.match(r"([\w.-]+)(?:\[(.*?)\])?", requirement).groups()
        is_ours = name == "nanoserve"
        names |= declared(inner.split(",")) if is_ours else {name.lower().replace("-", "_")}
    return names


def undeclared(path, source):
    part = max((part for part in EXTRAS if Path(path).is_relative_to(part)), key=len)
    return imported(source) - declared(EXTRAS[part]) - INSTALLED_APART.get(path, set())


@pytest.mark.parametrize("part", [part for part in EXTRAS if "/" not in part])
def test_every_imported_package_is_declared(part):
    files = [ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py")
    sources = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in files}
    missing = {path: undeclared(path, source) for path, source in sources.items()}
    assert missing and {path: names for path, names in missing.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("import os, torch.nn, nanoserve", set()),
        ("def later():\n    from sympy.abc import x", {"sympy"}),  # torch happens to install it
        ("importlib.import_module('yaml.parser')", {"yaml"}),
        ("import starlette", {"starlette"}),  # it is declared, but only for the server
    ],
)
def test_an_undeclared_import_in_the_core_would_be_found(source, missing):
    assert undeclared("nanoserve/engine.py", source) == missing
