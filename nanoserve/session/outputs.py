"""Keeps track of the unfinished request groups, and of what `Engine.step` has yet to report."""

from collections.abc import Sequence
from dataclasses import replace

from nanoserve.scheduler import Scheduler
from nanoserve.session.request_group import RequestGroup
from nanoserve.session.step_report import StepReport
from nanoserve.step import Event, StepPlan
from nanoserve.support.log import logger


class OutputProcessor:
    """`generate` and `stream` run steps too, so new output is kept until `step` reports it."""

    def __init__(self) -> None:
        self.unfinished: dict[str, RequestGroup] = {}  # by id
        self._via_step: set[RequestGroup] = set()  # those from `add_request`
        self._changed: dict[str, RequestGroup] = {}  # those of them with new output

    def add(self, groups: Sequence[RequestGroup], *, via_step: bool) -> None:
        self.unfinished.update((group.id, group) for group in groups)
        self._via_step.update(groups if via_step else ())

    def groups_in(self, plan: StepPlan) -> list[RequestGroup]:
        ids = dict.fromkeys(RequestGroup.id_of(chunk.request_id) for chunk in plan.chunks)
        return [self.unfinished[group_id] for group_id in ids if group_id in self.unfinished]

    def note_changes(self, groups: Sequence[RequestGroup]) -> None:
        for group in groups:
            if group in self._via_step:
                self._changed[group.id] = group
            if group.finished:
                self.unfinished.pop(group.id, None)

    def has_unreported(self) -> bool:
        """An abort does not count, since the caller knows of it."""
        return any(not group.aborted for group in self._changed.values())

    def attach_outputs(self, report: StepReport) -> StepReport:
        """A report that a Ctrl-C held back may have some already."""
        changed = self._changed.values()
        self._changed = {}
        deltas = [delta for group in changed for delta in group.take_deltas()]
        finished = [group for group in changed if group.finished]
        self._via_step.difference_update(finished)
        outputs = [group.output() for group in finished]
        return replace(report, deltas=report.deltas + deltas, finished=report.finished + outputs)


def fail_together(scheduler: Scheduler, groups: Sequence[RequestGroup]) -> list[Event]:
    """If one completion of a prompt has failed, so do those that are unfinished."""
    for group in groups:
        if error := group.error:
            logger.error(f"Request {group.id} failed: {error}.")
            scheduler.stats.failed_requests += 1
            for request in group.unfinished:
                scheduler.fail(request, error)
    return scheduler.take_events()
