"""Renders a conversation with a model's Jinja template, as transformers does."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from nanoserve.support import checks
from nanoserve.text import sandbox
from nanoserve.text.sandbox import NotTakenError

Message = Mapping[str, Any]

_END_MARK = "nanoserve-end-of-message "  # its space shows whether the template trims
_CALLS = ("tool_calls", "function_call")
# Clients and templates disagree on what a message's reasoning is called.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


def read_message(message: Any, name: str) -> dict[str, Any]:
    """A copy whose content is one string. A message with reasoning or calls needs no content."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"{name} must be a dict with role and content, not {checks.brief(message)}")
    content = message.get("content")
    if content is None and any(key in message for key in (*_CALLS, *REASONING_KEYS)):
        content = ""
    # Clients send an empty `tool_calls`, and templates only ask whether the key is there.
    message = {key: value for key, value in message.items() if value or key not in _CALLS}
    message.pop("kv_boundary", None)
    if isinstance(content, list | tuple):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise ValueError(f"{name} has a content part that is not text")
        content = "\n".join(checks.text(f"the text of {name}", p.get("text")) for p in content)
    return {**message, "content": checks.text(f"the content of {name}", content)}


def read_messages(conversation: Any) -> list[dict[str, Any]]:
    listed = checks.listed("a conversation", conversation)
    if not listed:
        raise ValueError("the conversation is empty")
    return [read_message(message, f"message {i}") for i, message in enumerate(listed)]


def with_end_of_context(conversation: list[Any]) -> list[Any] | None:
    """A copy with a rare character after the text that has `kv_boundary`, if any has.

    The shared context ends where the copy first renders differently from the conversation.
    """

    def marked(item: Any) -> bool:
        flag = item.get("kv_boundary") if isinstance(item, Mapping) else None
        return flag is not None and checks.flag("the kv_boundary of a message", flag)

    copies = []
    for i, message in enumerate(conversation):
        content = message.get("content") if isinstance(message, Mapping) else None
        parts = content if isinstance(content, list | tuple) else []
        # The message's content up to each boundary. Two are enough to refuse the conversation.
        prefixes = (parts[: j + 1] for j, part in enumerate(parts) if marked(part))
        contexts: list[Any] = list(islice(prefixes, 2))
        if marked(message):
            contexts.append(content)
        for context in contexts:
            copy = read_message({**message, "content": context}, f"message {i}")
            copy["content"] += "\U0010fffd"
            copies.append([*conversation[:i], copy, *conversation[i + 1 :]])
        if len(copies) > 1:
            raise ValueError("kv_boundary is on more than one message or part; mark only one")
    return copies[0] if copies else None


def render(
    source: str, conversation: Any, variables: Mapping[str, Any], *, continue_final_message: bool
) -> str:
    messages = read_messages(conversation)
    if continue_final_message:
        final = checks.text("the content to continue", messages[-1].get("content"))
        messages[-1]["content"] = final + _END_MARK
    text = sandbox.render_within_limits(source, {**variables, "messages": messages})
    if not continue_final_message:
        return text
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise NotTakenError("the chat template drops the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
