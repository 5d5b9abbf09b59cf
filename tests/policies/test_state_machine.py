"""Random histories of the real core under policies, on a model that hashes what it reads."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from nanoserve import SamplingParams
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool, LeastRecentlyUsed
from nanoserve.features.kv_policies.blocks import PolicyBlocks
from nanoserve.features.kv_policies.chunks import PolicyChunks
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet
from nanoserve.features.kv_policies.rules import check_prompt
from nanoserve.features.kv_policies.schedule import (
    NEVER,
    PackedLayout,
    PolicySchedule,
    PolicyStep,
    PolicyWork,
)
from nanoserve.features.speculative.drafter import SpeculativeDrafter
from nanoserve.features.speculative.lengths import Costs
from nanoserve.features.speculative.ngram import NgramProposer
from nanoserve.features.speculative.step_times import StepTimes
from nanoserve.scheduler import Scheduler
from nanoserve.step import NULL_BLOCK, ChunkResult
from nanoserve.support.host_budget import HostMemory
from tests.core.fake_model import VOCABULARY, input_tokens, oldest
from tests.core.history import BLOCK, CoreHistory, assert_all_blocks_can_be_taken, prompts
from tests.core.properties import checked, explore

PACKED = PackedLayout(group_size=2, residual=1, per_block=6)
SNAP, SPANS = "snapkv:budget=3,window=2,pool=1", "minference:span=4,tile=1"
PYRAMID = "pyramidkv:budget=3,window=1,pool=1,beta=9"
SETTINGS = [  # a policy, and the windows of the two layers
    (SNAP, (None, None)),
    (SNAP, (3, None)),
    (PYRAMID, (None, None)),
    ("kivi", (None, 2)),
    (f"{PYRAMID}+kivi", (None, None)),
    (f"{SPANS}+{SNAP}+kivi", (None, 3)),
    (SPANS, (None, None)),
    ("tri_shape:last=3", (None, None)),
    (f"blend+{SNAP}", (None, None)),
    ("blend:ratio=0.5", (None, None)),
    ("h2o:budget=5,interval=3,span=2", (None, None)),
    ("h2o:budget=3,interval=1,span=1", (3, None)),
    ("blend+kivi", (None, None)),
    ("streamingllm:sinks=2,window=3", (3, 3)),
]


def survivors(entries, dropped):
    return entries[:1] + entries[1 + dropped :]


def alone(entries):
    """The second layer's entry for the last token of a document, as dense prefill makes it."""
    return hash((tuple((False, entry) for entry in entries), 0, False))


def with_work(plan, layout):
    """Its chunks with their work, and with tables as attention reads them."""
    nothing = PolicySchedule(
        layout=layout, boundary=NEVER, tail=NEVER, shared=NEVER, dropped=(0, 0)
    )
    all_work = [PolicyWork(nothing, (), ())] * len(plan.chunks)
    if PolicyStep in plan.attachments:
        all_work = plan.attachments[PolicyStep].work
    return [
        SimpleNamespace(
            **chunk._replace(tables=work.schedule.by_slot(chunk.tables, chunk.start))._asdict(),
            work=work,
        )
        for chunk, work in zip(plan.chunks, all_work, strict=True)
    ]


class Model:
    """As in `tests/core/fake_model.py`, but a token reads what its request's schedule says."""

    def __init__(self, layout, dense_tail):
        self.layout = layout
        self.dense_tail = dense_tail
        self.memory = {}

    def seen(self, schedule, layer, position, read):
        """`read(slot, packed)` is what the cache holds."""
        group, window = layer, self.layout.windows[layer]
        slot, packed = position - schedule.dropped_at(position)[group], schedule.packed_at(position)
        sinks = self.layout.sinks[group] if self.layout.sinks else 0
        slots = {*range(oldest(window, slot), slot + 1), *range(sinks * BLOCK)}
        return tuple(
            (s < packed[group], read(s, s < packed[group])) for s in sorted(slots) if s <= slot
        )

    def second_layer(self, schedule, position, read):
        """Sparse prefill depends on a span's later tokens, and on how near the boundary is."""
        last = position
        if position < schedule.boundary:
            last = min(position - position % schedule.span + schedule.span, schedule.boundary) - 1
        shaped = self.dense_tail and position < schedule.boundary - self.dense_tail
        ahead = read(last, False) if last > position else None
        return hash((self.seen(schedule, 0, position, read), ahead or 0, shaped))

    def predict(self, schedule, tokens):
        """The token that follows, computed with no cache."""

        def reader(entries, layer, position):
            kept = survivors(entries, schedule.dropped_at(position)[layer])
            return lambda slot, _: kept[slot]

        first = list(enumerate(tokens))
        second = [self.second_layer(schedule, i, reader(first, 0, i)) for i in range(len(tokens))]
        for start, end in schedule.document_spans():
            for i in range(start, min(end, schedule.blended)):
                second[i] = alone(enumerate(tokens[start : i + 1]))
        last = len(tokens) - 1
        return hash(self.seen(schedule, 1, last, reader(second, 1, last))) % 1009 % VOCABULARY

    @staticmethod
    def address(table, slot, size=BLOCK):
        assert table[slot // size] != NULL_BLOCK
        return table[slot // size], slot % size

    def reader(self, chunk, layer):
        def read(slot, packed):
            if packed:
                return self.memory[self.address(chunk.work.packed[layer], slot, PACKED.per_block)]
            return self.memory[self.address(chunk.tables[layer], slot)]

        return read

    def store(self, chunk, layer, position, entry):
        is_document = not hasattr(chunk, "work")
        slot = position - (0 if is_document else chunk.work.schedule.dropped_at(position)[layer])
        self.memory[self.address(chunk.tables[layer], slot)] = entry

    def blend(self, chunk):
        """The last pass recomputes nothing here, but it must find every position filled."""
        stage, tokens, documents = chunk.work.blending
        own = slice(chunk.start, chunk.start + chunk.size)
        if stage == "documents":
            rows = [(d, i, t) for d in documents for i, t in enumerate(d.token_ids, d.start)]
            for document, i, token in rows[own]:
                read = self.reader(document, 0)
                self.store(document, 0, i, (i, token))
                self.store(document, 1, i, alone(read(s, False) for s in range(i + 1)))
            return
        entries = [self.reader(d, 1)(s, False) for d in documents for s in range(d.start + d.size)]
        if stage == "later layers":
            assert [self.reader(chunk, 1)(s, False) for s in range(len(tokens))] == entries
            return
        for i in range(own.start, own.stop):
            self.store(chunk, 0, i, (i, tokens[i]))
            self.store(chunk, 1, i, entries[i])

    def compress(self, chunk, layer):
        schedule, end, table = chunk.work.schedule, chunk.start + chunk.size, chunk.tables[layer]
        before, after = (schedule.dropped_at(at)[layer] for at in (chunk.start, end))
        if before < after:
            entries = [self.memory[self.address(table, slot)] for slot in range(end - before)]
            table = chunk.work.survivors[layer]
            for slot, entry in enumerate(survivors(entries, after - before)):
                self.memory[self.address(table, slot)] = entry
        for slot in range(schedule.packed_at(chunk.start)[layer], schedule.packed_at(end)[layer]):
            home = self.address(chunk.work.packed[layer], slot, PACKED.per_block)
            self.memory[home] = self.memory[self.address(table, slot)]

    def run(self, plan, in_flight):
        chunks = with_work(plan, self.layout)
        for source, target in (pair for chunk in chunks for pair in chunk.work.copies):
            for offset in range(max(BLOCK, PACKED.per_block)):
                self.memory[target, offset] = self.memory.get((source, offset))
        planned, chunks = chunks, [chunk for chunk in chunks if not chunk.work.blending]
        for chunk in planned:
            if chunk.work.blending:
                self.blend(chunk)
        for chunk in chunks:
            for i, token in enumerate(input_tokens(chunk, in_flight), chunk.start):
                self.store(chunk, 0, i, (i, token))
        for chunk in chunks:
            for i in range(chunk.start, chunk.start + chunk.size):
                entry = self.second_layer(chunk.work.schedule, i, self.reader(chunk, 0))
                self.store(chunk, 1, i, entry)
        results = []
        for chunk in chunks:
            end, read = chunk.start + chunk.size, self.reader(chunk, 1)
            seen = [
                self.seen(chunk.work.schedule, 1, i, read)
                for i in range(end - len(chunk.sample_specs), end)
            ]
            results.append(ChunkResult(tuple(hash(s) % 1009 % VOCABULARY for s in seen)))
            self.compress(chunk, 0)
            self.compress(chunk, 1)
        return tuple(ChunkResult() if c.work.blending else results.pop(0) for c in planned)

    def crash(self, plan, in_flight):
        """The machine spoils the blocks afterwards, since it knows which are still cached."""
        self.run(plan, in_flight)


class Machine(CoreHistory):
    moves = 20

    @initialize(
        setting=st.sampled_from(SETTINGS),
        blocks=st.sampled_from([16, 20, 24, 28, 48]),
        spare_budget=st.sampled_from([0, 1, 3, 99]),
        drafts=st.sampled_from([0, 0, 3]),
    )
    def start(self, setting, blocks, spare_budget, drafts):
        self.policies = PolicySet.of(setting[0])
        self.layout = CacheLayout(BLOCK, setting[1], ((0, 0), (1, 0)))
        if self.policies.rolling:  # it is a window with sinks, and needs no hooks
            self.layout = replace(self.layout, sinks=(1, 1))
        pool = BlockPool(blocks, LeastRecentlyUsed())
        budget = self.policies.least_budget + spare_budget
        manager = BlockManager(pool, self.layout)
        hooks = []
        events = []
        if not self.policies.rolling:
            manager = PolicyBlocks(manager, HostMemory(0), Memory(), events)
            pool.hooks.append(manager)
            hooks.append(PolicyChunks(manager, budget, events))
        scheduler = Scheduler(manager, budget, max_running=4, hooks=hooks, events=events)
        if drafts:
            drafter = SpeculativeDrafter(
                proposer=NgramProposer(),
                vocab_size=VOCABULARY,
                fixed_length=drafts,
                costs=Costs(times=StepTimes(4), draft_step=0),
                room=manager.room,
            )
            scheduler.drafters.append(drafter)
        self.start_core(scheduler, Model(self.layout, self.policies.dense_tail))

    @rule(
        parts=st.tuples(prompts, prompts | st.just([])),
        copies=st.integers(1, 3),
        outputs=st.sampled_from([1, 5, 12, 20]),
        question=st.sampled_from([0, 0, 1, 4]),
    )
    def add(self, parts, copies, outputs, question):
        prompt = [token for part in parts for token in part][:14]
        documents = [len(parts[0])] if len(parts[0]) < len(prompt) else []
        packing = PACKED if self.policies.packer else None
        schedule = self.policies.schedule(
            self.layout, packing, max(len(prompt) - question, 1), documents
        )
        if question and schedule.shared != NEVER:
            name = repr((prompt[: schedule.boundary], schedule.documents)).encode()
            schedule = replace(schedule, context=name)
        blocks = self.pool.size
        most = self.layout.longest_request(blocks, 24) if self.policies.rolling else 24
        limits = SimpleNamespace(max_model_len=most, num_blocks=blocks)
        try:
            longest = check_prompt(schedule, limits, len(prompt), SamplingParams())
        except ValueError:  # the pool is too small for it
            return
        for _ in range(copies):
            self.submit(
                params=SamplingParams(),
                tokens=list(prompt),
                max_length=min(len(prompt) + outputs, longest),
                attachments={PolicySchedule: schedule},
            )

    def roll_back(self):
        super().roll_back()
        for block, offset in self.model.memory:
            if not self.pool.blocks[block].key:
                self.model.memory[block, offset] = "half written"

    def is_decoding(self, request):
        return super().is_decoding(request) and request.output_length > 0

    def steps_to_finish(self):
        return 2 + sum(2 * request.max_length for request in self.requests)

    def count_situations(self, planning):
        super().count_situations(planning)
        chunks = with_work(planning.plan, self.layout)
        self.seen["packed reads"] += any(any(c.work.schedule.packed_at(c.start)) for c in chunks)
        self.seen["shared contexts"] += any(chunk.work.copies for chunk in chunks)

    @checked("after every move")
    def requests_are_served_in_order_of_arrival(self):
        assert [*self.running, *self.scheduler.waiting.values()] == self.unfinished

    @checked("on every plan")
    def a_plan_keeps_to_the_token_budget(self, planning):
        assert planning.plan.num_tokens <= self.scheduler.token_budget

    @checked("on every plan")
    def a_plan_that_is_made_ahead_preempts_nobody(self, planning):
        assert not (planning.is_ahead and planning.ids("preempted"))

    @checked("on every plan")
    def no_step_is_idle_and_no_decode_is_skipped(self, planning):
        planned = {chunk.request_id for chunk in planning.plan.chunks}
        assert planning.is_ahead or bool(planned) == bool(self.unfinished)
        assert planning.decoding - planning.ids("preempted") <= planned

    @checked("after every move")
    def blocks_add_up(self):
        refs = [block.refs for block in self.pool.blocks if block.refs]
        assert sum(refs) == sum(request.held_blocks for request in self.running)
        assert self.pool.num_free == self.pool.size - len(refs)

    @checked("at the end")
    def every_block_can_be_taken_again(self):
        assert_all_blocks_can_be_taken(self.pool)

    @checked("at the end")
    def every_request_reaches_its_length_in_bounded_time(self):
        assert not self.unfinished
        for request in self.requests:
            assert request.finish_reason == "abort" or len(request.tokens) == request.max_length

    @checked("at the end")
    def outputs_are_those_of_a_model_with_no_cache(self):
        for request in self.requests:
            schedule = request.attachments[PolicySchedule]
            tokens = request.tokens
            positions = range(request.prompt_length, len(tokens))
            expected = [self.model.predict(schedule, tokens[:i]) for i in positions]
            assert tokens[request.prompt_length :] == expected


SITUATIONS = [
    "compressed",
    "cache_hit",
    "preempted",
    "drafted",
    "blended",
    "packed reads",
    "shared contexts",
    "tokens in flight",
]


@pytest.fixture(scope="module")
def findings():
    return explore(Machine, histories=200)


@pytest.mark.parametrize("name", Machine.properties())
def test_property_under_compaction_packing_and_blending(findings, name):
    findings.assert_holds(name)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_histories_often_include(findings, situation):
    findings.assert_often(situation)
