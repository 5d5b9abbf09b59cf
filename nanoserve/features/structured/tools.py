"""Checks the tools of a conversation, and which of them the model may or must call."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from nanoserve.structured_params import schema_text
from nanoserve.support import checks
from nanoserve.text.replies import Conversation

MAX_TOOLS = 512
MAX_NAME = 128

Schema = dict[str, Any]
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class Tool:
    parameters: Schema
    strict: bool

    @cached_property
    def properties(self) -> dict[str, Schema]:
        """Each parameter's schema. One that is only a reference is replaced by its target."""
        found: dict[str, Schema] = {}
        for branch in self.branches(self.parameters):
            listed = branch.get("properties")
            for name, schema in listed.items() if isinstance(listed, dict) else ():
                found.setdefault(name, self._resolved(schema))
        return found

    @cached_property
    def unlisted(self) -> list[str]:
        """The parameters that are required, though `properties` does not list them."""
        required = self.parameters.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise ValueError("a tool's `required` must be a list of names")
        return [key for key in dict.fromkeys(required) if key not in self.properties]

    def part(self, *steps: str) -> Schema:
        """A schema for what is at this path, in which references still mean what they did."""
        pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in steps)
        whole = self.parameters | {"$id": "tool", "id": "tool"}  # draft 4 spells it `id`
        return {"$ref": f"tool#{quote(pointer)}", "$defs": {"tool": whole}}

    def branches(self, schema: Schema) -> Iterator[Schema]:
        """The schema, and all that it refers to or combines. References may form a circle."""
        waiting = [schema]
        seen = set()
        while waiting:
            branch = waiting.pop()
            if not isinstance(branch, dict) or id(branch) in seen:
                continue
            seen.add(id(branch))
            yield branch
            waiting.append(self._target(branch))
            for key in ("anyOf", "oneOf", "allOf"):
                if isinstance(branch.get(key), list):
                    waiting += branch[key]

    def types(self, schema: Schema) -> list[Any]:
        """The types that a value may have. It is empty if the schema does not say."""
        types = []
        for branch in self.branches(schema):
            stated = branch.get("type", [])
            types += stated if isinstance(stated, list) else [stated]
            options = [branch["const"]] if "const" in branch else branch.get("enum")
            if isinstance(options, list):
                types += [_JSON_TYPES[type(option)] for option in options]
            if branch.get("nullable") is True and types:  # OpenAPI's word, which many tools use
                types.append("null")
        return types

    def _target(self, schema: Schema) -> Any:
        """Only pointers are followed, as `Document` can take too long for this process."""
        path = schema.get("$ref")
        if not (isinstance(path, str) and path.partition("/")[0] == "#"):
            return None
        target: Any = self.parameters
        for step in unquote(path).split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target

    def _resolved(self, schema: Any) -> Schema:
        if isinstance(schema, dict) and schema.keys() <= {"$ref", *ANNOTATIONS}:
            schema = self._target(schema) or schema
        return schema if isinstance(schema, dict) else {}


_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_JSON_TYPES |= {list: "array", dict: "object", type(None): "null"}
ANNOTATIONS = ("title", "description", "default", "examples")  # these restrict no value


def is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() <= {"type", *ANNOTATIONS}


@dataclass(frozen=True)
class ToolSet:
    by_name: dict[str, Tool]  # those that may be called
    required: bool
    parallel: bool
    restricted: bool = False  # the prompt shows more tools than these

    @property
    def enforced(self) -> bool:
        is_strict = any(tool.strict for tool in self.by_name.values())
        return self.required or self.restricted or is_strict

    def checks(self, tool: Tool) -> bool:
        """Whether a grammar holds this tool's arguments to its schema."""
        return self.required or tool.strict


def read_tools(chat: Conversation) -> ToolSet | None:
    """None if no tool may be called."""
    given = list(chat.tools or ())
    if len(given) > MAX_TOOLS:
        raise ValueError(f"there are {len(given)} tools, and the limit is {MAX_TOOLS}")
    choice = chat.tool_choice
    built_in = [] if choice is not None else list(filter(_is_built_in, given))
    tools: dict[str, Tool] = {}
    for entry in given:
        if choice is None and _is_built_in(entry):
            continue
        name, function = _function(entry, "each of tools")
        text = schema_text(f"the schema of the tool {name!r}", function.get("parameters") or {})
        strict = checks.flag(f"strict, in the tool {name!r},", function.get("strict") or False)
        tool = Tool(json.loads(text), strict)
        if name in tools and (choice is not None or tools[name] != tool):
            raise ValueError(f"two tools are named {name!r}")
        tools[name] = tool
    if built_in and (chat.answer_schema or any(tool.strict for tool in tools.values())):
        raise ValueError(
            "with a strict tool or structured output, each of tools must describe a function, "
            f"unlike {checks.brief(built_in[0])}"
        )
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        return _allowed(tools, choice.get("allowed_tools"), chat.parallel_tool_calls)
    if isinstance(choice, Mapping):
        named = _named(tools, [choice], "a tool_choice that is an object")
        return ToolSet(named, required=True, parallel=False)
    choice = checks.one_of("tool_choice", choice or "auto", ("none", "auto", "required"))
    if choice == "required" and not tools:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return ToolSet(tools, choice == "required", chat.parallel_tool_calls) if given else None


def _is_built_in(entry: Any) -> bool:
    """Whether it names a tool that only the model and its template know, such as an interpreter."""
    if isinstance(entry, Mapping):
        return bool(entry.get("type", "function") != "function")
    return isinstance(entry, str)


def _allowed(tools: dict[str, Tool], allowed: Any, parallel: bool) -> ToolSet | None:
    """The prompt keeps all tools, and with them its cache. A grammar allows only these."""
    if not isinstance(allowed, Mapping):
        raise TypeError("a tool_choice of the type allowed_tools needs the object allowed_tools")
    checks.known_names("key of allowed_tools", allowed, ("mode", "tools"))
    mode = checks.one_of("the mode of allowed_tools", allowed.get("mode"), ("auto", "required"))
    entries = checks.listed("the tools of allowed_tools", allowed.get("tools"))
    named = _named(tools, entries, "each of allowed_tools")
    if mode == "required" and not named:
        raise ValueError("the mode of allowed_tools is 'required', but it lists no tools")
    return ToolSet(named, mode == "required", parallel, restricted=True) if tools else None


def _named(tools: dict[str, Tool], entries: list[Any], what: str) -> dict[str, Tool]:
    names = [_function(entry, what)[0] for entry in entries]
    for name in names:
        if name not in tools:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return {name: tools[name] for name in names}


def _function(entry: Any, what: str) -> tuple[str, Mapping[str, Any]]:
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or entry.get("type", "function") != "function":
        raise TypeError(f"{what} must describe a function, unlike {checks.brief(entry)}")
    name = checks.text(f"the name in {what}", function.get("name"))
    if not 0 < len(name) <= MAX_NAME or not name.isprintable() or set(name) & set("<>[]"):
        raise ValueError(
            f"a tool's name must have 1 to {MAX_NAME} printable characters and no <, >, [ or ], "
            f"unlike {checks.brief(name)}"
        )
    return name, function
