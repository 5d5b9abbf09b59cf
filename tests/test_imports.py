"""The package's shape: a core that runs alone, features that plug into it, and no import circle."""

import ast
import shutil
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
from nanoserve.runner.runner import Runner

import nanoserve
from nanoserve.cache.manager import BlockManager
from nanoserve.loading.loader import Loader
from nanoserve.model.decoder import Decoder
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import StepPlan
from tests.helpers import greedy, run

PACKAGE = Path(nanoserve.__file__).parent
FEATURES = {"features", "policies"}
FRONT_ENDS = {"asynchronous", "server", "trace", "cli", "ray_data", "__main__"}
FACADE = "__init__"  # `nanoserve` itself, which exports names from everywhere


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imported(tree):
    """The package's modules that it imports anywhere: in functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would go unnoticed here"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


IMPORTS = {name: set(imported(tree)) & TREES.keys() for name, tree in TREES.items()}


def part(module):
    """The top-level folder or module that it belongs to."""
    return [*module.split("."), FACADE][1]


def folder(module):
    """The innermost folder that it lies in, or the module itself if it is at the top."""
    is_folder = PACKAGE.parent.joinpath(*module.split(".")).is_dir()
    return module if is_folder or module.count(".") == 1 else module.rpartition(".")[0]


def merged(group_of):
    graph = {}
    for module, targets in IMPORTS.items():
        own = group_of(module)
        graph.setdefault(own, set()).update(set(map(group_of, targets)) - {own})
    return graph


PARTS = merged(part)


def circle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]


def test_no_import_circle_joins_modules_or_folders():
    assert sum(map(len, IMPORTS.values())) > 400
    assert [circle(graph) for graph in (IMPORTS, PARTS, merged(folder))] == [None] * 3


def test_an_import_for_type_checking_would_count_towards_a_circle():
    planted = ast.parse("if TYPE_CHECKING:\n    from nanoserve.engine import Engine")
    assert circle(IMPORTS | {"nanoserve.step": set(imported(planted))})


def test_only_the_builder_names_features_and_no_feature_imports_another():
    naming = {name for name, targets in PARTS.items() if targets & FEATURES} - FRONT_ENDS
    assert naming == {"builder", FACADE}
    assert {name for name, targets in PARTS.items() if targets & FRONT_ENDS} <= {
        *FRONT_ENDS,
        FACADE,
    }


def test_control_and_compute_do_not_import_each_other():
    control = {"nanoserve.scheduler", "nanoserve.cache.manager", "nanoserve.cache.pool"}
    compute = {"backends", "models", "families", "runner"}
    for module, targets in IMPORTS.items():
        assert part(module) not in compute or not targets & {*control, "nanoserve.request"}, module
        assert module not in control or not set(map(part, targets)) & compute, module


def test_nothing_subclasses_the_parts_of_the_core():
    core = Scheduler, BlockManager, Runner, Loader, Decoder, Request, StepPlan
    classes = [
        node for t in TREES.values() for node in ast.walk(t) if isinstance(node, ast.ClassDef)
    ]
    bases = {ast.unparse(base).rpartition(".")[2] for node in classes for base in node.bases}
    assert "Llama" in bases and not bases & {kind.__name__ for kind in core}


def test_the_top_of_the_package_has_at_most_ten_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def test_the_engine_generates_with_every_feature_and_front_end_deleted(make_engine, tiny, tmp_path):
    # The copy keeps its files' times and Numba's cache, so the kernels need not compile again.
    (expected,) = run(make_engine(), "abc", greedy())
    copy = shutil.copytree(PACKAGE, tmp_path / "nanoserve")
    for name in FEATURES | FRONT_ENDS - {"__main__"}:
        shutil.rmtree(copy / name)
    script = f"""
from nanoserve import Engine, SamplingParams, __file__ as home
engine = Engine({str(tiny)!r}, device="cpu", kv_cache_dtype="float32")
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print(home, engine.generate("abc", params)[0].token_ids)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert printed.strip() == f"{copy / '__init__.py'} {expected.token_ids}"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("nanoserve.cli", "torch"),
        ("nanoserve.cli", "fastapi"),
        ("nanoserve.scheduler", "torch"),
        ("nanoserve.features.speculative.drafter", "torch"),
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
