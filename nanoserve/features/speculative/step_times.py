"""Learns, from the engine's own steps, what each further row adds to the time of a step.

A machine's speed drifts, and a step takes longer as its contexts grow. So only neighbouring steps
are compared, which differ in little but their number of drafts.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nanoserve.hooks import SchedulerHook
from nanoserve.request import Request
from nanoserve.step import Chunk, StepPlan

NEARLY_FREE = 0.12  # in the first guess, the share of a step's time that `free_rows` rows add
MOST_ROWS = 512  # beyond these, a step's time is taken to be in proportion to its rows
LARGEST_SURPRISE = math.log(1.5)  # a step may have been held up by something else
SLOWEST_LEARNING = 0.1


def clock() -> float:
    return time.perf_counter()


class _TimedStep(NamedTuple):
    requests: int
    rows: int
    seconds: float


class StepTimes(SchedulerHook):
    def __init__(self, free_rows: int) -> None:
        """The first guess is that `free_rows` rows take hardly longer than one row."""
        self._free_rows = free_rows
        # The logarithm of how much longer a step gets by its row number i + 2.
        self._growth = [
            math.log(self._first_guess(rows + 1) / self._first_guess(rows))
            for rows in range(1, MOST_ROWS)
        ]
        self._observations = [0] * len(self._growth)
        self._costs: list[float] = []
        self._launch: tuple[Chunk, float] | None = None  # a plan's first chunk, and its time
        self._is_alone = True  # whether no other step was in flight at that launch
        self._previous: _TimedStep | None = None
        self.unit_seconds = 0.0  # of a step with one row, lately. It is 0 until one has been timed

    def cost(self, rows: int) -> float:
        """The time of a step with this many rows, in steps of one row."""
        if rows > MOST_ROWS:
            return self.cost(MOST_ROWS) * rows / MOST_ROWS
        costs = self._costs
        while len(costs) < rows:
            costs.append(costs[-1] * math.exp(self._growth[len(costs) - 1]) if costs else 1.0)
        return costs[rows - 1]

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> None:
        if chunks:
            self._is_alone = self._launch is None
            self._launch = (chunks[0], clock())

    def before_commit(self, plan: StepPlan) -> None:
        if self._launch is None or self._launch[0] is not plan.chunks[0]:
            return  # a later step has been launched, and overlaps this one
        seconds = clock() - self._launch[1]
        self._launch = None
        only_decodes = all(chunk.size == len(chunk.sample_specs) for chunk in plan.chunks)
        if self._is_alone and only_decodes and seconds > 0 and plan.num_tokens <= MOST_ROWS:
            self.observe(len(plan.chunks), plan.num_tokens, seconds)
        else:
            self._previous = None

    def on_failure(self) -> None:
        self._launch = None

    def observe(self, requests: int, rows: int, seconds: float) -> None:
        step = _TimedStep(requests, rows, seconds)
        previous = self._previous
        self._previous = step
        if previous and previous.requests == requests and previous.rows != rows:
            self._compare(*sorted([previous, step]))
        unit = seconds / self.cost(rows)
        known = self.unit_seconds or unit
        self.unit_seconds = known + (min(unit, 2 * known) - known) / 4

    def _compare(self, smaller: _TimedStep, larger: _TimedStep) -> None:
        """Spread the error of the prediction over the rows by which the two steps differ."""
        expected = self.cost(larger.rows) / self.cost(smaller.rows)
        surprise = math.log(larger.seconds / smaller.seconds / expected)
        surprise = max(min(surprise, LARGEST_SURPRISE), -LARGEST_SURPRISE)
        between = range(smaller.rows - 1, larger.rows - 1)
        for index in between:
            self._observations[index] += 1
            weight = max(1 / (self._observations[index] + 1), SLOWEST_LEARNING)
            self._growth[index] = max(self._growth[index] + weight * surprise / len(between), 0)
        self._costs = []

    def _first_guess(self, rows: int) -> float:
        load = rows / self._free_rows
        return max(load, 1) + NEARLY_FREE * min(load, 1)
