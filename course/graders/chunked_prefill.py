"""Grades how a step's budget of tokens is divided into chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from course.graders.workload import (
    AMPLE,
    Arrival,
    Workload,
    chunk_facts,
    chunks_fact,
    field_fact,
    random_arrivals,
)
from course.history import Case, Fact, Play, shrinks_to
from nanoserve.hooks import SchedulerHook
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import Chunk, StepPlan


class _Shortener(SchedulerHook):
    """Allows chunks of two tokens, and of none in every third step."""

    def __init__(self) -> None:
        self._steps = 0

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        return min(size, 0 if self._steps % 3 == 2 else 2), "a hook"

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> None:
        self._steps += 1


@dataclass(frozen=True, kw_only=True)
class Chunking(Workload):
    has_hook: bool = shrinks_to(False)

    def setting(self) -> str:
        hook = " A hook shortens chunks to 2 tokens, and to none in every third step."
        return super().setting() + (hook if self.has_hook else "")

    def make_scheduler(self) -> Scheduler:
        scheduler = super().make_scheduler()
        if self.has_hook:
            scheduler.hooks.append(_Shortener())
        return scheduler

    def planned(self, scheduler: Scheduler, plan: StepPlan, requests: list[Request]) -> Play:
        hint = (
            "Running requests go first, in order, and then new ones. Each gets the least of its "
            "unscheduled tokens, the budget that is left and the room in its blocks, after any "
            "hook has shortened that. A size of 0 gives no chunk."
        )
        yield chunks_fact(plan, hint)
        hint = "Admit requests until self._admit gives None, unless this step has preempted one."
        yield Fact("the running requests", list(scheduler.running), hint)
        hint = "Only a chunk that reaches its request's last token samples."
        yield from chunk_facts(scheduler, plan, hint)
        yield field_fact(requests, "scheduled", "self._take_blocks moves it on by itself.")
        yield field_fact(requests, "num_in_flight", "Each token that a chunk samples adds one.")


def cases() -> Iterator[Case]:
    yield Chunking(arrivals=(Arrival(0, 2, 3), Arrival(1, 7, 1)), budget=4)
    random = Random(0)
    for has_hook in [False] * 60 + [True] * 15:
        yield Chunking(
            arrivals=random_arrivals(random, longest_prompt=10),
            num_blocks=random.choice((8, 8, 9, AMPLE)),
            budget=random.randint(1, 8),
            has_hook=has_hook,
        )
    # A's decodes take the blocks that were free when B was admitted, so B's chunk must shrink.
    yield Chunking(arrivals=(Arrival(0, 2, 6), Arrival(1, 12, 1)), num_blocks=8, budget=5)
