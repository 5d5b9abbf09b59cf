"""Tells which parts of a conversation a template leaves out.

Looking for the texts themselves would not do, since "yes" is in many prompts and a template may
escape a quote. So a copy of the conversation gets a numbered mark at the end of each part and at
the start of each message, and the copy is rendered. Reasoning gets no mark: it is the one part that
a template may drop on purpose. For tools, see `features/structured/parameters.py`.
"""

import re
from collections.abc import Mapping
from typing import Any

from nanoserve.support import checks
from nanoserve.text.quoted_markers import answer_start, unshielded

# Only digits, which no escaping and no change of case can alter.
_STEM = "7305918264402957"
_MARK = re.compile(_STEM + r"\d{8}")
_OPENING_TAG = re.compile(r"\s*[<\[]\S{1,30}[>\]]")


class Marks:
    """Makes the marked copies for one rendering."""

    def __init__(self) -> None:
        self._parts: dict[str, tuple[str, Any]] = {}  # for each mark, a kind of part and its text

    def lost_from(self, prompt: str) -> list[str]:
        """A description of each part whose mark is not in the prompt."""
        found = set(_MARK.findall(prompt))
        lost = (part for mark, part in self._parts.items() if mark not in found)
        return list(dict.fromkeys(f"{kind} {checks.brief(text)}" for kind, text in lost))

    def messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Marked copies of messages that have been through `quoted_markers.shielded`."""
        return [self._message(message) for message in messages]

    def tools(self, tools: Any) -> Any:
        return [self._tool(tool) for tool in tools] if isinstance(tools, list | tuple) else tools

    def documents(self, documents: Any) -> Any:
        if not isinstance(documents, list | tuple):
            return documents
        return [self._document(document) for document in documents]

    def _new(self, kind: str, text: Any) -> str:
        mark = f"{_STEM}{len(self._parts):08}"
        self._parts[mark] = (kind, text)
        return mark

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        copy = dict(message)
        content = message["content"]
        start = answer_start(content)
        text = content[start:]
        if text.strip():
            kind = f"the message of the {message['role']}"
            # A tag that opens an answer may open reasoning, in a format that we do not know.
            may_reason = message["role"] == "assistant" and _OPENING_TAG.match(content)
            first = "" if may_reason and not start else self._new(kind, unshielded(content))
            last = self._new(kind, unshielded(content))
            copy["content"] = content[:start] + first + text + last
        if "tool_calls" in message:
            calls = checks.listed("tool_calls", message["tool_calls"])
            copy["tool_calls"] = [self._call(call) for call in calls]
        if "function_call" in message:
            copy["function_call"] = self._call(message["function_call"])
        return copy

    def _call(self, call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            return {**call, "function": self._call(call["function"])}
        name = call.get("name")
        arguments = call.get("arguments")
        name_mark = self._new("the call of", name)
        copy = {**call, "name": f"{name}{name_mark}"}
        if arguments:
            mark = self._new("the arguments of the call of", name)
            is_object = isinstance(arguments, Mapping)
            copy["arguments"] = {**arguments, "mark": mark} if is_object else f"{arguments}{mark}"
        return copy

    def _tool(self, tool: Any) -> Any:
        if isinstance(tool, str):
            return tool + self._new("the tool", tool)
        if not isinstance(tool, Mapping):
            return tool
        if "function" in tool:
            return {**tool, "function": self._tool(tool["function"])}
        copy = dict(tool)
        for key, kind in (("name", "the tool"), ("description", "the description of the tool")):
            if isinstance(tool.get(key), str) and tool[key].strip():
                copy[key] = tool[key] + self._new(kind, tool.get("name"))
        return copy

    def _document(self, document: Any) -> Any:
        """Templates differ in the keys that they read. The longest text is what must be shown."""
        if isinstance(document, str):
            return document + self._new("the document", document)
        if not isinstance(document, Mapping):
            return document
        texts = {key: text for key, text in document.items() if isinstance(text, str)}
        if not texts:
            return {**document, "mark": self._new("the document", document)}
        longest = max(texts, key=lambda key: len(texts[key]))
        return {**document, longest: self._document(texts[longest])}
