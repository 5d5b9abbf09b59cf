"""One step of the engine, from token ids to token ids: schedule, launch, commit.

The scheduler decides what a step computes, and the worker computes it. `examples/one_step.py` puts
the two together by hand.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from nanoserve.scheduler import Scheduler
from nanoserve.step import Event, StepPlan

if TYPE_CHECKING:  # it imports torch, which nothing else here needs
    from nanoserve.runner.worker import Launched, Worker


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        worker: "Worker",
        *,
        overlap: bool = False,  # plan and launch the next step while a GPU is running this one
        interruptible: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`interruptible` gives a context in which Ctrl-C may stop the step."""
        self.scheduler = scheduler
        self.worker = worker
        self.overlap = overlap
        self._interruptible = interruptible
        # Steps that are launched and not yet committed, oldest first, with their planning's events.
        self.in_flight: deque[tuple[Launched, list[Event]]] = deque()

    def step(self) -> tuple[StepPlan, list[Event]]:
        """Schedule a plan, launch it, wait for it, and commit it. Returns it, and what happened.

        Without `overlap`, `in_flight` is empty between calls. If this raises, call `roll_back`.
        """
        events = self.scheduler.take_events()  # from between two steps, such as aborts
        # With overlap, all the requests of a step in flight may have ended. That step is dropped.
        while self.in_flight and not self.scheduler.running:
            _, planning_events = self.in_flight.pop()
            events += planning_events

        if not self.in_flight:
            self._schedule_and_launch(previous=None)
        if not self.in_flight:  # there was nothing to compute
            return StepPlan(()), events + self.scheduler.take_events()
        launched, planning_events = self.in_flight[0]
        if self.overlap and len(self.in_flight) == 1 and self.scheduler.can_plan_ahead():
            self._schedule_and_launch(previous=launched)

        self.in_flight.popleft()
        with self._interruptible():
            results = launched.wait()
        self.scheduler.commit(launched.plan, results)
        return launched.plan, events + planning_events + self.scheduler.take_events()

    def roll_back(self) -> None:
        """Forget the steps in flight. Their requests keep their tokens, and are computed again."""
        self.in_flight.clear()
        self.scheduler.roll_back()

    def _schedule_and_launch(self, previous: "Launched | None") -> None:
        plan = self.scheduler.schedule()
        if not plan.chunks:
            return
        with self._interruptible():
            launched = self.worker.launch(plan, previous)
        self.in_flight.append((launched, self.scheduler.take_events()))
