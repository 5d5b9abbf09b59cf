"""Checks the tools of a conversation, and which of them the model may or must call."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanoserve.sampling_params import schema_text
from nanoserve.seams.replies import Conversation
from nanoserve.support import checks
from nanoserve.support.log import logger

MAX_TOOLS, MAX_NAME = 512, 128

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    parameters: Schema
    strict: bool

    @property
    def properties(self) -> dict[str, Schema]:
        """Each parameter's schema. One that is only a reference is replaced by its target."""
        listed, found = self.parameters.get("properties"), {}
        for name, schema in listed.items() if isinstance(listed, dict) else ():
            found[name] = self._resolved(schema)
        return found

    def _resolved(self, schema: Any) -> Schema:
        if isinstance(schema, dict) and isinstance(path := schema.get("$ref"), str):
            target: Any = self.parameters
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            if path.startswith("#/") and schema.keys() <= {"$ref", *ANNOTATIONS} and target:
                schema = target
        return schema if isinstance(schema, dict) else {}


ANNOTATIONS = ("title", "description", "default", "examples")  # these restrict no value


def is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() <= {"type", *ANNOTATIONS}


@dataclass(frozen=True)
class ToolSet:
    by_name: dict[str, Tool]  # only the one that is named, if one is
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.by_name.values())


def read_tools(chat: Conversation) -> ToolSet | None:
    """None if no tool may be called. Without a `tool_choice`, tools may be for a template alone."""
    try:
        return _read_tools(chat)
    except (TypeError, ValueError) as error:
        if chat.tool_choice is not None:
            raise
        logger.warning(f"The tools go to the chat template, but no calls will be found: {error}.")
        return None


def _read_tools(chat: Conversation) -> ToolSet | None:
    given, choice = chat.tools or (), chat.tool_choice
    if len(given) > MAX_TOOLS:
        raise ValueError(f"there are {len(given)} tools, and the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for entry in given:
        name, function = _function(entry, "each of tools")
        if name in tools:
            raise ValueError(f"two tools are named {name!r}")
        text = schema_text(f"the schema of the tool {name!r}", function.get("parameters") or {})
        strict = checks.flag(f"strict, in the tool {name!r},", function.get("strict") or False)
        tools[name] = Tool(json.loads(text), strict)
    if isinstance(choice, Mapping):
        if (name := _function(choice, "a tool_choice that is an object")[0]) not in tools:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
        return ToolSet({name: tools[name]}, required=True, parallel=False)
    choice = checks.one_of("tool_choice", choice or "auto", ("none", "auto", "required"))
    if choice == "required" and not tools:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return ToolSet(tools, choice == "required", chat.parallel_tool_calls) if tools else None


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
