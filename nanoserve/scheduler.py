"""Decides what each step computes, under one budget of tokens.

Requests are served in order of arrival, and one is admitted only when all before it have caught
up. So only the newest running request can be part-way through its prompt: decodes come first, and
prefill chunks fill the rest of the same batch. Short of blocks, the newest request gives up all of
its own and recomputes them later. The oldest therefore always advances.
"""

import time
from collections import OrderedDict

from nanoserve.cache.manager import BlockManager
from nanoserve.outputs import FinishReason, Stats
from nanoserve.request import Request
from nanoserve.step import Chunk, ChunkResult, Event, EventKind, StepPlan, StepResult, counted


class Scheduler:
    """Every request must fit the pool alone at its `max_length`."""

    def __init__(self, blocks: BlockManager, *, token_budget: int, max_running: int) -> None:
        self.blocks, self.token_budget, self.max_running = blocks, token_budget, max_running
        self.waiting: OrderedDict[str, Request] = OrderedDict()  # both oldest first
        self.running: OrderedDict[str, Request] = OrderedDict()
        self._events: list[Event] = []
        self.stats = Stats()

    def __repr__(self) -> str:
        return f"Scheduler({len(self.running)} running, {len(self.waiting)} waiting)"

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def can_plan_ahead(self) -> bool:
        """Whether `schedule` may run before the last plan is committed: it must not preempt."""
        return self.blocks.can_advance_all(self.running.values())

    def schedule(self) -> StepPlan:
        chunks: list[Chunk] = []
        budget, preemptions = self.token_budget, self.stats.preemptions
        for request in list(self.running.values()):
            if budget > 0 and request.num_uncomputed_tokens and self._make_room(request):
                chunks.append(self._next_chunk(request, budget))
                budget -= chunks[-1].size
        # After a preemption the pool is tight: a newcomer would only be the next victim.
        while self.stats.preemptions == preemptions and (newcomer := self._admit(budget)):
            chunks.append(self._next_chunk(newcomer, budget))
            budget -= chunks[-1].size
        return StepPlan(tuple(chunks))

    def commit(self, plan: StepPlan, results: StepResult) -> None:
        self.stats.steps += 1
        for chunk, result in zip(plan.chunks, results, strict=True):
            request = self.running.get(chunk.request_id)
            if request is None:  # it stopped or was aborted after this was planned
                continue
            known = request.output_length
            try:
                self._commit_chunk(request, chunk, result)
            except BaseException:  # its text or its stop may be lost, so it cannot go on
                self.roll_back()
                if request.finish_reason is None:
                    del request.tokens[request.prompt_length + known :], request.logprobs[known:]
                    self.finish(request, "abort")
                raise

    def _commit_chunk(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        before = len(request.tokens)
        stopped = any(map(request.append, result.token_ids))
        taken = len(request.tokens) - before
        request.in_flight -= bool(chunk.samples)
        if result.logprobs or result.prompt_logprobs:
            request.logprobs += result.logprobs[:taken]
            request.prompt_logprobs += result.prompt_logprobs
        self.stats.generated_tokens += taken

        unused = len(chunk.samples) - taken  # rows whose token did not come true
        if left := self.blocks.commit(request, chunk.start + chunk.size - unused):
            self._note("released", request, f"{counted(left, 'block')} fell behind the window")
        if unused:
            self.blocks.rewind(request)
        caught_up = chunk.samples or request.computed == len(request.tokens)
        if stopped or (caught_up and len(request.tokens) >= request.max_length):
            self.finish(request, "stop" if stopped else "length")

    def finish(self, request: Request, reason: FinishReason) -> None:
        del (self.running if request.id in self.running else self.waiting)[request.id]
        request.finish_reason, request.finish_time = reason, time.perf_counter()
        request.final_blocks = request.held_blocks
        self._note("finished", request, f"{reason} after {counted(request.output_length, 'token')}")
        self.blocks.release(request)

    def roll_back(self) -> None:
        """After a failed step: requeue all that ran. Their written blocks stay in the cache."""
        self.blocks.release_all([*self.running.values(), *self.waiting.values()])
        for request in reversed(list(self.running.values())):
            self._requeue(request)

    def forget_prefixes(self) -> None:
        self.blocks.pool.forget_all()

    def close(self) -> None:
        """For a subclass that holds something large, such as a draft model."""

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _admit(self, budget: int) -> Request | None:
        """Start the oldest waiting request, if all its known tokens fit."""
        request = next(iter(self.waiting.values()), None)
        if request is None:
            return None
        if budget == 0 or len(self.running) == self.max_running:
            limit = "the token budget is spent" if budget == 0 else "max_num_seqs are running"
            self._note("waiting", request, limit)
            return None
        hit = self.blocks.find_prefix(request)
        needed, free = self.blocks.blocks_needed(request, hit), self.blocks.pool.num_free
        need = f"it needs {counted(needed, 'block')}, with {free} free"
        if needed > free:
            self._note("waiting", request, need)
            return None

        cached = self.blocks.admit(request, hit)
        self.running[request.id] = self.waiting.pop(request.id)
        self._note("admitted", request, need)
        if cached:
            self._note(
                "cache_hit", request, f"{cached} of its {len(request.tokens)} tokens are cached"
            )
        if request.cached_tokens is None:
            request.cached_tokens = cached
            if request.index == 0:  # `n` completions have one prompt
                self.stats.prompt_tokens += request.prompt_length
                self.stats.cached_tokens += cached
        return request

    def _make_room(self, request: Request) -> bool:
        """Preempt the newest requests until one more token fits. False if the asker had to go."""
        while request.id in self.running and self.blocks.room(request) == 0:
            victim = next(reversed(self.running.values()))
            self._requeue(victim)
            victim.preemptions += 1
            self.stats.preemptions += 1
            self._note("preempted", victim, f"no block is free for request {request.id}")
        return request.id in self.running

    def _requeue(self, request: Request) -> None:
        """Back to the front of the queue. It keeps its tokens, and loses only its KV."""
        self.waiting[request.id] = self.running.pop(request.id)
        self.waiting.move_to_end(request.id, last=False)
        request.in_flight = 0
        self.blocks.release(request)

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start, behind = request.scheduled, request.num_uncomputed_tokens
        size = min(behind, budget, self.blocks.room(request))
        if size < behind:
            limit = self._why_chunked(request, size, budget)
            self._note("chunked", request, f"{size} of {behind} tokens fit {limit}")
        self._extend(request, size)
        end = request.scheduled
        tokens = tuple(request.tokens[start:end])
        draws, scoring = request.samples_after(end), request.scoring_within(start, end)
        request.in_flight += len(draws)
        return Chunk(request.id, start, size, tokens, request.tables, draws, scoring)

    def _why_chunked(self, request: Request, size: int, budget: int) -> str:
        """For the event. A subclass that cuts chunks for other reasons gives its own."""
        return "the token budget" if size == budget else "the free blocks"

    def _extend(self, request: Request, size: int) -> None:
        if evicted := self.blocks.extend(request, size):
            self._note("evicted", request, f"{counted(evicted, 'cached block')} made way for it")

    def _note(self, kind: EventKind, request: Request, reason: str) -> None:
        self._events.append(Event(kind, request.id, reason))
