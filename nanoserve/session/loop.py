"""Steps an engine's core for callers who may share it between threads, or press Ctrl-C."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from nanoserve.cache.layout import Limits
from nanoserve.outputs import RequestOutput
from nanoserve.scheduler import Scheduler
from nanoserve.session.outputs import OutputProcessor, fail_together
from nanoserve.session.progress import progress
from nanoserve.session.request_group import RequestGroup
from nanoserve.session.snapshot import Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import Event, StepPlan, counted
from nanoserve.support.guard import Guard

if TYPE_CHECKING:  # it imports torch, which front ends may not need yet
    from nanoserve.loading.models import Models

ASLEEP = "this engine is asleep; call wake_up() first"


class Core(Protocol):
    """`EngineCore`"""

    scheduler: Scheduler
    in_flight: deque[tuple[Any, list[Event]]]

    def step(self) -> tuple[StepPlan, list[Event]]: ...


class StepLoop:
    def __init__(self, core: Core, models: "Models", limits: Limits, guard: Guard) -> None:
        self.core: Core | None = core
        self._models: Models | None = models
        self._scheduler = core.scheduler
        self._limits = limits
        self._guard = guard
        self.outputs = OutputProcessor()
        self.watchers: list[Callable[[StepReport, Snapshot], None]] = []  # told of every step
        self._interrupted: deque[StepReport] = deque()  # reports that a Ctrl-C held back

    def add(self, groups: Sequence[RequestGroup], *, via_step: bool) -> None:
        with self._guard.held():
            if self.open_models().asleep:
                raise RuntimeError(ASLEEP)
            self.outputs.add(groups, via_step=via_step)
            for request in RequestGroup.all_requests(groups):
                self._scheduler.add(request)

    def abort(self, group_id: str) -> None:
        if group := self.outputs.unfinished.get(group_id):
            self._guard.run(lambda: self._abort([group]))

    def step(self) -> StepReport:
        report = None
        unreturned = self._interrupted
        try:
            with self._guard.held():
                report = self.outputs.attach_outputs(
                    unreturned.popleft() if unreturned else self._report(*self._advance())
                )
            return report
        except BaseException:  # a Ctrl-C during the bookkeeping is raised after it
            if report:
                unreturned.appendleft(report)
            raise

    def has_work(self) -> bool:
        with self._guard.held():
            outputs = self.outputs
            return bool(outputs.unfinished or self._interrupted) or outputs.has_unreported()

    def complete(self, groups: Sequence[RequestGroup], use_tqdm: bool) -> list[RequestOutput]:
        with self._queued(groups), progress(groups, self._scheduler.stats, use_tqdm) as update:
            for group in groups:
                while not group.finished:
                    with self._guard.held():
                        _, _, ran = self._advance()
                    update(ran)
        if groups and all(group.error for group in groups):  # otherwise, the others' work is kept
            raise RuntimeError(groups[0].error)
        return [group.output() for group in groups]

    def stream(self, group: RequestGroup) -> Generator[str, None, None]:
        with self._queued([group]):
            finished = False
            while not finished:
                with self._guard.held():
                    if not group.finished:
                        self._advance()
                    deltas = group.take_deltas()
                    finished = group.finished
                yield from (delta.text for delta in deltas if delta.text)
        group.end_stream()

    @contextmanager
    def idle(self, action: str) -> Iterator["Models"]:
        """No thread can add a request meanwhile."""
        with self._guard.held():
            if count := len(self.outputs.unfinished):
                raise RuntimeError(
                    f"{action}() needs an idle engine, and it has {counted(count, 'request')} in "
                    "flight; wait for the end of each, or abort it"
                )
            yield self.open_models()

    def open_models(self) -> "Models":
        self._open_core()
        assert self._models
        return self._models

    def _open_core(self) -> Core:
        if self.core is None:
            raise RuntimeError("this engine is closed")
        return self.core

    def close(self) -> None:
        self._abort(list(self.outputs.unfinished.values()))
        self.outputs = OutputProcessor()
        self.core = None
        self._models = None
        self._interrupted.clear()
        self._scheduler.close()

    def _advance(self) -> tuple[StepPlan, list[Event], list[RequestGroup]]:
        """Step the core, or roll it back if that fails. Also returns the groups that ran."""
        core, earlier = self._open_core(), self._scheduler.take_events()  # such as aborts
        while core.in_flight and not self._scheduler.running:  # nobody needs its results any more
            earlier += core.in_flight.pop()[1]
        try:
            plan, events = core.step()
            ran = self.outputs.groups_in(plan)
            if any(event.kind == "finished" for event in events):
                events += fail_together(self._scheduler, ran)
            self.outputs.note_changes(ran)
        except BaseException:
            self._roll_back()
            raise
        for watcher in self.watchers:
            snapshot = Snapshot.of(self._scheduler, self._limits, RequestGroup.all_requests(ran))
            watcher(self._report(plan, earlier + events, ran), snapshot)
        return plan, earlier + events, ran

    def _roll_back(self) -> None:
        self._open_core().in_flight.clear()
        self._scheduler.roll_back()
        self.outputs.note_changes([g for g in self.outputs.unfinished.values() if g.finished])

    def _report(self, plan: StepPlan, events: list[Event], ran: list[RequestGroup]) -> StepReport:
        return StepReport.of(self._scheduler, plan, events, RequestGroup.all_requests(ran))

    @contextmanager
    def _queued(self, groups: Sequence[RequestGroup]) -> Iterator[None]:
        """Queue the groups, and abort any that are unfinished when the caller leaves."""
        try:
            self.add(groups, via_step=False)
            yield
        finally:  # the garbage collector may run this at any point, so it must not wait for a lock
            self._guard.run(lambda: self._abort(groups), wait=False)

    def _abort(self, groups: Sequence[RequestGroup]) -> None:
        live = [group for group in groups if group.id in self.outputs.unfinished]
        try:
            for request in [request for group in live for request in group.unfinished]:
                self._scheduler.finish(request, "abort")
        except MemoryError:  # its blocks may be half released
            self._roll_back()
            raise
        self.outputs.note_changes(live)
