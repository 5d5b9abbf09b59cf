"""What the scheduler and the cache did in a step, in words for reports and traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

EventKind = Literal[
    "admitted",
    "cache_hit",
    "host_hit",
    "disk_hit",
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
NOT_FINITE = (
    "the model gave non-finite logits (NaN or infinity). A weight may be damaged, or a 16-bit type "
    "may have overflowed: try kv_cache_dtype='float32', and on a GPU dtype='float32'"
)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that the scheduler or the cache did, and why."""

    kind: EventKind
    request_id: str
    reason: str
    blocks: tuple[int, ...] = ()  # that the request took by eviction, lost or got back


def eviction(request_id: str, blocks: tuple[int, ...], fate: str) -> Event:
    why = f"it takes {named(blocks)} from the prefix cache, {fate}"
    return Event("evicted", request_id, why, blocks)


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
