"""Which cached block to give up when the pool has no blank one left.

A request frees its last block first. So LRU evicts the end of a prefix before its start, which more
requests can share. `policies/eviction.py` has the other orders.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True, slots=True, kw_only=True)
class CachedBlock:
    """What an order is told about a block. It may gain fields."""

    id: int
    hits: int  # how often its present content was reused
    depth: int  # how many blocks precede it in its prefix


@runtime_checkable
class EvictionOrder(Protocol):
    """Ranks the cached blocks that no request holds. One object serves one engine."""

    def add(self, block: CachedBlock) -> None:
        """The block has become a candidate."""

    def remove(self, block_id: int) -> None:
        """The candidate was hit, so it is in use again."""

    def evict(self) -> int:
        """Forget one candidate and return its id. It is called only when there is one."""


class LeastRecentlyUsed:
    def __init__(self) -> None:
        self._queue: OrderedDict[int, None] = OrderedDict()

    def add(self, block: CachedBlock) -> None:
        self._queue[block.id] = None

    def remove(self, block_id: int) -> None:
        del self._queue[block_id]

    def evict(self) -> int:
        return self._queue.popitem(last=False)[0]
