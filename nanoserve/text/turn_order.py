"""Rearranges a conversation for a template that has no place for some of its messages.

Agents send several system messages, and the same role twice in a row. `REORDERINGS` goes from
changing nothing to strictly alternating turns, and a chat uses the first that loses nothing. Each
change is made where the message stands, so that a growing conversation keeps its prefix.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from nanoserve.text.template_probe import Probe

Messages = list[dict[str, Any]]  # whose contents are strings
SYSTEM_ROLES = ("system", "developer")  # the second is OpenAI's newer name


def with_known_roles(messages: Messages, probe: Probe) -> Messages:
    """A `developer` message becomes a system message where the template does not know the role."""
    known: Messages = []
    opening: Messages = []  # the first system message, and the renamed ones that join it
    for position, message in enumerate(messages):
        is_renamed = message["role"] == "developer" and not _knows_developer(probe, position)
        if is_renamed:
            message = message | {"role": "system"}
        if not known and message["role"] in SYSTEM_ROLES and (is_renamed or not opening):
            opening.append(message)
        else:
            known.append(message)
    return [_joined(opening), *known] if opening else known


def _knows_developer(probe: Probe, position: int) -> bool:
    return probe.knows_opening_developer if position == 0 else probe.knows_later_developer


def _as_given(messages: Messages, probe: Probe) -> Messages:
    return messages


def _without_developer(messages: Messages, probe: Probe) -> Messages:
    return [_renamed(message, "developer", "system") for message in messages]


def _one_system_message(messages: Messages, probe: Probe) -> Messages:
    """The system messages at the start are joined, and later ones become the user's."""
    messages = _without_developer(messages, probe)
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [_renamed(message, "system", "user") for message in messages[len(opening) :]]
    return [_joined(opening), *rest] if opening else rest


def _alternating(messages: Messages, probe: Probe) -> Messages:
    """The user speaks first, and neither side speaks twice in a row."""
    *earlier, last = _one_system_message(messages, probe)
    kept = [message for message in earlier if not _is_empty_reply(message)]
    turns: list[Messages] = []  # each turn's messages, which are joined at the end
    for position, message in enumerate([*kept, last]):
        role = message["role"]
        previous = turns[-1][0]["role"] if turns else "system"
        if role == "user" and previous in ("user", "tool"):
            turns[-1].append(message)
            continue
        if role == "assistant" and previous in ("system", "assistant"):
            turns.append([_silent_user(position)])
        turns.append([message])
    if turns[-1][0]["role"] == "system":
        turns.append([_silent_user(len(messages))])
    return [_joined(turn) for turn in turns]


def _no_system_message(messages: Messages, probe: Probe) -> Messages:
    """The system message becomes the start of a turn of the user."""
    messages = _alternating(messages, probe)
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    users = [i for i, message in enumerate(rest) if message["role"] == "user"]
    spoken = [i for i in users if rest[i]["content"]]
    if not users:
        return [_renamed(system, "system", "user"), *rest]
    target = spoken[-1] if spoken and probe.system_goes_last else users[0]
    rest[target] = _joined([system, rest[target]]) | {"role": "user"}
    return rest


REORDERINGS: tuple[Callable[[Messages, Probe], Messages], ...] = (
    _as_given,
    _one_system_message,
    _alternating,
    _no_system_message,
)


def _is_empty_reply(message: dict[str, Any]) -> bool:
    """`max_tokens` may cut a reply while it reasons. Mistral's templates refuse what is left."""
    has_calls = "tool_calls" in message or "function_call" in message
    return message["role"] == "assistant" and not message["content"] and not has_calls


def _renamed(message: dict[str, Any], old_role: str, new_role: str) -> dict[str, Any]:
    return message | {"role": new_role} if message["role"] == old_role else message


def _joined(messages: Messages) -> dict[str, Any]:
    """One message with the role of the first, and the texts and other keys of all."""
    keys = {key: value for message in reversed(messages) for key, value in message.items()}
    texts = [message["content"] for message in messages if message["content"]]
    return keys | {"content": "\n\n".join(texts)}


def _silent_user(position: int) -> dict[str, Any]:
    """An empty message of the user, which its position makes unequal to any other.

    Mistral's templates repeat the tools at each message that equals the last one.
    """
    return {"role": "user", "content": "", "position": position}
