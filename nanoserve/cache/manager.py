"""Gives requests their blocks, and shares the blocks of equal prefixes.

A request's *block table* lists its blocks in order, and a block's `depth` is its index there. A
full block's hash covers its own tokens and the hash of the block before it, so it stands for the
whole prefix. Blocks enter the prefix cache when they are *scheduled*, so a request admitted later
in the same step shares them. This is safe: each layer stores all new KV before any query reads.

An ordinary model has one table for each request. A model with sliding windows has one for each
layer group (see `layout.py`). A block that falls behind a window returns to the pool, and
NULL_BLOCK takes its place in the table.
"""

from array import array
from collections.abc import Collection, Iterable

import xxhash

from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.pool import BlockPool, Find
from nanoserve.request import Request
from nanoserve.step import NULL_BLOCK, Tables


class BlockManager:
    def __init__(self, pool: BlockPool, layout: CacheLayout, *, caching: bool = True) -> None:
        self.pool = pool
        self.layout = layout
        self.caching = caching
        self.block_size = layout.block_size
        self.layer_groups = len(layout.windows)
        self.has_windows = any(layout.windows)

    def __repr__(self) -> str:
        return f"BlockManager(blocks of {self.block_size} tokens, {self.pool})"

    def find_prefix(
        self, request: Request, limit: int | None = None, find: Find | None = None
    ) -> Tables:
        """The tables of the longest cached prefix, up to `limit` tokens. Nothing is taken yet.

        Without windows: look up each full block's hash, and stop at the first miss. With a window,
        a missing block does no harm if it lies behind that window.
        """
        if not self.caching:
            return ((),) * self.layer_groups
        limit = request.max_cache_hit if limit is None else limit
        find = find or self.pool.find
        found: list[list[int]] = [[] for _ in range(self.layer_groups)]
        missing: list[list[int]] = [[] for _ in found]  # the depths that each layer group lacks
        hit_blocks = 0
        for depth in range(limit // self.block_size):
            block_hash = self._block_hash(request, depth)
            if block_hash is None:
                break
            tokens = self._block_tokens(request, depth)
            for layer_group, table in enumerate(found):
                block = find((block_hash, layer_group), tokens)
                table.append(block)
                if block == NULL_BLOCK:
                    missing[layer_group].append(depth)
            length = (depth + 1) * self.block_size
            if self.layout.are_behind_windows(missing, length):  # no block that is read is missing
                if all(hook.can_resume_at(request, length) for hook in self.pool.hooks):
                    hit_blocks = depth + 1
            elif not self.layout.are_behind_windows(missing, limit):
                break  # even the longest hit would read a missing block

        tables = []
        behind = self.layout.blocks_behind_window(hit_blocks * self.block_size)
        for table, unneeded in zip(found, behind, strict=True):
            for depth in unneeded:
                table[depth] = NULL_BLOCK
            tables.append(tuple(table[:hit_blocks]))
        return tuple(tables)

    def blocks_needed(self, request: Request, hit: Tables) -> int:
        """Free blocks needed for its known tokens, counting blocks of the hit that are free."""
        needed = self.layout.blocks_to_run(len(request.tokens), len(hit[0]) * self.block_size)
        return needed - self.pool.count_held(live_blocks(hit))

    def admit(self, request: Request, hit: Tables) -> int:
        """Start the request from the blocks of its hit. Returns how many tokens they hold."""
        for hook in self.pool.hooks:
            hit = hook.restore(request, hit, self.find_prefix)
        blocks = live_blocks(hit)
        for block in blocks:
            self.pool.share(block)
        num_cached = len(hit[0]) * self.block_size
        request.tables = hit
        request.held_blocks = len(blocks)
        request.scheduled = num_cached
        request.computed = num_cached
        return num_cached

    def room(self, request: Request) -> int:
        """How many more tokens of the request fit in its own blocks and the free ones."""
        blocks = len(request.tables[0]) + self.pool.num_free // self.layer_groups
        capacity = blocks * self.block_size
        longest = len(request.tokens) + self.layout.max_drafts
        return min(capacity, longest) - request.scheduled

    def is_mid_block(self, position: int) -> bool:
        """Whether a token at this position neither starts a block nor fills one."""
        return 0 < position % self.block_size < self.block_size - 1

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Whether the free blocks let every request schedule at least one more token."""
        spare = self.pool.num_free // self.layer_groups
        if spare >= len(running):
            return True
        at_block_end = [r for r in running if r.scheduled % self.block_size == 0]
        return spare >= len([r for r in at_block_end if r.num_unscheduled_tokens > 0])

    def extend(self, request: Request, count: int) -> tuple[int, ...]:
        """Schedule `count` more tokens, which `room` must allow. Returns the evicted blocks."""
        start = request.scheduled
        end = start + count
        self.pool.evicted.clear()
        if end > len(request.tables[0]) * self.block_size:
            new = self.layout.blocks_for(end) - len(request.tables[0])
            request.tables = tuple(table + self._take(new) for table in request.tables)
            request.held_blocks += new * self.layer_groups
            request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        request.scheduled = end
        has_filled_block = end // self.block_size > start // self.block_size
        if has_filled_block and self.layout.shares_unwritten_blocks:
            known = min(end, len(request.tokens))  # which leaves out drafts, and a token in flight
            for depth in range(start // self.block_size, known // self.block_size):
                self._make_findable(request, depth)
        return tuple(self.pool.evicted)

    def commit(self, request: Request, end: int) -> tuple[int, ...]:
        """Mark the KV before `end` as written. Returns the blocks that fell behind a window."""
        start = request.computed
        is_plain = not (self.pool.hooks or self.has_windows)
        if is_plain and start // self.block_size == end // self.block_size:  # as in most steps
            request.computed = end
            return ()
        filled = range(start // self.block_size, end // self.block_size)
        for depth in filled:
            # `extend` could not hash a block that held a draft, or a token in flight.
            has_no_hash = depth == len(request.block_hashes)
            if has_no_hash or not self.layout.shares_unwritten_blocks:
                self._make_findable(request, depth)
            for table in request.tables:
                self.pool.blocks[table[depth]].written = True
        for hook in self.pool.hooks:
            hook.on_written(request, filled)
        request.computed = end
        if not self.has_windows:
            return ()
        before = self.layout.blocks_behind_window(start)
        now = self.layout.blocks_behind_window(end)
        newly_behind = [new[len(old) :] for old, new in zip(before, now, strict=True)]
        return self.release_ranges(request, newly_behind)

    def rewind(self, request: Request) -> None:
        """Free the blocks that were scheduled beyond the computed tokens, for rejected drafts."""
        keep = self.layout.blocks_for(request.computed)
        self.release_ranges(request, [range(keep, len(table)) for table in request.tables])
        request.tables = tuple(table[:keep] for table in request.tables)
        request.scheduled = request.computed

    def release(self, request: Request) -> None:
        """Free its blocks, last first. Those that were never written leave the prefix cache."""
        for block in reversed(live_blocks(request.tables)):
            self.pool.release(block)
        request.tables = ()
        request.held_blocks = 0
        request.scheduled = 0
        request.computed = 0

    def release_all(self, requests: Collection[Request]) -> None:
        """Free all blocks after a failed step, ignoring the tables, which may be corrupt."""
        for request in requests:
            request.tables = ()
            self.release(request)
        self.pool.release_all()

    def release_ranges(self, request: Request, depths: Iterable[range]) -> tuple[int, ...]:
        """Replace a range of each table with NULL_BLOCK. Returns the blocks that were there."""
        tables = list(request.tables)
        released: list[int] = []
        for group, span in enumerate(depths):
            table = tables[group]
            blocks = [block for block in table[span.start : span.stop] if block != NULL_BLOCK]
            if not blocks:
                continue
            tables[group] = table[: span.start] + (NULL_BLOCK,) * len(span) + table[span.stop :]
            request.held_blocks -= len(blocks)
            released += blocks
            for block in blocks:
                self.pool.release(block)
        request.tables = tuple(tables)
        return tuple(released)

    def prefix_hash(self, request: Request, depth: int) -> bytes:
        """The hash of the request's salt, and of its tokens up to the end of this block."""
        hashes = request.block_hashes
        while len(hashes) <= depth:
            # The salt is hashed with another seed, so that no salt can equal a block's hash.
            last = hashes[-1] if hashes else xxhash.xxh3_128_digest(request.cache_salt.encode(), 1)
            tokens = array("q", self._block_tokens(request, len(hashes)))
            hashes.append(xxhash.xxh3_128_digest(last + tokens.tobytes()))
        return hashes[depth]

    def _take(self, count: int) -> tuple[int, ...]:
        return tuple(self.pool.take() for _ in range(count))

    def _make_findable(self, request: Request, depth: int) -> None:
        block_hash = self._block_hash(request, depth) if self.caching else None
        if block_hash is not None:
            tokens = self._block_tokens(request, depth)
            for group, table in enumerate(request.tables):
                self.pool.make_findable(table[depth], (block_hash, group), tokens, depth)

    def _block_hash(self, request: Request, depth: int) -> bytes | None:
        """None if a hook does not let the block be shared."""
        block_hash: bytes | None = self.prefix_hash(request, depth)
        for hook in self.pool.hooks:
            if block_hash is not None:
                block_hash = hook.block_hash(request, depth, block_hash)
        return block_hash

    def _block_tokens(self, request: Request, depth: int) -> tuple[int, ...]:
        return tuple(request.tokens[depth * self.block_size : (depth + 1) * self.block_size])


def live_blocks(tables: Tables) -> list[int]:
    """The blocks in the tables, in order of depth."""
    return [block for row in zip(*tables, strict=True) for block in row if block != NULL_BLOCK]
