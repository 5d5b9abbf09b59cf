"""A job is one call or one HTTP request: some prompts, and the output that their owner has to read.

The scheduler serves requests in order of arrival, so one job with hundreds of choices would take
every place in the batch. A server therefore holds choices back, and releases them as there is room.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.session.request_group import RequestGroup


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step produced for one job."""

    deltas: list[Delta]  # each `index` is a choice number
    # Empty until the job ends. Then one for each prompt, or just the one that failed.
    outputs: list[RequestOutput]


@dataclass(eq=False)
class Job:
    """Its *choices* are the completions of all its prompts, numbered in order."""

    groups: list[RequestGroup]
    stream: bool = False  # whether it wants to hear of every step
    fails_as_one: bool = True  # whether an error in one prompt ends the others
    changed: dict[str, RequestGroup] = field(default_factory=dict)  # those with unread output
    held: deque[Request] = field(default_factory=deque)  # choices that the scheduler has not seen
    released: list[Request] = field(default_factory=list)  # the others, while some are held
    _outputs: dict[str, RequestOutput] = field(default_factory=dict)  # of its finished prompts

    @property
    def size(self) -> int:
        return sum(len(group.completions) for group in self.groups)

    def take_changes(self) -> tuple[list[Delta], list[RequestOutput]]:
        """What its prompts have gained since the last call, and the outputs of those that ended."""
        groups = list(self.changed.values())
        self.changed.clear()
        deltas = [delta for group in groups for delta in group.take_deltas()]
        return deltas, [group.output() for group in groups if group.finished]

    def take_progress(self) -> Progress:
        deltas, outputs = self.take_changes()
        for output in outputs:
            if self.fails_as_one and failure(output):  # its other prompts would be computed in vain
                return Progress([], [output])
            self._outputs[output.request_id] = output
        first_choices = self._first_choices
        deltas = [replace(d, index=first_choices[d.request_id] + d.index) for d in deltas]
        if len(self._outputs) < len(self.groups):
            return Progress(deltas, [])
        return Progress(deltas, [self._outputs[group.id] for group in self.groups])

    @cached_property
    def _first_choices(self) -> dict[str, int]:
        firsts = {}
        count = 0
        for group in self.groups:
            firsts[group.id] = count
            count += len(group.completions)
        return firsts


def failure(output: RequestOutput) -> str | None:
    """Why the engine could not compute this output, if it could not."""
    return next((str(c.stop_reason) for c in output.outputs if c.finish_reason == "error"), None)


def release_held(jobs: Iterable[Job], scheduler: Scheduler, *, fair: bool) -> None:
    """If `fair`, each job gets a few places, and more only while other jobs would find room.

    Fairness is among equals. Less urgent requests take no room from them, and are held meanwhile.
    """
    few = max(1, scheduler.max_running // 16)
    crowded = scheduler.max_running * 3 // 4
    by_priority = defaultdict(list)
    for job in jobs:
        if job.held:
            by_priority[job.held[0].priority].append(job)
    for priority, equals in sorted(by_priority.items()):
        running = sum(request.priority <= priority for request in scheduler.running.values())
        waiting = sum(request.priority <= priority for request in scheduler.waiting.values())
        # A short queue is enough, unless less urgent requests would take the places beyond it.
        queue_length = few if waiting == len(scheduler.waiting) else crowded
        for job in equals:
            job.released = [request for request in job.released if request.finish_reason is None]
            spare = min(queue_length - waiting, crowded - running - waiting)
            count = max(few - len(job.released), spare) if fair else len(job.held)
            for _ in range(min(count, len(job.held))):
                request = job.held.popleft()
                job.released.append(request)
                scheduler.add(request)
                waiting += 1
        if any(job.held and job.held[0].priority == priority for job in equals):
            return
