"""Turns a chat request's messages and options into what the model's chat template expects."""

from contextlib import suppress
from typing import Any

from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json, check_parts, present, read_json
from nanoserve.support import checks

_SWITCHES = ("add_generation_prompt", "continue_final_message")
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
# Clients may not set these as variables; a chat template in particular is executable code.
_RESERVED_VARIABLES = {"messages", "conversation", "self", "tokenize", "chat_template", *_SWITCHES}


def read_messages(body: Json) -> list[Json]:
    messages = [present(item, "a message") for item in checks.listed("messages", body["messages"])]
    for message in messages:
        if message.get("role") == "developer":  # OpenAI's newer name, which templates do not know
            message["role"] = "system"
        for name in ("function_call", "audio"):  # a chat template would silently drop these
            if message.get(name):
                raise unsupported(name, "messages")
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if (kind := present(part, "a content part").get("type")) != "text":
                raise ValueError(f"content of type {checks.brief(kind)} is not supported")
    _parse_arguments(messages)
    return messages


def template_options(body: Json) -> Json:
    """The keywords for `InputProcessor.tokenize_chat`."""
    given = present(body.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if reserved := given.keys() & _RESERVED_VARIABLES:
        raise unsupported(min(reserved), "chat_template_kwargs")
    variables: Json = {}
    if "documents" in body:
        variables["documents"] = checks.listed("documents", body["documents"])
    if "reasoning_effort" in body:
        variables["reasoning_effort"] = checks.text("reasoning_effort", body["reasoning_effort"])
        if body["reasoning_effort"] == "none":
            variables["enable_thinking"] = False  # the name that Qwen3's template reads
    switches = {name: body[name] for name in (*_SWITCHES, *_TOOL_OPTIONS) if name in body}
    if body.get("tools"):
        switches.setdefault("tool_choice", "auto")
    return {"chat_template_kwargs": variables | given, **switches}


def _parse_arguments(messages: list[Json]) -> None:
    """OpenAI sends the arguments of an earlier tool call as JSON text. Templates take an object."""
    calls = (
        call for m in messages for call in checks.listed("tool_calls", m.get("tool_calls", []))
    )
    functions = [f for f in map(_function, calls) if isinstance(f.get("arguments"), str)]
    name = "the text of the arguments in tool_calls"
    check_parts("".join(function["arguments"] for function in functions), name)
    for function in functions:
        with suppress(ApiError):  # a model wrote it badly, and an agent now tells it so
            function["arguments"] = read_json(function["arguments"] or "{}", name)


def _function(call: Any) -> Json:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"each of tool_calls must name a function, unlike {checks.brief(call)}")
    return function
