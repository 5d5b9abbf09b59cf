"""Shows the tools of the Responses API to the model as plain functions, which templates know.

A tool in a namespace gets the namespace before its name. A custom tool, which takes free text, gets
one parameter. The table remembers each tool's own form, so that its calls go back in that form.
"""

from typing import Any, NamedTuple

import xxhash

from nanoserve.server.dialect import objects, unavailable_tools_notice
from nanoserve.server.json_text import Json, present
from nanoserve.support import checks

CUSTOM_PARAMETER = "input"
TOOL_SEARCH = "tool_search"  # the type of a tool that finds more tools, and its function's name
_MAX_NAME = 128  # characters in a function's name
_DEFAULT_NAMESPACE = "functions"  # the one that tools without a namespace belong to
_NOT_SHOWN = ("type", "format", "execution", "defer_loading")  # keys that say how to offer a tool


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


def function_name(tool: Json, namespace: Any) -> str:
    """The name under which the model knows a tool. `tool` may also be a call or a choice."""
    name = checks.text("a tool's name", tool.get("name"))
    if namespace in (None, "", _DEFAULT_NAMESPACE):
        return name
    if len(checks.text("a namespace", namespace)) > _MAX_NAME:
        raise ValueError(f"a namespace's name is over the limit of {_MAX_NAME} characters")
    joined = f"{namespace.removesuffix('__')}__{name}"
    if len(joined) <= _MAX_NAME:
        return joined
    digest = xxhash.xxh32_hexdigest(joined.encode())
    return joined[: _MAX_NAME - len(digest)] + digest


class ToolTable:
    def __init__(self, body: Json) -> None:
        self.offered: list[Json] = []  # those of the request's `tools` that are not left out
        self._functions: dict[str, Json] = {}
        self._tools: dict[str, ClientTool] = {}  # by the name of its function
        self._unavailable: set[str] = set()  # types of tools
        for tool in objects("tools", body.get("tools", [])):
            if self._add(tool, may_repeat=False):
                self.offered.append(tool)
        # Tools also arrive in the middle of a conversation, and a search may find one twice.
        items = [] if isinstance(body["input"], str) else objects("input", body["input"])
        for item in items:
            if item.get("type") in ("additional_tools", "tool_search_output"):
                for tool in objects("tools", item.get("tools")):
                    self._add(tool, may_repeat=True)

    def functions(self) -> list[Json]:
        return [{"type": "function", "function": each} for each in self._functions.values()]

    def notice(self) -> str:
        kinds = sorted(self._unavailable)
        return unavailable_tools_notice(kinds, has_other_tools=bool(self._tools))

    def client_tool(self, name: str) -> ClientTool:
        """A name that the model made up stays as it is, so that the client can tell it so."""
        return self._tools.get(name, ClientTool("function", name))

    def chat_choice(self, choice: Any) -> Any:
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            chosen = self._chosen([present(choice, "tool_choice")])
            if len(chosen) != 1:
                raise ValueError("tool_choice fits several tools; give its namespace and name")
            return chosen[0]
        mode = choice.get("mode", "auto")
        if mode == "none":
            return mode
        entries = objects("the tools of tool_choice", choice.get("tools"))
        entries = [entry for entry in entries if str(entry.get("type")) not in self._unavailable]
        allowed = {"mode": mode, "tools": self._chosen(entries)}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _chosen(self, entries: list[Json]) -> list[Json]:
        """The functions that these entries of a `tool_choice` stand for."""
        names = set()
        namespaces = set()
        for entry in entries:
            kinds = ("function", "custom", "namespace", TOOL_SEARCH)
            kind = checks.one_of("the type of tool_choice", entry.get("type", "function"), kinds)
            if kind == "namespace":
                namespaces.add(checks.text("a namespace", entry.get("name")))
            elif kind == TOOL_SEARCH:
                names.add(TOOL_SEARCH)
            else:
                names.add(function_name(entry, entry.get("namespace")))
        # OpenAI's tool_choice has no key for a namespace, so a tool's own name must also do.
        own_names = names - self._tools.keys()
        missing = own_names | namespaces
        chosen = []
        for name, tool in self._tools.items():
            if name in names or tool.name in own_names or tool.namespace in namespaces:
                chosen.append({"type": "function", "function": {"name": name}})
                missing -= {tool.name, tool.namespace}
        if missing:
            name = checks.brief(min(missing))
            raise ValueError(f"tool_choice names {name}, which is not among the tools")
        return chosen

    def _add(self, tool: Json, *, may_repeat: bool) -> bool:
        """False for a tool that the model cannot be given."""
        kind = checks.text("a tool's type", tool.get("type"))
        if kind in ("function", "custom"):
            self._add_function(tool, None, "", may_repeat)
        elif kind == "namespace":
            namespace = checks.text("a namespace's name", tool.get("name"))
            about = checks.text("a namespace's description", tool.get("description", ""))
            heading = f"About the tools of {namespace}: {about}" if about else ""
            for member in objects("a namespace's tools", tool.get("tools")):
                checks.one_of("a tool's type", member.get("type"), ("function", "custom"))
                self._add_function(member, namespace, heading, may_repeat)
                heading = ""  # the model needs it once, and it may be long
        elif kind != TOOL_SEARCH:
            self._unavailable.add(kind)
            return False
        elif tool.get("execution") == "client":
            self._add_function(tool | {"name": TOOL_SEARCH}, None, "", may_repeat)
        # A search on the server has nothing to find: the model sees deferred tools from the start.
        return True

    def _add_function(
        self, tool: Json, namespace: str | None, heading: str, may_repeat: bool
    ) -> None:
        name = function_name(tool, namespace)
        client_tool = ClientTool(tool["type"], tool["name"], namespace)
        if name in self._tools and not (may_repeat and self._tools[name] == client_tool):
            raise ValueError(f"two tools are named {checks.brief(name)}")
        function = {key: value for key, value in tool.items() if key not in _NOT_SHOWN}
        function["name"] = name
        paragraphs = [heading, checks.text("a tool's description", tool.get("description", ""))]
        if tool["type"] == "custom":
            form = present(tool.get("format", {"type": "text"}), "a tool's format")
            function |= _custom_parameters(form)
        if any(paragraphs):
            function["description"] = "\n\n".join(filter(None, paragraphs))
        self._functions[name] = function
        self._tools[name] = client_tool


def _custom_parameters(form: Json) -> Json:
    """A regex is enforced. A Lark grammar is only shown: no schema can hold a string to one."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    parameters = {
        "type": "object",
        "properties": {CUSTOM_PARAMETER: text},
        "required": [CUSTOM_PARAMETER],
    }
    if (
        checks.one_of("the type of a tool's format", form.get("type"), ("text", "grammar"))
        == "text"
    ):
        return {"parameters": parameters}
    syntax = checks.one_of("the syntax of a tool's grammar", form.get("syntax"), ("lark", "regex"))
    definition = checks.text("the definition of a tool's grammar", form.get("definition"))
    text["description"] += f" It must match this {syntax} grammar:\n{definition}"
    if syntax == "lark":
        return {"parameters": parameters}
    text["pattern"] = f"^(?:{definition})$"
    return {"parameters": parameters, "strict": True}
