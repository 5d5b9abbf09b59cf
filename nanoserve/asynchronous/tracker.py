"""Adds jobs to an engine, and works out which of them each step's results belong to.

A job is one call or one HTTP request. It may have several prompts, each of which is one request to
the engine. The tracker is not thread-safe.

The scheduler serves requests in order of arrival, so one job with hundreds of choices would take
every place in the batch. The tracker therefore holds choices back, and releases them as there is
room.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.request import Request
from nanoserve.session.request_group import RequestGroup

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    """Its choices are the completions of all its prompts, numbered in order."""

    groups: list[RequestGroup]
    stream: bool = False  # whether it wants to hear of every step
    fails_as_one: bool = True  # whether an error in one prompt ends the others

    @property
    def size(self) -> int:
        return sum(len(group.completions) for group in self.groups)


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step produced for one job."""

    deltas: list[Delta]  # each `index` is a choice number
    # Empty until the job ends. Then one for each prompt, or just the one that failed.
    outputs: list[RequestOutput]


def failure(output: RequestOutput) -> str | None:
    """Why the engine could not compute this output, if it could not."""
    return next((str(c.stop_reason) for c in output.outputs if c.finish_reason == "error"), None)


class RequestTracker:
    def __init__(self, engine: "Engine", *, fair: bool) -> None:
        """Without `fair`, no choice is held back. That suits a batch, which has only one client."""
        self._engine = engine
        self._fair = fair
        self._held: dict[Job, deque[Request]] = {}  # choices that the scheduler has not seen
        self._released: dict[Job, list[Request]] = {}  # the others, if some are held
        self._outputs: dict[Job, dict[str, RequestOutput]] = {}  # of its finished prompts, by id
        # By the engine's request id: its job, and the number of its first choice.
        self._owners: dict[str, tuple[Job, int]] = {}

    def add(self, job: Job) -> None:
        """It starts in the next step, if there is room."""
        with self._engine._guard.held():
            self._engine._loop.outputs.add(job.groups, via_step=True)
        self._held[job] = deque(RequestGroup.all_requests(job.groups))
        self._released[job] = []
        self._outputs[job] = {}
        first = 0
        for group in job.groups:
            self._owners[group.id], first = (job, first), first + len(group.completions)

    def remove(self, job: Job) -> None:
        """Forget the job, and abort any of its prompts that are still running."""
        self._held.pop(job, None)
        self._released.pop(job, None)
        for group in () if self._outputs.pop(job, None) is None else job.groups:
            self._engine.abort_request(group.id)
            del self._owners[group.id]

    def step(self) -> dict[Job, Progress]:
        """Run a step. Returns progress for jobs that finished, and streams that advanced."""
        with self._engine._guard.held():
            self._release_choices()
        report = self._engine.step()
        deltas: dict[Job, list[Delta]] = defaultdict(list)
        for delta in report.deltas:
            if delta.request_id in self._owners:  # else it was aborted
                job, first = self._owners[delta.request_id]
                deltas[job].append(replace(delta, index=first + delta.index))
        failed: dict[Job, RequestOutput] = {}
        for output in report.finished:
            if output.request_id in self._owners:
                job, _ = self._owners[output.request_id]
                self._outputs[job][output.request_id] = output
                if job.fails_as_one and failure(output):
                    failed[job] = output
        updates = {}
        for job, own in deltas.items():
            if job in failed:  # its other prompts would be computed in vain
                updates[job] = Progress([], [failed[job]])
                self.remove(job)
            elif len(outputs := self._outputs[job]) == len(job.groups):
                updates[job] = Progress(own, [outputs[group.id] for group in job.groups])
                self.remove(job)
            elif job.stream:
                updates[job] = Progress(own, [])
        return updates

    def _release_choices(self) -> None:
        """Each job gets a few places. More go to it only while others would find room."""
        scheduler = self._engine._scheduler
        few = max(1, scheduler.max_running // 16)
        crowded = scheduler.max_running * 3 // 4
        for job, held in list(self._held.items()):
            released = [r for r in self._released[job] if r.finish_reason is None]
            waiting = len(scheduler.waiting)
            running = len(scheduler.running)
            count = max(few - len(released), min(few - waiting, crowded - running - waiting))
            for _ in range(min(count, len(held)) if self._fair else len(held)):
                released.append(held.popleft())
                scheduler.add(released[-1])
            self._released[job] = released
            if not held:
                del self._held[job], self._released[job]
