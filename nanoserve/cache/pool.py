"""Reference counts for blocks, and the index that finds a block by name. Operations are O(1).

blank --take--> held --release--> cached, if it has a name and was written; else blank
                held <--share---- cached --evicted by take--> held, under no name
"""

from dataclasses import dataclass

from nanoserve.cache.eviction import CachedBlock, EvictionOrder

Name = tuple[bytes, int]  # the hash of a prefix, and the group of layers


@dataclass(slots=True)
class Block:
    refs: int = 0
    name: Name | None = None
    tokens: tuple[int, ...] = ()
    depth: int = 0
    hits: int = 0
    written: bool = False  # a block is named when scheduled, before its KV exists


class BlockPool:
    def __init__(self, size: int, order: EvictionOrder) -> None:
        self.size = size
        self.num_free = size  # blank or cached
        self.evictions = 0
        self.blocks: list[Block] = []  # grows on demand, so a large pool starts at once
        self.index: dict[Name, int] = {}
        self._blank: list[int] = []
        self._order = order

    def __repr__(self) -> str:
        return f"BlockPool({self.num_free} of {self.size} free, {len(self.index)} findable)"

    def take(self) -> int:
        """Hold a block for new content. Used blanks go first: their memory is already touched."""
        fresh = Block(refs=1)
        if self._blank:
            block_id = self._blank.pop()
        elif len(self.blocks) < self.size:
            block_id = len(self.blocks)
            self.blocks.append(fresh)
        else:
            block_id = self._evict()
            self.evictions += 1
        self.blocks[block_id] = fresh
        self.num_free -= 1
        return block_id

    def share(self, block_id: int) -> None:
        block = self.blocks[block_id]
        if block.refs == 0:
            self._order.remove(block_id)
            self.num_free -= 1
        block.refs += 1
        block.hits += 1

    def release(self, block_id: int) -> None:
        """The counts change last, so a failure leaves the block held, for `release_all`."""
        block = self.blocks[block_id]
        if block.refs == 1:
            if block.name is not None and block.written:
                self._order.add(CachedBlock(id=block_id, hits=block.hits, depth=block.depth))
            else:
                self._withdraw(block)
                self._blank.append(block_id)
            self.num_free += 1
        block.refs -= 1

    def release_all(self) -> None:
        """Whoever holds them, and tails first."""
        held = [block_id for block_id, block in enumerate(self.blocks) if block.refs]
        for block_id in sorted(held, key=lambda block_id: -self.blocks[block_id].depth):
            self.blocks[block_id].refs = 1
            self.release(block_id)

    def cache(self, block_id: int, name: Name, tokens: tuple[int, ...], depth: int) -> None:
        """Make a block findable. If a twin has the name already, this one stays private."""
        if name not in self.index:
            self.index[name] = block_id
            block = self.blocks[block_id]
            block.name, block.tokens, block.depth = name, tokens, depth

    def find(self, name: Name, tokens: tuple[int, ...]) -> int | None:
        block_id = self.index.get(name)
        return block_id if block_id is not None and self.blocks[block_id].tokens == tokens else None

    def forget_all(self) -> None:
        """Empty the index. Blocks in use stay with their requests."""
        while len(self._blank) < self.num_free - (self.size - len(self.blocks)):
            self._blank.append(self._evict())
        for block_id in list(self.index.values()):
            self._withdraw(self.blocks[block_id])

    def _evict(self) -> int:
        block_id = self._order.evict()
        self._withdraw(self.blocks[block_id])
        return block_id

    def _withdraw(self, block: Block) -> None:
        if block.name is not None:
            del self.index[block.name]
            block.name = None
