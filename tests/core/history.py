"""The moves that make a random history of the real `EngineCore`, which is given a fake worker."""

from itertools import permutations
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from nanoserve import SamplingParams
from nanoserve.cache.eviction import ORDERS
from nanoserve.cache.layout import CacheLayout, Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.core import EngineCore
from nanoserve.features.lora.scheduling import AdapterScheduling
from nanoserve.features.shared_states.waiting import WaitForSnapshots
from nanoserve.features.speculative.draft_model import DraftModel
from nanoserve.features.speculative.drafter import SpeculativeDrafter
from nanoserve.features.speculative.lengths import Costs
from nanoserve.features.speculative.ngram import NgramProposer
from nanoserve.features.speculative.step_times import StepTimes
from nanoserve.prompts import Adapter
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import StepPlan
from tests.core.fake_model import STATE_WINDOW, VOCABULARY, FakeModel, FakeWorker, StepError
from tests.core.fake_tiers import ROOMY, Tiers
from tests.core.properties import History

BLOCK = 2
WINDOWS = [(None,), (None,), (3,), (4,), (1, None), (None, 2), (5, None), (3, 6)]
RECURRENT_WINDOWS = [(STATE_WINDOW,), (STATE_WINDOW, None), (5, STATE_WINDOW)]
LAYOUTS = [CacheLayout(BLOCK, windows) for windows in WINDOWS] + [
    CacheLayout(BLOCK, windows, shares_unwritten_blocks=False, max_drafts=2)
    for windows in RECURRENT_WINDOWS
]

# Built from a few pieces, so that prompts share prefixes, and blocks recur under other parents.
prompts = st.lists(st.sampled_from([[0, 1], [1, 0], [0, 1], [2]]), min_size=1, max_size=6).map(
    lambda pieces: [token for piece in pieces for token in piece]
)
salts = st.sampled_from(["", "", "", "tenant"])
managers = st.builds(
    lambda blocks, order, caching, layout: BlockManager(
        BlockPool(blocks * len(layout.windows), ORDERS[order]()), layout, caching=caching
    ),
    st.integers(2, 10),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([True, True, True, False]),
    st.sampled_from(LAYOUTS),
)
tier_options = st.sampled_from(
    [
        None,
        {"host_blocks": ROOMY, "has_disk": False},
        None,
        {"host_blocks": 0, "has_disk": True},
        None,
        {"host_blocks": 3, "has_disk": False},
        {"host_blocks": 2, "has_disk": True},
    ]
)


def assert_all_blocks_can_be_taken(pool):
    assert pool.num_free == pool.size
    assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


class FakeAdapter(NamedTuple):
    digest: str


class Planning(NamedTuple):
    """One call of `Scheduler.schedule`."""

    plan: StepPlan
    events: list
    decoding: set  # the ids of the requests that had one token to compute before it
    is_ahead: bool  # whether a step was in flight

    def ids(self, kind):
        return {event.request_id for event in self.events if event.kind == kind}


class CoreHistory(History):
    """Steps, with overlap or without, failed steps, and aborts. A subclass adds requests."""

    def start_core(self, scheduler, model):
        self.scheduler = scheduler
        self.pool = scheduler.blocks.pool
        self.model = model
        self.core = EngineCore(scheduler, FakeWorker(model))
        self.requests = []
        self._schedule = scheduler.schedule
        scheduler.schedule = self._schedule_and_check
        self.has_started = True

    def submit(self, **fields):
        request = Request(id=str(len(self.requests)), **fields)
        self.requests.append(request)
        self.scheduler.add(request)

    @property
    def running(self):
        return list(self.scheduler.running.values())

    @property
    def unfinished(self):
        return [request for request in self.requests if request.finish_reason is None]

    @rule(times=st.integers(1, 6), overlap=st.booleans())
    def step(self, times, overlap):
        self.core.overlap = overlap
        for _ in range(times):
            _, events = self.core.step()
            self.seen.update(event.kind for event in events)

    @rule(fails_in=st.sampled_from(["launch", "wait"]), overlap=st.booleans())
    def failed_step(self, fails_in, overlap):
        had_step_in_flight = bool(self.core.in_flight)
        self.core.worker.fails_in = fails_in
        try:
            self.step(1, overlap)
        except StepError:
            self.seen[f"failures in {fails_in}"] += 1
            self.seen["failures with a step in flight"] += had_step_in_flight
        self.core.worker.fails_in = None
        self.roll_back()

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self.scheduler.finish(self.unfinished[which % len(self.unfinished)], "abort")

    def roll_back(self):
        self.core.roll_back()

    def is_decoding(self, request):
        return request.num_unscheduled_tokens == 1

    def count_situations(self, planning):
        chunks = planning.plan.chunks
        self.seen["tokens in flight"] += any(len(chunk.token_ids) < chunk.size for chunk in chunks)

    def steps_to_finish(self):
        """Enough steps for the requests to go one at a time, and one token at a time."""
        return 2 + sum(request.max_length + 1 for request in self.requests)

    def finish(self):
        for _ in range(self.steps_to_finish()):
            if self.unfinished:
                self.step(1, overlap=True)

    def _schedule_and_check(self):
        """The core calls this in place of `schedule`, so that each plan is seen as it is made."""
        decoding = {request.id for request in self.running if self.is_decoding(request)}
        earlier_events = len(self.scheduler.events)
        plan = self._schedule()
        events = self.scheduler.events[earlier_events:]
        planning = Planning(plan, events, decoding, bool(self.core.in_flight))
        self.count_situations(planning)
        self.check("on every plan", planning)
        return plan


class ScriptedProposer:
    """Right for a while, and then wrong, out of range and too long."""

    def __init__(self, model):
        self._model = model
        self.asked = set()  # the ids of the requests that it has not been told to forget

    def propose(self, requests):
        for request in requests:
            self.asked.add(request.request_id)
            tokens = list(request.token_ids)
            for _ in range(len(tokens) % 4):
                tokens.append(self._model.predict(tokens))
            yield [*tokens[len(request.token_ids) :], 0, 1, VOCABULARY, 0]

    def forget(self, request_id):
        self.asked.remove(request_id)


class EngineHistory(CoreHistory):
    """Any layout, with or without drafts, adapters and lower tiers."""

    @initialize(
        manager=managers,
        budget=st.sampled_from([1, 2, 3, 7, 99]),
        max_running=st.integers(1, 5),
        proposer=st.sampled_from([None, None, "ngram", "scripted", "model"]),
        drafts=st.sampled_from([None, 1, 4]),
        slots=st.sampled_from([None, None, 1, 2]),
        tiers=tier_options,
    )
    def start(self, manager, budget, max_running, proposer, drafts, slots, tiers):
        self.layout = manager.layout
        self.slots = slots  # for adapters, if there are any
        self.capacity = manager.layout.longest_request(manager.pool.size, 24)
        self.scripted = ScriptedProposer(FakeModel(manager.layout))
        self.draft_model = None
        self.tiers = None
        self.models = [FakeModel(manager.layout)]  # the target, and then any draft model

        scheduler = Scheduler(manager, token_budget=budget, max_running=max_running)
        if slots:
            scheduler.hooks.append(AdapterScheduling(slots, max_running, scheduler.stats))
        if manager.caching and not manager.layout.shares_unwritten_blocks:
            scheduler.hooks.append(WaitForSnapshots(manager))
        if manager.caching and tiers:
            memory = self.models[0].memory
            self.tiers = Tiers(manager.pool, memory, scheduler.stats, scheduler.events, **tiers)
            scheduler.hooks.append(self.tiers)
        if proposer == "model":
            self.draft_model = self._draft_model(manager, budget, 0 if drafts else 0.3)
        proposers = {"ngram": NgramProposer(), "scripted": self.scripted, "model": self.draft_model}
        if proposer:
            drafter = SpeculativeDrafter(
                proposer=proposers[proposer],
                vocab_size=VOCABULARY,
                fixed_length=drafts,
                costs=Costs(times=StepTimes(4), draft_step=0.1),
                room=manager.room,
            )
            scheduler.drafters.append(drafter)
        self.start_core(scheduler, self.models[0])

    def _draft_model(self, manager, budget, least_chance):
        """The target itself, in a pool of its own."""
        limits = Limits(
            vocab_size=VOCABULARY,
            layout=manager.layout,
            num_blocks=manager.pool.size,
            block_bytes=0,
            max_model_len=16,
            token_budget=budget,
        )
        model = FakeModel(manager.layout)
        self.models.append(model)
        return DraftModel(model.run, limits, caching=manager.caching, least_chance=least_chance)

    @rule(
        prompt=prompts,
        copies=st.integers(1, 3),
        outputs=st.integers(0, 9),
        salt=salts,
        stops=st.sampled_from([frozenset(), frozenset(), frozenset({VOCABULARY - 1})]),
        scored=st.sampled_from([None, None, 0]),
        digests=st.sampled_from(sorted(set(permutations(["a", "a", "b", "c", ""], 3)))),
    )
    def add(self, prompt, copies, outputs, salt, stops, scored, digests):
        prompt = prompt[: self.capacity - 1]
        for digest in digests[:copies]:
            self.submit(
                params=SamplingParams(prompt_logprobs=scored),
                tokens=list(prompt),
                max_length=min(len(prompt) + outputs, self.capacity),
                cache_salt=salt,
                stop_ids=stops,
                attachments={Adapter: FakeAdapter(digest)} if digest and self.slots else {},
            )

    @precondition(lambda self: self.slots)
    @rule(prompt=prompts, outputs=st.integers(1, 9), overlap=st.booleans())
    def add_more_adapters_than_fit(self, prompt, outputs, overlap):
        digests = [*"abc"[: self.slots + 1], "a"]
        self.add(prompt[:2], len(digests), outputs, "", frozenset(), None, digests)
        self.step(1, overlap)

    @precondition(lambda self: not self.layout.shares_unwritten_blocks)
    @rule(prompt=prompts, overlap=st.booleans())
    def add_two_that_can_share_a_state(self, prompt, overlap):
        self.add([0, 1, *prompt], 2, 5, "", frozenset(), None, ["", ""])
        self.step(1, overlap)

    @rule()
    def reset_cache(self):
        self.scheduler.forget_prefixes()

    @precondition(lambda self: self.tiers and self.tiers.disk)
    @rule()
    def damage_files(self):
        self.tiers.disk.damage_every_third_file()

    def count_situations(self, planning):
        super().count_situations(planning)
        if self.layout.shares_unwritten_blocks:
            return
        drafts = [chunk.num_drafts for chunk in planning.plan.chunks]
        self.seen["drafts at a state's limit"] += drafts.count(self.layout.max_drafts)
        self.seen["hits on a state"] += len(planning.ids("cache_hit"))
        for event in planning.events:
            self.seen["waits for a state"] += "is computing a prefix" in event.reason
