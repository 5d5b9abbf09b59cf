"""Decides what each step computes, under one budget of tokens.

Requests are served in order of arrival, and one is admitted only when those before it have all
their tokens scheduled. So only the newest running request can be part-way through its prompt:
decodes come first, and prefill chunks fill the rest of the same batch. When blocks run out, the
newest request is preempted: it gives up its blocks, and recomputes their KV later. The oldest
request therefore always advances.

The lists `hooks` and `drafters` are empty unless a feature is on, so a first reading can skip them.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.hooks import Drafter, SchedulerHook
from nanoserve.outputs import FinishReason, Stats
from nanoserve.request import Request
from nanoserve.step import (
    NO_TOKEN,
    Chunk,
    ChunkResult,
    Event,
    EventKind,
    StepPlan,
    StepResult,
    Table,
    common_length,
    counted,
    eviction_event,
    format_blocks,
)

NOT_FINITE = (
    "the model gave non-finite logits (NaN or infinity). A weight may be damaged, or a 16-bit type "
    "may have overflowed: try kv_cache_dtype='float32', and on a GPU dtype='float32'"
)


@dataclass(eq=False, repr=False)
class Scheduler:
    """Plans and commits steps. It assumes that any one request fits the pool by itself."""

    blocks: BlockManager
    token_budget: int
    max_running: int
    hooks: list[SchedulerHook] = field(default_factory=list)
    drafters: list[Drafter] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # since `take_events` was last called
    stats: Stats = field(default_factory=Stats)

    def __post_init__(self) -> None:
        self.waiting: OrderedDict[str, Request] = OrderedDict()  # by id, oldest first
        self.running: OrderedDict[str, Request] = OrderedDict()  # in order of admission
        self._drafted_by: dict[str, Drafter] = {}  # for the requests that have drafts in flight

    def __repr__(self) -> str:
        return f"Scheduler({len(self.running)} running, {len(self.waiting)} waiting)"

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    # ---- Planning a step -------------------------------------------------------------------------

    def schedule(self) -> StepPlan:
        for hook in self.hooks:
            hook.reorder(self.running, self.waiting)
        chunks = self._spend_budget()
        # Drafts get only the budget and blocks that are left, so they never cause a preemption.
        if self.drafters:
            chunks = self._add_drafts(chunks, self.token_budget - sum(c.size for c in chunks))

        attachments = {}
        for hook in self.hooks:
            attachment = hook.before_launch(chunks, self.running)
            if attachment is not None:
                attachments[type(attachment)] = attachment
        return StepPlan(tuple(chunks), attachments)

    def _spend_budget(self) -> list[Chunk]:
        """A chunk for each running request in turn, and then for as many new ones as fit."""
        chunks: list[Chunk] = []
        budget = self.token_budget
        preemptions_before = self.stats.preemptions
        for request in list(self.running.values()):
            if budget == 0:
                break
            chunk = self._steady_decode(request) or self._continue(request, budget)
            if chunk is not None:
                chunks.append(chunk)
                budget -= chunk.size

        # After a preemption blocks are short, and a new request would only be preempted next.
        has_preempted = self.stats.preemptions > preemptions_before
        while self.waiting and not has_preempted:
            newcomer = self._admit(budget)
            if newcomer is None:
                break
            chunk = self._schedule_chunk(newcomer, budget)
            if chunk is not None:
                chunks.append(chunk)
                budget -= chunk.size
        return chunks

    def can_plan_ahead(self) -> bool:
        """Whether `schedule` can run, without preempting, before the last plan is committed."""
        running = self.running.values()
        if any(request.bad_words or request.grammar for request in running):
            return False  # what they ban depends on the newest token
        if self.drafters and any(request.num_unscheduled_tokens < 0 for request in running):
            return False  # drafts are in flight, and may yet be rejected
        return (
            all(drafter.can_plan_ahead(running) for drafter in self.drafters)
            and all(hook.can_plan_ahead(running) for hook in self.hooks)
            and self.blocks.can_plan_ahead(running)
        )

    def _steady_decode(self, request: Request) -> Chunk | None:
        """A short cut to what `_continue` gives in most steps: one more token that fits."""
        start = request.scheduled
        if self.hooks or start < request.prompt_length or request.num_unscheduled_tokens != 1:
            return None
        if self.blocks.is_mid_block(start):  # so no block has to be taken or hashed
            request.scheduled += 1
        elif self.blocks.room(request):
            self._take_blocks(request, 1)
        else:
            return None
        request.num_in_flight += 1
        token_ids = tuple(request.tokens[start:])
        sample_specs = (request.sample_spec_at(start + 1),)
        return Chunk(request.id, start, 1, token_ids, request.tables, sample_specs, None)

    def _continue(self, request: Request, budget: int) -> Chunk | None:
        if request.num_unscheduled_tokens == 0:
            return None
        self._make_room(request)
        if request.id not in self.running:  # it has been preempted itself
            return None
        return self._schedule_chunk(request, budget)

    def _make_room(self, request: Request) -> None:
        """Preempt the newest requests, until one more token of this one fits."""
        while request.id in self.running and self.blocks.room(request) == 0:
            victim = next(reversed(self.running.values()))
            lost = tuple(live_blocks(victim.tables))
            self._requeue(victim)
            victim.preemptions += 1
            self.stats.preemptions += 1
            needy = "it" if victim is request else f"request {request.id}"
            why = f"no block is free for {needy}, so it gives up {format_blocks(lost)} and waits"
            self._note("preempted", victim, why, lost)

    def _admit(self, budget: int) -> Request | None:
        """Start the next waiting request, if all its known tokens fit the free blocks."""
        request = next(iter(self.waiting.values()))
        for hook in self.hooks:
            request = hook.next_to_admit(request, self.waiting, self.running.values())
        if reason := self._reason_to_wait(request, budget):
            self._note("waiting", request, reason)
            return None

        hit = self.blocks.find_prefix(request)
        needed = self.blocks.blocks_needed(request, hit)
        free = self.blocks.pool.num_free
        need = f"it needs {counted(needed, 'block')}, with {free} free"
        if needed > free:
            self._note("waiting", request, need)
            return None

        num_cached = self.blocks.admit(request, hit)
        self.running[request.id] = self.waiting.pop(request.id)
        self._note("admitted", request, need)
        if num_cached:
            why = f"{num_cached} of its {len(request.tokens)} tokens are cached"
            self._note("cache_hit", request, why)
        if request.cached_tokens is None:  # it is new, and not coming back from a preemption
            request.cached_tokens = num_cached
            if request.index == 0:  # the `n` completions of a prompt count it once
                self.stats.prompt_tokens += request.prompt_length
                self.stats.cached_tokens += num_cached
        return request

    def _reason_to_wait(self, request: Request, budget: int) -> str | None:
        if budget == 0:
            return "the token budget is spent"
        if len(self.running) == self.max_running:
            return "max_num_seqs are running"
        for hook in self.hooks:
            if reason := hook.reason_to_wait(request, self.running.values()):
                return reason
        return None

    def _schedule_chunk(self, request: Request, budget: int) -> Chunk | None:
        """As many of the request's unscheduled tokens as fit, with blocks for them."""
        wanted = request.num_unscheduled_tokens
        size = min(wanted, budget, self.blocks.room(request))
        cause = "the token budget" if size == budget else "the free blocks"
        for hook in self.hooks:
            size, cause = hook.shorten(request, size, cause)
        if size == 0:
            self._note("waiting", request, cause)
            return None
        if size < wanted:
            self._note("chunked", request, f"{size} of {wanted} tokens fit {cause}")

        start = request.scheduled
        end = start + size
        self._take_blocks(request, size)
        token_ids = tuple(request.tokens[start:end])
        sample_specs = request.sample_specs_after(end)
        scoring = request.scoring_within(start, end)
        request.num_in_flight += len(sample_specs)
        return Chunk(request.id, start, size, token_ids, request.tables, sample_specs, scoring)

    def _take_blocks(self, request: Request, num_tokens: int) -> None:
        evicted = self.blocks.extend(request, num_tokens)
        if evicted:
            self.events.append(eviction_event(request.id, evicted, self.blocks.pool.eviction_note))

    # ---- Committing a step -----------------------------------------------------------------------

    def commit(self, plan: StepPlan, results: StepResult) -> None:
        """Give each request the tokens that the step sampled for it."""
        for hook in self.hooks:
            hook.before_commit(plan)
        self.stats.steps += 1
        for chunk, result in zip(plan.chunks, results, strict=True):
            request = self.running.get(chunk.request_id)
            if request is None:  # it stopped or was aborted after this was planned
                continue
            length_before = len(request.tokens)
            try:
                self._commit_chunk(request, chunk, result)
            except BaseException:  # its text and its tokens may now disagree, so abort it
                self.roll_back()
                if request.finish_reason is None:
                    del request.tokens[length_before:]
                    del request.logprobs[request.output_length :]
                    self.finish(request, "abort")
                raise

    def _commit_chunk(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        """Append the sampled tokens, mark their KV as computed, and finish the request if it ends.

        Without drafts, there is at most one token.
        """
        sampled = result.token_ids
        if chunk.num_drafts:
            sampled = _verified(chunk.token_ids[1:], sampled)
        matched = len(sampled) - 1  # drafts
        failed = NO_TOKEN in sampled or (chunk.scoring is not None and result.has_bad_scores)
        if failed:
            sampled = sampled[:-1]

        num_appended = 0
        stopped = False
        for token in sampled:
            num_appended += 1
            stopped = request.append(token)
            if stopped:
                break
        if chunk.sample_specs:
            request.num_in_flight -= 1
        request.logprobs += result.logprobs[:num_appended]
        request.prompt_logprobs += result.prompt_logprobs
        self.stats.generated_tokens += num_appended
        if failed and not stopped:
            grammar_error = request.grammar.error if request.grammar else None
            self.fail(request, grammar_error or request.error or NOT_FINITE)
            return

        num_unused = len(chunk.sample_specs) - num_appended  # rejected drafts, or any after a stop
        released = self.blocks.commit(request, chunk.start + chunk.size - num_unused)
        if released:
            why = f"{format_blocks(released)} fell behind the window"
            self._note("released", request, why, released)
        if num_unused:
            self.blocks.rewind(request)
        if chunk.num_drafts:
            self._count_drafts(request, min(matched, num_appended), chunk.num_drafts)

        # With max_tokens=0, a request gets no token, and ends once its prompt is computed.
        past_prompt = num_appended > 0 or request.computed == len(request.tokens)
        if stopped:
            self.finish(request, "stop")
        elif past_prompt and len(request.tokens) >= request.max_length:
            self.finish(request, "length")

    # ---- Ending and undoing ----------------------------------------------------------------------

    def finish(self, request: Request, reason: FinishReason) -> None:
        self.running.pop(request.id, None)
        self.waiting.pop(request.id, None)
        request.finish_reason = reason
        request.finish_time = time.perf_counter()
        request.final_blocks = request.held_blocks
        self._note("finished", request, f"{reason} after {counted(request.output_length, 'token')}")
        self._release(request)

    def fail(self, request: Request, error: str) -> None:
        request.stop_reason = error
        self.finish(request, "error")

    def roll_back(self) -> None:
        """After a failed step, requeue every running request. Written blocks stay cached."""
        for hook in self.hooks:
            hook.on_failure()
        self.blocks.release_all([*self.running.values(), *self.waiting.values()])
        for request in reversed(list(self.running.values())):
            self._requeue(request)

    def forget_prefixes(self) -> None:
        self.blocks.pool.forget_all()
        for drafter in self.drafters:
            drafter.forget_prefixes()

    def _requeue(self, request: Request) -> None:
        """Put the request at the front of the queue. It keeps its tokens, and loses only its KV."""
        self.waiting[request.id] = self.running.pop(request.id)
        self.waiting.move_to_end(request.id, last=False)
        request.lost_until = max(request.lost_until, request.computed)
        request.num_in_flight = 0
        self._release(request)

    def _release(self, request: Request) -> None:
        self.blocks.release(request)
        self._drafted_by.pop(request.id, None)
        for drafter in self.drafters:
            drafter.on_release(request)

    # ---- Speculation: verifying a draft is just computing one more position ----------------------

    def _add_drafts(self, chunks: list[Chunk], budget: int) -> list[Chunk]:
        decodes = [self.running[chunk.request_id] for chunk in chunks if chunk.can_take_drafts]
        drafts: dict[str, list[int]] = {}
        for drafter in self.drafters:
            proposed = drafter.propose(decodes, self.token_budget - budget, budget)
            drafts.update(proposed)
            self._drafted_by.update(dict.fromkeys(proposed, drafter))
            budget -= sum(map(len, proposed.values()))
            decodes = [request for request in decodes if request.id not in proposed]
        return [self._with_drafts(chunk, drafts.get(chunk.request_id)) for chunk in chunks]

    def _with_drafts(self, chunk: Chunk, drafts: list[int] | None) -> Chunk:
        """The model samples after each draft too, exactly as it would after a real token."""
        if not drafts:
            return chunk
        request = self.running[chunk.request_id]
        drafts = drafts[: self.blocks.room(request)]
        self._take_blocks(request, len(drafts))
        length = len(request.tokens)
        specs = [request.sample_spec_at(length + n, drafts[:n]) for n in range(len(drafts) + 1)]
        return chunk._replace(
            size=1 + len(drafts),
            token_ids=(*chunk.token_ids, *drafts),
            tables=request.tables,
            sample_specs=tuple(specs),
            num_drafts=len(drafts),
        )

    def _count_drafts(self, request: Request, accepted: int, drafts: int) -> None:
        self.stats.draft_tokens += drafts
        self.stats.accepted_tokens += accepted
        self._note("drafted", request, f"{accepted} of {drafts} drafts were accepted")
        self._drafted_by.pop(request.id).on_verified(request, accepted, drafts)

    # ---- Events, for reports and traces ----------------------------------------------------------

    def take_events(self) -> list[Event]:
        events = self.events.copy()
        self.events.clear()
        return events

    def _note(self, kind: EventKind, request: Request, why: str, blocks: Table = ()) -> None:
        self.events.append(Event(kind, request.id, why, blocks))


def _verified(drafts: tuple[int, ...], samples: tuple[int, ...]) -> tuple[int, ...]:
    """The samples that count. Sample i followed the first i drafts, so those must all be right."""
    return samples[: common_length(drafts, samples) + 1]
