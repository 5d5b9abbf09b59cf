"""Rewrites tools, calls and results into what a template with the given `Traits` shows.

Every message here has one string as its content. The order of roles is not repaired here, but
afterwards by `text/turn_order.py`, which plain chats need too.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import xxhash

from nanoserve.features.structured.formats import HERMES, ToolFormat, to_json
from nanoserve.features.structured.parameters import inlined, parameters_of
from nanoserve.features.structured.templates import Traits
from nanoserve.support import checks
from nanoserve.text.chat_template import REASONING_KEYS
from nanoserve.text.replies import Conversation
from nanoserve.text.turn_order import SYSTEM_ROLES, Messages

_USUAL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def fit_tools(chat: Conversation, traits: Traits, may_call: bool) -> Conversation:
    """Tools that the template would not show go into the system message."""
    if not chat.tools:
        return chat
    if not traits.tools:
        text = _instructions(chat.tools, traits.format if may_call else None)
        return replace(chat, messages=_with_system_text(chat.messages, text), tools=None)
    tools = list(chat.tools)
    messages = chat.messages
    if traits.tools_to_spell_out:
        lines = [_with_parameters(tools[number]) for number in sorted(traits.tools_to_spell_out)]
        text = "\n".join(["The parameters of these tools in full:", *lines])
        messages = _with_system_text(messages, text)
    for number in traits.tools_to_inline:
        tools[number] = _inlined(tools[number])
    return replace(chat, messages=messages, tools=[_as_taken(tool, traits) for tool in tools])


def _with_system_text(messages: Messages, text: str) -> Messages:
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, first, *rest]


def _with_parameters(tool: Any) -> str:
    name = tool.get("function", tool).get("name")
    return to_json({"name": name, "parameters": parameters_of(tool)})


def _inlined(tool: Any) -> Any:
    if "function" in tool:
        return {**tool, "function": _inlined(tool["function"])}
    return {**tool, "parameters": inlined(tool["parameters"])}


def _as_taken(tool: Any, traits: Traits) -> Any:
    if not isinstance(tool, Mapping):
        return tool
    if "name" in tool and "function" not in tool and not traits.flat_tools:
        tool = {"type": "function", "function": tool}
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    if not traits.null_tools:
        function = {key: value for key, value in function.items() if value is not None}
    if not traits.bare_tools:
        function = {**_USUAL_FIELDS, **function}
    return {**tool, "function": function}


def _instructions(tools: Sequence[Any], form: ToolFormat | None) -> str:
    functions = (
        tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools
    )
    offer = "You have access to these tools:\n" + "\n".join(map(to_json, functions))
    if form is None:
        return offer
    example = form.write([("a1b2c3d4e", "NAME", {"PARAMETER": "VALUE"})])
    return (
        f"{offer}\n\nTo call a tool, reply in this form:\n{example}\n"
        "When you have its result, or need no tool, answer in plain words."
    )


def fit_calls(messages: Messages, traits: Traits) -> Messages:
    messages = [_with_read_calls(message, traits) for message in messages]
    one_at_a_time = traits.calls and not traits.parallel
    messages = list(_results_in_order(messages, one_at_a_time))
    messages = list(_results_as_user_turns(messages, traits))
    if traits.calls:
        return list(_text_before_calls(messages, traits))
    # gpt-oss's format is made of whole messages, so it cannot stand inside the text of one.
    form = HERMES if traits.format.channels else traits.format
    return [_calls_as_text(message, form) for message in messages]


def _with_read_calls(message: dict[str, Any], traits: Traits) -> dict[str, Any]:
    given = checks.listed("tool_calls", message.get("tool_calls") or ())
    calls = [_read_call(call, traits.format) for call in given]
    if not traits.any_ids:
        calls = [call | {"id": _nine_long(call.get("id"))} for call in calls]
        if message["role"] == "tool":
            message = message | {"tool_call_id": _nine_long(message.get("tool_call_id"))}
    return message | {"tool_calls": calls} if calls else message


def _read_call(call: Any, form: ToolFormat) -> dict[str, Any]:
    """Templates take a call's arguments as an object, where OpenAI's form has them as text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"each of tool_calls must name a function, unlike {checks.brief(call)}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model wrote it badly, and is now told so
            arguments = json.loads(arguments)
    if (form.tags or form.bare_keys) and not isinstance(arguments, dict):
        arguments = {"invalid_arguments": arguments}  # these formats can only write an object
    return {**call, "function": {**function, "arguments": arguments}}


def _nine_long(given: Any) -> str:
    text = str(given)
    return text if len(text) == 9 else xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:9]


def _calls_as_text(message: dict[str, Any], form: ToolFormat) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    written = [(str(c.get("id")), c["function"]["name"], c["function"]["arguments"]) for c in calls]
    return _without(message, "tool_calls") | {"content": message["content"] + form.write(written)}


def _results_in_order(messages: Messages, one_at_a_time: bool) -> Iterator[dict[str, Any]]:
    """Most templates show no ids, so only its position says which call a result answers.

    With `one_at_a_time`, each call gets a message of its own, and its result follows at once.
    """
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        if not one_at_a_time:
            yield message
        for number, answers in enumerate(_results_by_call(calls, results)):
            if one_at_a_time:
                start = {"role": message["role"], "content": ""} if number else message
                yield start | {"tool_calls": [calls[number]]}
            yield from answers


def _results_by_call(calls: list[Any], results: Messages) -> list[Messages]:
    """A result belongs to the call with its id. One without a match takes the next free call."""
    numbers: dict[str, deque[int]] = defaultdict(deque)
    for number, call in enumerate(calls):
        numbers[str(call.get("id"))].append(number)
    by_call: list[Messages] = [[] for _ in calls]
    unmatched = []
    for result in results:
        if same_id := numbers[str(result.get("tool_call_id"))]:
            by_call[same_id.popleft()].append(result)
        else:
            unmatched.append(result)
    free = (answers for answers in by_call if not answers)
    for result in unmatched:
        next(free, by_call[-1]).append(result)
    return by_call


def _results_as_user_turns(messages: Messages, traits: Traits) -> Iterator[dict[str, Any]]:
    """Only those results that the template would not show."""
    has_called = False
    for role, run in groupby(messages, lambda message: message["role"]):
        some = list(run)
        if role == "assistant":
            has_called = bool(some[-1].get("tool_calls"))
        is_shown = traits.results and (has_called or traits.stray_results)
        if role == "tool" and not is_shown:
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in some)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from some


def _text_before_calls(messages: Messages, traits: Traits) -> Iterator[dict[str, Any]]:
    """Text beside calls becomes a message of its own, where the template would not show it first.

    Llama's drops that text, gpt-oss's drops it once an answer follows, and Gemma 4's takes it for
    the answer to the calls.
    """
    last_answer = -1
    for i, message in enumerate(messages):
        if message["role"] == "assistant" and not message.get("tool_calls"):
            last_answer = i
    for i, message in enumerate(messages):
        is_shown = traits.text_first and (traits.earlier_text or i > last_answer)
        if is_shown or not (message.get("tool_calls") and message["content"]):
            yield message
        elif traits.reasoning_without_calls:
            yield _without(message, "tool_calls")
            yield _without(message, *REASONING_KEYS) | {"content": ""}
        else:
            yield _without(message, "tool_calls", *REASONING_KEYS)
            yield message | {"content": ""}


def _without(message: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in keys}
