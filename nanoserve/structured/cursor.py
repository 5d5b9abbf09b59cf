"""Reads a text that is still arriving.

Each method is a generator, which yields until the text so far decides its result. So a parser that
is written with them reads like one for a whole text, and cannot tell where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from nanoserve.text.detokenizer import unfinished_match

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]  # takes what is read, as soon as it is certain


class Cursor:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ended = self.cut = False  # `cut` means that it did not end by itself

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def is_cut_here(self) -> Waiting[bool]:
        return not (yield from self.peek()) and self.cut

    def skip(self, marker: str) -> Waiting[bool]:
        """Pass the marker if it comes next, or as much of it as there is before a cut."""
        while (found := self.text[self.at : self.at + len(marker)]) != marker:
            if not marker.startswith(found) or (self.ended and not (self.cut and found)):
                return False
            if self.ended:
                break
            yield
        self.at += len(found)
        return True

    def skip_spaces(self, spaces: str = " \t\r\n") -> Waiting[None]:
        while (character := (yield from self.peek())) and character in spaces:
            self.at += 1

    def skip_padded(self, marker: str) -> Waiting[bool]:
        yield from self.skip_spaces()
        return (yield from self.skip(marker))

    def until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Waiting[str]:
        """Read past the first marker, and return it. At the end of the text, it returns nothing.

        With `trim`, the spaces before the marker are returned with it, and the sink gets none.
        """
        while True:
            rest = self.text[self.at :]
            found = min(((rest.find(m), m) for m in markers if m in rest), default=None)
            end = (
                found[0]
                if found
                else min((unfinished_match(rest, m) for m in markers), default=len(rest))
            )
            if self.ended and not found:  # a cut must not leave half of a marker in the text
                sink(rest[:end] if self.cut else rest)
                self.at = len(self.text)
                return ""
            sure = rest[:end].rstrip() if trim and markers else rest[:end]
            sink(sure)
            if found:
                self.at += end + len(found[1])
                return rest[len(sure) : end] + found[1]
            self.at += len(sure)
            yield

    def text_until(self, *markers: str) -> Waiting[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, sink: Sink = len) -> Waiting[str]:
        """Read one value, as it is spelt. One that lacks a closing bracket ends at the next tag."""
        start, depth, quoted, escaped = self.at, 0, False, False
        while character := (yield from self.peek()):
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == "<" or (not depth and character in ",:]}"):
                break
            else:
                quoted, depth = character == '"', depth + (character in "[{") - (character in "]}")
            self.at += 1
            sink(character)
            if not quoted and not depth and character in '"]}':
                break
        return self.text[start : self.at]
