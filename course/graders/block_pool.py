"""Grades taking, sharing and releasing blocks. Blocks go by letters, since any blank id will do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from string import ascii_lowercase

from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve.cache.pool import Block, BlockPool, CachedBlock, LeastRecentlyUsed
from nanoserve.hooks import CacheHook
from nanoserve.step import counted

DEPTH = 2  # of every block that has a key


@dataclass(frozen=True)
class Call:
    method: str  # take, share or release. One that the engine would never make is left out
    block: str
    gets_key: bool = shrinks_to(False)  # after `take`
    is_written: bool = shrinks_to(False)


class _WatchedOrder(LeastRecentlyUsed):
    def __init__(self) -> None:
        super().__init__()
        self.candidates: dict[int, CachedBlock] = {}

    def add(self, block: CachedBlock) -> None:
        super().add(block)
        self.candidates[block.id] = block

    def remove(self, block_id: int) -> None:
        super().remove(block_id)
        del self.candidates[block_id]

    def evict(self) -> int:
        return self.candidates.pop(super().evict()).id


class _WatchedPool(CacheHook):
    def __init__(self, size: int) -> None:
        self.order = _WatchedOrder()
        self.pool = BlockPool(size, self.order)
        self.pool.hooks.append(self)
        self.names: dict[int, str] = {}  # of the held and the cached blocks, by id
        self.told: list[str] = []  # what `on_evict` has seen

    def on_evict(self, block_id: int) -> None:
        has_key = self.pool.blocks[block_id].key is not None
        self.told.append(f"{self.name(block_id)}, {'with' if has_key else 'without'} its key")

    def name(self, block_id: int) -> str:
        return self.names.get(block_id, "a blank block")

    def take(self, call: Call) -> Play:
        pool = self.pool
        kinds = {
            block_id: f"{'held' if pool.blocks[block_id].refs else 'cached'} block {name}"
            for block_id, name in self.names.items()
        }
        blank = dict.fromkeys(range(pool.size), "a blank block")
        pool.evicted.clear()
        self.told.clear()
        key = "with a key" if call.gets_key else "with no key"
        written = "written" if call.is_written else "not yet written"
        yield Action(f"take() for block {call.block} ({key}, {written})")
        block_id = pool.take()
        kind = (blank | kinds).get(block_id, f"{block_id!r}, which is no block's id")
        hint = "Evict only if no block is blank: none is in _blank, and all have been used."
        yield Fact("the block that take() returns", kind, hint, echo=True)
        hint = "A block starts afresh, with one reference and nothing of its earlier use."
        yield Fact("the new block's record", repr(pool.blocks[block_id]), hint)
        hint = "Append the id of an evicted block to self.evicted."
        yield Fact("the evictions that are reported", list(map(self.name, pool.evicted)), hint)
        hint = "Call each hook's on_evict while the block still has its key."
        yield Fact("the evictions that hooks are told of", list(self.told), hint)
        self.names[block_id] = call.block
        if call.gets_key:
            pool.make_findable(block_id, (call.block.encode(), 0), (), DEPTH)
        pool.blocks[block_id].written = call.is_written

    def facts(self) -> Play:
        pool = self.pool
        blocks = {name: pool.blocks[block_id] for block_id, name in self.names.items()}
        held = sorted(f"{name} has {block.refs}" for name, block in blocks.items() if block.refs)
        yield Fact("the reference counts", held, "take and share add one, and release drops one.")
        hint = "A block is free if nobody holds it, whether it is cached or blank."
        yield Fact("the number of free blocks", pool.num_free, hint)
        hint = (
            "A released block keeps its key only if its KV was written. An evicted block loses its "
            "key. self._uncache takes a key out of the index."
        )
        keys = sorted(name.decode() for name, _ in pool.index)
        yield Fact("the blocks that the prefix cache can find", keys, hint)
        hint = "The candidates are exactly the cached blocks that nobody holds. share counts a hit."
        candidates = [
            f"{self.name(block.id)} (hits={block.hits}, depth={block.depth})"
            for block in self.order.candidates.values()
        ]
        yield Fact("the candidates for eviction", candidates, hint)
        self.names = {i: name for i, name in self.names.items() if _is_in_use(pool.blocks[i])}


def _is_in_use(block: Block) -> bool:
    return block.refs > 0 or block.key is not None


@dataclass(frozen=True)
class Calls(Case):
    calls: tuple[Call, ...] = shrinks_to(())
    size: int = shrinks_to(1)

    def setting(self) -> str:
        return f"A pool of {counted(self.size, 'block')}."

    def play(self) -> Play:
        watched = _WatchedPool(self.size)
        pool = watched.pool
        taken = [call.block for call in self.calls if call.method == "take"]
        letters = dict(zip(taken, ascii_lowercase, strict=False))  # with no gaps from shrinking
        for call in self.calls:
            call = replace(call, block=letters.get(call.block, ""))
            ids = {name: block_id for block_id, name in watched.names.items()}
            block = pool.blocks[ids[call.block]] if call.block in ids else None
            if call.method == "take" and pool.num_free:
                yield from watched.take(call)
            elif call.method == "share" and block and block.key:
                yield Action(f"share({call.block})")
                pool.share(ids[call.block])
            elif call.method == "release" and block and block.refs:
                yield Action(f"release({call.block})")
                pool.release(ids[call.block])
            else:
                continue
            yield from watched.facts()


def cases() -> Iterator[Case]:
    yield Calls((Call("take", "a", True, True), Call("share", "a"), Call("release", "a")), 2)
    random = Random(0)
    for _ in range(60):
        calls = []
        for taken, name in enumerate(ascii_lowercase[:10], 1):
            calls.append(Call("take", name, random.random() < 0.8, random.random() < 0.8))
            for method in random.choices(("share", "release"), (1, 3), k=3):
                calls.append(Call(method, random.choice(ascii_lowercase[:taken][-3:])))
        yield Calls(tuple(calls), random.randint(2, 5))
