"""The process that `check.py` starts. It grades its jobs in turn, and writes each verdict."""

import json
import os
import pickle
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from course.check import INTERRUPTED, Job, Verdict
from course.compare import Comparison, explain_error
from course.exercises import USED_BY_REAL_MODEL, CourseError, Function
from course.graft import Graft, blank_functions, ignored_changes
from course.history import Case
from course.supervision import supervised

IMPORT_SECONDS = 60  # on top of the time limit, since the learner may import a large library


def grade(job: Job) -> Verdict:
    try:
        verdict = _grade_functions(job)
        if job.model and verdict.status == "passed":
            return _run_real_model(job, job.model)
        return verdict
    except CourseError as error:
        return Verdict("failed", "it could not be run", str(error))


def _grade_functions(job: Job) -> Verdict:
    """Ours stand in for any that are still blank, so a learner can check one at a time."""
    exercise = job.exercise
    if exercise.needs and find_spec(exercise.needs) is None:
        details = f"This exercise needs the package {exercise.needs}, which is not installed."
        return Verdict("skipped", f"{exercise.needs} is not installed", details)
    blank = blank_functions(job.folder, exercise.functions)
    written = [function for function in exercise.functions if function not in blank]
    to_do = [f"{place}: {function.name} is still blank" for function, place in blank.items()]
    if not written:
        return Verdict("blank", "not started", "\n".join(to_do))

    cases: list[Case] = list(import_module(exercise.grader).cases())
    comparison = Comparison(_graft(job, written), job.seconds)
    failure = comparison.first_failure(cases)
    if job.aloud:
        comparison.play_aloud(failure)
    if failure:
        details = failure.report()
        if changed := ignored_changes(job.folder, written):
            details += f"\n\nThe grader used our {', '.join(changed)}, and not your changed copy."
        return Verdict("failed", failure.lines[0], details)
    if blank:
        details = "\n".join(["What you have written so far passes.", *to_do])
        return Verdict("blank", f"{len(written)} of {len(exercise.functions)} written", details)
    return Verdict("passed", f"{len(cases)} histories")


def _graft(job: Job, functions: list[Function]) -> Graft:
    for function in functions:
        import_module(function.module)  # a failure here is not the learner's
    try:
        with supervised(job.seconds + IMPORT_SECONDS, aloud=job.aloud):
            return Graft(job.folder, functions)
    except (Exception, SystemExit) as error:
        raise CourseError("\n".join(explain_error(error, job.folder))) from None


def _run_real_model(job: Job, model: str) -> Verdict:
    """It runs on all the exercises that pass. Our code stands in for the others."""
    from course.real_model import run  # which imports torch

    functions = list(job.exercise.functions)
    names: dict[str, list[str]] = {"Your code": [], "Ours, until yours passes": []}
    for exercise in USED_BY_REAL_MODEL:
        has_passed = grade(Job(job.folder, exercise, job.seconds)).status == "passed"
        names["Your code" if has_passed else "Ours, until yours passes"].append(exercise.name)
        if has_passed:
            functions += exercise.functions
    for whose, exercises in names.items():
        print(f"{whose}: {', '.join(exercises) or 'none'}", flush=True)
    return run(model, _graft(job, functions), job.seconds)


def main(jobs_file: str, verdicts_file: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the time limit relies on it
    jobs: list[Job] = pickle.loads(Path(jobs_file).read_bytes())
    if not any(job.model for job in jobs):
        os.environ["OMP_NUM_THREADS"] = "1"  # with tiny tensors, threads only wait for each other
    for job in jobs:
        verdict = grade(job)
        sys.stdout.flush()
        with open(verdicts_file, "a", encoding="utf-8") as verdicts:
            print(json.dumps(verdict), file=verdicts)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
