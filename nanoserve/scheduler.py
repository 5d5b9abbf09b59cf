"""Decides what each step computes, under one budget of tokens.

Requests are served in order of arrival, and one is admitted only when those before it have all
their tokens scheduled. So only the newest running request can be part-way through its prompt:
decodes come first, and prefill chunks fill the rest of the same batch. When blocks run out, the
newest request is preempted: it gives up its blocks, and recomputes their KV later. The oldest
request therefore always advances. An `AdmissionOrder` may let some requests pass one that has to
wait. Among running requests, "oldest" and "newest" then go by when they were admitted.
"""

import time
from collections import OrderedDict
from os.path import commonprefix

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.outputs import FinishReason, Stats
from nanoserve.request import Request
from nanoserve.seams.scheduler import (
    AdmissionOrder,
    Drafter,
    NoDrafter,
    NoSchedulerHooks,
    OldestFirst,
    SchedulerHooks,
)
from nanoserve.step import (
    NO_TOKEN,
    NOT_FINITE,
    Chunk,
    ChunkResult,
    Event,
    EventKind,
    StepPlan,
    StepResult,
    Table,
    counted,
    eviction,
    named,
)


class Scheduler:
    """Plans and commits steps. It assumes that any one request fits the pool by itself."""

    def __init__(
        self,
        blocks: BlockManager,
        *,
        token_budget: int,
        max_running: int,
        hooks: SchedulerHooks | None = None,
        drafter: Drafter | None = None,
        order: AdmissionOrder | None = None,
        events: list[Event] | None = None,  # for parts that add events of their own
    ) -> None:
        self.blocks = blocks
        self.token_budget = token_budget
        self.max_running = max_running
        self.hooks = hooks or NoSchedulerHooks()
        self.drafter = drafter or NoDrafter()
        self.order = order or OldestFirst()
        self.waiting: OrderedDict[str, Request] = OrderedDict()  # both oldest first
        self.running: OrderedDict[str, Request] = OrderedDict()
        self._events = [] if events is None else events
        self.stats = Stats()

    def __repr__(self) -> str:
        return f"Scheduler({len(self.running)} running, {len(self.waiting)} waiting)"

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def schedule(self) -> StepPlan:
        chunks: list[Chunk] = []
        budget = self.token_budget
        preemptions = self.stats.preemptions
        for request in list(self.running.values()):
            if budget > 0 and request.num_uncomputed_tokens and self._make_room(request):
                budget -= self._add_chunk(chunks, request, budget)
        # After a preemption blocks are short, and a new request would only be preempted next.
        while self.stats.preemptions == preemptions and (newcomer := self._admit(budget)):
            budget -= self._add_chunk(chunks, newcomer, budget)
        # Drafts get only the budget and blocks that are left, so they never cause a preemption.
        decodes = [self.running[c.request_id] for c in chunks if _is_decode(c)]
        if drafts := self.drafter.propose(decodes, self.token_budget - budget, budget):
            chunks = [self._with_drafts(c, drafts.get(c.request_id)) for c in chunks]
        return StepPlan(tuple(chunks), self.hooks.attachment(chunks, self.running))

    def can_plan_ahead(self) -> bool:
        """Whether `schedule` can run, without preempting, before the last plan is committed."""
        if any(request.bad_words or request.grammar for request in self.running.values()):
            return False  # what they ban depends on the newest token
        parts = self.drafter, self.hooks, self.blocks
        return all(part.can_plan_ahead(self.running.values()) for part in parts)

    def commit(self, plan: StepPlan, results: StepResult) -> None:
        """Give each request the tokens that the step sampled for it."""
        self.stats.steps += 1
        for chunk, result in zip(plan.chunks, results, strict=True):
            request = self.running.get(chunk.request_id)
            if request is None:  # it stopped or was aborted after this was planned
                continue
            known = request.output_length
            try:
                self._commit_chunk(request, chunk, result)
            except BaseException:  # its text and its tokens may now disagree, so abort it
                self.roll_back()
                if request.finish_reason is None:
                    del request.tokens[request.prompt_length + known :], request.logprobs[known:]
                    self.finish(request, "abort")
                raise

    def finish(self, request: Request, reason: FinishReason) -> None:
        (self.running if request.id in self.running else self.waiting).pop(request.id, None)
        request.finish_reason, request.finish_time = reason, time.perf_counter()
        request.final_blocks = request.held_blocks
        self._note("finished", request, f"{reason} after {counted(request.output_length, 'token')}")
        self.blocks.release(request)
        self.drafter.on_release(request)

    def fail(self, request: Request, error: str) -> None:
        request.stop_reason = error
        self.finish(request, "error")

    def roll_back(self) -> None:
        """After a failed step, requeue every running request. Written blocks stay cached."""
        self.blocks.release_all([*self.running.values(), *self.waiting.values()])
        for request in reversed(list(self.running.values())):
            self._requeue(request)

    def forget_prefixes(self) -> None:
        self.blocks.pool.forget_all()
        self.blocks.hooks.forget_prefixes()
        self.drafter.forget_prefixes()

    def close(self) -> None:
        self.drafter = NoDrafter()  # the old one may hold a whole model
        self.blocks.hooks.forget_prefixes()

    def take_events(self) -> list[Event]:
        events = self._events[:]
        self._events[:] = []
        return events

    def _admit(self, budget: int) -> Request | None:
        """Start the next waiting request, if all its known tokens fit the free blocks."""
        if not self.waiting:
            return None
        request = self.order.next_to_admit(self.waiting, self.running.values())
        if budget == 0 or len(self.running) == self.max_running:
            why = "the token budget is spent" if budget == 0 else "max_num_seqs are running"
            self._note("waiting", request, why)
            return None
        if reason := self.hooks.reason_to_wait(request, self.running.values()):
            self._note("waiting", request, reason)
            return None
        hit = self.blocks.find_prefix(request)
        needed = self.blocks.blocks_needed(request, hit)
        free = self.blocks.pool.num_free
        need = f"it needs {counted(needed, 'block')}, with {free} free"
        if needed > free:
            self._note("waiting", request, need)
            return None

        cached = self.blocks.admit(request, hit)
        length = len(request.tokens)
        self.running[request.id] = self.waiting.pop(request.id)
        self._note("admitted", request, need)
        if cached:
            self._note("cache_hit", request, f"{cached} of its {length} tokens are cached")
        if request.cached_tokens is None:  # it is new, and not coming back from a preemption
            request.cached_tokens = cached
            if request.index == 0:  # the `n` completions of a prompt count it once
                self.stats.prompt_tokens += request.prompt_length
                self.stats.cached_tokens += cached
        return request

    def _make_room(self, request: Request) -> bool:
        """Preempt the newest until one more token fits. False if `request` itself is preempted."""
        while request.id in self.running and self.blocks.room(request) == 0:
            victim = next(reversed(self.running.values()))
            lost = tuple(live_blocks(victim.tables))
            self._requeue(victim)
            victim.preemptions += 1
            self.stats.preemptions += 1
            needy = "it" if victim is request else f"request {request.id}"
            why = f"no block is free for {needy}, so it gives up {named(lost)} and waits"
            self._note("preempted", victim, why, lost)
        return request.id in self.running

    def _requeue(self, request: Request) -> None:
        """Put it back at the front of the queue. It keeps its tokens, and loses only its KV."""
        self.waiting[request.id] = self.running.pop(request.id)
        self.waiting.move_to_end(request.id, last=False)
        request.in_flight = 0
        self.blocks.release(request)
        self.drafter.on_release(request)

    def _add_chunk(self, chunks: list[Chunk], request: Request, budget: int) -> int:
        """Schedule as many of the request's uncomputed tokens as fit, and return how many."""
        start = request.scheduled
        wanted = request.num_uncomputed_tokens
        size = min(wanted, budget, self.blocks.room(request))
        cause = "the token budget" if size == budget else "the free blocks"
        size, cause = self.hooks.shorten(request, size, cause)
        if size == 0:
            self._note("waiting", request, cause)
            return 0
        if size < wanted:
            self._note("chunked", request, f"{size} of {wanted} tokens fit {cause}")
        self._extend(request, size)
        end = start + size
        tokens = tuple(request.tokens[start:end])
        samples = request.samples_after(end)
        scoring = request.scoring_within(start, end)
        request.in_flight += len(samples)
        chunks.append(Chunk(request.id, start, size, tokens, request.tables, samples, scoring))
        return size

    def _with_drafts(self, chunk: Chunk, drafts: list[int] | None) -> Chunk:
        """The model samples after each draft too, exactly as it would after a real token."""
        if not drafts:
            return chunk
        request = self.running[chunk.request_id]
        drafts = drafts[: self.blocks.room(request)]
        self._extend(request, len(drafts))
        length = len(request.tokens)
        counts = range(len(drafts) + 1)
        samples = tuple(request.sample_at(length + n, drafts[:n]) for n in counts)
        ids = (*chunk.token_ids, *drafts)
        tables = request.tables
        return Chunk(request.id, chunk.start, len(ids), ids, tables, samples, None, len(drafts))

    def _commit_chunk(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        sampled = result.token_ids
        num_drafts = len(chunk.samples) - 1
        before = len(request.tokens)
        if num_drafts > 0:  # a sample counts only if every draft before it was right
            matched = len(commonprefix([chunk.token_ids[1:], sampled]))  # it takes any sequences
            sampled = sampled[: matched + 1]
        failed = NO_TOKEN in sampled or bool(chunk.scoring and result.has_bad_scores)
        stopped = any(map(request.append, sampled[: len(sampled) - failed]))  # it ends at a stop
        taken = len(request.tokens) - before
        request.in_flight -= bool(chunk.samples)
        if result.logprobs or result.prompt_logprobs:
            request.logprobs += result.logprobs[:taken]
            request.prompt_logprobs += result.prompt_logprobs
        self.stats.generated_tokens += taken
        if failed and not stopped:
            return self.fail(request, (request.grammar and request.grammar.error) or NOT_FINITE)

        unused = len(chunk.samples) - taken  # positions that hold a rejected draft
        if released := self.blocks.commit(request, chunk.start + chunk.size - unused):
            self._note("released", request, f"{counted(released, 'block')} fell behind the window")
        if unused:
            self.blocks.rewind(request)
        if num_drafts > 0:
            self._count_drafts(request, min(matched, taken), num_drafts)
        all_computed = chunk.samples or request.computed == len(request.tokens)
        if stopped or (all_computed and len(request.tokens) >= request.max_length):
            self.finish(request, "stop" if stopped else "length")

    def _count_drafts(self, request: Request, accepted: int, drafts: int) -> None:
        self.stats.draft_tokens += drafts
        self.stats.accepted_tokens += accepted
        self._note("drafted", request, f"{accepted} of {drafts} drafts were accepted")
        self.drafter.on_verified(request, accepted, drafts)

    def _extend(self, request: Request, size: int) -> None:
        if evicted := self.blocks.extend(request, size):
            self._events.append(eviction(request.id, evicted, self.blocks.pool.tiers.fate))

    def _note(self, kind: EventKind, request: Request, why: str, blocks: Table = ()) -> None:
        self._events.append(Event(kind, request.id, why, blocks))


def _is_decode(chunk: Chunk) -> bool:
    """Whether it is a decode whose token is not in flight, so that drafts can follow it."""
    return chunk.size == len(chunk.token_ids) == len(chunk.samples) == 1
