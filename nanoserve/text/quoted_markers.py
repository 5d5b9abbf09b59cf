"""Keeps a template from cutting a message at a marker of reasoning that the message only quotes.

Templates remove an earlier answer's reasoning by splitting its text at `</think>`, wherever that
stands. So each marker that is not part of an answer's opening reasoning gets a *shield*: digits
inside it, which hide it from the template and are taken out of the prompt again.
"""

import re
from typing import Any

from nanoserve.text.chat_template import REASONING_KEYS
from nanoserve.text.template_probe import Probe

_SHIELD = "8264019573058142"
_OPENER = r"<(?:\w{1,9}:)?think>|\[THINK\]|<\|channel>"
_CLOSER = re.compile(r"</(?:\w{1,9}:)?think>|\[/THINK\]|<channel\|>")
_MARKER = re.compile(f"{_OPENER}|{_CLOSER.pattern}")
_OPENING = re.compile(rf"\s*(?:{_OPENER})")


def shielded(messages: list[dict[str, Any]], probe: Probe, continues: bool) -> list[dict[str, Any]]:
    copies = []
    for number, message in enumerate(messages, 1):
        content = message["content"]
        is_continued = continues and number == len(messages)
        start = _reasoning_length(message, probe, is_continued)
        rest = _MARKER.sub(lambda found: found[0][0] + _SHIELD + found[0][1:], content[start:])
        copies.append(message | {"content": content[:start] + rest})
    return copies


def unshielded(prompt: str) -> str:
    return prompt.replace(_SHIELD, "")


def answer_start(content: str) -> int:
    """Where the answer starts, after any opening reasoning. Quoted markers must be shielded."""
    closer = _CLOSER.search(content)
    if closer:
        return closer.end()
    return len(content) if _OPENING.match(content) else 0


def _reasoning_length(message: dict[str, Any], probe: Probe, is_continued: bool) -> int:
    content = message["content"]
    if message["role"] != "assistant" or any(message.get(key) for key in REASONING_KEYS):
        return 0
    end = answer_start(content)
    if not end or _OPENING.match(content):
        return end
    if re.search(_OPENER, content[:end]):  # a pair of markers in the middle of the text
        return 0
    # The opener may have been in the prompt. A model then ends the line after its closer, while a
    # closer within a line is more likely a quotation. In doubt, keeping the text does less harm.
    ends_line = content[end : end + 1] in ("", "\n")
    return end if is_continued or (ends_line and _prompt_opens_reasoning(probe)) else 0


def _prompt_opens_reasoning(probe: Probe) -> bool:
    return bool(re.search(rf"(?:{_OPENER})\w*\s*\Z", probe.thinking_prompt))
