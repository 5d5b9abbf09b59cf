"""Drops the oldest messages of a conversation that is too long, for a client that asks for that."""

from bisect import bisect_left
from collections.abc import Callable

from nanoserve.server.json_text import Json
from nanoserve.text.turn_order import SYSTEM_ROLES


def drop_oldest(messages: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Drop as little as possible. If nothing fits, return what must stay."""
    if fits(messages):
        return messages
    cuts = _cuts(messages)
    if not cuts:
        return messages
    # Each trial renders the whole conversation, so there must be few of them.
    best = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(_kept(messages, cut)))
    return _kept(messages, cuts[best])


def _last_question(messages: list[Json]) -> int:
    return max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)


def _cuts(messages: list[Json]) -> list[int]:
    """The places at which the rest may start. None of them parts a call from its result.

    Earlier turns go whole, from one user's message to the next. In the last turn, which may be a
    long loop of tool calls, the assistant's steps go one by one.
    """
    last_question = _last_question(messages)
    return [
        i
        for i, message in enumerate(messages)
        if message["role"] == "user" or (message["role"] == "assistant" and i > last_question)
    ]


def _kept(messages: list[Json], cut: int) -> list[Json]:
    """System messages and the user's last message always stay."""
    last_question = _last_question(messages)
    return [
        message
        for i, message in enumerate(messages)
        if i >= cut or i == last_question or message["role"] in SYSTEM_ROLES
    ]
