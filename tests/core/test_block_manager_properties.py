"""Property tests of the block manager: under the real `EngineCore.step`, and called directly.

Accounting  reference counts match the tables, and in the end every block can be taken again
Tables      a table has exactly the blocks that its request can still read
Index       it lists exactly the blocks with keys, and a free block in it has been written
Hits        a hit is the longest that the cache allows, and leaves room to go on
Contents    a request's slots hold the KV of its own salt and prefix, from whichever tier
Tiers       while the host has room, no KV that was cached is lost

`history.py` has the engine's moves, and `test_planted_faults.py` shows that these tests can fail.
"""

from collections import Counter, defaultdict

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from nanoserve import SamplingParams
from nanoserve.features.offload.host import Content
from nanoserve.features.speculative.lengths import MOST_ADAPTIVE_DRAFTS
from nanoserve.outputs import Stats
from nanoserve.request import Request
from nanoserve.step import NULL_BLOCK
from tests.core.fake_model import HALF_WRITTEN, oldest
from tests.core.fake_tiers import Tiers
from tests.core.history import (
    BLOCK,
    EngineHistory,
    assert_all_blocks_can_be_taken,
    managers,
    prompts,
    salts,
    tier_options,
)
from tests.core.properties import History, checked, explore


class BlockProperties(History):
    """A subclass has a `pool`, a `layout`, `tiers` or None, and its `unfinished` requests."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ever_cached = set()  # since the cache was last reset

    @checked("after every move")
    def reference_counts_match_the_tables(self):
        pool = self.pool
        requests = self.unfinished
        held = Counter(block for request in requests for table in request.tables for block in table)
        del held[NULL_BLOCK]
        assert held == {i: block.refs for i, block in enumerate(pool.blocks) if block.refs}
        assert pool.num_free == pool.size - len(held)
        assert sum(request.held_blocks for request in requests) == held.total()
        assert len(pool.blocks) <= pool.size

    @checked("at the end")
    def every_block_can_be_taken_again(self):
        assert_all_blocks_can_be_taken(self.pool)

    @checked("after every move")
    def a_table_has_exactly_the_blocks_that_can_still_be_read(self):
        for request in self.unfinished:
            most_scheduled = len(request.tokens) + request.num_in_flight * MOST_ADAPTIVE_DRAFTS
            assert request.computed <= request.scheduled <= most_scheduled
            assert request.computed <= len(request.tokens)
            for table, window in zip(request.tables, self.layout.windows, strict=False):
                assert len(table) == -(-request.scheduled // BLOCK)
                slots = range(oldest(window, request.computed), len(table) * BLOCK)
                held = {depth for depth, block in enumerate(table) if block != NULL_BLOCK}
                assert held == {slot // BLOCK for slot in slots}

    @checked("after every move")
    def the_index_lists_exactly_the_blocks_with_keys(self):
        blocks = enumerate(self.pool.blocks)
        assert self.pool.index == {block.key: i for i, block in blocks if block.key}

    @checked("after every move")
    def a_free_block_stays_cached_only_if_it_was_written(self):
        assert all(block.written for block in self.pool.blocks if block.key and not block.refs)

    @checked("after every move")
    def no_cached_kv_is_lost_while_the_host_has_room(self):
        if not (self.tiers and self.tiers.keeps_everything):
            return
        blocks = self.pool.blocks
        in_pool = {Content(b.key, b.tokens) for b in blocks if b.key and b.written}
        self.ever_cached |= in_pool
        for content in self.ever_cached - in_pool:
            assert content in self.tiers.host
            self.seen["blocks found on the host"] += 1


class UnderTheEngine(BlockProperties, EngineHistory):
    @rule()
    def reset_cache(self):
        super().reset_cache()
        self.ever_cached.clear()

    def check(self, moment, *arguments):
        """What holds between moves must also hold in the middle of a step, once it is planned."""
        super().check(moment, *arguments)
        if moment == "on every plan":
            super().check("after every move")

    @checked("at the end")
    def every_block_of_a_draft_model_can_be_taken_again(self):
        if self.draft_model:
            assert_all_blocks_can_be_taken(self.draft_model.blocks.pool)


class CalledDirectly(BlockProperties):
    """Each slot remembers the salt, layer group and whole prefix that it was written for."""

    @initialize(manager=managers, tiers=tier_options)
    def start(self, manager, tiers):
        self.manager = manager
        self.pool = manager.pool
        self.layout = manager.layout
        self.unfinished = []
        self.admitted = []
        self.memory = defaultdict(dict)  # by block, and then by offset
        self.tiers = None
        if tiers and manager.caching:
            self.tiers = Tiers(self.pool, self.memory, Stats(), [], **tiers)
        self.has_started = True

    @rule(prompt=prompts, salt=salts)
    def admit(self, prompt, salt):
        request = Request(
            id="", params=SamplingParams(), tokens=prompt, max_length=99, cache_salt=salt
        )
        hit = self.manager.find_prefix(request)
        self.check("on every search", request, len(hit[0]) * BLOCK)
        if self.manager.blocks_needed(request, hit) > self.pool.num_free:
            return
        cached = self.manager.admit(request, hit)
        self.check("on every admission", request)
        self.unfinished.append(request)
        self.admitted.append(request)
        self.seen["hits"] += len(hit[0])
        self.seen["hits with holes"] += any(NULL_BLOCK in table for table in hit)
        self.seen["hits on a state"] += cached > 0 and not self.layout.shares_unwritten_blocks
        self.seen["hits from a lower tier"] += cached > len(hit[0]) * BLOCK
        self.compute(request, len(prompt), fails=False)

    @precondition(lambda self: self.admitted)
    @rule(which=st.integers(0, 9), salt=salts, alone=st.booleans())
    def admit_an_earlier_request_again(self, which, salt, alone):
        if alone:  # so that it finds room
            self.finish()
        earlier = self.admitted[which % len(self.admitted)]
        self.admit([*earlier.tokens[: 2 + which], 2], salt)

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9), most=st.integers(1, 5), fails=st.booleans())
    def advance(self, which, most, fails):
        request = self.unfinished[which % len(self.unfinished)]
        request.tokens += [0, 1, 0, 1, 0][:most]
        self.compute(request, most, fails)
        if fails:
            self.release(which)

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9))
    def release(self, which):
        self.manager.release(self.unfinished.pop(which % len(self.unfinished)))

    @rule()
    def reset_cache(self):
        self.pool.forget_all()
        self.ever_cached.clear()
        self.check("on every reset")

    def finish(self):
        while self.unfinished:
            self.release(0)

    def compute(self, request, most, fails):
        start = request.scheduled
        size = min(most, request.num_unscheduled_tokens, self.manager.room(request))
        self.seen["evictions"] += len(self.manager.extend(request, size))
        if self.tiers:
            self.tiers.lower.copy_evicted()
        for block, offset, content in self.slots(request, start, start + size):
            self.memory[block][offset] = HALF_WRITTEN if fails else content
        if not fails:
            self.manager.commit(request, start + size)

    def slots(self, request, start, end):
        """Where each of these positions is stored, if it can still be read, and what it holds."""
        for group, table in enumerate(request.tables):
            first = max(start, oldest(self.layout.windows[group], request.computed))
            for i in range(first, end):
                content = request.cache_salt, group, request.tokens[: i + 1]
                yield table[i // BLOCK], i % BLOCK, content

    @checked("on every search")
    def a_hit_is_the_longest_that_the_pool_allows(self, request, hit_length):
        """By brute force, from what the findable blocks really hold. One token must be left."""
        cached = [self.memory[block].get(BLOCK - 1) for block in self.pool.index.values()]

        def can_resume_at(length):
            return all(
                (request.cache_salt, group, request.tokens[: (slot // BLOCK + 1) * BLOCK]) in cached
                for group, window in enumerate(self.layout.windows)
                for slot in range(oldest(window, length), length)
            )

        lengths = range(0, len(request.tokens) if self.manager.caching else 1, BLOCK)
        assert hit_length == max(filter(can_resume_at, lengths))

    @checked("on every admission")
    def an_admitted_request_has_room_to_go_on(self, request):
        least = 1 if any(self.layout.windows) else request.num_unscheduled_tokens
        assert self.manager.room(request) >= least

    @checked("after every move")
    def slots_hold_the_kv_of_their_own_salt_and_prefix(self):
        for request in self.unfinished:
            for block, offset, content in self.slots(request, 0, request.computed):
                assert self.memory[block].get(offset) == content

    @checked("on every reset")
    def a_reset_empties_the_index(self):
        assert not self.pool.index


@pytest.fixture(scope="module")
def under_the_engine():
    return explore(UnderTheEngine, histories=200)


@pytest.fixture(scope="module")
def called_directly():
    return explore(CalledDirectly, histories=200)


@pytest.mark.parametrize("name", UnderTheEngine.properties())
def test_property_under_the_engine(under_the_engine, name):
    under_the_engine.assert_holds(name)


@pytest.mark.parametrize("name", CalledDirectly.properties())
def test_property_when_called_directly(called_directly, name):
    called_directly.assert_holds(name)


@pytest.mark.parametrize(
    "situation",
    [
        "cache_hit",
        "preempted",
        "evicted",
        "released",
        "drafted",
        "tokens in flight",
        "failures with a step in flight",
        "hits on a state",
        "host_hit",
        "disk_hit",
        "blocks found on the host",
    ],
)
def test_the_histories_of_the_engine_often_include(under_the_engine, situation):
    under_the_engine.assert_often(situation)


@pytest.mark.parametrize(
    "situation",
    [
        "hits",
        "hits with holes",
        "evictions",
        "hits on a state",
        "hits from a lower tier",
        "blocks found on the host",
    ],
)
def test_the_direct_histories_often_include(called_directly, situation):
    called_directly.assert_often(situation)
