import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reading_path_is_as_short_as_the_manual_says():
    section = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## ")[2]
    files = re.findall(r"`([\w/]+\.py)`", section)
    lines = sum((ROOT / "nanoserve" / name).read_text("utf-8").count("\n") for name in files)
    assert len(files) > 8 and lines < 1500 and "under 1,500 lines" in section
