"""Finds out what a chat template does with tools, and makes up for what it leaves out.

It renders a small conversation with a call in it, and looks for that call in each format.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

import xxhash

from nanoserve.seams.replies import Conversation
from nanoserve.structured.formats import HERMES, TOOL_FORMATS, ToolFormat, to_json
from nanoserve.support import checks
from nanoserve.support.log import logger
from nanoserve.text.chat_template import read_message

_ID, _NAME, _VALUE, _RESULT, _RULE = "probe0001", "probe_tool", "probe-1", "probe-2", "probe-3"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A", "parameters": _PARAMETERS}}
]
_FUNCTION = {"name": _NAME, "arguments": {"x": _VALUE}}
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_TALK: list[Any] = [
    _QUESTION,
    {"role": "assistant", "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}]},
    {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": _RESULT},
]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template shows to the model."""

    format: ToolFormat
    tools: bool
    calls: bool
    results: bool
    system: bool
    late_system: bool  # a system message that is not the first
    any_order: bool  # a user's message after another, or after a result
    text_first: bool  # the text of a message with calls does not come after their results
    parallel: bool  # several calls in a message
    any_ids: bool  # of calls, and not only nine characters
    bare_tools: bool  # without a description or parameters


def probe(apply_template: Callable[..., str], source: str, override: str | None) -> Traits:
    def render(messages: list[Any], tools: Any = _TOOLS) -> str:
        with suppress(ValueError):  # a template may refuse a role that it does not know
            return apply_template(messages, tokenize=False, chat_template=source, tools=tools)
        return ""

    talk, reads_tools = "".join(render(_TALK).split()), "tools" in source
    formats = TOOL_FORMATS[override] if override else tuple(chain(*TOOL_FORMATS.values()))

    def is_written(form: ToolFormat) -> bool:
        start = form.write([(_ID, _NAME, {"x": _VALUE})]).partition(_VALUE)[0]
        return "".join(start.split()) in talk

    mentioned = (form for form in formats if form.opener and form.opener in source)
    found = next(filter(is_written, formats) if _VALUE in talk else mentioned, None)
    if not (found or override) and _VALUE in talk:
        logger.warning(
            "The chat template's format of tool calls is not known, so only calls that are "
            "enforced will be found. tool_call_parser can name a format."
        )
    untested = not talk and "tool_calls" in source  # it knows calls, but wants something else too
    question, called, result = _TALK
    (call,), rule = called["tool_calls"], {"role": "system", "content": _RULE}
    long_id = [question, called | {"tool_calls": [call | {"id": "x" * 20}]}, result]
    with_text = render([question, called | {"content": _RULE}, result])
    return Traits(
        text_first=_RULE not in with_text.partition(_RESULT)[2],
        late_system=_RULE in render([rule | {"content": "A"}, question, _ANSWER, rule, question]),
        any_order=bool(render([question, question]) and (render([*_TALK, question]) or not talk)),
        parallel=bool(
            render([question, called | {"tool_calls": [call, call]}, result]) or not talk
        ),
        any_ids=bool(render(long_id) or not talk),
        bare_tools=bool(render([question], [{"type": "function", "function": {"name": _NAME}}])),
        format=found or (formats[0] if override else HERMES),
        tools=reads_tools,
        calls=_VALUE in talk or untested,
        results=untested or (_RESULT in talk and (reads_tools or _VALUE in talk)),
        system=_RULE in render([rule, question]),
    )


def fit_to_template(chat: Conversation, traits: Traits) -> Conversation:
    """The same conversation, in which all that concerns tools will reach the model."""
    messages = [_with_calls(m, f"message {i}", traits) for i, m in enumerate(chat.messages)]
    if not traits.results:
        messages = list(_results_as_user_turns(messages))
    if not traits.text_first:
        messages = list(_text_before_calls(messages))
    messages = list(_in_order(messages, traits))
    if chat.tools and not traits.bare_tools:
        chat = replace(chat, tools=list(map(_filled, chat.tools)))
    if chat.tools and not traits.tools and messages:
        text, first = _instructions(chat.tools, traits.format), messages[0]
        if traits.system and first["role"] != "system":
            messages.insert(0, {"role": "system", "content": text})
        else:
            content = first.get("content") or ""
            parts = [_text(content)] if isinstance(content, str) else content
            messages[0] = {**first, "content": [_text(text + "\n"), *parts]}
    return replace(chat, messages=messages)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_calls(message: Any, name: str, traits: Traits) -> Any:
    """Templates take a call's arguments as an object, where OpenAI's form has them as text."""
    content = read_message(message, name)["content"]
    calls = [
        _read_call(call) for call in checks.listed("tool_calls", message.get("tool_calls") or ())
    ]
    loops = traits.format.tags or traits.format.bare_keys  # the template, over the arguments
    for call in calls if loops else ():
        if not isinstance(call["function"]["arguments"], dict):
            call["function"]["arguments"] = {}
    if not traits.any_ids:
        calls = [call | {"id": _nine_long(call.get("id"))} for call in calls]
        if "tool_call_id" in message:
            message = {**message, "tool_call_id": _nine_long(message["tool_call_id"])}
    if traits.calls or not calls:
        return {**message, "tool_calls": calls} if calls else message
    written = [(str(c.get("id")), c["function"]["name"], c["function"]["arguments"]) for c in calls]
    return {**message, "tool_calls": None, "content": content + traits.format.write(written)}


def _nine_long(given: Any) -> str:
    text = str(given)
    return text if len(text) == 9 else xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:9]


def _filled(tool: Any) -> Any:
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**usual, **tool["function"]}} if "function" in tool else tool


def _in_order(messages: list[Any], traits: Traits) -> Iterator[Any]:
    """Agents put reminders anywhere. Where a template has no place for one, it joins another."""
    last = None
    for message in messages:
        if last and message["role"] == "system" and not traits.late_system:
            message = {**message, "role": "user"}
        if (
            last
            and message["role"] == "user"
            and last["role"] in ("user", "tool")
            and not traits.any_order
        ):
            texts = (read_message(each, "a message")["content"] for each in (last, message))
            message = {**last, "content": "\n\n".join(texts)}
        elif last:
            yield last
        last = message
    yield from filter(None, [last])


def _text_before_calls(messages: list[Any]) -> Iterator[Any]:
    """Gemma 4's template takes text beside calls for the answer to them, and ends the turn."""
    for message in messages:
        if message.get("tool_calls") and message.get("content"):
            yield {**message, "tool_calls": None}
            yield {"role": message["role"], "tool_calls": message["tool_calls"]}
        else:
            yield message


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"each of tool_calls must name a function, unlike {checks.brief(call)}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model wrote it badly, and is now told so
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _results_as_user_turns(messages: list[Any]) -> Iterator[Any]:
    for are_results, some in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            texts = (read_message(message, "a tool's result")["content"] for message in some)
            content = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)
            yield {"role": "user", "content": content}
        else:
            yield from some


def _instructions(tools: Any, form: ToolFormat) -> str:
    listed = "\n".join(to_json(tool.get("function", tool)) for tool in tools)
    example = form.write([("a1b2c3d4e", "NAME", {"PARAMETER": "VALUE"})])
    return (
        f"You have access to these tools:\n{listed}\n\n"
        f"To call a tool, reply in this form:\n{example}\n"
        "When you have its result, or need no tool, answer in plain words."
    )
