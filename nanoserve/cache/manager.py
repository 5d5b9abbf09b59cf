"""Gives requests their blocks, and shares the blocks of equal prefixes.

A full block's hash covers its own tokens and the hash of the block before it, so it stands for the
whole prefix. Blocks enter the prefix cache when they are *scheduled*, so a request admitted later
in the same step shares them. This is safe: each layer stores all new KV before any query reads.

A request has one block table for each layer group (see `layout.py`); an ordinary model has one. A
block that falls behind a sliding window returns to the pool, and NULL_BLOCK takes its place in the
table. A block's `depth` is its index in the table.
"""

from array import array
from collections.abc import Collection, Iterable

import xxhash

from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.pool import BlockPool, Find
from nanoserve.request import Request
from nanoserve.seams.blocks import BlockHooks, NoBlockHooks
from nanoserve.step import NULL_BLOCK, Tables


class BlockManager:
    def __init__(
        self,
        pool: BlockPool,
        layout: CacheLayout,
        *,
        caching: bool,
        hooks: BlockHooks | None = None,
    ) -> None:
        self.pool = pool
        self.layout = layout
        self.caching = caching
        self.hooks = hooks or NoBlockHooks()
        self.block_size = layout.block_size
        self.layer_groups = len(layout.windows)

    def __repr__(self) -> str:
        return f"BlockManager(blocks of {self.block_size} tokens, {self.pool})"

    def find_prefix(
        self, request: Request, limit: int | None = None, find: Find | None = None
    ) -> Tables:
        """The tables of the longest cached prefix, up to `limit` tokens. Nothing is taken yet."""
        limit = request.max_cache_hit if limit is None else limit
        found: list[list[int]] = [[] for _ in range(self.layer_groups)]
        missing: list[list[int]] = [[] for _ in found]  # the depths that each layer group lacks
        best = 0
        for depth in range(limit // self.block_size if self.caching else 0):
            if (block_hash := self._block_hash(request, depth)) is None:
                break
            tokens = self._block_tokens(request, depth)
            length = (depth + 1) * self.block_size
            for layer_group, table in enumerate(found):
                table.append((find or self.pool.find)((block_hash, layer_group), tokens))
                if table[-1] == NULL_BLOCK:
                    missing[layer_group].append(depth)
            if self.layout.can_do_without(missing, length):
                best = depth + 1 if self.hooks.can_resume_at(request, length) else best
            elif not self.layout.can_do_without(missing, limit):  # so no longer prefix is a hit
                break
        behind = self.layout.blocks_behind_window(best * self.block_size)
        return tuple(
            tuple(NULL_BLOCK if depth in unneeded else table[depth] for depth in range(best))
            for table, unneeded in zip(found, behind, strict=True)
        )

    def blocks_needed(self, request: Request, hit: Tables) -> int:
        """Free blocks needed for its known tokens, counting blocks of the hit that are free."""
        usual = self.layout.blocks_to_run(len(request.tokens), len(hit[0]) * self.block_size)
        held = sum(self.pool.blocks[block].refs > 0 for block in live_blocks(hit))
        return self.hooks.blocks_to_run(request, usual) - held

    def admit(self, request: Request, hit: Tables) -> int:
        """Start the request from the blocks of its hit. Returns how many tokens they hold."""
        hit = self.pool.tiers.restore(request, hit, self.find_prefix)
        for block in live_blocks(hit):
            self.pool.share(block)
        request.tables, request.held_blocks = hit, len(live_blocks(hit))
        request.scheduled = request.computed = cached = len(hit[0]) * self.block_size
        return cached + self.hooks.on_admit(request)

    def room(self, request: Request) -> int:
        """How many more tokens of the request fit in its own blocks and the free ones."""
        blocks = len(request.tables[0]) + self.pool.num_free // self.layer_groups
        end = min(blocks * self.block_size, len(request.tokens) + (self.layout.max_ahead or 2**31))
        return self.hooks.room(request, end - request.scheduled)

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Whether the free blocks let every request schedule at least one more token."""
        spare = self.pool.num_free // self.layer_groups
        full = (r.num_uncomputed_tokens > 0 for r in running if r.scheduled % self.block_size == 0)
        return spare >= len(running) or spare >= sum(full)

    def extend(self, request: Request, count: int) -> tuple[int, ...]:
        """Schedule `count` more tokens, which `room` must allow. Returns the evicted blocks."""
        start = request.scheduled
        end = request.scheduled + count
        self.pool.evicted.clear()
        if end > len(request.tables[0]) * self.block_size:
            new = range(len(request.tables[0]), self.layout.blocks_for(end))
            request.tables = tuple((*t, *[self.pool.take() for _ in new]) for t in request.tables)
            request.held_blocks += len(new) * self.layer_groups
            request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        request.scheduled = end
        if end % self.block_size < count and not self.layout.max_ahead:  # it has filled a block
            known = min(end, len(request.tokens))  # which leaves out drafts, and a token in flight
            for depth in range(start // self.block_size, known // self.block_size):
                self._cache_block(request, depth)
        self.hooks.on_schedule(request)
        return tuple(self.pool.evicted)

    def commit(self, request: Request, end: int) -> int:
        """Mark the KV before `end` as written. Returns how many blocks fell behind a window."""
        filled = range(request.computed // self.block_size, end // self.block_size)
        for depth in filled:
            if depth == len(request.block_hashes) or self.layout.max_ahead:  # not cached yet
                self._cache_block(request, depth)
            for table in request.tables:
                self.pool.blocks[table[depth]].written = True
        self.pool.tiers.on_written(request, filled)
        start = request.computed
        request.computed = end
        released = 0
        if any(self.layout.windows):
            before, now = map(self.layout.blocks_behind_window, (start, end))
            newly = (new[len(old) :] for old, new in zip(before, now, strict=True))
            released = self.release_ranges(request, newly)
        self.hooks.on_commit(request)
        return released

    def rewind(self, request: Request) -> None:
        """Free the blocks that were scheduled beyond the computed tokens, for rejected drafts."""
        keep = self.layout.blocks_for(request.computed)
        self.release_ranges(request, (range(keep, len(table)) for table in request.tables))
        request.tables = tuple(table[:keep] for table in request.tables)
        request.scheduled = request.computed
        self.hooks.on_schedule(request)

    def release(self, request: Request) -> None:
        """Free its blocks, last first. Those that were never written leave the prefix cache."""
        self.hooks.on_release(request)
        for block in reversed(live_blocks(request.tables)):
            self.pool.release(block)
        request.tables = ()
        request.scheduled = request.computed = request.held_blocks = 0

    def release_all(self, requests: Iterable[Request]) -> None:
        """Free all blocks after a failed step, ignoring the tables, which may be corrupt."""
        for request in requests:
            request.tables = ()
            self.release(request)
        self.pool.release_all()

    def release_ranges(self, request: Request, depths: Iterable[range]) -> int:
        """Replace a range of each table with NULL_BLOCK. Returns how many blocks that frees."""
        tables = list(request.tables)
        before = request.held_blocks
        for group, span in enumerate(depths):
            table = tables[group]
            if blocks := [block for block in table[span.start : span.stop] if block != NULL_BLOCK]:
                tables[group] = table[: span.start] + (NULL_BLOCK,) * len(span) + table[span.stop :]
                request.held_blocks -= len(blocks)
                for block in blocks:
                    self.pool.release(block)
        request.tables = tuple(tables)
        return before - request.held_blocks

    def prefix_hash(self, request: Request, depth: int) -> bytes:
        """The hash of the request's salt, and of its tokens up to the end of this block."""
        hashes = request.block_hashes
        while len(hashes) <= depth:
            # The salt is hashed with another seed, so that no salt can equal a block's hash.
            last = hashes[-1] if hashes else xxhash.xxh3_128_digest(request.cache_salt.encode(), 1)
            tokens = array("q", self._block_tokens(request, len(hashes)))
            hashes.append(xxhash.xxh3_128_digest(last + tokens.tobytes()))
        return hashes[depth]

    def _cache_block(self, request: Request, depth: int) -> None:
        if self.caching and (block_hash := self._block_hash(request, depth)):
            tokens = self._block_tokens(request, depth)
            for group, table in enumerate(request.tables):
                self.pool.cache(table[depth], (block_hash, group), tokens, depth)

    def _block_hash(self, request: Request, depth: int) -> bytes | None:
        return self.hooks.block_hash(request, depth, self.prefix_hash(request, depth))

    def _block_tokens(self, request: Request, depth: int) -> tuple[int, ...]:
        return tuple(request.tokens[depth * self.block_size : (depth + 1) * self.block_size])


def live_blocks(tables: Tables) -> list[int]:
    """The blocks in the tables, in order of depth."""
    return [block for row in zip(*tables, strict=True) for block in row if block != NULL_BLOCK]
