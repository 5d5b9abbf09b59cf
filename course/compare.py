"""Plays histories on both engines, finds the first difference, and shrinks the history."""

import textwrap
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from course.exercises import CHECKOUT, CourseError
from course.graft import Graft
from course.history import Action, Case, Fact, show, simpler
from course.supervision import OutOfTime, supervised

WIDTH = 96  # of a report's sentences
MOST_SHRINKING_TRIES = 500
REPLAY_SECONDS = 0.5  # to show what an endless loop prints, or to reach a breakpoint in it


class Failure(NamedTuple):
    case: Case
    actions: list[str]  # up to the one that went wrong
    lines: list[str]  # what went wrong
    timed_out: bool = False

    def report(self) -> str:
        title = "A history" if self.timed_out else "The smallest history found"
        setting = textwrap.wrap(self.case.setting(), WIDTH)
        steps = [f"{number}. {action}" for number, action in enumerate(self.actions, 1)]
        return "\n".join(
            [
                f"{title} that shows it:",
                *_indented(setting + steps),
                "",
                f"Your engine first differs from ours at step {len(self.actions)}:",
                *_indented(self.lines),
            ]
        )


@dataclass(frozen=True)
class Comparison:
    graft: Graft
    seconds: float  # for the learner's engine to play one history
    # The cases in which the learner's code has printed, or has met a breakpoint.
    debugged: dict[Case, None] = field(default_factory=dict)

    def first_failure(self, cases: Iterable[Case]) -> Failure | None:
        for case in cases:
            if failure := self.failure(case):
                return failure if failure.timed_out else self._shrunk(failure)
        return None

    def failure(self, case: Case) -> Failure | None:
        ours = list(case.play())
        actions = []
        note = partial(self.debugged.setdefault, case)
        try:
            with self.graft.applied(), supervised(self.seconds, aloud=False, on_debugging=note):
                # Both plays are of one length, unless a fact has differed first.
                for expected, yours in zip(ours, case.play(), strict=True):
                    if isinstance(expected, Action):
                        actions.append(expected.text)
                    elif lines := _difference(expected, yours):
                        return Failure(case, actions, lines)
                    elif expected.echo:
                        actions[-1] += f" -> {show(expected.value)}"
        except (Exception, SystemExit) as error:
            lines = explain_error(error, self.graft.folder)
            return Failure(case, actions, lines, isinstance(error, OutOfTime))
        return None

    def play_aloud(self, failure: Failure | None) -> None:
        """Let the learner's prints and breakpoints work, up to the end of the step that failed.

        If nothing has failed, they work in the first history that reaches one.
        """
        case = failure.case if failure else next(iter(self.debugged), None)
        if case is None:
            return
        seconds = REPLAY_SECONDS if failure and failure.timed_out else self.seconds
        steps = 0
        try:
            with self.graft.applied(), supervised(seconds, aloud=True):
                for item in case.play():
                    if isinstance(item, Action):
                        if failure and steps == len(failure.actions):
                            return
                        steps += 1
        except (Exception, SystemExit):
            return  # the learner has left the debugger, or the silent play reports the same error

    def _shrunk(self, failure: Failure) -> Failure:
        """Take any simpler history that still fails, until there is none."""
        tried = {failure.case}
        candidates = simpler(failure.case)
        while len(tried) < MOST_SHRINKING_TRIES and (case := next(candidates, None)):
            if case in tried or not case.is_valid():
                continue
            tried.add(case)
            smaller = self.failure(case)
            if smaller and smaller.timed_out:
                break  # each further try could take as long
            if smaller:
                failure = smaller
                candidates = simpler(case)
        return failure


def _difference(ours: Fact, yours: Action | Fact) -> list[str]:
    if not isinstance(yours, Fact) or yours.name != ours.name:
        raise CourseError(f"the history took another course before it reached {ours.name}")
    contrast = ours.contrast(yours)
    if not contrast:
        return []
    return [ours.name, *_indented(contrast), *textwrap.wrap(ours.hint, WIDTH)]


def explain_error(error: BaseException, folder: Path) -> list[str]:
    """What went wrong, and at which of the learner's lines."""
    chain = [error]
    while chain[-1].__cause__:  # Triton and the time limit wrap the error that says where
        chain.append(chain[-1].__cause__)
    frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
    theirs = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
    engine = CHECKOUT / "nanoserve"
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(engine)]

    raised = f"{type(chain[-1]).__name__}: {chain[-1]}".removesuffix(": ")
    if isinstance(error, OutOfTime):
        headline = f"Your engine {error}. Is a loop endless? It was here:"
    elif theirs:
        headline = f"Your code raised {raised}"
    else:
        headline = f"What your code returned or changed made the engine raise {raised}"
    lines = headline.splitlines()
    for frame in (theirs or ours[-1:])[-5:]:
        lines += [f"  {frame.filename}:{frame.lineno}, in {frame.name}", f"    {frame.line}"]
    return lines


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
