"""Runs what the tour and the reference tell readers to type, and looks for what they promise."""

import ast
import re
import shlex
import sys
from pathlib import Path

import pytest

from nanoserve.trace.scenarios import SCENARIOS
from tests.trace.helpers import lines, page_data

ROOT = Path(__file__).parents[2]
TOUR, REFERENCE = (
    (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("tour.md", "debugging.md")
)
REAL_MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "(nanoserve) "
TERMS = (
    *("token", "request", "position", "attention", "KV", "pool", "block", "held", "shared"),
    *("cached", "blank", "step", "budget", "admit", "prefill", "decode", "block table", "chunk"),
    *("logits", "prefix", "hit", "refs", "preempt", "recompute", "evict", "draft", "verif"),
    *("window", "release", "policy", "slot", "head", "pack"),
)


def fenced(language, text):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


SESSIONS = [
    session
    for block in fenced("console", TOUR + REFERENCE)
    for session in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]
]


@pytest.mark.parametrize("session", SESSIONS, ids=lambda session: session.splitlines()[0])
def test_a_session_goes_as_printed(session, command, hybrid):
    first, *rest = session.splitlines()
    local = f"{shlex.quote(str(hybrid[0]))} --load-format dummy --backend reference"
    program, *args = shlex.split(first.replace(REAL_MODEL, local))
    typed = [line.removeprefix(PROMPT) for line in rest if line.startswith(PROMPT)]
    status, out, _ = command(*args, stdin="\n".join(typed))
    assert (program, status) == ("nanoserve", 0)
    printed = iter(lines(out))
    for line in lines("\n".join(rest).replace(PROMPT, "> ")):
        # Each line is looked for after the one before. Three dots stand for the rest of a line.
        pattern = re.escape(line.removesuffix("...")) + (".*" if line.endswith("...") else "")
        assert any(re.fullmatch(pattern, found) for found in printed), f"{line}\nis not in\n{out}"
    if "-o" in args:
        assert len(page_data(Path(args[args.index("-o") + 1]).read_text())["frames"]) > 1


def test_the_python_examples_run(hybrid, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(fenced("python", TOUR + REFERENCE))
    exec(source.replace(f'"{REAL_MODEL}"', f"{str(hybrid[0])!r}, **{hybrid[1]}"), {})
    assert "prefill: positions 0..3" in capsys.readouterr().out
    assert page_data(Path("trace.html").read_text())["requests"]


def test_every_scenario_has_a_lesson():
    assert all(f"$ nanoserve debug {name}\n" in TOUR for name in SCENARIOS)


@pytest.mark.parametrize("term", TERMS)
def test_the_tour_explains_a_term_where_it_first_uses_it(term):
    body = TOUR[TOUR.index("## One request") :]
    # Headings only announce a term, and names in the code are not terms.
    text = " ".join(re.sub(r"^#.*|\[`.*?\)|\*\*.*?\*\*", "", body, flags=re.MULTILINE).split())
    first = re.search(rf"\b{term}", text, re.IGNORECASE)
    assert text[: first.start()].count("*") % 2, text[first.start() - 60 : first.end() + 60]


def lines_of(name, path):
    """The lines of a function, a method or a class's body."""
    node = ast.parse(path.read_text("utf-8"))
    for part in name.split("."):
        node = next(each for each in ast.walk(node) if getattr(each, "name", None) == part)
    if isinstance(node, ast.ClassDef):  # an import runs its first line, and that is no stop
        return range(node.lineno + 1, node.end_lineno)
    return range(min(each.lineno for each in [node, *node.decorator_list]), node.end_lineno)


def test_the_tours_debugger_command_reaches_every_stop(command, hybrid):
    (typed,) = fenced("sh", TOUR)
    local = f"{shlex.quote(str(hybrid[0]))} --load-format dummy --num-blocks 8"
    _, arguments = typed.replace("\\\n", "").replace(REAL_MODEL, local).split(" -m nanoserve ")
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    try:
        status, _, _ = command(*shlex.split(arguments))
    finally:
        sys.setprofile(None)
    assert status == 0
    stops = re.findall(r"\[`([\w.]+)`\]\(\.\./(nanoserve/\S+?\.py)\)", TOUR)
    assert "attend" in dict(stops)
    for name, path in stops:
        if name != "Chunk":  # a record, with no code to stop in
            reached = {
                code.co_firstlineno for code in called if Path(code.co_filename) == ROOT / path
            }
            assert reached & set(lines_of(name, ROOT / path)), name


def test_the_tour_points_at_functions_that_exist():
    stops = re.findall(r"\[`(?:\w+\.)?(\w+)`\]\(\.\./(nanoserve/\S+?\.py)\)", TOUR)
    assert len(stops) > 10
    for name, path in stops:
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text("utf-8")), (name, path)
