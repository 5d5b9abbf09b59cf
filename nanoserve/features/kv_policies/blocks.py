"""The block manager under a policy: a wrapper with the same methods, which holds further blocks.

A table keeps one entry for each block of *positions*, so the block manager grows and rewinds it as
usual. Eviction copies the tokens that are kept (the survivors) to fresh blocks at the table's end,
and leaves NULL_BLOCK before them. Packing moves the oldest slots to a second table, and leaves
NULL_BLOCK too. The uncompressed blocks are never changed, and stay in the prefix cache.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count

import xxhash

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.features.kv_policies.blend_passes import BlendPasses
from nanoserve.features.kv_policies.contexts import Context, Contexts
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.schedule import PolicySchedule, PolicyWork
from nanoserve.hooks import CacheHook, DescribedTables
from nanoserve.request import Request
from nanoserve.step import Event, Tables, format_blocks
from nanoserve.support.host_budget import HostMemory


@dataclass(slots=True)
class _Run:
    """What a running request holds besides the blocks of its tables."""

    id: int
    context: Context
    packed: Tables
    survivors: Tables
    blending: BlendPasses | None = None  # until its last pass is committed
    copies: tuple[tuple[int, int], ...] = ()  # a shared block, held until its own copy is written


class PolicyBlocks(CacheHook):
    """It is also a hook of the prefix cache, since a policy changes which blocks can be shared."""

    def __init__(
        self, plain: BlockManager, host: HostMemory, memory: Memory, events: list[Event]
    ) -> None:
        self.layout = plain.layout
        self._plain = plain
        self.pool = plain.pool
        self._host = host
        self._memory = memory
        self._events = events
        self._runs = dict[Request, _Run]()
        self._contexts = Contexts(plain.pool)
        self._ids = count()
        self._empty: Tables = ((),) * plain.layer_groups
        self.block_size = plain.block_size

    # ---- The block manager's methods -------------------------------------------------------------

    def find_prefix(self, request: Request) -> Tables:
        return self._plain.find_prefix(request)

    def prefix_hash(self, request: Request, depth: int) -> bytes:
        return self._plain.prefix_hash(request, depth)

    def blocks_needed(self, request: Request, hit: Tables) -> int:
        return self._blocks_to_run(request) - self.pool.count_held(live_blocks(hit))

    def admit(self, request: Request, hit: Tables) -> int:
        cached = self._plain.admit(request, hit)
        return cached + self._start_run(request)

    def is_mid_block(self, position: int) -> bool:
        return False  # a position does not tell the slot, so every decode takes the long way

    def room(self, request: Request) -> int:
        """A request cannot pass one of its schedule's stops until that step is committed."""
        start = request.scheduled
        stop = self.next_stop(request)
        room = min(self._plain.room(request), stop - start)
        if start + room == stop and self.blocks_to_reach(request, stop) > self.pool.num_free:
            room -= 1
        return schedule_of(request).fit(start, max(room, 0))

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Several requests may be in their prompts, so there must be room for all chunks."""
        active = [request for request in running if request.num_unscheduled_tokens]
        needed = 0
        for request in active:
            start = request.scheduled
            shortest = start + schedule_of(request).stride(start)
            longest = min(start + request.num_unscheduled_tokens, self.next_stop(request))
            needed += self.blocks_to_reach(request, max(shortest, longest))
        if needed > self.pool.num_free or not all(map(self.room, active)):
            return False
        return self._plain.can_plan_ahead(running)

    def extend(self, request: Request, count: int) -> tuple[int, ...]:
        self._plain.extend(request, count)
        self._resize_run(request)
        return tuple(self.pool.evicted)

    def commit(self, request: Request, end: int) -> tuple[int, ...]:
        released = self._plain.commit(request, end)
        self._commit_run(request)
        return released

    def rewind(self, request: Request) -> None:
        self._plain.rewind(request)
        self._resize_run(request)

    def release(self, request: Request) -> None:
        self._end_run(request)
        self._plain.release(request)

    def release_all(self, requests: Collection[Request]) -> None:
        for request in requests:
            request.tables = ()  # so that the pool frees the run's blocks too
            self._end_run(request)
        self._plain.release_all(requests)

    # ---- The cache hook. A document that is being blended has no schedule ------------------------

    def block_hash(self, request: Request, depth: int, block_hash: bytes) -> bytes | None:
        """With a span, a block's KV depends on all the span's tokens, so its hash covers them."""
        if PolicySchedule not in request.attachments:
            return block_hash
        schedule = schedule_of(request)
        size = self.block_size
        if (depth + 1) * size > schedule.shared:
            return None
        if not request.tables and self._shared_context(request):  # it needs no other hit
            return None
        if schedule.span == 1:
            return block_hash
        last = (depth * size // schedule.span + 1) * schedule.span // size - 1
        return xxhash.xxh3_128_digest(block_hash + self._plain.prefix_hash(request, last))

    def can_resume_at(self, request: Request, position: int) -> bool:
        if PolicySchedule not in request.attachments:
            return True
        schedule = schedule_of(request)
        return position <= schedule.tail and position % schedule.span == 0

    def forget_prefixes(self) -> None:
        self._contexts.by_name.clear()
        self._settle()

    def describe(self, request: Request, tables: DescribedTables) -> DescribedTables:
        """The tables as attention reads them, and then those of packed blocks."""
        if not request.tables:
            return []
        schedule = schedule_of(request)
        position = request.computed
        evicted_at = schedule.last_eviction(position)
        plain = [
            contents._replace(survivors=dropped and evicted_at - dropped, dropped=dropped)
            for (_, contents), dropped in zip(tables, schedule.dropped_at(position), strict=True)
        ]
        shown = list(zip(schedule.by_slot(request.tables, position), plain, strict=True))
        if packing := schedule.packing:
            packed = self._runs[request].packed
            counts = schedule.packed_at(position)
            shown += [
                (table, contents._replace(per_block=packing.per_block, packed=count))
                for table, contents, count in zip(packed, plain, counts, strict=True)
                if table
            ]
        return shown

    # ---- The blocks that a run holds beside its tables -------------------------------------------

    def _blocks_to_run(self, request: Request) -> int:
        schedule = schedule_of(request)
        if context := self._shared_context(request):
            held = sum(block.refs > 0 for block in context.blocks.values())
            return self._blocks_from(context, request) - held
        return schedule.blocks_to_run(len(request.tokens))

    def _start_run(self, request: Request) -> int:
        """Returns how many further tokens it found in the cache."""
        schedule = schedule_of(request)
        shared = self._shared_context(request)
        cached = 0
        context = shared or Context(next(self._ids), schedule.host_bytes)
        run = _Run(next(self._ids), context, self._empty, self._empty)
        self._runs[request] = run
        if shared:
            self._start_from_context(request, run)
            cached = schedule.boundary
        elif schedule.blended:
            run.blending = BlendPasses(self._plain, request, schedule)
            cached = run.blending.start()
            sizes = [schedule.layout.blocks_for(schedule.blended)] * len(request.tables)
            request.tables = self._resize(request, request.tables, sizes)
        if context.host_bytes:
            self._settle()
        return cached

    def _resize_run(self, request: Request) -> None:
        schedule = schedule_of(request)
        run = self._runs[request]
        end = request.scheduled
        sizes = schedule.survivor_blocks(end if request.computed < end else 0)
        run.survivors = self._resize(request, run.survivors, sizes)
        if schedule.packing or schedule.archive_blocks:
            run.packed = self._resize(request, run.packed, schedule.packed_blocks(end))

    def _commit_run(self, request: Request) -> None:
        schedule = schedule_of(request)
        run = self._runs[request]
        end = request.computed
        if run.blending:
            run.blending.on_commit()
            run.blending = run.blending if run.blending.left else None
            return
        self._release_sources(request, run)
        freed: tuple[int, ...] = ()
        if any(run.survivors) and end == request.scheduled:
            depth = len(request.tables[0])
            replaced = (range(depth if new else 0) for new in run.survivors)
            freed += self._plain.release_ranges(request, replaced)
            pairs = zip(request.tables, run.survivors, strict=True)
            request.tables = tuple(table[: depth - len(new)] + new for table, new in pairs)
            run.survivors = self._empty
        if schedule.packing:
            size = self.block_size
            moved = zip(schedule.dropped_at(end), schedule.packed_at(end), strict=True)
            packed = (range(dropped // size + slots // size) for dropped, slots in moved)
            freed += self._plain.release_ranges(request, packed)
        if savings := _savings(schedule, end, freed):
            self._events.append(Event("compressed", request.id, "; ".join(savings), freed))
        name = schedule.context
        if end == schedule.boundary and name and not self._contexts.find(name):
            self._contexts.add(name, run.context, request.tables, run.packed)
            self._settle()

    def _end_run(self, request: Request) -> None:
        run = self._runs.pop(request, None)
        if run and request.tables:
            if run.blending:
                run.blending.release()
            self._release_sources(request, run)
            for table in (*run.packed, *run.survivors):
                for block in table:
                    self.pool.release(block)
        if self._memory.kept or self._host.held:
            self._settle()

    # ---- For the policy's scheduler hook ---------------------------------------------------------

    def reason_to_wait(self, request: Request) -> str | None:
        schedule = schedule_of(request)
        if self._shared_context(request):
            return None
        if self._can_share(request):
            for other in self._runs:
                if (
                    other.computed < schedule.boundary
                    and schedule_of(other).context == schedule.context
                ):
                    return f"request {other.id} is compressing the same context"
        if schedule.host_bytes and self._host_room() < schedule.host_bytes:
            return "host memory has no room for its KV"
        if schedule.blended and BlendPasses(self._plain, request, schedule).awaits_documents():
            return "one of its documents is being computed"
        return None

    def backlog(self, request: Request) -> int:
        """How many tokens the request must be given before it decodes."""
        if blending := self._runs[request].blending:
            passes = sum(length for _, length in blending.left) - schedule_of(request).blended
            return len(request.tokens) - request.scheduled + passes
        return len(request.tokens) - request.scheduled

    def next_stop(self, request: Request) -> int:
        if blending := self._runs[request].blending:
            return blending.left[0][1]
        return schedule_of(request).next_stop(request.computed)

    def blocks_to_reach(self, request: Request, end: int) -> int:
        """How many more blocks it takes to schedule the request up to this position."""
        schedule = schedule_of(request)
        plain = max(schedule.layout.blocks_for(end) - len(request.tables[0]), 0)
        packed = sum(schedule.packed_blocks(end)) - sum(map(len, self._runs[request].packed))
        return plain * len(request.tables) + packed + sum(schedule.survivor_blocks(end))

    def work(self, request: Request, start: int) -> PolicyWork:
        """What the policy must do in the chunk that starts at this position."""
        schedule = schedule_of(request)
        run = self._runs[request]
        blending = run.blending.work() if run.blending else None
        copies = run.copies if start == schedule.boundary else ()
        keys = run.id, run.context.id
        return PolicyWork(schedule, run.packed, run.survivors, blending, *keys, copies)

    def live_keys(self) -> frozenset[int]:
        keys = [key for run in self._runs.values() for key in (run.id, run.context.id)]
        return frozenset(keys).union(context.id for context in self._contexts.by_name.values())

    def _can_share(self, request: Request) -> bool:
        """A context has no logits, so the request must have a token after it."""
        schedule = schedule_of(request)
        return schedule.context is not None and request.max_cache_hit >= schedule.boundary

    def _shared_context(self, request: Request) -> Context | None:
        name = schedule_of(request).context if self._can_share(request) else None
        context = self._contexts.find(name)
        return (
            context if context and self._blocks_from(context, request) <= self.pool.size else None
        )

    def _blocks_from(self, context: Context, request: Request) -> int:
        schedule = schedule_of(request)
        copies = sum(map(len, _unfinished(context, schedule)))
        return schedule.blocks_after_boundary(len(request.tokens)) + copies

    def _start_from_context(self, request: Request, run: _Run) -> None:
        """Share the context's blocks, but copy those that the request will go on writing."""
        schedule = schedule_of(request)
        context = run.context
        pool = self.pool
        assert schedule.context
        self._contexts.by_name.move_to_end(schedule.context)
        for block in context.blocks:
            pool.share(block)
        copies = {block: pool.take() for table in _unfinished(context, schedule) for block in table}
        request.tables, run.packed = (
            tuple(tuple(copies.get(block, block) for block in table) for table in tables)
            for tables in (context.tables, context.packed)
        )
        run.copies = tuple(copies.items())
        request.held_blocks = len(context.blocks) + len(copies)
        request.scheduled = schedule.boundary
        request.computed = schedule.boundary

    def _release_sources(self, request: Request, run: _Run) -> None:
        while run.copies:
            (source, _) = run.copies[0]
            run.copies = run.copies[1:]
            self.pool.release(source)
            request.held_blocks -= 1

    def _host_room(self) -> int:
        in_use = {run.context for run in self._runs.values()}
        return self._host.capacity - sum(context.host_bytes for context in in_use)

    def _settle(self) -> None:
        """Free what no run or context needs any more, and count what is left on the host."""
        in_use = {run.context for run in self._runs.values()}
        self._contexts.free_host_memory(self._host_room(), in_use)
        self._memory.keep_only(self.live_keys())
        self._host.hold(sum(c.host_bytes for c in in_use.union(self._contexts.by_name.values())))

    def _resize(self, request: Request, tables: Tables, sizes: list[int]) -> Tables:
        resized = []
        for table, size in zip(tables, sizes, strict=True):
            for block in table[size:]:
                self.pool.release(block)
            resized.append((*table[:size], *[self.pool.take() for _ in range(len(table), size)]))
            request.held_blocks += size - len(table)
        request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        return tuple(resized)


def schedule_of(request: Request) -> PolicySchedule:
    schedule: PolicySchedule = request.attachments[PolicySchedule]
    return schedule


def _unfinished(context: Context, schedule: PolicySchedule) -> Tables:
    """The context's blocks that are not yet full."""
    size = schedule.layout.block_size
    end = schedule.boundary
    packing = schedule.packing
    pairs = zip(context.tables, schedule.dropped, strict=True)
    plain = [table[dropped // size + (end - dropped) // size :] for table, dropped in pairs]
    counts = zip(context.packed, schedule.packed_at(end), strict=True)
    return (*plain, *(table[slots // packing.per_block :] for table, slots in counts if packing))


def _savings(schedule: PolicySchedule, end: int, freed: tuple[int, ...]) -> list[str]:
    """What compression does at this position, and which blocks that frees, in words."""
    pairs = zip(schedule.dropped_at(end - 1), schedule.dropped_at(end), strict=True)
    savings = []
    if counts := sorted({end - after for before, after in pairs if after > before}):
        kept = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        rest = ", and the rest move to host memory" if schedule.host_bytes else ""
        savings.append(f"{kept} of its {end} tokens stay, in fresh blocks{rest}")
    if (freed or end == schedule.boundary) and (packed := max(schedule.packed_at(end))):
        savings.append(f"{packed} of its tokens are packed into fewer bits")
    if freed:
        savings.append(f"it gives up {format_blocks(freed)}")
    return savings
