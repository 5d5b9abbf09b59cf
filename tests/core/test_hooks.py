"""A second user of a seam is called as well as the first."""

from collections import defaultdict

import pytest

from nanoserve import SamplingParams
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.core import EngineCore
from nanoserve.hooks import CacheHook, Drafter, SchedulerHook
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from tests.core.fake_model import FakeModel, FakeWorker


def make_core(hooks=(), drafters=(), cache_hooks=()):
    layout = CacheLayout(2)
    pool = BlockPool(12)
    pool.hooks += cache_hooks
    scheduler = Scheduler(BlockManager(pool, layout), 8, 4, list(hooks), list(drafters))
    return EngineCore(scheduler, FakeWorker(FakeModel(layout)), overlap=True)


def add(core, name, prompt):
    request = Request(id=name, params=SamplingParams(), tokens=prompt, max_length=len(prompt) + 6)
    core.scheduler.add(request)


def run(core):
    while core.scheduler.running or core.scheduler.waiting:
        core.step()


def methods(seam):
    return {name for name, value in vars(seam).items() if callable(value)}


class Recorder:
    """Does what the seam does by default, and notes the names of the methods that are used."""

    def __init__(self, seam):
        self._default = seam()
        self.used = set()

    def __getattr__(self, name):
        value = getattr(self._default, name)
        if callable(value):
            self.used.add(name)
        return value


def test_every_method_of_every_hook_is_called():
    hooks = [Recorder(SchedulerHook), Recorder(SchedulerHook)]
    drafters = [Recorder(Drafter), Recorder(Drafter)]
    cache_hooks = [Recorder(CacheHook), Recorder(CacheHook)]
    core = make_core(hooks, drafters, cache_hooks)
    for name, token in zip("abcd", [0, 0, 1, 2], strict=True):  # a hit, and then evictions
        add(core, name, [token] * 5)
        run(core)
    core.roll_back()
    core.scheduler.forget_prefixes()

    for hook in hooks:
        assert hook.used == methods(SchedulerHook)
    for drafter in drafters:  # neither has made a draft
        assert drafter.used == methods(Drafter) - {"on_verified"}
    for hook in cache_hooks:  # only a snapshot asks for descriptions
        assert hook.used == methods(CacheHook) - {"describe"}


class Limit(SchedulerHook):
    def __init__(self, request_id, size, attachment):
        self._request_id = request_id
        self._size = size
        self._attachment = attachment

    def shorten(self, request, size, cause):
        if request.id == self._request_id and size > self._size:
            return self._size, "the limit"
        return size, cause

    def before_launch(self, chunks, running):
        return self._attachment


def test_a_plan_has_the_limits_and_attachments_of_both_scheduler_hooks():
    core = make_core(hooks=[Limit("a", 2, "text"), Limit("b", 3, 7)])
    add(core, "a", [0] * 5)
    add(core, "b", [1] * 5)
    plan, _ = core.step()
    assert [chunk.size for chunk in plan.chunks] == [2, 3]
    assert plan.attachments == {str: "text", int: 7}


class Guesser(Drafter):
    def __init__(self, request_ids, length):
        self._request_ids = request_ids
        self._length = length
        self.verified = defaultdict(set)  # the numbers of drafts, by request id

    def propose(self, decodes, num_tokens, budget):
        return {r.id: [0] * self._length for r in decodes if r.id in self._request_ids}

    def can_plan_ahead(self, running):
        return False

    def on_verified(self, request, accepted, drafts):
        self.verified[request.id].add(drafts)


def test_a_drafter_hears_only_of_its_own_drafts():
    first = Guesser({"a"}, length=1)
    second = Guesser({"a", "b"}, length=2)  # it is offered only what the first leaves
    core = make_core(drafters=[first, second])
    add(core, "a", [0, 1])
    add(core, "b", [1, 0])
    run(core)
    assert first.verified == {"a": {1}}
    assert second.verified == {"b": {2}}


@pytest.mark.parametrize("overlap", [False, True])
def test_the_short_cut_for_steady_decodes_plans_what_the_full_path_plans(make_engine, overlap):
    """Any hook turns it off."""

    def steps(hooks):
        engine = make_engine(num_blocks=9, max_num_batched_tokens=6, async_scheduling=overlap)
        engine.session.scheduler.hooks += hooks
        for length in (1, 4, 7, 10):
            params = SamplingParams(max_tokens=14, ignore_eos=True, min_tokens=length, seed=1)
            engine.add_request(list(range(length)), params)
        reports = []
        while engine.has_unfinished_requests():
            reports.append(engine.step())
        assert engine.stats.preemptions
        return [(report.plan, report.events) for report in reports]

    assert steps([]) == steps([SchedulerHook()])
