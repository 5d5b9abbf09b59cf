"""Finds the openers of calls in a reply's words, and passes over those that it only quotes.

`<function=` is ordinary text to a model, so it opens a call only at the start of a line and outside
a code fence. `BEFORE_FUNCTION` tells a grammar the same.
"""

import re

from nanoserve.features.structured.cursor import Cursor, Sink, Waiting
from nanoserve.features.structured.formats import FUNCTION

FENCE = "```"
_PLAIN = "`{0,2}[^`]"
_FENCE = "`{3,}[^`]"
# A terminal of Lark: whole lines, in which every code fence is closed.
BEFORE_FUNCTION = rf"/({_PLAIN}|{_FENCE}({_PLAIN})*{_FENCE})*/ & /((?s:.)*\n)?/"
_MARKS = re.compile(r"\n|`+")


class Prose:
    """The words from the cursor up to the next call."""

    def __init__(self, cursor: Cursor, openers: tuple[str, ...], enforced: bool) -> None:
        self._cursor = cursor
        self._openers = openers
        self._enforced = enforced  # then a grammar demands a call after the format's own opener
        self._seen = cursor.at
        self._line_start = cursor.at
        self._is_fenced = False
        self._is_code = False  # within backticks on this line

    def until_opener(self, sink: Sink) -> Waiting[str]:
        """Read past the next opener, and return it with the spaces before it."""
        cursor = self._cursor
        while marker := (yield from cursor.until(self._openers, sink, trim=True)):
            start = cursor.at - len(marker)
            opener = marker.lstrip()
            opener_start = cursor.at - len(opener)
            self._look_at(opener_start)
            if opener == FUNCTION:
                if opener_start == self._line_start and not self._is_fenced:
                    break
            elif self._enforced or not (yield from self._skip_quotation()):
                break
            sink(cursor.text[start : cursor.at])
        return marker

    def _look_at(self, end: int) -> None:
        for mark in _MARKS.finditer(self._cursor.text, self._seen, end):
            if mark[0] == "\n":
                self._line_start = mark.end()
                self._is_code = False
            elif mark[0].startswith(FENCE):
                self._is_fenced = not self._is_fenced
            else:
                self._is_code = not self._is_code
        self._seen = end

    def _skip_quotation(self) -> Waiting[bool]:
        """Go to the backticks that close the code. Code that is never closed quotes nothing."""
        cursor = self._cursor
        if not (self._is_fenced or self._is_code):
            return False
        start = cursor.at
        if closer := (yield from cursor.skip_past(FENCE if self._is_fenced else "`")):
            cursor.at -= len(closer)
            return True
        if cursor.cut:
            return True
        cursor.at = start
        return False

    def forget(self) -> None:
        """Backticks in a misspelt call, which has just been passed, open no code."""
        self._seen = self._cursor.at
        self._is_fenced = False
        self._is_code = False
