"""With more adapters than slots, steps stay full and no request starves."""

from itertools import count

import pytest

from nanoserve import SamplingParams
from nanoserve.cache.eviction import ORDERS
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.features.lora.scheduling import BATCHES_AHEAD, AdapterScheduling
from nanoserve.prompts import Adapter
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import ChunkResult
from tests.core.history import FakeAdapter

PARAMS = SamplingParams()


class Queue:
    def __init__(self, slots, max_running, blocks=4096):
        pool = BlockPool(blocks, ORDERS["lru"]())
        self.scheduler = Scheduler(
            BlockManager(pool, CacheLayout(4, (None,)), caching=False),
            token_budget=2048,
            max_running=max_running,
        )
        self.scheduler.hooks.append(AdapterScheduling(slots, max_running, self.scheduler.stats))
        self.ids = count()

    def add(self, adapter, outputs=16):
        request = Request(
            id=str(next(self.ids)),
            params=PARAMS,
            tokens=[1, 2],
            max_length=2 + outputs,
            attachments={Adapter: adapter},
        )
        self.scheduler.add(request)
        return request

    def step(self):
        plan = self.scheduler.schedule()
        results = [ChunkResult(token_ids=(0,) * len(chunk.sample_specs)) for chunk in plan.chunks]
        self.scheduler.commit(plan, results)


def steps_for(adapters, requests, max_running):
    queue = Queue(slots=4, max_running=max_running)
    for i in range(requests):
        queue.add(FakeAdapter(str(i % adapters)))
    while queue.scheduler.waiting or queue.scheduler.running:
        queue.step()
    return queue.scheduler.stats.steps


@pytest.mark.parametrize(
    ("adapters", "requests", "max_running"), [(5, 200, 256), (5, 600, 16), (12, 600, 32)]
)
def test_adapters_in_turn_take_few_more_steps_than_those_that_fit(adapters, requests, max_running):
    assert steps_for(adapters, requests, max_running) <= 2 * steps_for(4, requests, max_running)


@pytest.mark.parametrize("blocks", [4096, 5], ids=["roomy", "with preemptions"])
@pytest.mark.parametrize("slots", [1, 2])
def test_a_stream_for_the_resident_adapters_cannot_keep_another_out(slots, blocks):
    queue = Queue(slots, max_running=4, blocks=blocks)
    residents = [FakeAdapter(str(i)) for i in range(slots)]
    for adapter in residents:
        queue.add(adapter)
    outsider = queue.add(FakeAdapter("other"))
    later = []
    for step in range(400):
        later += [queue.add(adapter, outputs=5 + step % 7) for adapter in residents * 4]
        queue.step()
        if outsider.output_length:
            break
    passed = [request for request in later if request.finish_reason]
    assert outsider.output_length and 0 < len(passed) <= BATCHES_AHEAD * 4
    assert (queue.scheduler.stats.preemptions > 0) == (blocks == 5)


def test_planning_does_not_look_through_a_long_queue():
    def looks(requests):
        seen = []

        class Watched:
            def __init__(self, number):
                self.number = number

            @property
            def digest(self):
                seen.append(self.number)
                return str(self.number % 5)

        queue = Queue(slots=4, max_running=8)
        for i in range(requests):
            queue.add(Watched(i))
        for _ in range(100):
            queue.step()
        return seen

    assert looks(20_000) == looks(500) != []
