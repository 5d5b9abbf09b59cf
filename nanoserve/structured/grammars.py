"""States the form of a reply as llguidance's grammars: a Lark grammar, and others that it names."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from nanoserve.sampling_params import StructuredOutputsParams
from nanoserve.structured import bare, formats
from nanoserve.structured.formats import ReasoningFormat, ToolFormat, to_json
from nanoserve.structured.tools import ANNOTATIONS, Schema, Tool, ToolSet, is_free_text

MAX_DEPTH = 64  # of the lists and objects in a schema
MAX_BARE_KEYS = 32  # of an object in Gemma 4's notation, whose rules are a chain of that length
_ANY_TEXT = "/(?s:.)*/"
# Keywords whose values are data and not schemas; and those whose keys are names and not keywords.
_DATA = ("const", "enum", "default", "examples")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")


class GrammarWriter:
    """Each method returns a Lark expression, and adds the rules that this refers to."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        """`special_id` gives a marker's token, if llguidance cannot match that as text."""
        self._special_id, self._rules, self._named = special_id, list[str](), list[Schema]()

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        lark = lark.replace("\x7f", r"\u007f")  # JSON leaves it as it is, and Lark does not take it
        return to_json({"grammars": [{"lark_grammar": lark}, *self._named]})

    def output(self, wanted: StructuredOutputsParams) -> str:
        if wanted.regex is not None:
            return self._refer(**json.loads(grammar_from("regex", wanted.regex))["grammars"][0])
        if wanted.choice is not None:
            return self._terminal(" | ".join(map(to_json, wanted.choice)))
        if wanted.grammar is not None:
            try:
                return self._refer(lark_grammar=any_to_lark(wanted.grammar))
            except Exception as error:  # the converter raises no narrower type
                raise ValueError(f"the grammar is neither Lark nor GBNF: {error}") from None
        schema = {"type": "object"} if wanted.json_object else json.loads(wanted.json)
        spaces = None if wanted.disable_any_whitespace else wanted.whitespace_pattern
        return self._json(schema, wanted.disable_additional_properties, spaces)

    def after_reasoning(self, form: ReasoningFormat, opened: bool, answer: str) -> str:
        thought = f"{self._text_through(form.closer)} /\\n{{0,2}}/"
        thought = thought if opened else f"({self._marker(form.opener)} {thought})?"
        return f"{thought} ({answer})"

    def calls(self, tools: ToolSet, form: ToolFormat, answer: str | None) -> str:
        """Calls, or unless they are required an answer. That is any text, if it is None."""
        pad = to_json(form.padding)
        one = self._rule(
            " | ".join(self._call(*pair, tools, form) for pair in tools.by_name.items())
        )
        if form.listed:
            one = f'"[" {one} (", " {one})* "]"' if tools.parallel else f'"[" {one} "]"'
        opener = self._marker(form.opener)
        rest = self._rule(f"{pad} {one} {pad} {self._marker(form.closer)}")
        if tools.parallel and form.opener and not form.listed:
            rest = f"{rest} ({pad} {opener} {rest})*"
        if (lead := self._special_id(form.lead)) is not None:
            opener = f"<[{lead}]>?"
        if tools.required:
            return f"{opener} {rest}"
        if answer:
            return f"{opener} {rest} | {answer}"
        if not form.opener:
            return rf"{opener} {rest} | /([^\s{{\[](?s:.)*)?/"
        starts = (self._text_through(marker, *form.openers) for marker in form.openers)
        return f"({' | '.join(starts)}) {rest} | {self._text_without(*form.openers)}"

    def channels(self, tools: ToolSet | None, answer: str | None) -> str:
        """gpt-oss's: any reasoning, and then one call or the answer. Each is a message."""
        start, channel, constrain, message, end = map(self._marker, formats.HEADER_MARKERS)
        endings = (
            []
            if tools and tools.required
            else [f'{channel} "final" {message} ({answer or self._terminal(_ANY_TEXT)})']
        )
        for name, tool in tools.by_name.items() if tools else ():
            to = to_json(f" to=functions.{name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary")'
            header += f' " " {constrain}? "json"'
            endings.append(
                f"{header} {message} {self._arguments(tool, bool(tools and tools.required))}"
            )
        thought = (
            f'{channel} "analysis" {message} {self._terminal(_ANY_TEXT)} {end} {start} "assistant"'
        )
        return f"({thought})? ({' | '.join(endings)})"

    def _arguments(self, tool: Tool, required: bool) -> str:
        """Unless the schema says otherwise, a model may not invent parameters."""
        schema = (
            {"additionalProperties": False} | tool.parameters if required or tool.strict else {}
        )
        if any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf")):
            schema = tool.parameters
        return self._json({"type": "object"} | schema)

    def _call(self, name: str, tool: Tool, tools: ToolSet, form: ToolFormat) -> str:
        checked = tools.required or tool.strict
        if form.tags:
            lines = " ".join(self._tagged(tool)) if checked else self._any_tagged()
            start = to_json(f"{formats.FUNCTION}{name}>\n")
            return f"{start} {lines} {to_json(formats.END_FUNCTION)}"
        if form.bare_keys:
            if "{" in name:
                raise ValueError(f"this model cannot call a tool with {{ in its name: {name!r}")
            anything = f'"{{" (/[^<]+/ | {self._bare_string()})*'
            arguments = self._bare_arguments(tool) if checked else anything
            return f"{to_json(formats.CALL + name)} {arguments}"
        arguments = self._arguments(tool, tools.required)
        if form.name_end:
            call_id = form.id_start and self._marker(form.id_start) + " /[a-zA-Z0-9]{9}/"
            return f"{to_json(name)} {call_id} {self._marker(form.name_end)} {arguments}"
        start = f'{{"name": {to_json(name)}, "{form.arguments_key}": '
        return f'{to_json(start)} {arguments} "}}"'

    def _tagged(self, tool: Tool) -> Iterator[str]:
        """A string that has a pattern or a length is written as JSON, in quotes."""
        shared = {k: tool.parameters[k] for k in ("$defs", "definitions") if k in tool.parameters}
        required, end = tool.parameters.get("required", []), to_json(f"\n{formats.END_PARAMETER}")
        simple = {"type", "properties", "required", "additionalProperties", "$schema", *shared}
        if others := tool.parameters.keys() - simple - set(ANNOTATIONS):
            raise ValueError(f"this model's tool calls cannot be held to {min(others)!r}")
        if not isinstance(required, list) or any(
            key not in list(tool.properties) for key in required
        ):
            raise ValueError("a tool's `required` must be a list of its properties")
        for key, schema in tool.properties.items():
            options = schema.get("enum")
            if is_free_text(schema):
                value = self._text_through(formats.END_PARAMETER)
            elif isinstance(options, list) and options and {*map(type, options)} == {str}:
                value = f"({' | '.join(map(to_json, options))}) {end}"
            else:
                value = f"{self._json(shared | schema)} {end}"
            start = to_json(f"{formats.PARAMETER}{key}>\n")
            yield f'({start} {value} "\\n"){"" if key in required else "?"}'

    def _any_tagged(self) -> str:
        value = self._text_through(formats.END_PARAMETER)
        return rf'({to_json(formats.PARAMETER)} /[^>\n]+>\n/ {value} "\n")*'

    def _bare_arguments(self, tool: Tool) -> str:
        """A reference needs the whole schema, so a schema that has one stays in one piece."""
        schema = _checked({"type": "object"} | tool.parameters, closed=False)
        if _has_bare_keys(schema) and '"$ref"' not in to_json(schema):
            return self._bare_object(schema)
        return self._arguments(tool, required=True)

    def _bare_value(self, schema: Any) -> str:
        """In Gemma 4's notation, or else as JSON. Numbers, booleans and null are alike in both."""
        if not isinstance(schema, dict):
            return self._json({"allOf": [schema]})
        if is_free_text(schema):
            return self._bare_string()
        if _has_bare_keys(schema):
            return self._bare_object(schema)
        if _is_only(schema, "array", "items") and schema.get("items"):
            item = self._rule(self._bare_value(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        options, quote = schema.get("enum"), self._marker(bare.QUOTE)
        listed = _is_only(schema, "string", "enum") and isinstance(options, list) and options
        if listed and all(isinstance(text, str) and "<" not in text for text in listed):
            return f"{quote} ({' | '.join(map(to_json, listed))}) {quote}"
        return self._json(schema)

    def _bare_string(self) -> str:
        return f"{self._marker(bare.QUOTE)} {self._text_through(bare.QUOTE)}"

    def _bare_object(self, schema: Schema) -> str:
        """The keys are sorted, as Gemma 4's template shows them. The rules start from the last."""
        first = later = '""'  # the pairs from this key on: if none came before, and if some did
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            pair = self._rule(f"{to_json(key + ':')} {self._bare_value(schema['properties'][key])}")
            if key in schema.get("required", []):
                first, later = f"{pair} {later}", f'"," {pair} {later}'
            else:
                first, later = f"{pair} {later} | {first}", f'("," {pair})? {later}'
            first, later = self._rule(first), self._rule(later)
        return f'"{{" {first} "}}"'

    def _json(self, schema: Schema, closed: bool = False, spaces: str | None = None) -> str:
        """By default it is spaced as `json.dumps` does, so that more of its tokens are forced."""
        options: Schema = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": ": ",
        }
        options = options if spaces is None else {"whitespace_pattern": spaces}
        return self._refer(json_schema=_checked(schema, closed) | {"x-guidance": options})

    def _marker(self, text: str) -> str:
        token = self._special_id(text)
        return to_json(text) if token is None else f"<[{token}]>"

    def _text_without(self, *markers: str) -> str:
        any_marker = " | ".join(map(to_json, markers))
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({any_marker}) {_ANY_TEXT})")

    def _text_through(self, marker: str, *others: str) -> str:
        """Any text, up to and including the marker."""
        if self._special_id(marker) is None:
            return self._rule(f"{_ANY_TEXT} {to_json(marker)}", "[lazy]")
        return f"{self._text_without(marker, *others)} {self._marker(marker)}"

    def _rule(self, expression: str, attributes: str = "", prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _terminal(self, expression: str) -> str:
        return self._rule(expression, prefix="TEXT")

    def _refer(self, **grammar: Any) -> str:
        self._named.append({"name": f"grammar_{len(self._named)}", **grammar})
        return f"@{self._named[-1]['name']}"


def _is_only(schema: Schema, kind: str, *keywords: str) -> bool:
    """Whether it has this type, and nothing else but these keywords restricts its values."""
    return schema.get("type") == kind and schema.keys() <= {"type", *keywords, *ANNOTATIONS}


def _has_bare_keys(schema: Schema) -> bool:
    """Whether it is an object that only lists its properties, and their names need no quotes."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        _is_only(schema, "object", "properties", "required", "additionalProperties", "$schema")
        and schema.get("additionalProperties", False) is False
        and isinstance(listed, dict)
        and 0 < len(listed) <= MAX_BARE_KEYS
        and all(re.fullmatch(r"[\w.-]+", key) and listed[key] is not False for key in listed)
        and isinstance(required, list)
        and all(key in list(listed) for key in required)
    )


def _checked(value: Any, closed: bool, depth: int = 0, key: str = "") -> Any:
    """A copy of a schema. If `closed`, its objects allow only the properties that they list."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, list):
        return [_checked(item, closed, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    copy, names = {}, key in _NAMING
    for name, item in value.items():
        is_data = not names and name in _DATA
        copy[name] = _checked(item, closed and not is_data, depth + 1, "" if names else name)
    return (
        {"additionalProperties": False} | copy
        if closed and not names and "properties" in copy
        else copy
    )
