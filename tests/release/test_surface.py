import subprocess
import sys

import pytest

from nanoserve.cli import main
from tests.release import recorded, surface

EITHER, KEYWORD = "positional_or_keyword", "keyword_only"
A, B, C = ["a", EITHER], ["b", EITHER, "1"], ["c", KEYWORD, "2"]
OLD = {"f": [A, B, C], "field": None, "run": {"required": []}, "run --port": {"default": 8000}}
# CHANGELOG.md has the upgrade step for each.
DELIBERATE = {
    f"nanoserve.{name}: {option} no longer defaults to {default}"
    for name in ("Engine", "LLM", "AsyncEngine")
    for option, default in (("seed", 0), ("speculative_model", None))
}


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_the_release_offered_is_still_offered(part, tmp_path):
    if part == surface.RAY:
        pytest.importorskip("ray.data")
    old, new = recorded("surface.json")[part], surface.describe(part, tmp_path)
    assert old
    assert [why for why in surface.breaks(old, new) if why not in DELIBERATE] == []


def words(text):
    return set(text.replace(",", " ").split())


def test_the_scenarios_keep_their_names(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")  # so that no name is broken at its hyphen
    with pytest.raises(SystemExit):
        main(["trace", "--help"])
    names = "prefix-sharing chunked-prefill preemption eviction speculation sliding-window"
    assert words(f"{names} offloading kv-compression") <= words(capsys.readouterr().out)


def test_the_benchmarks_keep_their_names(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    monkeypatch.setattr(sys, "argv", ["bench.py", "--help"])
    with pytest.raises(SystemExit):
        surface.run_bench()
    races = "throughput latency prefix long full natural natural-sampled copy serving"
    costs = "startup memory scheduler host decode perplexity policies index http stall soak"
    features = "restart storing structured lora update"
    listed = capsys.readouterr().out.partition("positional arguments:")[2]
    assert words(f"{races} {costs} {features}") <= words(listed)


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "nanoserve", "--help"]
    shown = subprocess.check_output(command, cwd=surface.BENCH.parent, text=True)
    assert words("generate chat debug trace serve batch") <= words(shown)


def test_additions_break_nothing():
    new = OLD | {"f": [A, B, ["d", EITHER, "0"], C], "g": [A], "run --host": {}}
    assert list(surface.breaks(OLD, new)) == []


def test_what_accepts_more_breaks_nothing():
    old = {"f": [A], "g": [["a", "positional_only"]], "run argument 1": {}}
    new = {"f": [["a", EITHER, "0"]], "g": [["z", EITHER]], "run argument 1": {"nargs": "?"}}
    assert list(surface.breaks(old, new)) == []
    assert list(surface.breaks(old, new | {"g": [["a", KEYWORD]]})) == ["g: a is now keyword_only"]


@pytest.mark.parametrize("name", OLD)
def test_a_removal_is_a_break(name):
    new = {other: OLD[other] for other in OLD if other != name}
    assert list(surface.breaks(OLD, new)) == [f"{name} is gone"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"f": [A, B]}, "c is gone"),
        ({"f": [B, A, C]}, "a has moved"),
        ({"f": [A, ["b", KEYWORD, "1"], C]}, "b is now keyword_only"),
        ({"f": [A, B, ["c", KEYWORD, "3"]]}, "c no longer defaults to 2"),
        ({"f": [A, B, C, ["d", KEYWORD]]}, "d is new and required"),
        ({"f": None}, "is now None"),
        ({"run": {"required": ["--port"]}}, "now requires --port"),
        ({"run --port": {"default": 80}}, "is now {'default': 80}"),
    ],
)
def test_a_change_that_a_caller_would_notice_is_a_break(change, complaint):
    assert complaint in "\n".join(surface.breaks(OLD, OLD | change))
