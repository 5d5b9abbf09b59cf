"""Checks named properties on random histories, and gives each property a verdict of its own.

A history is a run of a Hypothesis state machine. A property is a method of the machine, and its
decorator says when it is checked. One exploration checks all properties. If one broke, its test
searches again for that property alone, so that Hypothesis prints a short history that breaks it.

For more and other histories: HISTORIES=5000 FIRST_SEED=$RANDOM pytest tests/core -k properties
"""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, run_state_machine_as_test

NO_ERROR = "no_move_raises_an_error"  # every machine has this property
OFTEN = 20  # how many times a situation must arise to count as covered
# A long run of Hypothesis mostly varies a few histories, so many short runs reach more set-ups.
HISTORIES_IN_A_RUN = 10


def checked(moment):
    """Makes a method a property, which `History.check(moment, ...)` calls."""

    def mark(method):
        method.moment = moment
        return method

    return mark


class BrokenPropertyError(Exception):
    """Ends the search for one property. Its cause is the assertion that failed."""


class Failure(NamedTuple):
    error: Exception
    run_seed: int


@dataclass
class Findings:
    machine: type
    broken: dict = field(default_factory=dict)  # the first failure of each property, by its name
    seen: Counter = field(default_factory=Counter)  # how often each situation arose

    def assert_holds(self, name):
        if failure := self.broken.get(name):
            _run(Findings(self.machine), failure.run_seed, name, [Phase.generate, Phase.shrink])
            raise failure.error  # if that run has not raised it again
        assert self.seen[name] > 0, "it was never checked"

    def assert_often(self, situation):
        assert self.seen[situation] >= OFTEN, self.seen


class History(RuleBasedStateMachine):
    moves = 30

    def __init__(self, findings, run_seed, stop_at):
        super().__init__()
        self.seen = findings.seen
        self.has_started = False  # Hypothesis may end a history before its first move
        self._findings = findings
        self._run_seed = run_seed
        self._stop_at = stop_at
        self._failure = None

    @classmethod
    @cache
    def properties(cls, moment=None):
        """The names of those that are checked at this moment, or else of all."""
        moments = {name: getattr(getattr(cls, name), "moment", None) for name in dir(cls)}
        if moment is None:
            return [NO_ERROR, *filter(moments.get, moments)]
        return [name for name in moments if moments[name] == moment]

    def check(self, moment, *arguments):
        """It never raises, since it may be called in the middle of the engine's step."""
        for name in self.properties(moment):
            self.seen[name] += 1
            try:
                getattr(self, name)(*arguments)
            except AssertionError as error:
                self._findings.broken.setdefault(name, Failure(error, self._run_seed))
                if name == self._stop_at:
                    self._failure = self._failure or error

    @invariant()
    def check_after_move(self):
        self.seen[NO_ERROR] += 1
        self.check("after every move")

    def finish(self):
        """Bring all requests to their ends."""

    def teardown(self):
        if self.has_started and not self._failure:
            self.finish()
            self.check("at the end")
        if self._failure:
            raise BrokenPropertyError(self._stop_at) from self._failure


def explore(machine, histories, stop_at=None):
    """Check every property on this many histories, or until the property `stop_at` breaks."""
    findings = Findings(machine)
    runs = int(os.environ.get("HISTORIES", histories)) // HISTORIES_IN_A_RUN
    first_seed = int(os.environ.get("FIRST_SEED", 0))
    for run_seed in range(first_seed, first_seed + runs):
        try:
            _run(findings, run_seed, stop_at, [Phase.generate])
        except BrokenPropertyError:
            break
        except Exception as error:
            findings.broken.setdefault(NO_ERROR, Failure(error, run_seed))
        if stop_at in findings.broken:
            break
    return findings


def _run(findings, run_seed, stop_at, phases):
    @seed(run_seed)
    def new_history():
        return findings.machine(findings, run_seed, stop_at)

    options = settings(
        max_examples=HISTORIES_IN_A_RUN,
        stateful_step_count=findings.machine.moves,
        phases=phases,
        report_multiple_bugs=False,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(new_history, settings=options)
