"""Random histories of the block manager and of the scheduler, checked after every move."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nanoserve import SamplingParams
from nanoserve.cache.eviction import ORDERS
from nanoserve.cache.layout import CacheLayout, Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.features.speculative.draft_model import DraftModel
from nanoserve.features.speculative.drafter import SpeculativeDrafter
from nanoserve.features.speculative.lengths import MOST_ADAPTIVE_DRAFTS, Costs
from nanoserve.features.speculative.ngram import NgramProposer
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import NULL_BLOCK
from tests.core.fake_adapters import FakeAdapter, adapter_seams
from tests.core.fake_model import VOCABULARY, FakeModel, oldest
from tests.core.history import SchedulerHistory, assert_all_blocks_can_be_taken

BLOCK = 2
# Built from a few pieces, so that prompts share prefixes, and blocks recur under other parents.
prompts = st.lists(st.sampled_from([[0, 1], [1, 0], [0, 1], [2]]), min_size=1, max_size=6).map(
    lambda pieces: [token for piece in pieces for token in piece]
)
salts = st.sampled_from(["", "", "", "tenant"])
managers = st.builds(
    lambda blocks, order, caching, windows: BlockManager(
        BlockPool(blocks * len(windows), ORDERS[order]()),
        CacheLayout(BLOCK, windows),
        caching=caching,
    ),
    st.integers(2, 10),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([True, True, True, False]),
    st.sampled_from([(None,), (None,), (3,), (4,), (1, None), (None, 2), (5, None), (3, 6)]),
)


def audit(manager, holders):
    pool = manager.pool
    held = Counter(block for request in holders for table in request.tables for block in table)
    del held[NULL_BLOCK]
    assert held == {i: block.refs for i, block in enumerate(pool.blocks) if block.refs}
    assert pool.num_free == pool.size - len(held)
    assert sum(request.held_blocks for request in holders) == held.total()
    assert len(pool.blocks) <= pool.size
    assert pool.index == {block.key: i for i, block in enumerate(pool.blocks) if block.key}
    assert all(block.written for block in pool.blocks if block.key and not block.refs)
    for request in holders:
        assert request.computed <= min(request.scheduled, len(request.tokens))
        assert request.scheduled <= len(request.tokens) + request.in_flight * MOST_ADAPTIVE_DRAFTS
        for table, window in zip(request.tables, manager.layout.windows, strict=False):
            assert len(table) == -(-request.scheduled // BLOCK)
            needed = {
                slot // BLOCK
                for slot in range(oldest(window, request.computed), len(table) * BLOCK)
            }
            assert {depth for depth, block in enumerate(table) if block != NULL_BLOCK} == needed


class ManagerMachine(RuleBasedStateMachine):
    """Each slot remembers the salt, group and whole prefix that it was written for."""

    seen = Counter()

    @initialize(manager=managers)
    def start(self, manager):
        self.manager, self.live, self.memory = manager, [], {}

    def slots(self, request, start, end):
        for group, table in enumerate(request.tables):
            for i in range(
                max(start, oldest(self.manager.layout.windows[group], request.computed)), end
            ):
                content = request.cache_salt, group, request.tokens[: i + 1]
                yield (table[i // BLOCK], i % BLOCK), content

    def longest_possible_hit(self, request):
        """By brute force, from what the findable blocks really hold."""
        cached = [self.memory.get((block, BLOCK - 1)) for block in self.manager.pool.index.values()]
        lengths = range(0, len(request.tokens) if self.manager.caching else 1, BLOCK)
        return max(
            length // BLOCK
            for length in lengths
            if all(
                (request.cache_salt, group, request.tokens[: (slot // BLOCK + 1) * BLOCK]) in cached
                for group, window in enumerate(self.manager.layout.windows)
                for slot in range(oldest(window, length), length)
            )
        )

    @rule(prompt=prompts, salt=salts)
    def admit(self, prompt, salt):
        request = Request(
            id="", params=SamplingParams(), tokens=prompt, max_length=99, cache_salt=salt
        )
        hit = self.manager.find_prefix(request)
        assert len(hit[0]) * BLOCK < len(prompt)
        assert len(hit[0]) == self.longest_possible_hit(request)
        if self.manager.blocks_needed(request, hit) <= self.manager.pool.num_free:
            self.manager.admit(request, hit)
            assert self.manager.room(request) >= (
                1 if any(self.manager.layout.windows) else request.num_uncomputed_tokens
            )
            self.live.append(request)
            self.seen["hits"] += len(hit[0])
            self.seen["hits with holes"] += any(NULL_BLOCK in table for table in hit)
            self.advance(len(self.live) - 1, 99, fails=False)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 9), most=st.integers(1, 5), fails=st.booleans())
    def advance(self, which, most, fails):
        request = self.live[which % len(self.live)]
        request.tokens += [0, 1, 0, 1, 0][: most % 99]
        start, size = (
            request.scheduled,
            min(most, request.num_uncomputed_tokens, self.manager.room(request)),
        )
        self.seen["evictions"] += len(self.manager.extend(request, size))
        for slot, content in self.slots(request, start, start + size):
            self.memory[slot] = "half written" if fails else content
        if fails:
            self.release(which)
        else:
            self.manager.commit(request, start + size)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 9))
    def release(self, which):
        self.manager.release(self.live.pop(which % len(self.live)))

    @rule()
    def reset(self):
        self.manager.pool.forget_all()
        assert not self.manager.pool.index

    @invariant()
    def blocks_add_up_and_hold_the_right_content(self):
        audit(self.manager, self.live)
        for request in self.live:
            for slot, content in self.slots(request, 0, request.computed):
                assert self.memory[slot] == content

    def teardown(self):
        if hasattr(self, "manager"):
            while self.live:
                self.release(0)
            assert_all_blocks_can_be_taken(self.manager.pool)


class SchedulerMachine(SchedulerHistory):
    seen = Counter()

    @initialize(
        manager=managers,
        budget=st.sampled_from([1, 2, 3, 7, 99]),
        most=st.integers(1, 5),
        proposer=st.sampled_from([None, None, "ngram", "scripted", "model"]),
        drafts=st.sampled_from([None, 1, 4]),
        slots=st.sampled_from([None, None, 1, 2]),
    )
    def start(self, manager, budget, most, proposer, drafts, slots):
        self.slots = slots  # for adapters, if there are any
        seams = adapter_seams(slots, most) if slots else {}
        self.scheduler = Scheduler(manager, token_budget=budget, max_running=most, **seams)
        self.asked, self.draft_model = set(), None
        if proposer == "model":  # the target itself, in a pool of its own
            sizes = {"num_blocks": manager.pool.size, "max_model_len": 16, "token_budget": budget}
            limits = Limits(
                vocab_size=VOCABULARY,
                layout=manager.layout,
                block_bytes=0,
                overlap=False,
                **sizes,
            )
            self.draft_model = DraftModel(
                FakeModel(manager.layout).run,
                limits,
                caching=manager.caching,
                least_chance=0 if drafts else 0.3,
            )
        if proposer:
            proposers = {"ngram": NgramProposer(), "scripted": self, "model": self.draft_model}
            self.scheduler.drafter = SpeculativeDrafter(
                proposer=proposers[proposer],
                vocab_size=VOCABULARY,
                fixed_length=drafts,
                costs=Costs(free_rows=4, draft_step=0.1),
                room=manager.room,
            )
        self.model, self.ids = FakeModel(manager.layout), count()
        self.capacity = manager.layout.longest_request(manager.pool.size, 24)

    def propose(self, requests):
        """Right for a while, and then wrong, out of range and too long."""
        for request in requests:
            self.asked.add(request.request_id)
            tokens = list(request.token_ids)
            for _ in range(len(tokens) % 4):
                tokens.append(self.model.predict(tokens))
            yield [*tokens[len(request.token_ids) :], 0, 1, VOCABULARY, 0]

    def forget(self, request_id):
        self.asked.remove(request_id)

    @rule(
        prompt=prompts,
        copies=st.integers(1, 3),
        outputs=st.integers(0, 9),
        salt=salts,
        stops=st.sampled_from([frozenset(), frozenset(), frozenset({VOCABULARY - 1})]),
        scored=st.sampled_from([None, None, 0]),
        digests=st.permutations(["a", "a", "b", "c", None]),
    )
    def add(self, prompt, copies, outputs, salt, stops, scored, digests):
        prompt = prompt[: self.capacity - 1]
        for digest in digests[:copies]:
            request = Request(
                id=str(next(self.ids)),
                params=SamplingParams(prompt_logprobs=scored),
                tokens=list(prompt),
                max_length=min(len(prompt) + outputs, self.capacity),
                cache_salt=salt,
                stop_ids=stops,
                adapter=FakeAdapter(digest) if digest and self.slots else None,
            )
            self.submit(request)

    @precondition(lambda self: self.slots)
    @rule(prompt=prompts, outputs=st.integers(1, 9), overlap=st.booleans())
    def add_more_adapters_than_fit(self, prompt, outputs, overlap):
        digests = [*"abc"[: self.slots + 1], "a"]
        self.add(prompt[:2], len(digests), outputs, "", frozenset(), None, digests)
        self.step(1, overlap)

    def plan(self):
        scheduler, ahead = self.scheduler, bool(self.in_flight)
        decoding = [
            request.id
            for request in scheduler.running.values()
            if request.num_uncomputed_tokens == 1
        ]
        scheduler.take_events()
        plan = scheduler.schedule()
        events = scheduler.take_events()
        kinds = [event.kind for event in events]
        self.seen.update(kinds)
        self.seen["tokens in flight"] += any(len(c.token_ids) < c.size for c in plan.chunks)
        planned = [chunk.request_id for chunk in plan.chunks]
        assert ahead or bool(planned) == bool(self.unfinished)
        assert plan.num_tokens <= scheduler.token_budget
        assert all(chunk.size > 0 for chunk in plan.chunks)
        for chunk in plan.chunks if self.draft_model else ():
            tokens = list(scheduler.running[chunk.request_id].tokens)
            for draft in chunk.token_ids[1:] if len(chunk.samples) > 1 else ():
                assert draft == self.model.predict(tokens)  # so its cache is right
                tokens.append(draft)
                self.seen["drafts of a model"] += 1
        assert len(planned) == len(set(planned)) <= scheduler.max_running
        assert "preempted" not in kinds or not (ahead or "admitted" in kinds)
        preempted = {event.request_id for event in events if event.kind == "preempted"}
        assert set(decoding) - preempted <= set(planned)
        audit(scheduler.blocks, list(scheduler.running.values()))
        return plan

    @rule()
    def failed_step(self):
        if self.can_launch:
            self.model.crash(self.plan())
        self.in_flight.clear()
        self.scheduler.roll_back()

    @rule()
    def reset_cache(self):
        self.scheduler.blocks.pool.forget_all()

    @invariant()
    def queues_are_in_order_of_arrival_and_blocks_add_up(self):
        scheduler = self.scheduler
        queued = [*scheduler.running.values(), *scheduler.waiting.values()]
        if self.slots:  # a request may pass only those with other adapters
            for adapter in {request.adapter for request in self.unfinished}:
                arrived = [request for request in self.unfinished if request.adapter == adapter]
                assert [request for request in queued if request.adapter == adapter] == arrived
            assert len({r.adapter for r in scheduler.running.values()} - {None}) <= self.slots
            self.seen["passed"] += queued != self.unfinished
        else:
            assert queued == self.unfinished
        audit(scheduler.blocks, self.unfinished)

    def teardown(self):
        if not self.scheduler:
            return
        self.finish_within(2 + sum(request.max_length + 1 for request in self.requests))
        assert not self.asked
        if self.draft_model:
            assert_all_blocks_can_be_taken(self.draft_model.blocks.pool)
        for request in self.requests:
            self.check_output(request)

    def check_output(self, request):
        tokens, prompt_length = request.tokens, request.prompt_length
        output = tokens[prompt_length:]
        assert output == [self.model.predict(tokens[:i]) for i in range(prompt_length, len(tokens))]
        assert request.stop_ids.isdisjoint(output[:-1])
        if request.finish_reason == "abort":
            return
        stopped = not request.stop_ids.isdisjoint(output)
        assert request.finish_reason == ("stop" if stopped else "length")
        assert stopped or len(tokens) == request.max_length
        if request.params.prompt_logprobs is not None:
            scores = [token for row in request.prompt_logprobs for token in row]
            assert scores == [self.model.predict(tokens[:i]) for i in range(1, prompt_length)]


@pytest.mark.parametrize(
    ("machine", "situations"),
    [
        (ManagerMachine, ["hits", "hits with holes", "evictions"]),
        (
            SchedulerMachine,
            [
                "cache_hit",
                "chunked",
                "waiting",
                "preempted",
                "evicted",
                "released",
                "tokens in flight",
                "drafted",
                "drafts of a model",
                "passed",
            ],
        ),
    ],
)
def test_no_history_breaks_an_invariant(machine, situations):
    run_state_machine_as_test(machine, settings=settings(max_examples=400, stateful_step_count=30))
    assert all(machine.seen[situation] >= 20 for situation in situations), machine.seen
