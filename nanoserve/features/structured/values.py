"""Turns a value into JSON while it is read, whether it is spelt as JSON, Python or Gemma 4 would.

Valid JSON passes to the letter. A slip is mended only if it can mean one thing: other quotes, keys
without quotes, `True`, a raw line break in a string, a last comma, doubled braces, or closing
brackets that are missing at the end of the call. Anything else raises `MisspeltError`.
"""

import math
import re
from dataclasses import dataclass

from nanoserve.features.structured.bare import QUOTE
from nanoserve.features.structured.cursor import Cursor, MisspeltError, Sink, Waiting, at_once
from nanoserve.features.structured.formats import to_json

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LETTER = re.compile(r"[\w.$+-]")
_BARE_LETTER = re.compile(r"[^,\[\]{}()<]")
_BARE_KEY_LETTER = re.compile(r"[^:=,\[\]{}<]")
_NOT_ONE_WORD = re.compile(r'"|\s[\w-]+:')  # half of a quoted string, or a key with no comma
_HEX = re.compile(r"[0-9a-fA-F]{4}")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# What follows a backslash that is Python's escape, or else part of a path or a regex.
_CODE_ESCAPE = re.compile(r"x([0-9]|[a-fA-F][0-9a-fA-F])|U[0-9]|N\{")
_ONLY_PYTHON_ESCAPES = "av01234567\n/"  # Python reads these otherwise than JSON does


@dataclass
class _Level:
    """A bracket that is open."""

    closer: str
    has_keys: bool
    has_comma: bool = False


class ValueReader:
    def __init__(
        self,
        cursor: Cursor,
        sink: Sink,
        closer: str = "",  # the marker that ends the call
        bare: bool = False,  # as in Gemma 4's notation, a word without quotes is a string
        enforced: bool = False,  # a grammar has allowed the value, which may be streamed already
    ) -> None:
        self._cursor = cursor
        self._sink = sink
        self._closer = closer
        self._bare = bare
        self._enforced = enforced
        self._is_python = False

    def arguments(self) -> Waiting[None]:
        """An object, or Python's keyword arguments in their parentheses."""
        opener = yield from self._cursor.skip_any("{", "(")
        if not opener:
            raise MisspeltError
        self._is_python = opener == "("
        yield from self._nested(opener, has_keys=True)

    def value(self) -> Waiting[None]:
        if opener := (yield from self._cursor.skip_any(*_CLOSERS)):
            yield from self._nested(opener, has_keys=opener == "{")
        else:
            yield from self._scalar()

    def key(self) -> Waiting[None]:
        if not (yield from self._string()):
            word = yield from self._cursor.word(_BARE_KEY_LETTER if self._bare else _LETTER)
            if not word.strip() or not (yield from self._cursor.peek()):
                raise MisspeltError
            self._sink(to_json(word.strip()))

    def _nested(self, opener: str, has_keys: bool) -> Waiting[None]:
        """A list holds the open brackets, as a model can nest deeper than Python can recurse."""
        cursor = self._cursor
        levels = [(yield from self._open(opener, has_keys))]
        is_first = True
        while levels:
            level = levels[-1]
            gap = yield from cursor.skip_spaces()
            has_comma = not is_first and (yield from cursor.skip(","))
            if has_comma:
                level.has_comma = True
                gap += "," + (yield from cursor.skip_spaces())
            may_mend = not (is_first or has_comma)
            if (yield from self._close(level.closer, may_mend)):
                if level.closer == ")" and not (level.has_keys or level.has_comma or is_first):
                    raise MisspeltError  # ("a") is a string to Python, but may be meant as a list
                self._sink("" if self._bare else gap.replace(",", ""))
                self._sink("}" if level.has_keys else "]")
                levels.pop()
                is_first = False
                continue
            if not (is_first or has_comma) or not (yield from cursor.peek()):
                raise MisspeltError
            spaced = ", " if has_comma else ""
            self._sink(spaced if self._bare else gap)
            if level.has_keys:
                yield from self.key()
                yield from self._colon("=" if level.closer == ")" else ":")
            opener = yield from cursor.skip_any(*("{[" if self._bare else _CLOSERS))
            is_first = bool(opener)
            if opener:
                levels.append((yield from self._open(opener, has_keys=opener == "{")))
            else:
                yield from self._scalar()

    def _open(self, opener: str, has_keys: bool) -> Waiting[_Level]:
        self._sink("{" if has_keys else "[")
        is_doubled = opener == "{" and (yield from self._cursor.skip("{"))
        return _Level("}}" if is_doubled else _CLOSERS[opener], has_keys)

    def _close(self, closer: str, may_mend: bool) -> Waiting[bool]:
        cursor = self._cursor
        if (yield from cursor.skip(closer)):
            return True
        if not may_mend:
            return False
        return (yield from cursor.model_ended_here()) or (yield from cursor.sees(self._closer))

    def _colon(self, sign: str) -> Waiting[None]:
        before = yield from self._cursor.skip_spaces()
        yield from self._cursor.expect(sign)
        after = yield from self._cursor.skip_spaces()
        self._sink(": " if self._bare else f"{before}:{after}")

    def _scalar(self) -> Waiting[None]:
        if (yield from self._string()):
            return
        word = (yield from self._cursor.word(_BARE_LETTER if self._bare else _LETTER)).strip()
        word = PYTHON_WORDS.get(word, word)
        if (yield from self._cursor.is_cut_here()):  # 12 might be the start of 125
            raise MisspeltError
        if _LITERAL.fullmatch(word):
            if not (self._enforced or word.isalpha() or math.isfinite(float(word))):
                raise MisspeltError  # clients would read 1e999 as infinity
            self._sink(word)
        elif self._bare and word and not _NOT_ONE_WORD.search(word):
            self._sink(to_json(word))
        else:
            raise MisspeltError

    def _string(self) -> Waiting[bool]:
        quote = yield from self._cursor.skip_any('"', "'", QUOTE)
        if not quote:
            return False
        self._sink('"')
        if quote != QUOTE:
            yield from self._escaped_text(quote)
        elif not (yield from self._cursor.until((QUOTE,), self._plain_text)):
            raise MisspeltError
        self._sink('"')
        return True

    def _plain_text(self, text: str) -> None:
        self._sink(to_json(text)[1:-1])

    def _escaped_text(self, quote: str) -> Waiting[None]:
        r"""A backslash that starts no escape, as in the regex "\d+", stands for itself.

        But then nobody knows what the same string's other backslashes mean, as in "C:\new\dir".
        """
        cursor = self._cursor
        has_escape = False
        has_backslash = False
        while (marker := (yield from cursor.until((quote, "\\"), self._plain_text))) == "\\":
            letter = yield from cursor.peek()
            if not letter:
                raise MisspeltError
            if (self._is_python or quote == "'") and letter in _ONLY_PYTHON_ESCAPES:
                raise MisspeltError
            if letter in "\"'":
                cursor.at += 1
                self._plain_text(letter)
            elif escape := (yield from self._escape(letter)):
                has_escape = True
                self._sink(escape)
            else:
                has_backslash = True
                self._plain_text("\\")
        if not marker or (has_escape and has_backslash):
            raise MisspeltError

    def _escape(self, letter: str) -> Waiting[str]:
        """The escape of JSON whose backslash has been read, or nothing if there is none."""
        cursor = self._cursor
        start = cursor.at - 1
        if letter in "\\/bfnrt":
            cursor.at += 1
        elif letter in "xUN" and _CODE_ESCAPE.match((yield from cursor.peek(3))):
            raise MisspeltError
        elif (code := (yield from self._code_unit())) is None:
            return ""
        elif 0xD800 <= code < 0xE000:  # half of a character, which needs its other half
            second = (yield from self._code_unit()) if (yield from cursor.skip("\\")) else None
            if code >= 0xDC00 or not 0xDC00 <= (second or 0) < 0xE000:
                raise MisspeltError
        return cursor.text[start : cursor.at]

    def _code_unit(self) -> Waiting[int | None]:
        cursor = self._cursor
        spelt = yield from cursor.peek(5)
        if len(spelt) < 5 and cursor.cut:
            cursor.at += len(spelt)
            raise MisspeltError
        if not (spelt.startswith("u") and _HEX.fullmatch(spelt[1:])):
            return None
        cursor.at += 5
        return int(spelt[1:], 16)


def as_json(text: str) -> str | None:
    """The JSON for a text that is one value and nothing more."""
    pieces: list[str] = []
    cursor = Cursor.of_excerpt(text.strip())
    try:
        at_once(ValueReader(cursor, pieces.append).value())
    except MisspeltError:
        return None
    return "".join(pieces) if cursor.at == len(cursor.text) else None
