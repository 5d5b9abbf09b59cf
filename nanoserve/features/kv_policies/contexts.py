"""Compress once, ask many times: requests with the same tokens before a boundary share its cache.

A context holds no reference to its blocks. They are cached blocks like any other, which the pool
evicts when it needs them, and a context that has lost one is forgotten.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from nanoserve.cache.pool import Block, BlockPool
from nanoserve.step import NULL_BLOCK, Tables

MAX_CONTEXTS = 256


@dataclass(eq=False, slots=True)
class Context:
    """A request's cache as it is just after the boundary."""

    id: int
    host_bytes: int
    tables: Tables = ()
    packed: Tables = ()
    blocks: dict[int, Block] = field(default_factory=dict)  # the pool replaces one that it evicts


class Contexts:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.by_name: OrderedDict[bytes, Context] = OrderedDict()  # the least recently used first

    def find(self, name: bytes | None) -> Context | None:
        if name is None or (context := self.by_name.get(name)) is None:
            return None
        if not self._is_whole(context):
            del self.by_name[name]
            return None
        return context

    def add(self, name: bytes, context: Context, tables: Tables, packed: Tables) -> None:
        pool = self._pool
        context.tables = tables
        context.packed = packed
        for layer_group, table in (*enumerate(tables), *enumerate(packed)):
            for depth, block_id in enumerate(table):
                if block_id != NULL_BLOCK:
                    block = pool.blocks[block_id]
                    context.blocks[block_id] = block
                    if block.key is None:  # any key will do, which no prefix can have
                        key = b"context %d, block %d" % (context.id, block_id), layer_group
                        pool.make_findable(block_id, key, (), depth)
                    block.written = True
        self.by_name[name] = context
        self.by_name.move_to_end(name)
        # Those that lose blocks are nearly always the oldest.
        while len(self.by_name) > MAX_CONTEXTS or not self._is_whole(self._oldest()):
            self.by_name.popitem(last=False)

    def free_host_memory(self, most: int, in_use: Collection[Context]) -> None:
        """Forget contexts that are broken or idle, until the idle hold at most this many bytes."""
        for name in [name for name, context in self.by_name.items() if context.host_bytes]:
            self.find(name)
        idle = {name: c for name, c in self.by_name.items() if c not in in_use}
        total = sum(context.host_bytes for context in idle.values())
        for name, context in idle.items():
            if total > most and context.host_bytes:
                total -= self.by_name.pop(name).host_bytes

    def _oldest(self) -> Context:
        return next(iter(self.by_name.values()))

    def _is_whole(self, context: Context) -> bool:
        blocks = self._pool.blocks
        return all(blocks[i] is block and block.key for i, block in context.blocks.items())
