"""Reads the tool calls that follow one opener.

Models slip into one another's formats, so the text after the opener decides how it is read. A call
that cannot be mended beyond doubt raises `MisspeltError`, and the parser gives its text as content.
"""

import json
import re
from collections.abc import Callable
from typing import Literal

from nanoserve.features.structured import formats
from nanoserve.features.structured.cursor import SPACES, Cursor, MisspeltError, Sink, Waiting
from nanoserve.features.structured.formats import ToolFormat
from nanoserve.features.structured.prose import FENCE
from nanoserve.features.structured.tags import TagReader, tag_name
from nanoserve.features.structured.tools import Tool, ToolSet
from nanoserve.features.structured.values import ValueReader, as_json

Report = Callable[[Literal["call", "arguments"], str], None]

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_IDLE_KEYS = ("id", "type")
_NAME_LETTER = re.compile(r"[\w.:/-]")
_MARKED_NAME_LETTER = re.compile(r"[^<\[{(\n]")
_UNKNOWN_TOOL = Tool({}, strict=False)


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: ToolSet,
        form: ToolFormat,
        report: Report,
        *,
        enforced: bool,  # a grammar has allowed only the format's own spelling
    ) -> None:
        self._cursor = cursor
        self._tools = tools
        self._form = form
        self._report = report
        self._enforced = enforced
        self._is_marked = True  # without an opener, only a tool's name tells a call from an answer
        self._is_closed = False  # the format's closer has been read

    def after_opener(self, opener: str) -> Waiting[None]:
        cursor = self._cursor
        self._is_marked = opener != formats.FUNCTION
        if opener == formats.FUNCTION:
            cursor.at -= len(opener)
        if self._enforced:
            yield from self._enforced_calls()
            return
        yield from self._skip_all(self._form.opener)  # models repeat it
        yield from self._calls()

    def without_opener(self) -> Waiting[None]:
        """Calls at the start of a reply. Qwen2.5-Coder has them in the tags that list its tools."""
        cursor = self._cursor
        self._is_marked = False
        is_wrapped = yield from cursor.skip_padded("<tools>")
        is_native = not self._form.opener and (yield from cursor.sees("{", "["))
        yield from self._calls()
        if is_wrapped:
            yield from cursor.skip_padded("</tools>")
        if not (is_native or (yield from cursor.sees_end())):  # it is only an example, in prose
            raise MisspeltError

    def to_recipient(self, name: str) -> Waiting[None]:
        """gpt-oss's, whose header has given the name."""
        self._start(name)
        yield from self._cursor.skip_spaces()
        if not (yield from self._cursor.sees(formats.END)):
            yield from self._arguments(self._add_arguments)
        else:
            self._add_arguments("{}")
        yield from self._check_end()

    def check_rest(self) -> Waiting[None]:
        """Raise if the text after the calls may belong to them. Otherwise the cursor stays.

        A value can spell the end of its own call, and a model can close a call too early. Both
        leave other text between the call's apparent end and a later closer.
        """
        cursor = self._cursor
        form = self._form
        if self._enforced:
            return
        start = cursor.at
        next_starts = formats.HEADER_MARKERS if form.channels else form.openers
        if (yield from cursor.sees(*next_starts)) or (yield from cursor.sees_end()):
            return
        if form.closer and not self._is_closed:
            raise MisspeltError
        closers = (form.closer or "}", formats.END_PARAMETER, formats.END_FUNCTION)
        while (marker := (yield from cursor.skip_past(*closers, *next_starts))) in next_starts:
            if form.channels or not re.match(formats.MENTION, (yield from cursor.peek(2))):
                break
        if marker in closers:
            cursor.at -= len(marker)
            raise MisspeltError
        cursor.at = start
        if not (marker or self._is_closed) and cursor.cut:  # a closer may have been about to come
            raise MisspeltError

    def _skip_all(self, *markers: str) -> Waiting[set[str]]:
        """Pass these markers, in any order and number, and return those that were there."""
        found = set()
        while (yield from self._cursor.sees(*markers)):
            yield from self._cursor.skip_spaces()
            found.add((yield from self._cursor.skip_any(*markers)))
        return found

    def _enforced_calls(self) -> Waiting[None]:
        """Read what the grammar allows and no further, as free text may follow in reasoning."""
        cursor = self._cursor
        if self._form.name_end:  # a name may start like any other spelling
            yield from self._named_call()
        elif self._form.listed:
            yield from cursor.expect("[")
            yield from self._call()
            while (yield from cursor.skip(",")):
                yield from self._call()
            yield from cursor.expect("]")
        else:
            yield from self._call()
            yield from cursor.skip_padded(self._form.closer)

    def _calls(self) -> Waiting[None]:
        """One call or several. Models write a list even where their format has none."""
        cursor = self._cursor
        is_fenced = yield from cursor.skip_padded(FENCE)
        if is_fenced:
            yield from cursor.skip_any("json", "xml")
            yield from self._skip_all(self._form.opener)
        yield from cursor.skip_padded("[")
        yield from self._call()
        while (yield from self._has_next_call()):
            yield from self._call()
        yield from self._check_end()
        closers = yield from self._skip_all(formats.END_FUNCTION, self._form.closer)
        if is_fenced:
            yield from cursor.skip_padded(FENCE)
            closers |= yield from self._skip_all(self._form.closer)
        self._is_closed = self._form.closer in closers

    def _has_next_call(self) -> Waiting[bool]:
        cursor = self._cursor
        yield from cursor.skip_spaces(SPACES + "}")
        has_separator = yield from cursor.skip_any(",", ";")
        if (yield from cursor.sees("]", self._form.closer)) or (yield from cursor.sees_end()):
            return False
        return bool(has_separator) or (yield from cursor.sees("{", formats.FUNCTION))

    def _check_end(self) -> Waiting[None]:
        """Spare closing brackets mean nothing, unless more of the arguments follow them."""
        yield from self._cursor.skip_spaces(SPACES + "}]")
        if (yield from self._cursor.sees(",", ":", '"')):
            raise MisspeltError

    def _call(self) -> Waiting[None]:
        cursor = self._cursor
        if (yield from cursor.skip_padded("{")):
            yield from cursor.skip("{")  # Qwen2.5's template shows doubled braces
            yield from self._json_call()
        elif (yield from cursor.skip(formats.FUNCTION.removesuffix("="))):
            yield from self._tagged_call()
        elif self._form.bare_keys and (yield from cursor.skip(formats.CALL)):
            yield from self._bare_call()
        else:
            yield from self._named_call()

    def _start(self, name: str) -> Tool:
        known = self._tools.by_name
        if name not in known and name.removeprefix("functions.") in known:
            name = name.removeprefix("functions.")
        if name not in known and not (self._is_marked and name and name.isprintable()):
            raise MisspeltError
        self._report("call", name)
        return known.get(name, _UNKNOWN_TOOL)

    def _add_arguments(self, text: str) -> None:
        self._report("arguments", text)

    def _arguments(self, sink: Sink) -> Waiting[None]:
        cursor = self._cursor
        if (yield from cursor.sees("{", "(")):
            closer = formats.END if self._form.channels else self._form.closer
            reader = ValueReader(cursor, sink, closer, self._form.bare_keys, self._enforced)
            yield from reader.arguments()
            return
        text = _text_of((yield from self._value()))  # some models put the JSON into a string
        spelt = as_json(text) if text.strip() else "{}"
        if spelt is None or not spelt.startswith("{"):
            raise MisspeltError
        sink(spelt)

    def _value(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from ValueReader(self._cursor, pieces.append, self._form.closer).value()
        return "".join(pieces)

    def _key(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._cursor.skip_spaces()
        yield from ValueReader(self._cursor, pieces.append).key()
        yield from self._cursor.expect(":")
        yield from self._cursor.skip_spaces()
        return _text_of("".join(pieces))

    def _json_call(self) -> Waiting[None]:
        """Read on from the opening brace. The name may come before or after the arguments."""
        cursor = self._cursor
        tool = None
        early: list[str] = []  # arguments that wait for the name
        has_arguments = False
        others: dict[str, str] = {}
        while True:
            key = yield from self._key()
            if key == "function" and (yield from cursor.skip("{")):  # OpenAI's form of a call
                continue
            if key in _NAME_KEYS and tool is None:
                tool = self._start(_text_of((yield from self._value())))
                self._add_arguments("".join(early))
            elif key in _ARGUMENT_KEYS and not has_arguments and not _is_parameter(key, tool):
                has_arguments = True
                yield from self._arguments(self._add_arguments if tool else early.append)
            elif key in others or not (self._is_marked or tool or key in _IDLE_KEYS):
                raise MisspeltError
            else:
                others[key] = yield from self._value()
            if not (yield from self._has_next_key()):
                break
        if tool is None:
            raise MisspeltError
        listed = tool.properties
        stray = [key for key in others if key in listed or key not in _IDLE_KEYS]
        if has_arguments:
            if stray:  # a brace closed too early, or the object holds a second call
                raise MisspeltError
        elif self._is_marked and all(key in listed for key in stray):  # they stand beside the name
            pairs = (f"{formats.to_json(key)}: {others[key]}" for key in stray)
            self._add_arguments("{" + ", ".join(pairs) + "}")
        else:
            raise MisspeltError

    def _has_next_key(self) -> Waiting[bool]:
        cursor = self._cursor
        has_comma = yield from cursor.skip_padded(",")
        if (yield from cursor.skip_padded("}")):
            return False
        if has_comma:
            return True
        if (yield from cursor.sees("]", self._form.closer)):
            return False
        if (yield from cursor.model_ended_here()):
            return False
        raise MisspeltError

    def _tagged_call(self) -> Waiting[None]:
        cursor = self._cursor
        if self._enforced:
            yield from cursor.expect("=")
            name, marker = yield from cursor.text_until(">")
            name = name if marker else ""
        else:
            name = yield from tag_name(cursor)
        tool = self._start(name)
        reader = TagReader(cursor, self._add_arguments, tool, self._form.closer)
        if self._enforced:
            yield from reader.enforced_arguments(self._tools.checks(tool))
        else:
            yield from reader.arguments()

    def _bare_call(self) -> Waiting[None]:
        """Gemma 4's. A call that has no arguments may lack the braces too."""
        cursor = self._cursor
        name = yield from self._name("{")
        if not (yield from cursor.peek()):
            raise MisspeltError
        self._start(name)
        if (yield from cursor.sees(self._form.closer)):
            self._add_arguments("{}")
        else:
            yield from self._arguments(self._add_arguments)

    def _named_call(self) -> Waiting[None]:
        """A name and then its arguments: after Mistral's markers, or as Python calls a function."""
        cursor = self._cursor
        form = self._form
        name = yield from self._name("[")
        marker = yield from cursor.skip_any(form.name_end, form.id_start)
        if marker and marker == form.id_start:
            yield from cursor.text_until(form.name_end)
        if not marker and not (name in self._tools.by_name and (yield from cursor.sees("{", "("))):
            raise MisspeltError
        self._start(name)
        yield from cursor.skip_spaces()
        yield from self._arguments(self._add_arguments)

    def _name(self, end: str) -> Waiting[str]:
        """A name without quotes. Under a grammar, `end` is the character that follows it."""
        if self._enforced:
            return (yield from self._cursor.word(re.compile(f"[^{re.escape(end)}]")))
        if self._is_marked and (self._form.name_end or self._form.bare_keys):
            return (yield from self._cursor.word(_MARKED_NAME_LETTER)).strip()
        return (yield from self._known_name())

    def _known_name(self) -> Waiting[str]:
        """It gives up at the first letter that no tool's name has, so no answer has to wait."""
        cursor = self._cursor
        name = ""
        while _NAME_LETTER.match(letter := (yield from cursor.peek())):
            name += letter
            if not any(known.startswith(name) for known in self._tools.by_name):
                raise MisspeltError
            cursor.at += 1
        return name


def _is_parameter(key: str, tool: Tool | None) -> bool:
    """Whether a rare word for the arguments is rather the name of one of them."""
    return key not in _ARGUMENT_KEYS[:2] and tool is not None and key in tool.properties


def _text_of(spelt: str) -> str:
    """The text of a JSON string. That of null is empty."""
    if spelt == "null":
        return ""
    if not spelt.startswith('"'):
        raise MisspeltError
    text: str = json.loads(spelt)
    return text
