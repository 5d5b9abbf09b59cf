"""Shows a reply as it is written: the answer on standard output, reasoning on standard error."""

import os
import sys

from nanoserve.outputs import Part
from nanoserve.support.terminal import show

_FAINT = "\x1b[2m"
_NORMAL = "\x1b[0m"


class Display:
    """For one reply. Leaving it as a context ends the last line, even after Ctrl-C."""

    def __init__(self, hide_reasoning: bool) -> None:
        self.answer = ""  # as much of it as has been shown
        self._hide_reasoning = hide_reasoning
        self._is_reasoning = False
        self._on_terminal = sys.stderr.isatty()
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._styled = self._on_terminal and not plain

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._end_reasoning("...stopped thinking.")
        print(flush=True)

    def add(self, part: Part) -> None:
        if part.kind == "reasoning":
            self._add_reasoning(part.text)
        elif part.text:
            self._end_reasoning("...done thinking.\n")
            self.answer += part.text
            show(part.text, sys.stdout)

    def _add_reasoning(self, text: str) -> None:
        if not self._is_reasoning:
            self._is_reasoning = True
            self._set_style(_FAINT)
            if self._on_terminal or not self._hide_reasoning:  # a long silence looks like a hang
                show("Thinking...\n", sys.stderr)
        if not self._hide_reasoning:
            show(text, sys.stderr)

    def _end_reasoning(self, remark: str) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            if not self._hide_reasoning:
                show(f"\n{remark}\n", sys.stderr)
            self._set_style(_NORMAL)

    def _set_style(self, code: str) -> None:
        if self._styled:
            print(code, end="", file=sys.stderr, flush=True)
