"""Divides a reply into reasoning, content and tool calls while it is being written.

A call is reported once its name is known, and its arguments are passed on as the model spells them.
What looks like a call and turns out to have no name is content after all.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

from nanoserve.outputs import Part
from nanoserve.structured import bare, formats
from nanoserve.structured.cursor import Cursor, Waiting
from nanoserve.structured.formats import ReasoningFormat, ToolFormat, to_json
from nanoserve.structured.tools import Schema, ToolSet, is_free_text


class Parser:
    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        is_reasoning: bool,  # the prompt has opened the reasoning already
        calling: tuple[ToolSet, ToolFormat] | None,
        ids: Iterator[str],
    ) -> None:
        self._cursor, self._parts, self._ids = Cursor(), list[Part](), ids
        self._call_id: str | None = None  # of the newest call. Empty, if that one is not wanted
        self._claimed = 0  # where the newest call's text ends
        if calling:
            self._tools, self._format = calling
        if reasoning == formats.CHANNELS or (calling and self._format.channels):
            self._reading = self._messages(bool(calling))
        else:
            self._reading = self._reply(reasoning, is_reasoning, bool(calling))

    def feed(self, text: str, finish_reason: str | None) -> list[Part]:
        self._cursor.text += text
        self._cursor.ended = finish_reason is not None
        self._cursor.cut = finish_reason not in (None, "stop")
        next(self._reading, None)
        runs = groupby(self._parts, lambda part: (part.kind, part.call_id))
        parts = [Part(kind, "".join(p.text for p in run), i) for (kind, i), run in runs]
        self._parts.clear()
        return parts

    def _add(self, kind: Any, text: str) -> None:
        call_id = self._call_id if kind in ("call", "arguments") else ""
        if text and (call_id or kind in ("reasoning", "content")):
            self._parts.append(Part(kind, text, call_id or ""))

    def _arguments(self, text: str) -> None:
        self._add("arguments", text)

    def _start_call(self, name: str) -> None:
        wanted = self._tools.parallel or self._call_id is None
        self._call_id = next(self._ids) if wanted else ""
        self._add("call", name)

    def _reply(self, reasoning: ReasoningFormat | None, opened: bool, calls: bool) -> Waiting[None]:
        cursor, content = self._cursor, partial(self._add, "content")
        if reasoning and (opened or (yield from cursor.skip_padded(reasoning.opener))):
            yield from cursor.skip("" if opened else reasoning.label)
            yield from cursor.skip_spaces()
            yield from cursor.until((reasoning.closer,), partial(self._add, "reasoning"), trim=True)
            yield from cursor.skip_spaces("\n")
        else:
            cursor.at = 0
        if calls and self._format.opener:
            while opener := (yield from cursor.until(self._format.openers, content, trim=True)):
                yield from self._calls(cursor.at - len(opener))
        elif calls:
            yield from self._calls(cursor.at)
        yield from cursor.until((), content)

    def _messages(self, calls: bool) -> Waiting[None]:
        """gpt-oss's. A header has a channel and may have a recipient, in either order."""
        while True:
            header, marker = yield from self._cursor.text_until(formats.MESSAGE)
            if not marker:  # without any markup, it has ignored the format
                return self._add("content", "" if "<|" in header or self._cursor.cut else header)
            kind = "reasoning" if f"{formats.CHANNEL}analysis" in header else "content"
            if calls and (recipient := re.search(r"to=functions\.([^\s<]+)", header)):
                self._start_call(recipient[1])
                kind = "arguments"
            yield from self._cursor.until((formats.END,), partial(self._add, kind))

    def _calls(self, start: int) -> Waiting[None]:
        """Read the calls of one opener, which stands at `start`."""
        cursor, form = self._cursor, self._format
        self._claimed = start
        if form.tags:
            reading = self._tagged_call()
        elif form.bare_keys:
            reading = self._bare_call()
        else:
            reading = self._named_call() if form.name_end else self._json_calls()
        if (yield from reading):
            yield from cursor.skip_padded(form.closer)
            yield from cursor.skip_spaces()
        elif not form.opener or not (yield from cursor.is_cut_here()):
            self._add("content", cursor.text[self._claimed : cursor.at])

    def _json_calls(self) -> Waiting[bool]:
        """One call or several. Models write a list even where their format has none."""
        cursor = self._cursor
        listed = yield from cursor.skip_padded("[")
        while (yield from self._json_call()):
            self._claimed = cursor.at
            if not ((yield from cursor.skip_padded(",")) or (yield from cursor.skip(";"))):
                yield from cursor.skip("]" if listed else "")
                return True
        return False

    def _json_call(self) -> Waiting[bool]:
        cursor, early, named, argued = self._cursor, list[str](), False, False
        more = yield from cursor.skip_padded("{")
        while more:
            yield from cursor.skip_spaces()
            key = _loaded((yield from cursor.json_value()))
            if not (yield from cursor.skip_padded(":")):
                break
            yield from cursor.skip_spaces()
            if key == "name" and not named:
                name = _loaded((yield from cursor.json_value()))
                # With no opener, only the name tells a call from an answer that is JSON.
                named = isinstance(name, str) and name.isprintable() and bool(name)
                if not named or not (self._format.opener or name in self._tools.by_name):
                    return False
                self._start_call(name)
                self._arguments("".join(early))
            elif key in ("arguments", "parameters") and not argued:
                argued = True
                yield from self._json_arguments(self._arguments if named else early.append)
            else:
                yield from cursor.json_value()
            more = yield from cursor.skip_padded(",")
        if named and not argued and not (yield from cursor.is_cut_here()):
            self._arguments("{}")
        yield from cursor.skip("}" if named else "")
        return named

    def _json_arguments(self, sink: Any) -> Waiting[None]:
        if (yield from self._cursor.peek()) == '"':  # some models put the JSON into a string
            text = yield from self._cursor.json_value()
            sink(_loaded(text) or text)
        else:
            yield from self._cursor.json_value(sink)

    def _named_call(self) -> Waiting[bool]:
        cursor, form = self._cursor, self._format
        name, marker = yield from cursor.text_until(form.name_end, form.id_start or form.name_end)
        if not (marker and name.strip()):
            return False
        self._start_call(name.strip())
        if marker == form.id_start:
            yield from cursor.text_until(form.name_end)
        yield from cursor.skip_spaces()
        yield from self._json_arguments(self._arguments)
        return True

    def _bare_call(self) -> Waiting[bool]:
        """The arguments are turned into JSON. A call that has none may lack the braces too."""
        if not (yield from self._cursor.skip_padded(formats.CALL)):
            return False
        name, marker = yield from self._cursor.text_until("{", self._format.closer)
        if not (marker and name.strip()):
            return False
        self._start_call(name.strip())
        if marker == "{":
            yield from bare.read_object(self._cursor, self._arguments)
        else:
            self._arguments("{}")
        return True

    def _tagged_call(self) -> Waiting[bool]:
        """The arguments are turned into JSON. Only the tool's schema can tell their types."""
        cursor, separator = self._cursor, ""
        if not (yield from cursor.skip_padded(formats.FUNCTION)):
            return False
        name, marker = yield from cursor.text_until(">")
        if not (marker and name):
            return False
        self._start_call(name)
        self._arguments("{")
        schemas = tool.properties if (tool := self._tools.by_name.get(name)) else {}
        while (yield from cursor.skip_padded(formats.PARAMETER)):
            key, marker = yield from cursor.text_until(">")
            if marker:
                self._arguments(f"{separator}{to_json(key)}: ")
                yield from self._tagged_value(schemas.get(key, {}))
                separator = ", "
        if (yield from cursor.skip(formats.END_FUNCTION)) or not (yield from cursor.is_cut_here()):
            self._arguments("}")
        return True

    def _tagged_value(self, schema: Schema) -> Waiting[None]:
        cursor, ends = self._cursor, ("\n" + formats.END_PARAMETER, formats.END_PARAMETER)
        yield from cursor.skip("\n")
        if is_free_text(schema):
            self._arguments('"')
            closed = yield from cursor.until(
                ends, lambda text: self._arguments(to_json(text)[1:-1])
            )
            self._arguments('"' if closed or not cursor.cut else "")
        else:
            text, closed = yield from cursor.text_until(*ends)
            self._arguments(_typed(text, schema) if closed or not cursor.cut else "")


def _refuse_constant(word: str) -> None:
    raise ValueError(word)


def _loaded(text: str, default: Any = None) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        to_json(value).encode()  # an escape may stand for half of a character
        return value
    except (ValueError, RecursionError):
        return default


def _typed(text: str, schema: Schema) -> str:
    """The JSON for a value that has a tag. A text that is JSON is taken as such, if it may be."""
    spelt, options = bare.PYTHON_WORDS.get(text.strip(), text.strip()), schema.get("enum")
    value = _loaded(spelt, ...)
    if value is ... or (isinstance(options, list) and text in options):
        return to_json(text)
    branches = [
        b for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for b in schema[key]
    ]
    stated = [b.get("type") if isinstance(b, dict) else None for b in branches or [schema]]
    types = [kind for entry in stated for kind in (entry if isinstance(entry, list) else [entry])]
    only_text = all(kind in ("string", "null") for kind in types)
    fits = isinstance(value, str) or (value is None and "null" in types)
    return to_json(text) if only_text and not fits else spelt
