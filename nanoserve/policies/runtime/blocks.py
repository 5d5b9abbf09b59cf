"""The block manager's hooks under a policy.

A table keeps one entry for each block of *positions*, so the block manager grows and rewinds it as
usual. Eviction copies the tokens that are kept (the survivors) to fresh blocks at the table's end,
and leaves NULL_BLOCK before them. Packing moves the oldest slots to a second table, and leaves
NULL_BLOCK too. The uncompressed blocks are never changed, and stay in the prefix cache.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import xxhash

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.policies.runtime.schedule import Blending, PolicySchedule, PolicyWork
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.seams.blocks import Described
from nanoserve.step import Chunk, Tables
from nanoserve.support.events import Event


@dataclass(slots=True)
class _Extras:
    """The blocks that a running request holds besides those of its tables."""

    packed: Tables
    survivors: Tables
    documents: list[Request] = field(default_factory=list)  # the documents to blend


class PolicyBlocks:
    def __init__(self, plain: BlockManager, events: list[Event]) -> None:
        """`plain` manages the same pool with no hooks. Documents to blend go through it."""
        self.schedules: WeakKeyDictionary[Request, PolicySchedule] = WeakKeyDictionary()
        self._plain, self._pool, self._block_size = plain, plain.pool, plain.block_size
        self._events, self._extras = events, dict[Request, _Extras]()
        self._empty: Tables = ((),) * plain.layer_groups

    def block_hash(self, request: Request, depth: int, prefix_hash: bytes) -> bytes | None:
        """With a span, a block's KV depends on all the span's tokens, so its hash covers them."""
        schedule, size = self.schedules[request], self._block_size
        if (depth + 1) * size > schedule.shared:
            return None
        if schedule.span == 1:
            return prefix_hash
        last = (depth * size // schedule.span + 1) * schedule.span // size - 1
        return xxhash.xxh3_128_digest(prefix_hash + self._plain.prefix_hash(request, last))

    def can_resume_at(self, request: Request, position: int) -> bool:
        schedule = self.schedules[request]
        return position <= schedule.tail and position % schedule.span == 0

    def blocks_to_run(self, request: Request, usual: int) -> int:
        return self.schedules[request].blocks_to_run(len(request.tokens))

    def room(self, request: Request, usual: int) -> int:
        """A request cannot pass one of its schedule's stops until that step is committed."""
        schedule = self.schedules[request]
        start, stop = request.scheduled, schedule.next_stop(request.computed)
        room = min(usual, stop - start)
        if start + room == stop and self.blocks_to_reach(request, stop) > self._pool.num_free:
            room -= 1
        return schedule.fit(start, max(room, 0))

    def on_admit(self, request: Request) -> int:
        documents, plain = self._documents(request), self._plain
        self._extras[request] = _Extras(self._empty, self._empty, documents)
        cached = sum(plain.admit(document, plain.find_prefix(document)) for document in documents)
        for document in documents:
            plain.extend(document, document.num_uncomputed_tokens)
            request.held_blocks += document.held_blocks
        if documents:  # to the scheduler, the blended positions are like a cache hit
            request.scheduled = request.computed = self.schedules[request].blended
            sizes = [plain.layout.blocks_for(request.computed)] * plain.layer_groups
            request.tables = self._resize(request, request.tables, sizes)
        return cached

    def on_schedule(self, request: Request) -> None:
        schedule, extras = self.schedules[request], self._extras[request]
        if request.computed < request.scheduled == schedule.boundary:
            extras.survivors = self._resize(request, extras.survivors, schedule.survivor_blocks())
        if schedule.packing:
            sizes = schedule.packed_blocks(request.scheduled)
            extras.packed = self._resize(request, extras.packed, sizes)

    def on_commit(self, request: Request) -> None:
        schedule, extras, end = self.schedules[request], self._extras[request], request.computed
        while extras.documents:
            document = extras.documents.pop()
            request.held_blocks -= document.held_blocks
            self._plain.commit(document, document.scheduled)
            self._plain.release(document)
        if end == schedule.boundary:
            depth = len(request.tables[0])
            replaced = (range(depth if new else 0) for new in extras.survivors)
            self._plain.release_ranges(request, replaced)
            pairs = zip(request.tables, extras.survivors, strict=True)
            request.tables = tuple(table[: depth - len(new)] + new for table, new in pairs)
            extras.survivors = self._empty
            self._events += (Event("compressed", request.id, why) for why in _savings(schedule))
        if schedule.packing:
            size = self._block_size
            moved = zip(schedule.dropped_at(end), schedule.packed_at(end), strict=True)
            packed = (range(dropped // size + slots // size) for dropped, slots in moved)
            self._plain.release_ranges(request, packed)

    def on_release(self, request: Request) -> None:
        if (extras := self._extras.pop(request, None)) and request.tables:
            for document in extras.documents:
                self._plain.release(document)
            for table in (*extras.packed, *extras.survivors):
                for block in table:
                    self._pool.release(block)

    def describe(self, request: Request, usual: Described) -> Described:
        """The tables as attention reads them, and then those of packed blocks."""
        if not request.tables:
            return []
        schedule, position = self.schedules[request], request.computed
        plain = [
            contents._replace(survivors=dropped and schedule.boundary - dropped, dropped=dropped)
            for (_, contents), dropped in zip(usual, schedule.dropped_at(position), strict=True)
        ]
        shown = list(zip(schedule.by_slot(request.tables, position), plain, strict=True))
        if packing := schedule.packing:
            packed, counts = self._extras[request].packed, schedule.packed_at(position)
            shown += [
                (table, contents._replace(per_block=packing.per_block, packed=count))
                for table, contents, count in zip(packed, plain, counts, strict=True)
                if table
            ]
        return shown

    # The rest is for the policy's `SchedulerHooks`.

    def awaits_documents(self, request: Request) -> bool:
        """Whether a cached block of one of the request's documents has yet to be written.

        Blending runs first in a step, so it cannot read blocks that the same step writes.
        """
        hits = map(self._plain.find_prefix, self._documents(request))
        return not all(self._pool.blocks[b].written for hit in hits for b in live_blocks(hit))

    def blocks_to_reach(self, request: Request, end: int) -> int:
        """How many more blocks it takes to schedule the request up to this position."""
        schedule = self.schedules[request]
        plain = (schedule.layout.blocks_for(end) - len(request.tables[0])) * len(request.tables)
        packed = sum(schedule.packed_blocks(end)) - sum(map(len, self._extras[request].packed))
        return plain + packed + (sum(schedule.survivor_blocks()) if end == schedule.boundary else 0)

    def work(self, request: Request, start: int) -> PolicyWork:
        """What the policy must do in the chunk that starts at this position."""
        schedule, extras, blending = self.schedules[request], self._extras[request], None
        if extras.documents and start == schedule.blended:
            missing = tuple(map(_uncached_part, extras.documents))
            blending = Blending(tuple(request.tokens[:start]), missing)
        return PolicyWork(schedule, extras.packed, extras.survivors, blending)

    def _resize(self, request: Request, tables: Tables, sizes: list[int]) -> Tables:
        resized = []
        for table, size in zip(tables, sizes, strict=True):
            for block in table[size:]:
                self._pool.release(block)
            resized.append((*table[:size], *[self._pool.take() for _ in range(len(table), size)]))
            request.held_blocks += size - len(table)
        request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        return tuple(resized)

    def _documents(self, request: Request) -> list[Request]:
        """The request's documents to blend, each as a request of its own."""
        return [
            Request(
                id=request.id,
                params=SamplingParams(max_tokens=0),
                tokens=request.tokens[start:end],
                max_length=end - start,
                cache_salt=request.cache_salt,
            )
            for start, end in self.schedules[request].document_spans()
        ]


def _uncached_part(document: Request) -> Chunk:
    tokens = tuple(document.tokens[document.computed :])
    return Chunk("", document.computed, len(tokens), tokens, document.tables, (), None)


def _savings(schedule: PolicySchedule) -> list[str]:
    """What compression does at the boundary, in words."""
    end, savings = schedule.boundary, []
    if counts := sorted({end - dropped for dropped in schedule.dropped if dropped}):
        kept = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        savings.append(f"{kept} of its {end} tokens stay, in fresh blocks")
    if packed := max(schedule.packed_at(end)):
        savings.append(f"{packed} of its tokens are packed into fewer bits")
    return savings
