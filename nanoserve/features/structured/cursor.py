"""Reads a text that is still arriving.

Each method is a generator, which yields until the text so far decides its result. So a parser that
is written with them reads like one for a whole text, and cannot tell where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from nanoserve.text.stop_strings import unfinished_match

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]  # takes what is read, as soon as it is certain
SPACES = " \t\r\n"
_EXCERPT = "excerpt"  # the ending of a text that is one whole part of a reply


class MisspeltError(Exception):
    """The text is no call, or there is more than one way to mend it."""


class Cursor:
    def __init__(self, text: str = "", ending: str | None = None) -> None:
        self.text = text
        self.at = 0
        self.ending = ending  # as `ReplyParser.feed` takes it; None while more text may come

    @classmethod
    def of_excerpt(cls, text: str) -> "Cursor":
        """The model has not ended its reply there, so no missing bracket is added at the end."""
        return cls(text, _EXCERPT)

    @property
    def ended(self) -> bool:
        return self.ending is not None

    @property
    def cut(self) -> bool:
        """Whether the text ended at a point that neither the model nor a stop string chose."""
        return self.ending not in (None, "stop", "stop string", _EXCERPT)

    def peek(self, count: int = 1) -> Waiting[str]:
        """The next characters. There are fewer at the end."""
        while self.at + count > len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + count]

    def is_cut_here(self) -> Waiting[bool]:
        return not (yield from self.peek()) and self.cut

    def model_ended_here(self) -> Waiting[bool]:
        return not (yield from self.peek()) and self.ending == "stop"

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

    def skip_any(self, *markers: str) -> Waiting[str]:
        """Pass the first of these markers that comes next, and return it."""
        for marker in markers:
            if marker and (yield from self.skip(marker)):
                return marker
        return ""

    def sees(self, *markers: str) -> Waiting[bool]:
        """Whether one of the markers comes next, after any spaces. The cursor does not move."""
        start = self.at
        yield from self.skip_spaces()
        found = yield from self.skip_any(*markers)
        self.at = start
        return bool(found)

    def sees_end(self) -> Waiting[bool]:
        """Whether only spaces are left. The cursor does not move."""
        start = self.at
        yield from self.skip_spaces()
        following = yield from self.peek()
        self.at = start
        return not following

    def skip_spaces(self, spaces: str = SPACES) -> Waiting[str]:
        start = self.at
        while (character := (yield from self.peek())) and character in spaces:
            self.at += 1
        return self.text[start : self.at]

    def skip_padded(self, marker: str) -> Waiting[bool]:
        yield from self.skip_spaces()
        return (yield from self.skip(marker))

    def expect(self, marker: str) -> Waiting[None]:
        if not (yield from self.skip_padded(marker)):
            raise MisspeltError

    def word(self, letter: re.Pattern[str]) -> Waiting[str]:
        """Read for as long as each character matches."""
        start = self.at
        while letter.match((yield from self.peek())):
            self.at += 1
        return self.text[start : self.at]

    def until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Waiting[str]:
        """Read past the first marker, and return it. At the end of the text, it returns nothing.

        With `trim`, the spaces before the marker are returned with it, and the sink gets none.
        """
        pattern = re.compile("|".join(map(re.escape, markers))) if markers else None
        while True:
            found = pattern.search(self.text, self.at) if pattern else None
            rest = self.text[self.at : found.start() if found else None]
            end = len(rest)
            if not found:
                end = min((unfinished_match(rest, marker) for marker in markers), default=end)
            if self.ended and not found:  # a cut must not leave half of a marker in the text
                sink(rest[:end] if self.cut else rest)
                self.at = len(self.text)
                return ""
            sure = rest[:end].rstrip() if trim and markers else rest[:end]
            sink(sure)
            if found:
                self.at = found.end()
                return rest[len(sure) :] + found[0]
            self.at += len(sure)
            yield

    def skip_past(self, *markers: str) -> Waiting[str]:
        """As `until`, for text that nobody needs."""
        return (yield from self.until(markers, discard))

    def text_until(self, *markers: str) -> Waiting[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker


def discard(text: str) -> None:
    """The sink for a reading that only has to find where something ends."""


def at_once(reading: Waiting[T]) -> T:
    """The result of reading a text that has ended, and so is never waited for."""
    try:
        next(reading)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("the reader waited for more of a text that has ended")
