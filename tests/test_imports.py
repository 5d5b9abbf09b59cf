"""Imports point one way: front ends, the engine, features, control or compute, the vocabulary."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nanoserve

PACKAGE = Path(nanoserve.__file__).parent
VOCABULARY = "checks config guard host layout log model_files outputs request sampling_params step"
TIERS = {  # what belongs to each, and the tiers that it may import
    "vocabulary": (VOCABULARY + " startup text", ""),
    "control": ("cache scheduler", "vocabulary"),
    "compute": ("backends models runner", "vocabulary"),
    "requests": ("explain intake job progress report", "vocabulary"),
    "features": (
        "families parallel policies speculative stages",
        "vocabulary control compute requests",
    ),
    "engine": ("__init__ assembly engine", "vocabulary control compute requests features"),
    "front ends": ("__main__ cli commands ray_data server trace", "vocabulary requests engine"),
}
TIER_OF = {name: tier for tier, (names, _) in TIERS.items() for name in names.split()}


def imported(node):
    """The package's parts that a file needs at run time."""
    if isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "a relative import would hide its tier"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = [(prefix + alias.name).split(".") for alias in node.names]
        yield from ([*name, "__init__"][1] for name in names if name[0] == "nanoserve")
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def test_every_import_points_down():
    upward, count = [], 0
    for path in PACKAGE.rglob("*.py"):
        tier = TIER_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        allowed = {tier, *TIERS[tier][1].split()}
        for part in imported(ast.parse(path.read_text("utf-8"))):
            count += 1
            upward += [] if TIER_OF.get(part, "engine") in allowed else [(path.name, part)]
    assert count > 300 and not upward


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("nanoserve.cli", "torch"),
        ("nanoserve.cli", "fastapi"),
        ("tests.control.test_state_machines", "torch"),
        ("nanoserve.engine", "transformers"),
        ("bench", "nanoserve"),  # it also runs in the peers' environments
    ],
)
def test_a_layer_does_not_import_what_it_must_do_without(module, unwanted):
    script = f"import sys, {module}; print({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "nanoserve.ray_data", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'nanoserve\[ray\]'"):
        import nanoserve.ray_data  # noqa: F401
