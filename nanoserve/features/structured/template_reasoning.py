"""Finds a template's format of reasoning, and hands it the reasoning of earlier messages.

Models are trained without the reasoning of finished turns, so a template may drop that. But a model
that has called a tool goes on from what it thought before the call, so that must be shown.
"""

from functools import lru_cache
from typing import Any

from nanoserve.features.structured.fitting import fit_calls
from nanoserve.features.structured.formats import (
    CHANNEL,
    CHANNELS,
    MESSAGE,
    REASONING_FORMATS,
    ReasoningFormat,
)
from nanoserve.features.structured.templates import CALLING, RESULT, TOOLS, Traits
from nanoserve.text.chat_template import REASONING_KEYS
from nanoserve.text.replies import Conversation
from nanoserve.text.template_probe import ANSWER, QUESTION, REASONED, REASONING, Probe
from nanoserve.text.turn_order import Messages


@lru_cache(16)
def reasoning_format(probe: Probe) -> ReasoningFormat | None:
    """The format whose markers the template writes, or else one whose markers it removes."""
    samples = probe.reasoning_samples
    if CHANNEL in samples and MESSAGE in samples:  # a model with channels reasons in one of them
        return CHANNELS
    known = [form for form in REASONING_FORMATS.values() if form and form != CHANNELS]
    for form in known:
        if form.opener in samples or form.closer in samples:
            return form
    return next((form for form in known if probe.removes_reasoning(form.opener, form.closer)), None)


def under_all_names(message: dict[str, Any]) -> dict[str, Any]:
    """Clients and templates disagree on what a message's reasoning is called."""
    if not (reasoning := _reasoning_of(message)):
        return message
    message = message | dict.fromkeys(REASONING_KEYS, reasoning)
    if message["content"] and message.get("tool_calls"):
        del message["thinking"]  # gpt-oss's template refuses all three together
    return message


def keep_open_reasoning(
    chat: Conversation, probe: Probe, traits: Traits, form: ReasoningFormat | None
) -> Messages:
    """Reasoning before the calls of the unfinished turn joins the text, if it has no place."""
    has_tools = bool(chat.tools) and traits.tools
    kept = list(chat.messages)
    for i in reversed(range(len(kept))):
        message = kept[i]
        if message["role"] != "tool" and not message.get("tool_calls"):
            break
        reasoning = _reasoning_of(message)
        if not reasoning or _shows_reasoning(probe, traits, has_tools, bool(message["content"])):
            continue
        if form and form != CHANNELS:
            label = form.label and f"{form.label}\n"
            text = f"{form.opener}{label}{reasoning}{form.closer}{message['content']}"
        else:
            text = f"{reasoning}\n\n{message['content']}"
        others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        kept[i] = others | {"content": text}
    return kept


def _reasoning_of(message: dict[str, Any]) -> str:
    given = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in given if text and isinstance(text, str)), "")


@lru_cache(32)
def _shows_reasoning(probe: Probe, traits: Traits, has_tools: bool, beside_text: bool) -> bool:
    calling = CALLING | REASONED | {"content": ANSWER["content"] if beside_text else ""}
    messages = [under_all_names(m) for m in fit_calls([QUESTION, calling, RESULT], traits)]
    return REASONING in probe.render(messages, tools=TOOLS if has_tools else probe.no_tools)
