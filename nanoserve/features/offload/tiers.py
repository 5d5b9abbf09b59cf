"""Decides when blocks leave the pool for a lower tier, and when they come back.

    pool --evicted--> host memory --hit--> pool
    pool --written--> disk        --hit--> pool

The disk gets a block as soon as it is written, so that it survives a crash. A block comes back when
a request that needs it is admitted, and is from then on a cached block like any other.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple
from weakref import WeakKeyDictionary

from nanoserve.cache.manager import live_blocks
from nanoserve.cache.pool import BlockPool, Key
from nanoserve.features.offload.host import Content, HostTier
from nanoserve.hooks import CacheHook
from nanoserve.outputs import Stats
from nanoserve.request import Request
from nanoserve.step import NULL_BLOCK, Event, Tables, counted, eviction_event, format_blocks

if TYPE_CHECKING:  # they import torch, which the decisions here do not need
    from nanoserve.features.offload.copies import Copier, HostCopy
    from nanoserve.features.offload.disk import DiskTier

TierHit = Literal["host_hit", "disk_hit"]
_PLACES: dict[TierHit, str] = {"host_hit": "host memory", "disk_hit": "disk"}


class _Below(NamedTuple):
    """A block of a hit that is not in the pool."""

    content: Content
    depth: int
    source: TierHit


class LowerTiers(CacheHook):
    def __init__(
        self,
        pool: BlockPool,
        copier: "Copier",
        host: HostTier | None,
        disk: "DiskTier | None",
        stats: Stats,
        events: list[Event],
    ) -> None:
        self._pool = pool
        self._copier = copier
        self._host = host
        self._disk = disk
        self._stats = stats
        self._events = events
        self._evicted: list[tuple[int, Content]] = []  # whose KV is about to be overwritten
        self._admitted_at: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self.eviction_note = (
            "and that KV moves to host memory" if host else "and the disk keeps that KV"
        )

    def restore(self, request: Request, hit: Tables, find_prefix: Callable[..., Tables]) -> Tables:
        self._admitted_at[request] = time.time_ns()
        before = len(hit[0])
        restored: dict[int, TierHit] = {}
        self._pool.evicted.clear()
        self.copy_evicted()
        finished = False
        while not finished:  # a file that fails is a miss from then on, so the hit gets shorter
            wanted, below = self._look_below(request, find_prefix)
            if len(wanted[0]) <= len(hit[0]):
                break
            finished = self._bring_back(wanted, below, restored)
            hit = find_prefix(request)
        if restored:
            self._report(request, hit, before, restored)
        self._save(request, hit, unless_saved=True)
        return hit

    def on_written(self, request: Request, depths: range) -> None:
        if depths:  # any file that they have may be damaged, since they had to be computed
            tables = tuple(table[depths.start : depths.stop] for table in request.tables)
            self._save(request, tables, unless_saved=False)

    def on_evict(self, block_id: int) -> None:
        if self._host and self._pool.blocks[block_id].tokens:
            with suppress(MemoryError):  # the pool is half-way through a change
                self._evicted.append((block_id, self._content(block_id)))

    def forget_prefixes(self) -> None:
        """The folder stays as it is, since other processes may use it."""
        self._evicted.clear()
        if self._host:
            self._host.clear()

    def copy_evicted(self) -> None:
        """Call it before anything writes to the pool."""
        evicted = self._evicted
        self._evicted = []
        if self._host:
            copies = self._copier.to_host([block_id for block_id, _ in evicted])
            for (_, content), copy in zip(evicted, copies, strict=True):
                self._host.put(content, copy)

    def close(self) -> None:
        self.forget_prefixes()
        if self._disk:
            self._disk.close()

    def _content(self, block_id: int) -> Content:
        block = self._pool.blocks[block_id]
        assert block.key
        return Content(block.key, block.tokens)

    def _save(self, request: Request, tables: Tables, *, unless_saved: bool) -> None:
        if (disk := self._disk) is None:
            return
        new: dict[int, tuple[Content, int]] = {}
        for block_id in live_blocks(tables):
            block = self._pool.blocks[block_id]
            if block.key and block.tokens and block.written:
                # Deeper blocks count as older, so that a prefix loses its end before its start.
                entry = self._content(block_id), self._admitted_at[request] - 1000 * block.depth
                if not (unless_saved and disk.touch(*entry)) and disk.has_room(len(new) + 1):
                    new[block_id] = entry
        if new:
            pairs = zip(new.values(), self._copier.to_host(list(new)), strict=True)
            disk.put([(content, copy, used_at) for (content, used_at), copy in pairs])

    def _look_below(
        self, request: Request, find_prefix: Callable[..., Tables]
    ) -> tuple[Tables, dict[int, _Below]]:
        """The longest hit in all tiers. Ids past the pool's end stand for blocks below it."""
        pool = self._pool
        found = dict[int, tuple[Content, TierHit]]()
        tiers: dict[TierHit, HostTier | DiskTier | None]
        tiers = {"host_hit": self._host, "disk_hit": self._disk}

        def find(key: Key, tokens: tuple[int, ...]) -> int:
            if key in pool.index:
                return pool.find(key, tokens)
            for source, tier in tiers.items():
                if tier and Content(key, tokens) in tier:
                    stand_in = pool.size + len(found)
                    found[stand_in] = Content(key, tokens), source
                    return stand_in
            return NULL_BLOCK

        wanted = find_prefix(request, find=find)
        rows = enumerate(zip(*wanted, strict=True))
        needed = ((depth, block) for depth, row in rows for block in row if block in found)
        return wanted, {block: _Below(found[block][0], d, found[block][1]) for d, block in needed}

    def _bring_back(
        self, wanted: Tables, below: dict[int, _Below], restored: dict[int, TierHit]
    ) -> bool:
        """Cache these blocks in the pool, if they fit. Returns False if a file was unusable."""
        pool = self._pool
        host = self._host
        disk = self._disk
        held = [block_id for block_id in live_blocks(wanted) if block_id not in below]
        if len(below) + sum(not pool.blocks[block_id].refs for block_id in held) > pool.num_free:
            return True
        for block_id in held:  # so that making room cannot evict them
            pool.share(block_id)
            pool.blocks[block_id].hits -= 1
        # These leave the host first, or the blocks that they displace could push them out.
        rest = list(below.values())
        complete = True
        ready = {b: host.take(b.content) for b in rest if host and b.source == "host_hit"}
        while rest and complete:
            copies: dict[_Below, HostCopy] = {}
            for block in rest[: self._copier.blocks_at_once]:
                copy = ready.pop(block, None) or (disk.get(block.content) if disk else None)
                if copy is None:
                    complete = False
                    break
                copies[block] = copy
            del rest[: len(copies)]
            for block_id, block in zip(self._write(copies), copies, strict=True):
                restored[block_id] = block.source
                held.append(block_id)
        for block, copy in reversed(ready.items()):
            assert host
            host.put(block.content, copy)
        for block_id in sorted(held, key=lambda block_id: -pool.blocks[block_id].depth):
            pool.release(block_id)
        return complete

    def _write(self, copies: dict[_Below, "HostCopy"]) -> list[int]:
        """Put the copies into new blocks, which are then cached and held."""
        pool = self._pool
        blocks = [pool.take() for _ in copies]
        self.copy_evicted()
        if blocks:
            self._copier.to_pool(blocks, list(copies.values()))
        for block_id, block in zip(blocks, copies, strict=True):
            pool.make_findable(block_id, *block.content, block.depth)
            pool.blocks[block_id].written = True
        return blocks

    def _report(
        self, request: Request, hit: Tables, before: int, restored: dict[int, TierHit]
    ) -> None:
        if evicted := tuple(self._pool.evicted):
            self._events.append(eviction_event(request.id, evicted, self.eviction_note))
        # The tokens at one depth count for the slowest tier that gave a block there. Those that a
        # window skips count with the next depth that has blocks.
        depths = Counter[TierHit]()
        skipped = 0
        for row in list(zip(*hit, strict=True))[before:]:
            skipped += 1
            if sources := {restored[block_id] for block_id in row if block_id in restored}:
                depths["disk_hit" if "disk_hit" in sources else "host_hit"] += skipped
            skipped = skipped if max(row) == NULL_BLOCK else 0
        block_size = len(self._pool.blocks[next(iter(restored))].tokens)
        tokens = {source: count * block_size for source, count in depths.items()}
        self._stats.host_hit_tokens += tokens.get("host_hit", 0)
        self._stats.disk_hit_tokens += tokens.get("disk_hit", 0)
        for source, count in tokens.items():
            blocks = tuple(block for block in live_blocks(hit) if restored.get(block) == source)
            amount = counted(count, "token")
            why = f"{amount} come back from {_PLACES[source]}, in {format_blocks(blocks)}"
            self._events.append(Event(source, request.id, why, blocks))
