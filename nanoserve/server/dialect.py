"""What the requests of the Responses and Messages APIs share.

Each API is a dialect of chat completions: its request is translated into one of those. Whatever
a request holds is translated or refused, and the work grows no faster than the request.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.fields import advice, has_no_effect
from nanoserve.server.json_text import Json, present
from nanoserve.support import checks

# Fields of a chat completion that mean the same in every dialect, even one that lacks them.
SHARED = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("chat_template_kwargs", "cache_salt", "priority", "thinking_token_budget"),
)
# The types of content that are plain text, and the key that holds the text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
# Tools that only a provider's servers can run, and that Codex or Claude Code adds to every request.
_ADDED_BY_AGENTS = ("web_search", "image_generation", "advisor")


def shared_fields(
    body: Json, required: Collection[str], known: Collection[str], spellings: Mapping[str, str]
) -> Json:
    """`spellings` has the dialect's names for fields of a chat completion, for hints."""
    for name in required:
        if name not in body:
            raise ApiError(400, f"{name} is required", param=name)
    supported = {*SHARED, *required, *known}
    for name, value in body.items():
        if name not in supported and not has_no_effect(name, value):
            raise unsupported(name, fix=advice(name, supported, spellings))
    return {name: body[name] for name in SHARED if name in body}


def objects(name: str, value: Any) -> list[Json]:
    return [present(item, f"each of {name}") for item in checks.listed(name, value)]


def parts(name: str, content: Any) -> list[Json]:
    """Content is a string, or a list of parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return objects(name, content)


def texts_of(name: str, content: Any) -> list[str]:
    texts = []
    for part in parts(name, content):
        text = _text_of(name, part)
        if text is None:
            raise ValueError(f"content of type {checks.brief(part.get('type'))} is not supported")
        texts.append(text)
    return texts


def result_text(content: Any) -> str:
    """A tool may return an image. To refuse that would end the whole conversation."""
    texts = []
    for part in parts("a tool's result", content):
        text = _text_of("a tool's result", part)
        texts.append("[This part is not text, and is left out.]" if text is None else text)
    return "\n".join(texts)


def _text_of(name: str, part: Json) -> str | None:
    """None for a part that a model of text cannot read, such as an image or a PDF."""
    kind = part.get("type")
    if isinstance(kind, str) and kind in _TEXT_KEYS:
        return checks.text(f"the text in {name}", part.get(_TEXT_KEYS[kind]))
    if kind == "tool_reference":
        return f"The tool {checks.text('tool_name', part.get('tool_name'))} is available."
    if kind == "search_result":
        return _titled_text(part, ("title", "source"), part.get("content"))
    if kind == "document":
        source = present(part.get("source"), "a document's source")
        if source.get("type") in ("text", "content"):
            content = source.get("data", source.get("content"))
            return _titled_text(part, ("title", "context"), content)
    return None


def _titled_text(part: Json, headings: Collection[str], content: Any) -> str | None:
    inner = parts(f"the content of a {part['type']}", content)
    if any(block.get("type") != "text" for block in inner):
        return None
    lines = [checks.text(key, part[key]) for key in headings if key in part]
    return "\n".join(lines + texts_of(f"a {part['type']}", inner))


def unavailable_tools_notice(kinds: Collection[Any], *, has_other_tools: bool) -> str:
    """What the model is told about tools that it cannot be given, unless they must be refused.

    A request that has no other tools depends on these. Its answer would be invented.
    """
    names = set()
    for kind in kinds:
        name = next((name for name in _ADDED_BY_AGENTS if str(kind).startswith(name)), None)
        if name is None or not has_other_tools:
            message = (
                f"tools of type {checks.brief(kind)} are not supported; "
                "describe the tool as a function, and run it in the client"
            )
            raise ApiError(400, message, code="unsupported_parameter", param="tools")
        names.add(name)
    if not names:
        return ""
    return f"This server cannot run {' or '.join(sorted(names))}. Say so if a task needs that."


@dataclass
class _Message:
    role: str
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    of_result: Json = field(default_factory=dict)  # the further keys of a tool's result


class Transcript:
    """Collects a chat's messages, where one message has a turn's reasoning, content and calls.

    Texts are joined only at the end. To join them one by one would take quadratic time.
    """

    def __init__(self) -> None:
        self._messages: list[_Message] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._assistant().content.append(text)
        elif role == "system" and len(self._messages) == 1 and self._messages[0].role == "system":
            self._messages[0].content.append(text)  # many templates take only one
        else:
            self._messages.append(_Message(role, [text]))

    def add_reasoning(self, text: str) -> None:
        self._assistant().reasoning.append(text)

    def add_call(self, call_id: Any, name: Any, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self._assistant().calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: Any, text: str, is_error: Any = False) -> None:
        of_result = {"tool_call_id": call_id, "is_error": is_error}
        self._messages.append(_Message("tool", [text], of_result=of_result))

    def messages(self) -> list[Json]:
        messages = []
        for collected in self._messages:
            separator = "\n\n" if collected.role == "system" else "\n"
            content = separator.join(filter(None, collected.content))
            message = {"role": collected.role, "content": content, **collected.of_result}
            if any(collected.reasoning):
                message["reasoning"] = "\n".join(filter(None, collected.reasoning))
            if collected.calls:
                message["tool_calls"] = collected.calls
            messages.append(message)
        return messages

    def _assistant(self) -> _Message:
        if not self._messages or self._messages[-1].role != "assistant":
            self._messages.append(_Message("assistant"))
        return self._messages[-1]
