"""Reference counts for blocks, and the prefix cache's index. Each operation on a block is O(1).

A block is *held* while a request uses it. Otherwise it is free, in one of two ways: *cached*, if
its KV can still be found by its key, or *blank*.

    blank --take--> held --release--> cached, if it has a key and was written; else blank
                    held <--share---- cached --take, when no block is blank--> held (an eviction)

Each operation allocates before it changes anything, so a MemoryError leaves the pool as it was.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from nanoserve.hooks import CacheHook
from nanoserve.step import NULL_BLOCK

Key = tuple[bytes, int]  # a block's hash, and its layer group
Find = Callable[[Key, tuple[int, ...]], int]  # as `BlockPool.find`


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
    """A request frees its last block first, so a prefix loses its end before its shared start."""

    def __init__(self) -> None:
        self._queue: OrderedDict[int, None] = OrderedDict()

    def add(self, block: CachedBlock) -> None:
        """The block becomes the newest candidate for eviction."""
        self._queue[block.id] = None

    def remove(self, block_id: int) -> None:
        """The block is in use again, so it is no candidate."""
        del self._queue[block_id]

    def evict(self) -> int:
        """Forget the oldest candidate, and return its id."""
        return self._queue.popitem(last=False)[0]


@dataclass(slots=True)
class Block:
    refs: int = 0
    key: Key | None = None
    tokens: tuple[int, ...] = ()  # none in a block that a feature caches, and finds by itself
    depth: int = 0
    hits: int = 0
    written: bool = False  # a block gets its key when it is scheduled, before its KV exists


class BlockPool:
    def __init__(self, size: int, order: EvictionOrder | None = None) -> None:
        self.size = size
        self.num_free = size  # blank or cached
        self.evicted: list[int] = []  # by the current `BlockManager.extend`, which reports them
        self.blocks: list[Block] = []  # grows on demand, so a large pool starts at once
        self.index: dict[Key, int] = {}
        self.hooks: list[CacheHook] = []
        self._blank: list[int] = []
        self._order = LeastRecentlyUsed() if order is None else order

    def __repr__(self) -> str:
        return f"BlockPool({self.num_free} of {self.size} free, {len(self.index)} findable)"

    @property
    def eviction_note(self) -> str:
        """Words for what becomes of the KV of an evicted block."""
        kept = [hook.eviction_note for hook in self.hooks if hook.eviction_note]
        return ", ".join(kept) or "which loses that KV"

    def count_held(self, block_ids: Iterable[int]) -> int:
        return len([block_id for block_id in block_ids if self.blocks[block_id].refs])

    def take(self) -> int:
        """Allocate a block: a recycled blank one, else a never used one, else by eviction."""
        fresh = Block(refs=1)
        if self._blank:
            block_id = self._blank.pop()
        elif len(self.blocks) < self.size:
            block_id = len(self.blocks)
            self.blocks.append(fresh)
        else:
            # The entry is reserved first, so that a MemoryError cannot lose the evicted block.
            self.evicted.append(NULL_BLOCK)
            block_id = self._order.evict()
            self.evicted[-1] = block_id
            for hook in self.hooks:
                hook.on_evict(block_id)
            self._uncache(self.blocks[block_id])
        self.blocks[block_id] = fresh
        self.num_free -= 1
        return block_id

    def share(self, block_id: int) -> None:
        """Add a reference to a held or cached block, and count the hit."""
        block = self.blocks[block_id]
        if block.refs == 0:
            self._order.remove(block_id)
            self.num_free -= 1
        block.refs += 1
        block.hits += 1

    def release(self, block_id: int) -> None:
        """Drop one reference. A block that loses its last one becomes cached or blank."""
        block = self.blocks[block_id]
        if block.refs == 1:
            if block.key is not None and block.written:
                self._order.add(CachedBlock(id=block_id, hits=block.hits, depth=block.depth))
            else:
                self._blank.append(block_id)
                self._uncache(block)
            self.num_free += 1
        block.refs -= 1  # last, so that `release_all` can redo a call that has failed

    def release_all(self) -> None:
        """Free every block, whoever holds it. The ends of prefixes go first, as in a release."""
        held = [block_id for block_id, block in enumerate(self.blocks) if block.refs]
        for block_id in sorted(held, key=lambda block_id: -self.blocks[block_id].depth):
            self.blocks[block_id].refs = 1
            self.release(block_id)

    def make_findable(self, block_id: int, key: Key, tokens: tuple[int, ...], depth: int) -> None:
        """Put a block in the index, unless another block has the same key already."""
        if key not in self.index:
            self.index[key] = block_id
            block = self.blocks[block_id]
            block.key = key
            block.tokens = tokens
            block.depth = depth

    def find(self, key: Key, tokens: tuple[int, ...]) -> int:
        """The cached block, or NULL_BLOCK. Tokens are compared too, in case two hashes collide."""
        block_id = self.index.get(key)
        if block_id is None or self.blocks[block_id].tokens != tokens:
            return NULL_BLOCK
        return block_id

    def forget_all(self) -> None:
        """Empty the index. Blocks in use stay with their requests."""
        findable = [self.blocks[block_id] for block_id in self.index.values()]
        cached = [block_id for block_id in self.index.values() if not self.blocks[block_id].refs]
        self._blank += cached
        for _ in cached:
            self._order.evict()
        for block in findable:
            self._uncache(block)
        for hook in self.hooks:
            hook.forget_prefixes()

    def _uncache(self, block: Block) -> None:
        if block.key is not None:
            del self.index[block.key]
            block.key = None
