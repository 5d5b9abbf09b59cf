"""Random histories of the scheduler under policies, on a model that hashes what it reads."""

from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from nanoserve import SamplingParams
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool, LeastRecentlyUsed
from nanoserve.features.kv_policies.blocks import PolicyBlocks
from nanoserve.features.kv_policies.chunks import PolicyChunks
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet
from nanoserve.features.kv_policies.rules import check_prompt
from nanoserve.features.kv_policies.schedule import NEVER, PackedLayout, PolicySchedule, PolicyWork
from nanoserve.features.speculative.drafter import SpeculativeDrafter
from nanoserve.features.speculative.lengths import Costs
from nanoserve.features.speculative.ngram import NgramProposer
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import NULL_BLOCK, ChunkResult
from nanoserve.support.host_budget import HostMemory
from tests.core.fake_model import VOCABULARY, oldest
from tests.core.history import SchedulerHistory
from tests.core.test_state_machines import BLOCK, prompts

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
    all_work = (
        plan.attachment.work
        if plan.attachment
        else [PolicyWork(nothing, (), ())] * len(plan.chunks)
    )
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
        self.layout, self.dense_tail, self.memory, self.sampled = layout, dense_tail, {}, {}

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

    def run(self, plan):
        chunks = with_work(plan, self.layout)
        for source, target in (pair for chunk in chunks for pair in chunk.work.copies):
            for offset in range(max(BLOCK, PACKED.per_block)):
                self.memory[target, offset] = self.memory.get((source, offset))
        planned, chunks = chunks, [chunk for chunk in chunks if not chunk.work.blending]
        for chunk in planned:
            if chunk.work.blending:
                self.blend(chunk)
        for chunk in chunks:
            tokens = (*chunk.token_ids, self.sampled.get(chunk.request_id))[: chunk.size]
            for i, token in enumerate(tokens, chunk.start):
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
                for i in range(end - len(chunk.samples), end)
            ]
            results.append(ChunkResult(tuple(hash(s) % 1009 % VOCABULARY for s in seen)))
            self.compress(chunk, 0)
            self.compress(chunk, 1)
        pairs = zip(chunks, results, strict=True)
        self.sampled = {chunk.request_id: out.token_ids[0] for chunk, out in pairs if chunk.samples}
        return tuple(ChunkResult() if c.work.blending else results.pop(0) for c in planned)


class Machine(SchedulerHistory):
    seen = Counter()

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
        pool, budget = BlockPool(blocks, LeastRecentlyUsed()), self.policies.least_budget
        manager, limits, events = BlockManager(pool, self.layout, caching=True), None, []
        self.hooks = PolicyBlocks(manager, HostMemory(0), Memory(), events)
        if not self.policies.rolling:
            limits = PolicyChunks(self.hooks, manager, budget + spare_budget, events)
            manager = BlockManager(pool, self.layout, caching=True, hooks=self.hooks)
        self.scheduler = Scheduler(
            manager, token_budget=budget + spare_budget, max_running=4, hooks=limits, events=events
        )
        if drafts:
            self.scheduler.drafter = SpeculativeDrafter(
                proposer=NgramProposer(),
                vocab_size=VOCABULARY,
                fixed_length=drafts,
                costs=Costs(free_rows=4, draft_step=0),
                room=manager.room,
            )
        self.model = Model(self.layout, self.policies.dense_tail)
        self.ids = count()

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
        blocks = self.scheduler.blocks.pool.size
        most = self.layout.longest_request(blocks, 24) if self.policies.rolling else 24
        limits = SimpleNamespace(max_model_len=most, num_blocks=blocks)
        try:
            longest = check_prompt(schedule, limits, len(prompt), SamplingParams())
        except ValueError:  # the pool is too small for it
            return
        for _ in range(copies):
            request = Request(
                id=str(next(self.ids)),
                params=SamplingParams(),
                tokens=list(prompt),
                max_length=min(len(prompt) + outputs, longest),
            )
            self.hooks.schedules[request] = schedule
            self.submit(request)

    def plan(self):
        scheduler = self.scheduler
        decoding = {
            r.id
            for r in scheduler.running.values()
            if r.num_uncomputed_tokens == 1 and r.output_length
        }
        plan, events = scheduler.schedule(), scheduler.take_events()
        self.seen.update(event.kind for event in events)
        self.seen["packed reads"] += any(
            any(c.work.schedule.packed_at(c.start)) for c in with_work(plan, self.layout)
        )
        self.seen["shared contexts"] += any(c.work.copies for c in with_work(plan, self.layout))
        self.seen["tokens in flight"] += any(len(c.token_ids) < c.size for c in plan.chunks)
        preempted = {event.request_id for event in events if event.kind == "preempted"}
        assert plan.num_tokens <= scheduler.token_budget
        assert not (preempted and self.in_flight)
        assert self.in_flight or bool(plan.chunks) == bool(self.unfinished)
        assert decoding - preempted <= {chunk.request_id for chunk in plan.chunks}
        return plan

    @rule()
    def failed_step(self):
        if not self.in_flight:
            self.launch()
        self.in_flight.clear()
        self.scheduler.roll_back()
        for block, offset in self.model.memory:
            if not self.scheduler.blocks.pool.blocks[block].key:
                self.model.memory[block, offset] = "half written"

    @invariant()
    def blocks_add_up(self):
        pool, running = self.scheduler.blocks.pool, self.scheduler.running.values()
        assert [*running, *self.scheduler.waiting.values()] == self.unfinished
        assert sum(block.refs for block in pool.blocks) == sum(r.held_blocks for r in running)
        assert pool.num_free == pool.size - sum(block.refs > 0 for block in pool.blocks)

    def teardown(self):
        if not self.scheduler:
            return
        self.finish_within(2 + sum(2 * request.max_length for request in self.requests))
        for request in self.requests:
            tokens, length = request.tokens, request.prompt_length
            predicted = [
                self.model.predict(self.hooks.schedules[request], tokens[:i])
                for i in range(length, len(tokens))
            ]
            assert tokens[length:] == predicted
            assert request.finish_reason == "abort" or len(tokens) == request.max_length


def test_no_history_of_compaction_packing_or_blending_breaks_an_invariant():
    run_state_machine_as_test(Machine, settings=settings(max_examples=200, stateful_step_count=20))
    situations = [
        "compressed",
        "cache_hit",
        "preempted",
        "drafted",
        "blended",
        "packed reads",
        "shared contexts",
        "tokens in flight",
    ]
    assert all(Machine.seen[situation] >= 20 for situation in situations), Machine.seen
