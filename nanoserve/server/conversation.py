"""Turns a chat request's messages and options into what the model's chat template expects."""

from contextlib import suppress
from typing import Any

from nanoserve.server.effort import read_effort
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json, check_parts, present, read_json
from nanoserve.support import checks

_TOOL_FAILED = "Error: the tool call failed."
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
# Clients may not set these as variables; a chat template in particular is executable code.
_RESERVED_VARIABLES = {"messages", "conversation", "self", "tokenize", "chat_template", *_SWITCHES}


def read_messages(body: Json) -> list[Json]:
    messages = [present(item, "a message") for item in checks.listed("messages", body["messages"])]
    for message in messages:
        for name in ("function_call", "audio"):  # a chat template would silently drop these
            if message.get(name):
                raise unsupported(name, "messages")
        if isinstance(message.get("content"), list):
            message["content"] = list(map(_text_part, message["content"]))
        # Templates know neither of these keys, so what they say must be in the content.
        if refusal := message.pop("refusal", None):
            _put_first(message, checks.text("refusal", refusal))
        if checks.flag("is_error", message.pop("is_error", False)):
            _put_first(message, _TOOL_FAILED)
    _parse_arguments(messages)
    return messages


def _text_part(given: Any) -> Json:
    part = present(given, "a content part")
    if part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if part.get("type") != "text":
        raise ValueError(f"content of type {checks.brief(part.get('type'))} is not supported")
    return part


def _put_first(message: Json, line: str) -> None:
    content = message.get("content")
    if not content:
        message["content"] = line
    elif isinstance(content, list):
        message["content"] = [{"type": "text", "text": line}, *content]
    else:
        message["content"] = f"{line}\n{checks.text('the content of a message', content)}"


def template_options(body: Json) -> Json:
    """The keywords for `InputProcessor.tokenize_chat`."""
    given = present(body.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if reserved := given.keys() & _RESERVED_VARIABLES:
        raise unsupported(min(reserved), "chat_template_kwargs")
    variables: Json = {}
    if "documents" in body:
        variables["documents"] = checks.listed("documents", body["documents"])
    if effort := read_effort(body):
        variables["reasoning_effort"] = effort
        if effort == "none":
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
