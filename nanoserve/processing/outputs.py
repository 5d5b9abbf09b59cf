"""Keeps track of the unfinished request groups, and of what `Engine.step` has yet to report."""

from collections.abc import Sequence
from dataclasses import replace

from nanoserve.processing.request_group import RequestGroup
from nanoserve.report.step_report import StepReport
from nanoserve.step import StepPlan


class OutputProcessor:
    """Any call may run a step, so a group's news is kept until the next report."""

    def __init__(self) -> None:
        self.unfinished: dict[str, RequestGroup] = {}  # by id
        self._reported: set[RequestGroup] = set()  # those from `add_request`
        self._changed: dict[str, RequestGroup] = {}  # those of them that have news

    def add(self, groups: Sequence[RequestGroup], *, reported: bool) -> None:
        self.unfinished.update((group.id, group) for group in groups)
        self._reported.update(groups if reported else ())

    def groups_in(self, plan: StepPlan) -> list[RequestGroup]:
        ids = dict.fromkeys(RequestGroup.id_of(chunk.request_id) for chunk in plan.chunks)
        return [self.unfinished[group_id] for group_id in ids if group_id in self.unfinished]

    def note_changes(self, groups: Sequence[RequestGroup]) -> None:
        for group in groups:
            if group in self._reported:
                self._changed[group.id] = group
            if group.finished:
                self.unfinished.pop(group.id, None)

    def has_news(self) -> bool:
        """An abort does not count, since the caller knows of it."""
        return any(not group.aborted for group in self._changed.values())

    def add_news(self, report: StepReport) -> StepReport:
        changed, self._changed = self._changed.values(), {}
        deltas = [delta for group in changed for delta in group.take_deltas()]
        finished = [group for group in changed if group.finished]
        self._reported.difference_update(finished)
        outputs = [group.output() for group in finished]
        return replace(report, deltas=report.deltas + deltas, finished=report.finished + outputs)
