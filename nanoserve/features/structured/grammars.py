"""States the form of a reply as llguidance's grammars: a Lark grammar, and others that it names."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nanoserve.features.structured import bare, formats, tags
from nanoserve.features.structured.formats import ReasoningFormat, ToolFormat, to_json
from nanoserve.features.structured.forms import check_depth, json_grammar, output_grammar
from nanoserve.features.structured.matcher import MAX_CHARACTERS
from nanoserve.features.structured.parser import Calling, Layout
from nanoserve.features.structured.prose import BEFORE_FUNCTION
from nanoserve.features.structured.tools import ANNOTATIONS, Schema, Tool, ToolSet, is_free_text
from nanoserve.structured_params import StructuredOutputsParams

MAX_BARE_KEYS = 32  # of an object in Gemma 4's notation, whose rules are a chain of that length
LINE_BREAKS = r"/\n{0,2}/"
_ANY_TEXT = "/(?s:.)*/"


class GrammarWriter:
    """Each method returns a Lark expression, and adds the rules that this refers to."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        """`special_id` gives a marker's token, if llguidance cannot match that as text."""
        self._special_id = special_id
        self._rules: list[str] = []
        self._named: list[Schema] = []
        self._size = 0  # of those two, in characters
        self._has_any_object = False
        self._rests: dict[str, str] = {}

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        lark = lark.replace("\x7f", r"\u007f")  # JSON leaves it as it is, and Lark does not take it
        return to_json({"grammars": [{"lark_grammar": lark}, *self._named]})

    def output(self, wanted: StructuredOutputsParams) -> str:
        return self._refer(**output_grammar(wanted, self._special_id))

    def after_reasoning(
        self, form: ReasoningFormat, opened: bool, answer: str, calling: Calling | None
    ) -> str:
        """Reasoning may talk about an opener, and may hold whole calls and end with them."""
        answer = self._rule(answer)
        openers = calling[1].openers if calling and calling[0].by_name else ()
        markers = (form.closer, *openers)
        endings = [f"{self._text_through(form.closer, *markers)} {LINE_BREAKS} {answer}"]
        for opener in openers:
            assert calling
            mention = f"/{formats.MENTION}/"
            if calling[1].closer:
                mention += f" | {self._marker(calling[1].closer)}"
            call = f"{self._after_opener(*calling)[opener]} ({LINE_BREAKS} | thought)"
            endings.append(f"{self._text_through(opener, *markers)} (({mention}) thought | {call})")
        self._rules.append(f"thought: {' | '.join(endings)}")
        return "thought" if opened else f"{self._marker(form.opener)} thought | {answer}"

    def calls(self, tools: ToolSet, form: ToolFormat, answer: str | None) -> str:
        """Calls, or unless they are required an answer. That is any text, if it is None."""
        if not form.opener:
            return self._unmarked_calls(tools, form, answer)
        if not tools.by_name:
            return answer or self._prose(form)
        rests = self._after_opener(tools, form)
        call = self._rule(" | ".join(f"{self._marker(m)} {rest}" for m, rest in rests.items()))
        more = ""
        if tools.parallel and not form.listed:  # after the padding, a model may still end
            more = f"({to_json(form.padding)} {call})* {to_json(form.padding)}?"
        if tools.required:
            return f"{call} {more}"
        if answer:
            return f"{LINE_BREAKS} ({call} {more} | {answer})"
        prose = self._prose(form)
        starts = (f"{self._prose_through(m, prose)} {rest}" for m, rest in rests.items())
        return f"({' | '.join(starts)}) {more} | {prose}"

    def _prose(self, form: ToolFormat) -> str:
        """Words in which `Prose` finds no opener."""
        if not form.tags:
            return self._text_without(*form.openers)
        opened = f"({BEFORE_FUNCTION}) {to_json(formats.FUNCTION)} {_ANY_TEXT}"
        return self._terminal(f"{self._text_without(form.opener)} & ~({opened})")

    def _prose_through(self, opener: str, prose: str) -> str:
        if opener == formats.FUNCTION:
            prose = self._terminal(f"{prose} & {BEFORE_FUNCTION}")
        if self._special_id(opener) is None:
            return self._rule(f"{prose} {to_json(opener)}", "[lazy]")
        return f"{prose} {self._marker(opener)}"

    def maybe_after_opener(self, form: ToolFormat, answer: str) -> str:
        return f"({self._marker(form.opener)} {to_json(form.padding)})? {answer}"

    def any_of(self, markers: list[str]) -> str:
        """A last choice keeps llguidance from forcing one way to divide the markers into tokens."""
        return " | ".join([*map(self._marker, markers), '""'])

    def _unmarked_calls(self, tools: ToolSet, form: ToolFormat, answer: str | None) -> str:
        """Llama's. An answer in words must not start as a call does."""
        options = [] if tools.required else [answer or r"/([^\s{\[](?s:.)*)?/"]
        if tools.by_name:
            lead = self._special_id(form.lead)
            start = "" if lead is None else f"<[{lead}]>?"
            options.append(f"{start} {self._one_call(tools, form)}")
        return " | ".join(options)

    def _after_opener(self, tools: ToolSet, form: ToolFormat) -> dict[str, str]:
        """For each opener, the rule for what follows it. The rules are written only once."""
        if self._rests:
            return self._rests
        pad = to_json(form.padding)
        one = self._one_call(tools, form)
        end = f"{pad} {self._marker(form.closer)}"
        if form.listed:
            one = f'"[" {one} (", " {one})* "]"' if tools.parallel else f'"[" {one} "]"'
        start = f"{pad} {to_json(formats.FUNCTION)}" if form.tags else pad
        self._rests = dict.fromkeys(form.openers, self._rule(f"{start} {one} {end}"))
        if form.tags:  # a model that leaves out the opener may leave out the closer too
            self._rests[formats.FUNCTION] = self._rule(f"{one} ({end})?")
        return self._rests

    def _one_call(self, tools: ToolSet, form: ToolFormat) -> str:
        calls = (self._call(name, tool, tools, form) for name, tool in tools.by_name.items())
        return self._rule(" | ".join(calls))

    def channels(self, layout: Layout, answer: str | None, may_reason: bool) -> str:
        """gpt-oss's: any reasoning, and then one call or the answer. Each is a message."""
        start, channel, constrain, message, end = map(self._marker, formats.HEADER_MARKERS)
        tools = layout.calling[0] if layout.calling else ToolSet({}, False, False)
        text = self._text_without(*formats.HEADER_MARKERS)
        endings = [] if tools.required else [f'{channel} "final" {message} ({answer or text})']
        for name, tool in tools.by_name.items():
            to = to_json(f" to=functions.{name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary")'
            header += f' " " {constrain}? "json"'
            endings.append(f"{header} {message} {self._arguments(tool, tools.required)}")
        ending = f"({' | '.join(endings)})"
        rest_of_message = f'{text} {end} {start} "assistant"'
        if not may_reason:
            return ending
        if layout.is_answering and not tools.required:
            return answer or text
        if layout.is_answering or layout.is_reasoning:
            return f"{rest_of_message} {ending}"
        return f'({channel} "analysis" {message} {rest_of_message})? {ending}'

    def _arguments(self, tool: Tool, required: bool) -> str:
        """Unless the schema says otherwise, a model may not invent parameters."""
        if not (required or tool.strict):
            return self._json({"type": "object"})
        schema = {"type": "object"} | tool.parameters
        if not schema.keys() & {"additionalProperties", "$ref", "allOf", "anyOf", "oneOf"}:
            listed = schema.get("properties", {})
            if tool.unlisted and isinstance(listed, dict):
                schema["properties"] = listed | {key: {} for key in tool.unlisted}
            schema["additionalProperties"] = False
        return self._json(schema)

    def _call(self, name: str, tool: Tool, tools: ToolSet, form: ToolFormat) -> str:
        checked = tools.checks(tool)
        if form.tags:
            lines = " ".join(self._tagged(tool)) if checked else self._any_tagged()
            start = to_json(f"{name}>\n")
            return f"{start} {lines} {to_json(formats.END_FUNCTION)}"
        if form.bare_keys:
            if "{" in name:
                raise ValueError(f"this model cannot call a tool with {{ in its name: {name!r}")
            arguments = self._bare_arguments(tool) if checked else self._any_bare_object()
            return f"{to_json(formats.CALL + name)} {arguments}"
        arguments = self._arguments(tool, tools.required)
        if form.name_end:
            call_id = form.id_start and self._marker(form.id_start) + " /[a-zA-Z0-9]{9}/"
            return f"{to_json(name)} {call_id} {self._marker(form.name_end)} {arguments}"
        # The pieces are JSON's own. llguidance's lexer takes the longest match and never goes
        # back, so a longer piece would shut out an answer that starts with the same characters.
        named = f'{to_json(to_json("name"))} ": " {to_json(to_json(name))}'
        argued = f'{to_json(to_json(form.arguments_key))} ": " {arguments}'
        return f'"{{" ({named} ", " {argued} | {argued} ", " {named}) "}}"'

    def _tagged(self, tool: Tool) -> Iterator[str]:
        """A string that has a pattern or a length is written as JSON, in quotes."""
        given = tool.parameters
        simple = {"type", "properties", "required", "additionalProperties"}
        simple |= {"$schema", "$defs", "definitions", *ANNOTATIONS}
        if others := given.keys() - simple:
            raise ValueError(f"this model's tool calls cannot be held to {min(others)!r}")
        keys = [*tool.properties, *tool.unlisted]
        required = set(given.get("required", []))
        for key in keys:
            if ">\n" in key:
                raise ValueError(f"this model cannot write the parameter {key[:100]!r}")
            is_listed = key in tool.properties
            stated = given["properties"][key] if is_listed else given.get("additionalProperties")
            if stated is False and key in required:
                raise ValueError(f"a tool both requires and forbids the parameter {key[:100]!r}")
            if stated is not False:
                start = to_json(f"{formats.PARAMETER}{key}>\n")
                line = self._rule(f"{start} {self._tagged_value(tool, key)}")
                yield line if key in required else f"{line}?"

    def _tagged_value(self, tool: Tool, key: str) -> str:
        """Only a value that has references gets a copy of the tool's whole schema."""
        end = f"\n{formats.END_PARAMETER}\n"
        schema = tool.properties.get(key, {})
        if options := tags.listed_texts(schema):
            return f"({' | '.join(to_json(option + end) for option in options)})"
        if tags.is_written_plainly(schema):
            return self._tagged_text()
        given = tool.parameters
        if key not in tool.properties and isinstance(given.get("additionalProperties"), dict):
            schema = tool.part("additionalProperties")
        elif '"$ref"' in to_json(schema):
            schema = tool.part("properties", key)
        draft = {"$schema": given["$schema"]} if "$schema" in given else {}
        return f"{self._json(schema | draft)} {to_json(end)}"

    def _tagged_text(self) -> str:
        """Within a line, the closing tag is part of the value."""
        return self._text_through(f"{formats.END_PARAMETER}\n")

    def _any_tagged(self) -> str:
        return rf"({to_json(formats.PARAMETER)} /[^>\n]+>\n/ {self._tagged_text()})*"

    def _any_bare_object(self) -> str:
        if not self._has_any_object:
            self._has_any_object = True
            number = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
            scalar = f'{self._bare_string()} | {number} | "true" | "false" | "null"'
            self._rules += [
                'any_object: "{" (any_pair ("," any_pair)*)? "}"',
                r'any_pair: /[A-Za-z0-9_.$-]+/ ":" any_value',
                f'any_value: {scalar} | any_object | "[" (any_value ("," any_value)*)? "]"',
            ]
        return "any_object"

    def _bare_arguments(self, tool: Tool) -> str:
        """A reference needs the whole schema, so a schema that has one stays in one piece."""
        schema = {"type": "object"} | tool.parameters
        check_depth(schema)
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
        options = schema.get("enum")
        quote = self._marker(bare.QUOTE)
        listed = _is_only(schema, "string", "enum") and isinstance(options, list) and options
        if listed and all(isinstance(text, str) and "<" not in text for text in listed):
            return f"{quote} ({' | '.join(map(to_json, listed))}) {quote}"
        return self._json(schema)

    def _bare_string(self) -> str:
        return f"{self._marker(bare.QUOTE)} {self._text_through(bare.QUOTE)}"

    def _bare_object(self, schema: Schema) -> str:
        """The keys are sorted, as Gemma 4's template shows them. The rules start from the last."""
        first = '""'  # the pairs from this key on: if none came before, and if some did
        later = '""'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            pair = self._rule(f"{to_json(key + ':')} {self._bare_value(schema['properties'][key])}")
            if key in schema.get("required", []):
                first = f"{pair} {later}"
                later = f'"," {pair} {later}'
            else:
                first = f"{pair} {later} | {first}"
                later = f'("," {pair})? {later}'
            first = self._rule(first)
            later = self._rule(later)
        return f'"{{" {first} "}}"'

    def _json(self, schema: Schema) -> str:
        return self._refer(**json_grammar(schema))

    def _marker(self, text: str) -> str:
        token = self._special_id(text)
        return to_json(text) if token is None else f"<[{token}]>"

    def _text_without(self, *markers: str) -> str:
        any_marker = " | ".join(map(to_json, markers))
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({any_marker}) {_ANY_TEXT})")

    def _text_through(self, marker: str, *others: str) -> str:
        """Any text, up to and including the marker."""
        if self._special_id(marker) is None:
            text = self._text_without(*others) if others else _ANY_TEXT
            return self._rule(f"{text} {to_json(marker)}", "[lazy]")
        return f"{self._text_without(marker, *others)} {self._marker(marker)}"

    def _rule(self, expression: str, attributes: str = "", prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        self._count(self._rules[-1])
        return name

    def _terminal(self, expression: str) -> str:
        return self._rule(expression, prefix="TEXT")

    def _refer(self, **grammar: Any) -> str:
        self._named.append({"name": f"grammar_{len(self._named)}", **grammar})
        self._count(to_json(grammar))
        return f"@{self._named[-1]['name']}"

    def _count(self, text: str) -> None:
        """Parameters may share a definition, so grammars can be far larger than their schemas."""
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            raise ValueError(f"the schemas have more than {MAX_CHARACTERS:,} characters in all")


def _is_only(schema: Schema, kind: str, *keywords: str) -> bool:
    """Whether it has this type, and nothing else but these keywords restricts its values."""
    return schema.get("type") == kind and schema.keys() <= {"type", *keywords, *ANNOTATIONS}


def _has_bare_keys(schema: Schema) -> bool:
    """Whether it is an object that only lists its properties, and their names need no quotes."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    return (
        _is_only(schema, "object", "properties", "required", "additionalProperties", "$schema")
        and schema.get("additionalProperties", False) is False
        and isinstance(listed, dict)
        and 0 < len(listed) <= MAX_BARE_KEYS
        and all(re.fullmatch(r"[\w.-]+", key) and listed[key] is not False for key in listed)
        and isinstance(required, list)
        and all(key in list(listed) for key in required)
    )
