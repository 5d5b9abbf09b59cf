"""Renders a conversation with a model's Jinja template, in a sandbox, as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanoserve.support import checks

Message = Mapping[str, Any]

_END_MARK = "nanoserve-end-of-message "  # its space shows whether the template trims


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is transparent."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def _read_message(message: Any, name: str) -> dict[str, Any]:
    """A copy whose content is one string. A message that only calls tools may have none."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"{name} must be a dict with role and content, not {checks.brief(message)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return dict(message)
    if isinstance(content, list | tuple):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise ValueError(f"{name} has a content part that is not text")
        content = "\n".join(checks.text(f"the text of {name}", p.get("text")) for p in content)
    return {**message, "content": checks.text(f"the content of {name}", content)}


def render(
    source: str, conversation: Any, variables: Mapping[str, Any], *, continue_final_message: bool
) -> str:
    listed = checks.listed("a conversation", conversation)
    messages = [_read_message(message, f"message {i}") for i, message in enumerate(listed)]
    if not messages:
        raise ValueError("the conversation is empty")
    if continue_final_message:
        final = checks.text("the content to continue", messages[-1].get("content"))
        messages[-1]["content"] = final + _END_MARK
    try:
        text = _compile(source).render({**variables, "messages": messages})
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the chat template failed: {error}") from error
    if not continue_final_message:
        return text
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise ValueError("the chat template drops the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
