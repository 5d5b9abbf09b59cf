"""Turns the arguments of Qwen3-Coder's calls into JSON: `<parameter=city>\\nOslo\\n</parameter>`.

Nothing in a value is escaped and strings have no quotes. So only what follows a tag tells whether
it ends the value, and only the tool's schema tells the value's type.
"""

import json
import re

from nanoserve.features.structured.cursor import Cursor, MisspeltError, Sink, Waiting, discard
from nanoserve.features.structured.formats import (
    END_FUNCTION,
    END_PARAMETER,
    FUNCTION,
    PARAMETER,
    to_json,
)
from nanoserve.features.structured.schemas.document import KEYWORDS
from nanoserve.features.structured.tools import Schema, Tool, is_free_text
from nanoserve.features.structured.values import ValueReader, as_json

_TAG = PARAMETER.removesuffix("=")
_NAME_LETTER = re.compile(r"[^<>\n]")
_NAME = re.compile(r"""(?:=| name=)\s*(["']?)(.+?)\1""")
_OTHER_CLOSER = re.compile(r"</[^<>\n]*>?\s*\Z")  # such as </param>, or half of a closer
_LONGEST_CLOSER = 200
_TYPES_BY_START = {'"': "string", "[": "array", "{": "object", "n": "null"}
_TYPES_BY_START |= {"t": "boolean", "f": "boolean"}


def tag_name(cursor: Cursor) -> Waiting[str]:
    """Read the rest of a tag, which is `=name>`, `="name">` or ` name="name">`."""
    found = _NAME.fullmatch((yield from cursor.word(_NAME_LETTER)).rstrip())
    if not (found and (yield from cursor.skip(">"))):
        raise MisspeltError
    return found[2]


def is_written_plainly(schema: Schema) -> bool:
    """Whether a grammar takes the value as plain text. It takes all others as JSON."""
    return is_free_text(schema) or is_optional_text(schema) or bool(listed_texts(schema))


def is_optional_text(schema: Schema) -> bool:
    if schema.get("type") in (["string", "null"], ["null", "string"]):
        return is_free_text(schema | {"type": "string"})
    branches = schema.get("anyOf")
    if not isinstance(branches, list) or len(branches) != 2 or {"type": "null"} not in branches:
        return False
    beside = {key: value for key, value in schema.items() if key != "anyOf"}
    if "type" in beside:  # it may rule out null
        return False
    return any(isinstance(b, dict) and is_free_text(b | beside) for b in branches)


def listed_texts(schema: Schema) -> list[str]:
    """The options of an enum of strings, unless other keywords may rule some of them out."""
    is_only_enum = schema.keys() & KEYWORDS <= {"enum", "type"}
    return _enum_texts(schema) if is_only_enum and schema.get("type", "string") == "string" else []


def _enum_texts(schema: Schema) -> list[str]:
    """There are none if one of them would end its own tag."""
    options = schema.get("enum")
    if not isinstance(options, list):
        return []
    are_plain = all(isinstance(text, str) and END_PARAMETER not in text for text in options)
    return options if are_plain else []


class TagReader:
    def __init__(self, cursor: Cursor, sink: Sink, tool: Tool, closer: str) -> None:
        self._cursor = cursor
        self._sink = sink
        self._tool = tool
        self._schemas = tool.properties
        self._closer = closer
        self._keys: set[str] = set()

    def enforced_arguments(self, are_checked: bool) -> Waiting[None]:
        """Read what `grammars.py` allows, where `</parameter>` at the end of a line ends a value.

        `are_checked` says that the grammar holds the values to the tool's schema.
        """
        cursor = self._cursor
        ends = (f"\n{END_PARAMETER}\n", f"{END_PARAMETER}\n")
        self._sink("{")
        while (yield from cursor.skip_padded(PARAMETER)):
            key, marker = yield from cursor.text_until(">\n")
            if not marker:
                raise MisspeltError
            schema = self._start_value(key)
            if is_free_text(schema):
                self._sink('"')
                if not (yield from cursor.until(ends, self._plain_text)):
                    raise MisspeltError
                self._sink('"')
                continue
            text, marker = yield from cursor.text_until(*ends)
            if not marker:
                raise MisspeltError
            is_json = are_checked and not is_written_plainly(schema)
            self._sink(text if is_json else self._typed(text, schema))
        yield from cursor.expect(END_FUNCTION)
        self._sink("}")

    def arguments(self) -> Waiting[None]:
        """Read what a model writes with no grammar. It may leave out any one closing tag."""
        cursor = self._cursor
        if (yield from cursor.sees("{")):  # the function's tags around JSON, as Llama has them
            yield from cursor.skip_spaces()
            yield from ValueReader(cursor, self._sink, END_FUNCTION).arguments()
            yield from self._end_of_function()
            return
        self._sink("{")
        while (yield from cursor.skip_padded(_TAG)):
            key = yield from tag_name(cursor)
            if key in self._keys:
                raise MisspeltError
            yield from self._value(self._start_value(key))
        yield from self._end_of_function()
        self._sink("}")

    def _end_of_function(self) -> Waiting[None]:
        cursor = self._cursor
        if (yield from cursor.skip_padded(END_FUNCTION)) or (yield from cursor.sees(self._closer)):
            return
        if not (yield from cursor.model_ended_here()):
            raise MisspeltError

    def _start_value(self, key: str) -> Schema:
        separator = ", " if self._keys else ""
        self._sink(f"{separator}{to_json(key)}: ")
        self._keys.add(key)
        return self._schemas.get(key, {})

    def _plain_text(self, text: str) -> None:
        self._sink(to_json(text)[1:-1])

    def _value(self, schema: Schema) -> Waiting[None]:
        cursor = self._cursor
        yield from cursor.skip("\n")
        start = cursor.at
        end = None
        if "string" not in self._tool.types(schema):
            end = yield from self._end_of_literal()
        if end is None:
            cursor.at = start
            end = yield from self._end_of_text()
        if end is None:
            if is_free_text(schema):  # what there is of a call that was cut
                self._sink(to_json(cursor.text[start:].partition("</")[0].rstrip("<\n"))[:-1])
            raise MisspeltError
        self._sink(self._typed(cursor.text[start:end].removesuffix("\n"), schema))

    def _end_of_literal(self) -> Waiting[int | None]:
        """Where a value of JSON or Python ends. The tags in its strings are only text."""
        cursor = self._cursor
        try:
            yield from ValueReader(cursor, discard).value()
        except MisspeltError:
            return None
        end = cursor.at
        if (yield from cursor.skip_padded(END_PARAMETER)) and (yield from self._sees_next_tag()):
            return end
        return None

    def _end_of_text(self) -> Waiting[int | None]:
        """Where the value ends, or None if it does not. The cursor is left before the next tag."""
        cursor = self._cursor
        start = cursor.at
        while marker := (yield from cursor.skip_past(END_PARAMETER, _TAG, END_FUNCTION)):
            after = cursor.at
            end = after - len(marker)
            if marker == END_PARAMETER:
                if cursor.text[end - 1] == "\n":  # models repeat the line
                    yield from cursor.skip(f"\n{END_PARAMETER}")
                if (yield from self._sees_next_tag()):
                    yield from self._check_closed_value(start, end)
                    return end
            elif (yield from self._ends_unclosed_value(marker, start, end)):
                cursor.at = end
                yield from self._check_unclosed_value(start, end)
                return end
            cursor.at = after
        return None

    def _check_closed_value(self, start: int, end: int) -> Waiting[None]:
        """Raise if the closing tag, which has just been read, may be text of the value."""
        cursor = self._cursor
        _, function, quoted = cursor.text[start:end].rpartition(FUNCTION)
        if function and _TAG in quoted:
            yield from self._give_up_reply()
        before = cursor.text[end - 1]
        if before == "\n":
            return
        after = cursor.at
        gap = yield from cursor.skip_spaces()
        if (yield from cursor.skip(_TAG)):
            if cursor.text[start - 1] == "\n" and "\n" not in gap:  # other tags have own lines
                raise MisspeltError
            yield from tag_name(cursor)
            is_in_quotes = before in "'\"`" and cursor.text.count(before, start, end) % 2 == 1
            if is_in_quotes:
                raise MisspeltError
        cursor.at = after

    def _check_unclosed_value(self, start: int, end: int) -> Waiting[None]:
        """Raise if the value has a tag that may have been meant as its end."""
        text = self._cursor.text[start:end]
        if FUNCTION in text:
            yield from self._give_up_reply()
        if END_PARAMETER in text or _TAG in text or self._has_other_closer(start, end):
            raise MisspeltError

    def _give_up_reply(self) -> Waiting[None]:
        """A value holds the start of a call, so any later call may be a part of that value too."""
        yield from self._cursor.skip_past()
        raise MisspeltError

    def _has_other_closer(self, start: int, end: int) -> bool:
        return bool(_OTHER_CLOSER.search(self._cursor.text, max(start, end - _LONGEST_CLOSER), end))

    def _sees_next_tag(self) -> Waiting[bool]:
        cursor = self._cursor
        if (yield from cursor.sees(_TAG, END_FUNCTION, self._closer)):
            return True
        return (yield from cursor.sees_end())

    def _ends_unclosed_value(self, marker: str, start: int, end: int) -> Waiting[bool]:
        """Whether this tag is the call's own, and not text that the value quotes."""
        cursor = self._cursor
        if marker == END_FUNCTION:
            return (yield from cursor.sees(self._closer)) or (yield from cursor.sees_end())
        try:
            key = yield from tag_name(cursor)
        except MisspeltError:
            return False
        if self._schemas and key not in self._schemas and not self._has_other_closer(start, end):
            return False
        if cursor.text[end - 1] == "\n" and key not in self._keys:
            return True
        if FUNCTION in cursor.text[start:end]:
            yield from self._give_up_reply()
        raise MisspeltError

    def _typed(self, text: str, schema: Schema) -> str:
        """The JSON for a value. Where a string fits, quotes are part of it, as in templates."""
        types = self._tool.types(schema)
        spelt = as_json(text)
        if "string" not in types and text.strip().lower() in ("true", "false", "null"):
            spelt = text.strip().lower()
        if spelt is None or any(text in _enum_texts(b) for b in self._tool.branches(schema)):
            return to_json(text)
        kind = _TYPES_BY_START.get(spelt[0], "number")
        if kind != "string":
            is_number = kind == "number" and "integer" in types
            return spelt if kind in types or is_number or "string" not in types else to_json(text)
        if types and "string" not in types:  # such as a number in quotes
            return as_json(json.loads(spelt)) or spelt
        fixed = ("enum", "const", "format", "pattern")  # such strings hardly ever have quotes
        is_fixed = any(key in branch for branch in self._tool.branches(schema) for key in fixed)
        return spelt if is_fixed else to_json(text)
