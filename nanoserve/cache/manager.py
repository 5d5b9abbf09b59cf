"""Gives requests their blocks, and shares the blocks of equal prefixes.

A full block is named by a hash of its parent's name and its own tokens, so one name stands for the
whole prefix. Blocks are published when they are *scheduled*: a request admitted later in the same
step shares them, which works because every layer stores all new KV before any query reads.

A request has one block table for each group of layers; an ordinary model has one group. Blocks that
fall behind a group's window go back to the pool, and leave holes that renumber nothing.
"""

import operator
from array import array
from collections.abc import Collection, Iterable

import xxhash

from nanoserve.cache.layout import NULL_BLOCK, CacheLayout, Table, Tables
from nanoserve.cache.pool import BlockPool
from nanoserve.cache.slots import Slots
from nanoserve.request import Request


class BlockManager:
    def __init__(self, pool: BlockPool, layout: CacheLayout, *, caching: bool) -> None:
        self.pool, self.layout, self.caching = pool, layout, caching
        self.block_size, self.groups = layout.block_size, len(layout.windows)

    def __repr__(self) -> str:
        return f"BlockManager(blocks of {self.block_size} tokens, {self.pool})"

    def find_prefix(self, request: Request, most: int | None = None) -> Tables:
        """The tables of the longest prefix that *every* group can go on from. Takes nothing."""
        most = request.longest_hit if most is None else most
        found: list[list[int]] = [[] for _ in range(self.groups)]
        intact_from, best = [0] * self.groups, 0  # where each group's latest unbroken run begins
        for depth in range(most // self.block_size if self.caching else 0):
            name, tokens = self._identify(request, depth)
            for group, table in enumerate(found):
                block = self.pool.find((name, group), tokens)
                table.append(NULL_BLOCK if block is None else block)
                intact_from[group] = depth + 1 if block is None else intact_from[group]
            behind = self._behind((depth + 1) * self.block_size)
            if all(map(operator.le, intact_from, behind)):
                best = depth + 1
            elif any(map(operator.gt, intact_from, self._behind(most))):
                break  # no longer prefix leaves that gap behind
        holes = self._behind(best * self.block_size)
        return tuple(
            (NULL_BLOCK,) * n + tuple(table[n:best]) for n, table in zip(holes, found, strict=True)
        )

    def blocks_needed(self, request: Request, hit: Tables) -> int:
        """Free blocks that the request's known tokens would use, unheld hits included."""
        held = sum(self.pool.blocks[block].refs > 0 for block in live_blocks(hit))
        return self.layout.blocks_to_run(len(request.tokens), len(hit[0]) * self.block_size) - held

    def admit(self, request: Request, hit: Tables) -> int:
        """Returns the number of tokens that the cache supplies."""
        for block in live_blocks(hit):
            self.pool.share(block)
        request.tables, request.held_blocks = hit, len(live_blocks(hit))
        request.scheduled = request.computed = len(hit[0]) * self.block_size
        return request.computed

    def room(self, request: Request) -> int:
        """How many more tokens of the request fit in its blocks and the free ones."""
        blocks = len(request.tables[0]) + self.pool.num_free // self.groups
        return blocks * self.block_size - request.scheduled

    def can_advance_all(self, requests: Collection[Request]) -> bool:
        """Whether the free blocks let each request schedule at least one more token."""
        spare = self.pool.num_free // self.groups
        full = (
            r for r in requests if r.num_uncomputed_tokens and r.scheduled % self.block_size == 0
        )
        return spare >= len(requests) or spare >= sum(1 for _ in full)

    def extend(self, request: Request, count: int) -> int:
        """Schedule `count` more tokens, which `room` must allow. Returns the blocks evicted."""
        start, end, evictions = request.scheduled, request.scheduled + count, self.pool.evictions
        if end > len(request.tables[0]) * self.block_size:
            new = range(len(request.tables[0]), self.layout.blocks_for(end))
            request.tables = tuple((*t, *[self.pool.take() for _ in new]) for t in request.tables)
            request.held_blocks += len(new) * self.groups
            request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        request.scheduled = end
        if end % self.block_size < count:  # it has filled a block
            known = min(end, len(request.tokens))  # not a token in flight, and not a draft
            for depth in range(start // self.block_size, known // self.block_size):
                self._cache_block(request, depth)
        return self.pool.evictions - evictions

    def commit(self, request: Request, end: int) -> int:
        """The KV of the positions before `end` now exists. Returns the blocks that windows left."""
        for depth in range(request.computed // self.block_size, end // self.block_size):
            if depth == len(request.block_hashes):  # it held a token in flight, or a draft
                self._cache_block(request, depth)
            for table in request.tables:
                self.pool.blocks[table[depth]].written = True
        start, request.computed = request.computed, end
        return self._slide(request, start) if any(self.layout.windows) else 0

    def rewind(self, request: Request) -> None:
        """Take back what is scheduled beyond the computed tokens. None of it was published."""
        keep = self.layout.blocks_for(request.computed)
        spare = live_blocks(tuple(table[keep:] for table in request.tables))
        for block in spare:
            self.pool.release(block)
        request.tables = tuple(table[:keep] for table in request.tables)
        request.scheduled, request.held_blocks = request.computed, request.held_blocks - len(spare)

    def release(self, request: Request) -> None:
        """Free the request's blocks, tail first. Those never written leave the cache."""
        for block in reversed(live_blocks(request.tables)):
            self.pool.release(block)
        request.tables = ()
        request.scheduled = request.computed = request.held_blocks = 0

    def release_all(self, requests: Iterable[Request]) -> None:
        """After a failure. It may have left a table half changed, so none is read."""
        for request in requests:
            request.tables = ()
            self.release(request)
        self.pool.release_all()

    def describe(self, request: Request) -> list[tuple[Table, Slots]]:
        """Its tables, for a snapshot."""
        return [(table, Slots(i, self.block_size)) for i, table in enumerate(request.tables)]

    def _slide(self, request: Request, start: int) -> int:
        return self._punch(request, map(slice, self._behind(start), self._behind(request.computed)))

    def _punch(self, request: Request, spans: Iterable[slice]) -> int:
        """Release a span of each table, and leave holes. Returns how many blocks that was."""
        tables, before = list(request.tables), request.held_blocks
        for group, span in enumerate(spans):
            if left := [block for block in tables[group][span] if block != NULL_BLOCK]:
                head, tail = tables[group][: span.start], tables[group][span.stop :]
                tables[group] = head + (NULL_BLOCK,) * (span.stop - span.start) + tail
                request.held_blocks -= len(left)
                for block in left:
                    self.pool.release(block)
        request.tables = tuple(tables)
        return before - request.held_blocks

    def _behind(self, position: int) -> list[int]:
        return [self.layout.blocks_behind(window, position) for window in self.layout.windows]

    def _cache_block(self, request: Request, depth: int) -> None:
        if self.caching:
            name, tokens = self._identify(request, depth)
            for group, table in enumerate(request.tables):
                self.pool.cache(table[depth], (name, group), tokens, depth)

    def _identify(self, request: Request, depth: int) -> tuple[bytes, tuple[int, ...]]:
        """The name and tokens of a full block. Its parent has been identified before."""
        tokens = tuple(request.tokens[depth * self.block_size : (depth + 1) * self.block_size])
        names = request.block_hashes
        if depth == len(names):
            # The salt's hash has a seed of its own, so no salt can pose as a block.
            parent = names[-1] if names else xxhash.xxh3_128_digest(request.cache_salt.encode(), 1)
            names.append(xxhash.xxh3_128_digest(parent + array("q", tokens).tobytes()))
        return names[depth], tokens


def live_blocks(tables: Tables) -> list[int]:
    """In order of depth."""
    return [
        block for blocks in zip(*tables, strict=True) for block in blocks if block != NULL_BLOCK
    ]
