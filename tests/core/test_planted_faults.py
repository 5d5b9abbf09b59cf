"""The property tests can fail: each planted fault breaks the property that speaks of it."""

from copy import copy
from dataclasses import replace

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

from nanoserve.cache.manager import BlockManager, live_blocks
from nanoserve.cache.pool import BlockPool
from nanoserve.features.offload.tiers import LowerTiers
from nanoserve.features.shared_states.waiting import WaitForSnapshots
from nanoserve.scheduler import Scheduler
from tests.core.properties import NO_ERROR, BrokenPropertyError, History, checked, explore
from tests.core.test_block_manager_properties import CalledDirectly, UnderTheEngine
from tests.core.test_scheduler_properties import SchedulerProperties

ORDER = "requests_are_served_in_order_of_arrival"


def fault(owner, method):
    """Turns a function into one that plants it in place of the method, which it is given first."""

    def decorate(replacement):
        def plant(monkeypatch):
            real = getattr(owner, method)
            monkeypatch.setattr(owner, method, lambda *args: replacement(real, *args))

        plant.__name__ = replacement.__name__
        return plant

    return decorate


# ---- In the scheduler ----------------------------------------------------------------------------


@fault(Scheduler, "add")
def the_newest_is_admitted_first(add, scheduler, request):
    add(scheduler, request)
    scheduler.waiting.move_to_end(request.id, last=False)


@fault(Scheduler, "_make_room")
def an_older_request_is_preempted(make_room, scheduler, request):
    if request.id in scheduler.running and scheduler.blocks.room(request) == 0:
        scheduler.running.move_to_end(request.id)
    make_room(scheduler, request)


@fault(Scheduler, "_requeue")
def a_request_goes_back_to_the_end_of_the_queue(requeue, scheduler, request):
    requeue(scheduler, request)
    scheduler.waiting.move_to_end(request.id)


@fault(Scheduler, "schedule")
def a_chunk_exceeds_the_budget(schedule, scheduler):
    scheduler.token_budget += 1
    try:
        return schedule(scheduler)
    finally:
        scheduler.token_budget -= 1


@fault(Scheduler, "_reason_to_wait")
def max_running_is_ignored(reason_to_wait, scheduler, request, budget):
    reason = reason_to_wait(scheduler, request, budget)
    return None if reason == "max_num_seqs are running" else reason


@fault(Scheduler, "_reason_to_wait")
def a_preempted_request_never_returns(reason_to_wait, scheduler, request, budget):
    return "it was preempted" if request.preemptions else reason_to_wait(scheduler, request, budget)


@fault(Scheduler, "_commit_chunk")
def drafts_are_accepted_unchecked(commit_chunk, scheduler, request, chunk, result):
    if chunk.num_drafts:
        result = result._replace(token_ids=(*chunk.token_ids[1:], result.token_ids[-1]))
    commit_chunk(scheduler, request, chunk, result)


@fault(BlockManager, "room")
def max_drafts_is_ignored(room, manager, request):
    return room(BlockManager(manager.pool, replace(manager.layout, max_drafts=99)), request)


@fault(BlockManager, "extend")
def a_state_is_shared_before_it_is_written(extend, manager, request, count):
    layout = replace(manager.layout, shares_unwritten_blocks=True)
    return extend(BlockManager(manager.pool, layout, caching=manager.caching), request, count)


@fault(WaitForSnapshots, "reason_to_wait")
def nobody_waits_for_a_state(reason_to_wait, hook, request, running):
    return None


# ---- In the block manager ------------------------------------------------------------------------


@fault(BlockManager, "release")
def a_reference_leaks(release, manager, request):
    for block in live_blocks(request.tables)[:1]:
        manager.pool.blocks[block].refs += 1
    release(manager, request)


@fault(BlockManager, "release_ranges")
def blocks_behind_a_window_are_kept(release_ranges, manager, request, depths):
    return 0


@fault(BlockPool, "release")
def an_unwritten_block_stays_cached(release, pool, block_id):
    block = pool.blocks[block_id]
    was_written = block.written
    block.written = True
    release(pool, block_id)
    block.written = was_written


@fault(BlockManager, "prefix_hash")
def a_hit_ignores_the_salt(prefix_hash, manager, request, depth):
    unsalted = copy(request)
    unsalted.cache_salt = ""
    return prefix_hash(manager, unsalted, depth)


@fault(LowerTiers, "on_evict")
def evicted_kv_is_not_saved(on_evict, tiers, block_id):
    pass


@fault(LowerTiers, "_write")
def restored_blocks_get_the_wrong_kv(write, tiers, copies):
    return write(tiers, dict(zip(copies, reversed(copies.values()), strict=True)))


# ---- The tests -----------------------------------------------------------------------------------


class BothFiles(SchedulerProperties, UnderTheEngine):
    """All the properties that are checked under the engine."""


@pytest.mark.parametrize(
    "plant",
    [
        the_newest_is_admitted_first,
        an_older_request_is_preempted,
        a_request_goes_back_to_the_end_of_the_queue,
    ],
)
def test_a_fault_in_the_order_of_service_breaks_no_other_property(monkeypatch, plant):
    plant(monkeypatch)
    assert set(explore(BothFiles, histories=40).broken) == {ORDER}


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (a_chunk_exceeds_the_budget, "a_plan_keeps_to_the_token_budget"),
        (max_running_is_ignored, "a_plan_has_one_chunk_each_for_at_most_max_running_requests"),
        (a_preempted_request_never_returns, "every_request_finishes_in_bounded_time"),
        (drafts_are_accepted_unchecked, "outputs_are_those_of_a_model_with_no_cache"),
        (max_drafts_is_ignored, "drafts_stay_within_what_a_state_can_take_back"),
    ],
)
def test_a_fault_breaks_its_property_of_the_scheduler(monkeypatch, plant, name):
    plant(monkeypatch)
    assert_breaks(SchedulerProperties, name)


def test_a_state_that_is_shared_too_early_is_noticed(monkeypatch):
    """Two things prevent that, so it takes two faults."""
    a_state_is_shared_before_it_is_written(monkeypatch)
    nobody_waits_for_a_state(monkeypatch)
    assert_breaks(SchedulerProperties, "a_state_is_read_only_when_it_is_whole")


@pytest.mark.parametrize(
    ("plant", "machine", "name"),
    [
        (a_reference_leaks, UnderTheEngine, "reference_counts_match_the_tables"),
        (
            blocks_behind_a_window_are_kept,
            UnderTheEngine,
            "a_table_has_exactly_the_blocks_that_can_still_be_read",
        ),
        (
            an_unwritten_block_stays_cached,
            UnderTheEngine,
            "a_free_block_stays_cached_only_if_it_was_written",
        ),
        (evicted_kv_is_not_saved, UnderTheEngine, "no_cached_kv_is_lost_while_the_host_has_room"),
        (a_hit_ignores_the_salt, CalledDirectly, "a_hit_is_the_longest_that_the_pool_allows"),
        (
            restored_blocks_get_the_wrong_kv,
            CalledDirectly,
            "slots_hold_the_kv_of_their_own_salt_and_prefix",
        ),
    ],
)
def test_a_fault_breaks_its_property_of_the_block_manager(monkeypatch, plant, machine, name):
    plant(monkeypatch)
    assert_breaks(machine, name)


class Counting(History):
    total = 0

    @rule(amount=st.integers(1, 9))
    def add(self, amount):
        self.total += amount

    @checked("after every move")
    def the_total_is_never_negative(self):
        assert self.total >= 0

    @checked("after every move")
    def the_total_stays_below_five(self):
        assert self.total < 5


def test_only_the_test_of_a_broken_property_fails_and_it_shows_a_history():
    findings = explore(Counting, histories=10)
    findings.assert_holds("the_total_is_never_negative")
    with pytest.raises(BrokenPropertyError, match="the_total_stays_below_five") as failure:
        findings.assert_holds("the_total_stays_below_five")
    assert any("state.add(amount=" in note for note in failure.value.__notes__)


def test_an_error_in_a_step_breaks_a_property_too(monkeypatch):
    monkeypatch.delattr(Scheduler, "_commit_chunk")
    assert_breaks(SchedulerProperties, NO_ERROR)


def assert_breaks(machine, name):
    assert name in explore(machine, histories=400, stop_at=name).broken
