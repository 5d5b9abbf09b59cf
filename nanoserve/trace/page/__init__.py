"""The trace page: joins this folder's markup, styles and scripts, and a trace, into one file."""

import json
from importlib.resources import files
from string import Template
from typing import Any

STYLES = ("colours", "page")
SCRIPTS = (
    "data",
    "parts",
    "lists",
    "timeline",
    "search",
    "plots",
    "story",
    "pool",
    "details",
    "link",
    "main",
)


def render(trace: dict[str, Any]) -> str:
    style = "".join(_read(f"{name}.css") for name in STYLES)
    script = "".join(_read(f"{name}.js") for name in SCRIPTS)
    # With no "<" in the data, no prompt can close the script element that holds it.
    data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_read("page.html")).substitute(style=style, script=script, data=data)


def _read(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
