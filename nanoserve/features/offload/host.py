"""The host tier: the blocks that the pool evicted most recently."""

import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from nanoserve.cache.pool import Key
from nanoserve.support.host_budget import HostMemory

if TYPE_CHECKING:  # it imports torch, which nothing else here needs
    from nanoserve.features.offload.copies import HostCopy


class Content(NamedTuple):
    """Says which KV a block holds. The tokens are there in case two hashes collide."""

    key: Key
    tokens: tuple[int, ...]


def host_bytes(block_bytes: int, *, pinned: bool) -> int:
    """What a block takes. PyTorch rounds pinned memory up to a power of two."""
    return 1 << (block_bytes - 1).bit_length() if pinned else block_bytes


class HostTier:
    def __init__(self, memory: HostMemory, block_bytes: int) -> None:
        self._memory = weakref.proxy(memory)
        self._block_bytes = block_bytes
        self._copies: OrderedDict[Content, HostCopy] = OrderedDict()  # oldest first
        memory.shrink_cache = self._fit

    def __contains__(self, content: Content) -> bool:
        return content in self._copies

    def put(self, content: Content, copy: "HostCopy") -> None:
        self._copies[content] = copy
        self._copies.move_to_end(content)
        self._fit()

    def take(self, content: Content) -> "HostCopy":
        """A block that returns to the pool leaves this tier, so that their capacities add up."""
        copy = self._copies.pop(content)
        self._fit()
        return copy

    def clear(self) -> None:
        self._copies.clear()
        self._fit()

    def _fit(self) -> None:
        """Drop the oldest copies that the budget has no room for, and count the rest."""
        room = (self._memory.capacity - self._memory.held) // self._block_bytes
        while len(self._copies) > room:
            self._copies.popitem(last=False)
        self._memory.cached = len(self._copies) * self._block_bytes
