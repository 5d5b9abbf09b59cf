"""The host tier: the blocks that the pool evicted most recently."""

from collections import OrderedDict
from typing import NamedTuple

from nanoserve.cache.pool import Key
from nanoserve.offload.copies import HostCopy


class Content(NamedTuple):
    """Says which KV a block holds. The tokens are there in case two hashes collide."""

    key: Key
    tokens: tuple[int, ...]


def host_bytes(block_bytes: int, *, pinned: bool) -> int:
    """What a block takes. PyTorch rounds pinned memory up to a power of two."""
    return 1 << (block_bytes - 1).bit_length() if pinned else block_bytes


class HostTier:
    def __init__(self, capacity: int, block_bytes: int) -> None:
        self._capacity, self._block_bytes = capacity, block_bytes
        self._copies: OrderedDict[Content, HostCopy] = OrderedDict()  # oldest first

    @property
    def bytes_used(self) -> int:
        return len(self._copies) * self._block_bytes

    def __contains__(self, content: Content) -> bool:
        return content in self._copies

    def put(self, content: Content, copy: HostCopy) -> None:
        self._copies[content] = copy
        self._copies.move_to_end(content)
        while self.bytes_used > self._capacity:
            self._copies.popitem(last=False)

    def take(self, content: Content) -> HostCopy:
        """A block that returns to the pool leaves this tier, so that their capacities add up."""
        return self._copies.pop(content)

    def clear(self) -> None:
        self._copies.clear()
