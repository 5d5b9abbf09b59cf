"""What the scheduler and the cache did in a step, in words for reports and traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

EventKind = Literal[
    "admitted",
    "cache_hit",
    "chunked",
    "waiting",
    "preempted",
    "evicted",
    "released",
    "drafted",
    "blended",
    "compressed",
    "finished",
]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that the scheduler or the cache did, and why."""

    kind: EventKind
    request_id: str
    reason: str
    blocks: tuple[int, ...] = ()  # that were evicted for the request, or that it lost


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named(blocks: Sequence[int]) -> str:
    """As in "blocks 4, 5 and 9". Of a long list, only the first few are named."""
    names = [*map(str, blocks)]
    if len(names) > 8:
        names[6:] = [f"{len(names) - 6} more"]
    if len(names) < 2:
        return f"block {names[0]}" if names else "no blocks"
    return f"blocks {', '.join(names[:-1])} and {names[-1]}"
