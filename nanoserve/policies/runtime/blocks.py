"""The block manager under a policy.

A table keeps one entry for each block of *positions*, so the plain manager still grows and rewinds
it. Eviction moves the survivors to fresh blocks at the table's end and leaves holes before them;
packing moves the oldest slots to a second table and leaves holes too. The dense blocks that they
came from are never changed, and stay in the prefix cache.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import xxhash

from nanoserve.cache.layout import CacheLayout, Table, Tables
from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.cache.pool import BlockPool
from nanoserve.cache.slots import Slots
from nanoserve.policies.runtime.schedule import Blending, PolicyWork, schedule_of
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Chunk


@dataclass(slots=True)
class _Extras:
    """What a request holds beside its tables."""

    packed: Tables
    survivors: Tables
    documents: list[Request] = field(default_factory=list)


def _rest(document: Request) -> Chunk:
    """The part of it that the cache lacks."""
    tokens = tuple(document.tokens[document.computed :])
    return Chunk("", document.computed, len(tokens), tokens, document.tables, (), None)


class PolicyBlockManager(BlockManager):
    def __init__(self, pool: BlockPool, layout: CacheLayout, *, caching: bool) -> None:
        super().__init__(pool, layout, caching=caching)
        self._plain = BlockManager(pool, layout, caching=caching)  # for documents to blend
        self._extras: dict[Request, _Extras] = {}
        self._empty: Tables = ((),) * self.groups

    def find_prefix(self, request: Request, most: int | None = None) -> Tables:
        schedule = schedule_of(request)
        most = min(request.longest_hit, schedule.shared, schedule.tail)
        hit = super().find_prefix(request, most)
        while excess := len(hit[0]) * self.block_size % schedule.span:
            hit = super().find_prefix(request, len(hit[0]) * self.block_size - excess)
        tables = [list(table) for table in hit]
        for group, table in enumerate(tables):
            for depth in range(min(schedule.sinks[group], len(table))):
                name, tokens = self._identify(request, depth)
                if (block := self.pool.find((name, group), tokens)) is None:
                    return self._empty
                table[depth] = block
        return tuple(map(tuple, tables))

    def awaits_documents(self, request: Request) -> bool:
        """Blending comes first in a step, so it cannot share blocks that the same step writes."""
        hits = map(self._plain.find_prefix, self._documents(request))
        return not all(self.pool.blocks[b].written for hit in hits for b in live_blocks(hit))

    def blocks_needed(self, request: Request, hit: Tables) -> int:
        held = sum(self.pool.blocks[block].refs > 0 for block in live_blocks(hit))
        return schedule_of(request).blocks_to_run(len(request.tokens)) - held

    def admit(self, request: Request, hit: Tables) -> int:
        documents, cached = self._documents(request), super().admit(request, hit)
        self._extras[request] = _Extras(self._empty, self._empty, documents)
        cached += sum(self._plain.admit(d, self._plain.find_prefix(d)) for d in documents)
        for document in documents:
            self._plain.extend(document, document.num_uncomputed_tokens)
            request.held_blocks += document.held_blocks
        if documents:  # to the scheduler, the blended positions are like a hit
            self.extend(request, schedule_of(request).blended)
            request.computed = request.scheduled
        return cached

    def room(self, request: Request) -> int:
        """A step that ends at a stop must be committed before the request goes on."""
        schedule = schedule_of(request)
        start, stop = request.scheduled, schedule.next_stop(request.computed)
        room = min(super().room(request), stop - start)
        if start + room == stop and self._blocks_for(request, stop) > self.pool.num_free:
            room -= 1
        return schedule.fit(start, max(room, 0))

    def can_advance_all(self, requests: Collection[Request]) -> bool:
        active = [request for request in requests if request.num_uncomputed_tokens]
        ends = [r.scheduled + schedule_of(r).stride(r.scheduled) for r in active]
        needed = sum(map(self._blocks_for, active, ends))
        return needed <= self.pool.num_free and all(map(self.room, active))

    def extend(self, request: Request, count: int) -> int:
        schedule, extras, evictions = (
            schedule_of(request),
            self._extras[request],
            self.pool.evictions,
        )
        super().extend(request, count)
        if count and request.scheduled == schedule.boundary:
            extras.survivors = self._resize(request, self._empty, schedule.survivor_blocks())
        if schedule.packing:
            extras.packed = self._resize(
                request, extras.packed, schedule.packed_blocks(request.scheduled)
            )
        return self.pool.evictions - evictions

    def commit(self, request: Request, end: int) -> int:
        schedule, extras, size = schedule_of(request), self._extras[request], self.block_size
        left = super().commit(request, end)
        while extras.documents:
            document = extras.documents.pop()
            request.held_blocks -= document.held_blocks
            self._plain.commit(document, document.scheduled)
            self._plain.release(document)
        if end == schedule.boundary:
            depth = len(request.tables[0])
            self._punch(request, (slice(0, depth if new else 0) for new in extras.survivors))
            pairs = zip(request.tables, extras.survivors, strict=True)
            request.tables = tuple(table[: depth - len(new)] + new for table, new in pairs)
            extras.survivors = self._empty
        if schedule.packing:
            behind = zip(schedule.dropped_at(end), schedule.packed_at(end), strict=True)
            self._punch(request, (slice(0, gone // size + slots // size) for gone, slots in behind))
        return left

    def rewind(self, request: Request) -> None:
        super().rewind(request)
        extras = self._extras[request]
        extras.packed = self._resize(
            request, extras.packed, schedule_of(request).packed_blocks(request.computed)
        )

    def release(self, request: Request) -> None:
        if extras := self._extras.pop(request, None):
            for document in extras.documents:
                self._plain.release(document)
            for table in (*extras.packed, *extras.survivors):
                for block in table:
                    self.pool.release(block)
        super().release(request)

    def release_all(self, requests: Iterable[Request]) -> None:
        self._extras.clear()
        super().release_all(requests)

    def describe(self, request: Request) -> list[tuple[Table, Slots]]:
        """As attention reads them, and then those of packed blocks."""
        if not request.tables:
            return []
        schedule, position = schedule_of(request), request.computed
        plain = [
            Slots(
                group,
                self.block_size,
                schedule.sinks[group],
                gone and schedule.boundary - gone,
                gone,
            )
            for group, gone in enumerate(schedule.dropped_at(position))
        ]
        shown = list(zip(self._by_slot(request, position), plain, strict=True))
        if packing := schedule.packing:
            packed = self._extras[request].packed
            for table, slots, filled in zip(
                packed, plain, schedule.packed_at(position), strict=True
            ):
                if table:
                    shown.append(
                        (table, slots._replace(per_block=packing.per_block, packed=filled))
                    )
        return shown

    def in_slots(self, request: Request, chunk: Chunk) -> Chunk:
        """The chunk as the runner needs it, with tables of slots."""
        dropped = schedule_of(request).dropped_at(chunk.start)
        if not any(dropped):
            return chunk
        return chunk._replace(tables=self._by_slot(request, chunk.start), dropped=dropped)

    def work(self, request: Request, start: int) -> PolicyWork:
        """The policy's work in the chunk that starts at this position."""
        schedule, extras, blending = schedule_of(request), self._extras[request], None
        if extras.documents and start == schedule.blended:
            blending = Blending(tuple(request.tokens[:start]), tuple(map(_rest, extras.documents)))
        return PolicyWork(schedule, extras.packed, extras.survivors, blending)

    def _by_slot(self, request: Request, position: int) -> Tables:
        """Without the entries that stand in for dropped positions."""
        dropped = schedule_of(request).dropped_at(position)
        pairs = zip(request.tables, dropped, strict=True)
        return tuple(table[gone // self.block_size :] for table, gone in pairs)

    def _blocks_for(self, request: Request, end: int) -> int:
        """The further blocks that scheduling up to this position takes."""
        schedule = schedule_of(request)
        plain = (self.layout.blocks_for(end) - len(request.tables[0])) * self.groups
        packed = sum(schedule.packed_blocks(end)) - sum(map(len, self._extras[request].packed))
        return plain + packed + (sum(schedule.survivor_blocks()) if end == schedule.boundary else 0)

    def _resize(self, request: Request, tables: Tables, sizes: list[int]) -> Tables:
        resized = []
        for table, size in zip(tables, sizes, strict=True):
            for block in table[size:]:
                self.pool.release(block)
            resized.append((*table[:size], *[self.pool.take() for _ in range(len(table), size)]))
            request.held_blocks += size - len(table)
        request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        return tuple(resized)

    def _documents(self, request: Request) -> list[Request]:
        """Each as a prompt of its own."""
        params, salt = SamplingParams(max_tokens=0), request.cache_salt
        return [
            Request(
                id="",
                params=params,
                tokens=request.tokens[start:end],
                max_length=end - start,
                cache_salt=salt,
            )
            for start, end in schedule_of(request).document_spans()
        ]

    def _slide(self, request: Request, start: int) -> int:
        firsts = map(max, self._behind(start), schedule_of(request).sinks)
        return self._punch(request, map(slice, firsts, self._behind(request.computed)))

    def _cache_block(self, request: Request, depth: int) -> None:
        if (depth + 1) * self.block_size <= schedule_of(request).shared:
            super()._cache_block(request, depth)

    def _identify(self, request: Request, depth: int) -> tuple[bytes, tuple[int, ...]]:
        """KV in a span depends on all of its tokens, so its blocks are named after its end."""
        name, tokens = super()._identify(request, depth)
        if (span := schedule_of(request).span) > 1:
            last = (depth * self.block_size // span + 1) * span // self.block_size - 1
            for later in range(len(request.block_hashes), last + 1):
                super()._identify(request, later)
            name = xxhash.xxh3_128_digest(name + request.block_hashes[last])
        return name, tokens
