"""The `prefix_cache_eviction` option: eviction orders other than LRU, and users' own."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from nanoserve.cache.pool import CachedBlock, EvictionOrder, LeastRecentlyUsed
from nanoserve.support.checks import brief
from nanoserve.support.log import logger


class FirstInFirstOut:
    """Evicts the oldest block, hit or not. One that is in use at its turn rejoins at the back."""

    def __init__(self) -> None:
        self._is_candidate: OrderedDict[int, bool] = OrderedDict()

    def add(self, block: CachedBlock) -> None:
        self._is_candidate[block.id] = True
        if block.hits == 0:  # new content, whatever the id held before
            self._is_candidate.move_to_end(block.id)

    def remove(self, block_id: int) -> None:
        self._is_candidate[block_id] = False

    def evict(self) -> int:
        while True:
            block_id, is_candidate = self._is_candidate.popitem(last=False)
            if is_candidate:
                return block_id


class LeastFrequentlyUsed:
    """Fewest hits first, then least recent. Hits count up to a ceiling, which keeps this O(1)."""

    CEILING = 31

    def __init__(self) -> None:
        self._by_hits: list[OrderedDict[int, None]] = [
            OrderedDict() for _ in range(self.CEILING + 1)
        ]
        self._hits: dict[int, int] = {}

    def add(self, block: CachedBlock) -> None:
        self._hits[block.id] = min(block.hits, self.CEILING)
        self._by_hits[self._hits[block.id]][block.id] = None

    def remove(self, block_id: int) -> None:
        del self._by_hits[self._hits.pop(block_id)][block_id]

    def evict(self) -> int:
        block_id = next(iter(next(queue for queue in self._by_hits if queue)))
        self.remove(block_id)
        return block_id


class _Supervised:
    """Wraps a user's eviction order. If that fails, LRU takes over, so the pool stays valid."""

    def __init__(self, order: EvictionOrder) -> None:
        self._order: EvictionOrder | None = order
        self._candidates: OrderedDict[int, None] = OrderedDict()

    def add(self, block: CachedBlock) -> None:
        self._candidates[block.id] = None
        self._ask(lambda order: order.add(block))

    def remove(self, block_id: int) -> None:
        del self._candidates[block_id]
        self._ask(lambda order: order.remove(block_id))

    def evict(self) -> int:
        victim = self._ask(self._choose)
        return self._candidates.popitem(last=False)[0] if victim is None else victim

    def _choose(self, order: EvictionOrder) -> int:
        victim = order.evict()
        if victim not in self._candidates:
            raise ValueError(f"evict() returned {victim!r}, which is not a candidate")
        del self._candidates[victim]
        return int(victim)

    def _ask(self, call: Callable[[EvictionOrder], int | None]) -> int | None:
        try:
            return None if self._order is None else call(self._order)
        except Exception:
            self._order = None
            logger.exception("The prefix_cache_eviction object failed; LRU is used from now on.")
            return None


ORDERS: dict[str, type[EvictionOrder]] = {
    "lru": LeastRecentlyUsed,
    "fifo": FirstInFirstOut,
    "lfu": LeastFrequentlyUsed,
}


def eviction_order(choice: Any) -> EvictionOrder:
    if isinstance(choice, str) and choice in ORDERS:
        return ORDERS[choice]()
    if isinstance(choice, EvictionOrder) and not isinstance(choice, type):
        return _Supervised(choice)
    raise ValueError(
        f"prefix_cache_eviction must be one of {', '.join(ORDERS)}, or an object with add, remove "
        f"and evict methods; not {brief(choice)}"
    )
