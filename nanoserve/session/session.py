"""An engine at work. `Engine` and every front end submit their requests here, and read them back.

Threads may share a session, and Ctrl-C may come at any time. So all bookkeeping is done under the
`Guard`, and a step that fails is rolled back. Whoever runs a step advances everybody's requests, so
the session notes each new output in the `Job` that owns it.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from nanoserve.core import EngineCore
from nanoserve.outputs import RequestOutput, Stats
from nanoserve.session.inputs import CLOSED, InputProcessor
from nanoserve.session.jobs import Job, Progress, release_held
from nanoserve.session.progress import progress_bar
from nanoserve.session.request_group import RequestGroup
from nanoserve.session.snapshot import Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import Event, StepPlan, counted
from nanoserve.support.guard import Guard, collector_paused
from nanoserve.support.host_budget import HostMemory
from nanoserve.support.log import logger

if TYPE_CHECKING:  # it imports torch, which front ends may not need yet
    from nanoserve.session.training import Training

ASLEEP = "this engine is asleep; call wake_up() first"

Watcher = Callable[[StepReport, Snapshot], None]


class Session:
    def __init__(
        self,
        core: EngineCore,
        inputs: InputProcessor,
        training: "Training",
        guard: Guard,
        host: HostMemory,
        cleanup: ExitStack,
    ) -> None:
        self.inputs = inputs
        self.scheduler = core.scheduler
        self.limits = core.worker.limits
        self.watchers: list[Watcher] = []  # each is told of every step
        self._open: tuple[EngineCore, Training] | None = (core, training)
        self._guard = guard
        self._host = host
        self._cleanup = cleanup
        self._unfinished: dict[str, tuple[RequestGroup, Job]] = {}  # by id, each with its owner
        self._manual = Job([])  # owns every group from `add_request`
        self._served: dict[Job, None] = {}  # those from `submit`, in order, until they end
        self._unreturned: deque[StepReport] = deque()  # reports that a Ctrl-C has held back

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def core(self) -> EngineCore:
        core, _ = self._require_open()
        return core

    @property
    def training(self) -> "Training":
        _, training = self._require_open()
        return training

    # ---- For a caller that waits for its own requests --------------------------------------------

    def complete(self, groups: list[RequestGroup], use_tqdm: bool) -> list[RequestOutput]:
        with self.queued(groups), progress_bar(groups, self.scheduler.stats, use_tqdm) as update:
            self.wait_for(groups, update)
        if groups and all(group.error for group in groups):  # otherwise, the others' work is kept
            raise RuntimeError(groups[0].error)
        return [group.output() for group in groups]

    def wait_for(
        self,
        groups: list[RequestGroup],
        after_step: Callable[[list[RequestGroup]], object] = lambda _: None,
    ) -> None:
        """Step until these queued groups have finished. `after_step` gets the groups that ran."""
        for group in groups:
            while not group.finished:
                with self._guard.held():
                    _, _, ran = self._advance()
                after_step(ran)

    def stream(self, group: RequestGroup) -> Generator[str, None, None]:
        with self.queued([group]):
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
    def queued(self, groups: list[RequestGroup]) -> Iterator[None]:
        """Queue the groups, and abort any that are unfinished when the caller leaves."""
        try:
            self._add(groups, Job(groups))
            yield
        finally:  # the garbage collector may run this at any point, so it must not wait for a lock
            self._guard.run(lambda: self._abort(groups), wait=False)

    # ---- For a caller that steps by hand ---------------------------------------------------------

    def add_request(self, group: RequestGroup) -> None:
        self._add([group], self._manual)

    def abort_request(self, group_id: str) -> None:
        if entry := self._unfinished.get(group_id):
            group, _ = entry
            self._guard.run(lambda: self._abort([group]))

    def step(self) -> StepReport:
        """If Ctrl-C comes after the report is made, the next call returns it, and runs no step."""
        report = None
        try:
            with self._guard.held(), collector_paused():
                if self._unreturned:
                    of_core = self._unreturned.popleft()
                else:
                    plan, events, ran = self._advance()
                    of_core = self._report(plan, events, ran)
                deltas, outputs = self._manual.take_changes()
                report = replace(
                    of_core, deltas=of_core.deltas + deltas, finished=of_core.finished + outputs
                )
            return report
        except BaseException:  # a Ctrl-C during the bookkeeping is raised after it
            if report:
                self._unreturned.appendleft(report)
            raise

    def has_work(self) -> bool:
        """Output that `step` has yet to return counts too, but an abort does not."""
        with self._guard.held():
            has_output = any(not group.aborted for group in self._manual.changed.values())
            return bool(self._unfinished or self._unreturned or has_output)

    # ---- For the one thread that steps many callers' jobs ----------------------------------------

    def submit(self, job: Job) -> None:
        """It starts in the next step, if there is room."""
        with self._guard.held():
            self._register(job.groups, job)
            job.held.extend(sorted(RequestGroup.all_requests(job.groups), key=lambda r: r.priority))
            self._served[job] = None

    def cancel(self, job: Job) -> None:
        """Forget the job, and abort any of its prompts that are still running."""
        with self._guard.held():
            self._forget(job)

    def step_jobs(self, *, fair: bool) -> dict[Job, Progress]:
        """Run a step. Returns progress for the jobs that finished, and streams that advanced."""
        with self._guard.held():
            release_held(self._served, self.scheduler, fair=fair)
            self._advance()
            updates = {}
            for job in [job for job in self._served if job.changed]:
                progress = job.take_progress()
                if progress.outputs:
                    self._forget(job)
                if progress.outputs or (job.stream and progress.deltas):
                    updates[job] = progress
            return updates

    def _forget(self, job: Job) -> None:
        if job in self._served:
            del self._served[job]
            self._abort(job.groups)

    # ---- Looking at the engine, and changing it --------------------------------------------------

    def snapshot(self) -> Snapshot:
        with self._guard.held():
            return Snapshot.of(self.scheduler, self.limits)

    def stats(self) -> Stats:
        held_blocks = self.limits.num_blocks - self.scheduler.blocks.pool.num_free
        return replace(
            self.scheduler.stats,
            kv_bytes_used=held_blocks * self.limits.block_bytes,
            host_bytes_used=self._host.used,
        )

    def between_steps(self, action: Callable[[], None]) -> None:
        """Call it now if no step is running, and otherwise as soon as that step has ended."""
        self._guard.run(action)

    @contextmanager
    def idle(self, action: str) -> Iterator["Training"]:
        """No thread can add a request meanwhile."""
        with self._guard.held():
            if self._unfinished:
                raise RuntimeError(
                    f"{action}() needs an idle engine, and it has "
                    f"{counted(len(self._unfinished), 'request')} in flight; wait for the end of "
                    "each, or abort it"
                )
            yield self.training

    def wake_up(self, tags: Sequence[str] | None) -> None:
        with self._guard.held():
            self.training.wake_up(tags)

    def check_health(self) -> None:
        self.core.worker.check_health()

    def close(self) -> None:
        """Call it between steps. The scheduler stays for its stats, but keeps no feature alive."""
        self._abort([group for group, _ in self._unfinished.values()])
        self._open = None
        self.inputs.close()
        self._manual.changed.clear()
        self._served.clear()
        self._unreturned.clear()
        self.scheduler.hooks.clear()
        self.scheduler.drafters.clear()
        self.scheduler.blocks.pool.hooks.clear()
        self._cleanup.close()

    # ---- The bookkeeping that all of these share ------------------------------------------------

    def _require_open(self) -> tuple[EngineCore, "Training"]:
        if self._open is None:
            raise RuntimeError(CLOSED)
        return self._open

    def _add(self, groups: Sequence[RequestGroup], owner: Job) -> None:
        with self._guard.held():
            self._register(groups, owner)
            for request in RequestGroup.all_requests(groups):
                self.scheduler.add(request)

    def _register(self, groups: Sequence[RequestGroup], owner: Job) -> None:
        if self.training.sleeping_tags:
            raise RuntimeError(ASLEEP)
        for group in groups:
            self._unfinished[group.id] = (group, owner)

    @collector_paused()  # a step's records soon die, and would only set off passes over all objects
    def _advance(self) -> tuple[StepPlan, list[Event], list[RequestGroup]]:
        """Step the core, or roll it back if that fails. Also returns the groups that ran."""
        core = self.core
        try:
            plan, events = core.step()
            ids = dict.fromkeys(RequestGroup.id_of(chunk.request_id) for chunk in plan.chunks)
            ran = [self._unfinished[each][0] for each in ids if each in self._unfinished]
            if any(event.kind == "finished" for event in events):
                events += self._fail_together(ran)
            self._note_changes(ran)
        except BaseException:
            self._roll_back()
            raise
        for watcher in self.watchers:
            snapshot = Snapshot.of(self.scheduler, self.limits, RequestGroup.all_requests(ran))
            watcher(self._report(plan, events, ran), snapshot)
        return plan, events, ran

    def _fail_together(self, groups: Sequence[RequestGroup]) -> list[Event]:
        """If one completion of a prompt has failed, so do those that are unfinished."""
        for group in groups:
            if error := group.error:
                logger.error(f"Request {group.id} failed: {error}.")
                self.scheduler.stats.failed_requests += 1
                for request in group.unfinished:
                    self.scheduler.fail(request, error)
        return self.scheduler.take_events()

    def _note_changes(self, groups: Sequence[RequestGroup]) -> None:
        for group in groups:
            _, owner = self._unfinished[group.id]
            owner.changed[group.id] = group
            if group.finished:
                del self._unfinished[group.id]

    def _abort(self, groups: Sequence[RequestGroup]) -> None:
        live = [group for group in groups if group.id in self._unfinished]
        try:
            for group in live:
                for request in group.unfinished:
                    self.scheduler.finish(request, "abort")
        except MemoryError:  # its blocks may be half released
            self._roll_back()
            raise
        self._note_changes(live)

    def _roll_back(self) -> None:
        self.core.roll_back()
        self._note_changes([group for group, _ in self._unfinished.values() if group.finished])

    def _report(self, plan: StepPlan, events: list[Event], ran: list[RequestGroup]) -> StepReport:
        return StepReport.of(self.scheduler, plan, events, RequestGroup.all_requests(ran))
