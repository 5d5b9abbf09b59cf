"""The reading path in the docs is the list of files that the steps of `one_step.py` execute."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import nanoserve
from nanoserve.scheduler import Scheduler

PACKAGE = Path(nanoserve.__file__).parent
ROOT = Path(__file__).parents[1]


def listed_files():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    section = page.partition("## The reading path")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return re.findall(r"\]\(\.\./nanoserve/(\S+?\.py)\)", "".join(rows))


@pytest.fixture
def executed_files(tiny, monkeypatch):
    """Those of the package in which a function is called, once the example adds its request."""
    files = set()

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(PACKAGE):
            files.add(path.relative_to(PACKAGE).as_posix())

    def add_and_watch(scheduler, request):
        sys.setprofile(note)
        add(scheduler, request)

    add = Scheduler.add
    monkeypatch.setattr(Scheduler, "add", add_and_watch)
    monkeypatch.setattr(sys, "argv", ["one_step.py", str(tiny)])
    try:
        runpy.run_path(str(ROOT / "examples" / "one_step.py"), run_name="__main__")
    finally:
        sys.setprofile(None)
    return files


def test_the_reading_path_is_what_the_steps_execute(executed_files):
    assert sorted(listed_files()) == sorted(executed_files)


def test_the_readme_gives_the_size_of_the_reading_path():
    files = listed_files()
    lines = sum(len((PACKAGE / name).read_text("utf-8").splitlines()) for name in files)
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    stated_lines, stated_files = re.search(r"about ([\d,]+) lines in (\d+) files", readme).groups()
    assert int(stated_files) == len(files)
    assert int(stated_lines.replace(",", "")) == pytest.approx(lines, abs=75)
