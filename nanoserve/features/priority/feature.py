"""Keeps the scheduler's two queues sorted by priority.

The scheduler admits from the front of one, and preempts from the back of the other. The sort is
stable, so within one priority everything happens as it does without this feature.
"""

from collections.abc import Collection
from itertools import pairwise

from nanoserve.feature import Feature, Parts
from nanoserve.hooks import Queue, SchedulerHook
from nanoserve.request import Request


class Priority(Feature):
    def attach(self, parts: Parts) -> None:
        parts.scheduler_hooks.append(ByPriority(parts.workers[0].limits.token_budget))


class ByPriority(SchedulerHook):
    def __init__(self, token_budget: int) -> None:
        self._token_budget = token_budget
        self._sorted_ends: tuple[str, str] | None = None  # the ids at both ends of `waiting`
        self._ahead_of_others: set[str] = set()
        self._spare = 0  # what the budget has beyond one token for each running request

    def reorder(self, running: Queue, waiting: Queue) -> None:
        _sort(running)
        # Requests join a queue only at its ends, so a long one need not be searched in every step.
        if waiting and _ends(waiting) != self._sorted_ends:
            _sort(waiting)
            self._sorted_ends = _ends(waiting)
        active = [request.id for request in running.values() if request.num_unscheduled_tokens]
        self._ahead_of_others = set(active[:-1])
        self._spare = max(self._token_budget - len(active), 0)

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """A prompt that is not last could take the blocks of a request whose step is in flight."""
        in_order = sorted(running, key=lambda request: request.priority)
        return all(request.num_unscheduled_tokens <= 1 for request in in_order[:-1])

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        """An urgent prompt comes before other requests' decodes, and must not stall them."""
        if request.id not in self._ahead_of_others or size <= 1:
            return size, cause
        if size > 1 + self._spare:
            size = 1 + self._spare
            cause = "the token budget, beside the other running requests"
        self._spare -= size - 1
        return size, cause


def _ends(queue: Queue) -> tuple[str, str]:
    return next(iter(queue)), next(reversed(queue))


def _sort(queue: Queue) -> None:
    if any(a.priority > b.priority for a, b in pairwise(queue.values())):
        for request in sorted(queue.values(), key=lambda request: request.priority):
            queue.move_to_end(request.id)
