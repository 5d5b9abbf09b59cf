"""The package's shape: a core that runs alone, features that plug into it, and no import circle."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name

import pytest

import nanoserve
from nanoserve import builder
from nanoserve.cache.manager import BlockManager
from nanoserve.feature import Feature
from nanoserve.features.kv_policies.blocks import PolicyBlocks
from nanoserve.features.parallel.lead import LeadWorker
from nanoserve.runner.worker import Worker
from tests.helpers import greedy, run

PACKAGE = Path(nanoserve.__file__).parent
FEATURES = {path.parent.name for path in PACKAGE.glob("features/*/__init__.py")}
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
    """The feature that it belongs to, or else its top-level folder or module."""
    top, below = [*module.split("."), FACADE, FACADE][1:3]
    if top == "policies":  # the public half of that feature
        return "kv_policies"
    return below if top == "features" and below in FEATURES else top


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


def test_the_core_imports_no_feature_and_no_feature_imports_another():
    assert {"lora", "kv_policies", "structured"} <= FEATURES
    assert {name for name, targets in PARTS.items() if targets & FEATURES} - FRONT_ENDS == {FACADE}
    using_front_ends = {name for name, targets in PARTS.items() if targets & FRONT_ENDS}
    assert using_front_ends <= {*FRONT_ENDS, FACADE}


def test_the_builders_table_has_every_feature_and_they_all_have_one_shape():
    assert {row.name.partition(".")[0] for row in builder.FEATURES} == FEATURES
    for row in builder.FEATURES:
        assert issubclass(resolve_name(f"nanoserve.features.{row.name}"), Feature)
    for name in builder.READERS.values():
        assert callable(resolve_name(f"nanoserve.features.{name}"))


def test_control_and_compute_do_not_import_each_other():
    control = {"nanoserve.scheduler", "nanoserve.cache.manager", "nanoserve.cache.pool"}
    compute = {"backends", "model", "families", "loading", "runner"}
    for module, targets in IMPORTS.items():
        assert part(module) not in compute or not targets & {*control, "nanoserve.request"}, module
        assert module not in control or not set(map(part, targets)) & compute, module


def test_the_cache_the_runner_and_the_scheduler_know_no_feature_by_name():
    modules = [name for name in TREES if part(name) in ("cache", "runner", "scheduler", "core")]
    assert len(modules) > 12
    for module in modules:
        source = ast.unparse(TREES[module])
        assert not re.search(r"(?i)recurren|polic(y|ies)|adapter|lora", source), module


def test_no_front_end_touches_a_private_attribute_of_the_engine_or_its_session():
    for module, tree in TREES.items():
        if part(module) in FRONT_ENDS:
            assert not re.search(r"(engine|session|inputs)\._", ast.unparse(tree)), module


def test_nothing_subclasses_the_parts_of_the_core():
    core = {"EngineCore", "Scheduler", "BlockManager", "BlockPool", "Worker", "Loader", "Session"}
    core |= {"Decoder", "Layer", "Request", "StepPlan"}
    classes = [
        node for t in TREES.values() for node in ast.walk(t) if isinstance(node, ast.ClassDef)
    ]
    bases = {ast.unparse(base).rpartition(".")[2] for node in classes for base in node.bases}
    assert "Llama" in bases and core <= {node.name for node in classes} and not bases & core


@pytest.mark.parametrize(
    ("kind", "wrapper", "variable", "users"),
    [
        (BlockManager, PolicyBlocks, "blocks", ("scheduler", "speculative", "shared_states")),
        (Worker, LeadWorker, "worker", ("core", "session", "offload")),
    ],
)
def test_a_wrapper_has_each_method_that_is_called_on_it(kind, wrapper, variable, users):
    source = "".join(ast.unparse(tree) for name, tree in TREES.items() if part(name) in users)
    called = set(re.findall(rf"{variable}\.(\w+)\(", source)) & vars(kind).keys()
    assert len(called) > 5
    for name in called:
        theirs = list(signature(getattr(kind, name)).parameters)
        ours = list(signature(getattr(wrapper, name)).parameters)
        assert ours == theirs[: len(ours)]


def test_the_package_has_one_assignment_on_a_line():
    def is_packed(node):
        if not isinstance(node, ast.Assign):
            return False
        if len(node.targets) > 1:
            return True
        if not (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)):
            return False
        sides = [set(map(ast.unparse, side.elts)) for side in (node.targets[0], node.value)]
        return sides[0] != sides[1]  # a swap is one thing

    assert is_packed(ast.parse("a, b = 1, 2").body[0])
    nodes = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
    assert [(name, node.lineno) for name, node in nodes if is_packed(node)] == []


def test_the_engine_generates_with_every_feature_and_front_end_deleted(make_engine, tiny, tmp_path):
    # The copy keeps its files' times and Numba's cache, so the kernels need not compile again.
    (expected,) = run(make_engine(), "abc", greedy())
    copy = shutil.copytree(PACKAGE, tmp_path / "nanoserve")
    for name in {"features", "policies"} | FRONT_ENDS - {"__main__"}:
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
        ("nanoserve.core", "torch"),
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
