"""Grades who gives up their blocks when the pool runs dry, and what becomes of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from course.graders.workload import (
    Arrival,
    Workload,
    chunks_fact,
    field_fact,
    random_arrivals,
    tokens_fact,
)
from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve.hooks import Drafter, SchedulerHook
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import StepPlan


class _ReleaseWatcher(Drafter):
    def __init__(self) -> None:
        self.released: list[str] = []

    def on_release(self, request: Request) -> None:
        self.released.append(request.id)


class _SlowStart(SchedulerHook):
    """Gives C no chunk the first time, so that C runs and yet holds no block."""

    def __init__(self) -> None:
        self._has_delayed = False

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        if request.id != "C" or self._has_delayed:
            return size, cause
        self._has_delayed = True
        return 0, "a hook"


@dataclass(frozen=True, kw_only=True)
class Preempting(Workload):
    failing_step: int | None = shrinks_to(None)
    has_hook: bool = shrinks_to(False)
    has_drafter: bool = shrinks_to(False)  # which proposes nothing

    def setting(self) -> str:
        hook = " C gets no chunk in the step that admits it, so it runs without any block."
        return super().setting() + (hook if self.has_hook else "")

    def make_scheduler(self) -> Scheduler:
        scheduler = super().make_scheduler()
        if self.has_drafter:
            scheduler.drafters.append(_ReleaseWatcher())
        if self.has_hook:
            scheduler.hooks.append(_SlowStart())
        return scheduler

    def planned(self, scheduler: Scheduler, plan: StepPlan, requests: list[Request]) -> Play:
        yield from _queue_facts(scheduler, requests)
        yield chunks_fact(plan, "Preempt no more requests than it takes for one token to fit.")

    def finish_step(
        self, step: int, scheduler: Scheduler, plan: StepPlan, requests: list[Request]
    ) -> Play:
        if step == self.failing_step:
            yield Action("That step fails, so roll_back() calls _requeue for each running request")
            scheduler.roll_back()
            yield from _queue_facts(scheduler, requests)
        else:
            yield from super().finish_step(step, scheduler, plan, requests)


def _queue_facts(scheduler: Scheduler, requests: list[Request]) -> Play:
    hint = (
        "While not one more token fits, the newest running request is preempted, even if it is "
        "the one that needs room. Once that one has been preempted, nobody else is."
    )
    yield Fact("the running requests", list(scheduler.running), hint)
    hint = "A preempted request goes to the front of the queue, since it came before the others."
    yield Fact("the waiting requests, in order", list(scheduler.waiting), hint)
    hint = "Call self._release. It frees the blocks, and tells the drafters (exercise 8) too."
    yield field_fact(requests, "held_blocks", hint)
    yield Fact("the number of free blocks", scheduler.blocks.pool.num_free, hint)
    for drafter in scheduler.drafters:
        if isinstance(drafter, _ReleaseWatcher):
            yield Fact("the releases that drafters were told of", list(drafter.released), hint)
    yield tokens_fact(requests, "A preempted request keeps its tokens, and loses only their KV.")
    hint = "A request in the queue has no token in flight."
    yield field_fact(requests, "num_in_flight", hint)
    hint = "Count each victim in _make_room, and not in _requeue, which a failed step calls too."
    yield field_fact(requests, "preemptions", hint)
    yield Fact("stats.preemptions", scheduler.stats.preemptions, hint)


def cases() -> Iterator[Case]:
    yield Preempting(arrivals=(Arrival(0, 2, 2), Arrival(0, 2, 2)), num_blocks=2)
    yield Preempting(arrivals=(Arrival(0, 1, 3), Arrival(0, 2, 2), Arrival(0, 1, 1)), num_blocks=2)
    # A takes the last block. B needs one too, and preempting C frees none.
    yield Preempting(arrivals=(Arrival(0, 2, 2),) * 3, num_blocks=3, has_hook=True)
    random = Random(0)
    for _ in range(60):
        yield Preempting(
            arrivals=random_arrivals(random, longest_prompt=4),
            num_blocks=random.randint(5, 6),
            budget=random.choice((3, 16)),
            has_drafter=random.random() < 0.3,
            failing_step=random.choice((None, None, 1, 3)),
        )
