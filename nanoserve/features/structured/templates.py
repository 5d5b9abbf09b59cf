"""Finds out what a chat template does with tools, calls and results.

It renders a small conversation with a call in it, and looks for that call in each format.
`fitting.py` then makes up for what the template leaves out.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from nanoserve.features.structured.formats import HERMES, TOOL_FORMATS, ToolFormat
from nanoserve.features.structured.parameters import hidden_parameters
from nanoserve.text.replies import Conversation
from nanoserve.text.template_probe import ANSWER, QUESTION, REASONED, REASONING, Probe

_ID = "probe0001"
_NAME = "probe_tool"
_KEY = "probe_key"
_VALUE = "probe-value"
_TEXT = "probe-text"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "X"}}}
_FUNCTION = {"name": _NAME, "description": "A", "parameters": _PARAMETERS}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {_KEY: _VALUE}}}

TOOLS = [{"type": "function", "function": _FUNCTION}]
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "probe-result"}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template shows to the model. Each default suits a template that shows it all."""

    format: ToolFormat
    is_known: bool = True  # the template has that format, so the model need not be taught it
    tools: bool = True
    calls: bool = True
    results: bool = True
    bare_tools: bool = True  # without a description or parameters
    null_tools: bool = True  # with None for those
    flat_tools: bool = True  # a function that is not under the key "function"
    parallel: bool = True  # several calls in a message
    any_ids: bool = True  # of calls, and not only nine characters
    stray_results: bool = True  # which answer no call
    text_first: bool = True  # the text of a message with calls, before their results
    earlier_text: bool = True  # that text, also when an answer has followed
    reasoning_without_calls: bool = True  # if it shows any reasoning at all
    # The numbers of this chat's tools whose parameters it does not show in full.
    tools_to_inline: frozenset[int] = frozenset()  # as they are given
    tools_to_spell_out: frozenset[int] = frozenset()  # even with their references inlined


def traits_for(chat: Conversation, probe: Probe, override: str | None, may_call: bool) -> Traits:
    """The template's traits, less what this chat is not to entrust to it.

    `override` is the engine's `tool_call_parser`. A model whose own format of calls could not be
    parsed is taught another, so it must see its own neither in the offer nor in earlier calls.
    """
    traits = _probed_traits(probe, override)
    must_teach = may_call and not traits.is_known
    if chat.tools_as_text or must_teach:
        traits = replace(traits, tools=False)
    if chat.tools and traits.tools:
        to_inline, to_spell_out = hidden_parameters(chat.tools, probe)
        traits = replace(traits, tools_to_inline=to_inline, tools_to_spell_out=to_spell_out)
    if chat.calls_as_text or must_teach:
        traits = replace(traits, calls=False, results=False, parallel=True)
    return traits


@lru_cache(16)
def _probed_traits(probe: Probe, override: str | None) -> Traits:
    def render(*messages: Any, tools: Any = TOOLS) -> str:
        return probe.render(list(messages), tools=tools)

    def takes(tool: Any) -> bool:
        return _NAME in render(QUESTION, tools=[tool])

    formats = TOOL_FORMATS[override] if override else tuple(chain(*TOOL_FORMATS.values()))
    default = formats[0] if override else HERMES
    offer = render(QUESTION)
    if not offer and not probe.render([QUESTION]):
        # It needs something that these conversations lack, such as a variable of the caller's.
        # The check of the real conversation will find what it loses.
        return Traits(format=default, is_known=bool(override))
    talk = render(QUESTION, CALLING, RESULT)
    shows_tools = _NAME in offer and _KEY in offer
    shows_calls = _VALUE in talk
    if shows_calls:
        found = next((form for form in formats if _is_written(form, talk)), None)
    else:  # it may still ask for a format, or have a role for calls as Granite 3.0's has
        hints = offer + render(QUESTION, ANSWER | {"role": "assistant_tool_call"})
        found = next((form for form in formats if form.opener and form.opener in hints), None)

    other_call = _CALL | {
        "id": "probe0002",
        "function": {"name": _NAME, "arguments": {_KEY: _TEXT}},
    }
    other_result = RESULT | {"tool_call_id": "probe0002"}
    parallel = render(QUESTION, CALLING | {"tool_calls": [_CALL, other_call]}, RESULT, other_result)
    long_id = CALLING | {"tool_calls": [_CALL | {"id": "x" * 20}]}
    with_text = CALLING | {"content": _TEXT}
    before_result = render(QUESTION, with_text, RESULT).partition(RESULT["content"])[0]
    reasoned_text = render(QUESTION, ANSWER | REASONED, CALLING, RESULT)
    nulls = {"name": _NAME, "description": None, "parameters": None}
    return Traits(
        format=found or default,
        is_known=bool(found or override),
        tools=shows_tools,
        calls=shows_calls,
        results=RESULT["content"] in talk and (shows_tools or shows_calls),
        bare_tools=takes({"type": "function", "function": {"name": _NAME}}),
        null_tools=takes({"type": "function", "function": nulls}),
        flat_tools=takes(_FUNCTION),
        parallel=not shows_calls or (_VALUE in parallel and _TEXT in parallel),
        any_ids=not talk or bool(render(QUESTION, long_id, RESULT | {"tool_call_id": "x" * 20})),
        stray_results=RESULT["content"] in render(QUESTION, RESULT),
        text_first=_TEXT in before_result,
        earlier_text=_TEXT in render(QUESTION, with_text, RESULT, ANSWER, QUESTION),
        reasoning_without_calls=REASONING in reasoned_text,
    )


def _is_written(form: ToolFormat, prompt: str) -> bool:
    """Whether the prompt has the start of the probe's call in this format, however it is spaced."""
    start = form.write([(_ID, _NAME, {_KEY: _VALUE})]).partition(_VALUE)[0]
    return "".join(start.split()) in "".join(prompt.split())
