"""The course's two commands: `python -m course start DIR` and `python -m course check DIR`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from course.check import INTERRUPTED, TIME_LIMIT, Job, check
from course.exercises import EXERCISES, REAL_MODEL, CourseError, Exercise, find_exercise
from course.start import refuse_the_checkout, start

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_TIME_LIMIT = 86_400


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 if all that was checked passes, 1 if not, and 2 for a bad command."""
    arguments = _parser().parse_args(argv)
    try:
        folder = Path(arguments.folder).expanduser().resolve()
        if arguments.command == "start":
            return _start(folder)
        exercise = None if arguments.exercise is None else find_exercise(arguments.exercise)
        if arguments.model is not None and exercise != REAL_MODEL:
            raise CourseError(f"Only exercise {REAL_MODEL.number} takes --model.")
        refuse_the_checkout(folder)
        if not (folder / "nanoserve").is_dir():
            raise CourseError(f"{folder} is no learner's copy. Make one with `start`.")
        if exercise is None:
            return _check_all(folder, arguments.time_limit)
        return _check_one(folder, exercise, arguments.time_limit, arguments.model or MODEL)
    except (CourseError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m course", description="Write parts of nanoserve, and have them graded."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    starter = commands.add_parser("start", help="make your copy, or add the files that it lacks")
    starter.add_argument("folder", metavar="DIR")
    checker = commands.add_parser("check", help="grade one exercise, or list how far you are")
    checker.add_argument("folder", metavar="DIR")
    checker.add_argument("exercise", metavar="EXERCISE", nargs="?", help="its number or name")
    checker.add_argument(
        "--time-limit",
        type=_seconds,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help="for your code to play one history (default: %(default)g)",
    )
    checker.add_argument("--model", help=f"for exercise {REAL_MODEL.number} (default: {MODEL})")
    return parser


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= LONGEST_TIME_LIMIT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number above 0, up to {LONGEST_TIME_LIMIT}")


def _start(folder: Path) -> int:
    added = start(folder)
    print(f"Added {added} file{'' if added == 1 else 's'} to {folder}, and changed none.")
    print(f"Begin with {folder / EXERCISES[0].page}")
    return 0


def _check_one(folder: Path, exercise: Exercise, seconds: float, model: str) -> int:
    if Path(model).exists():
        model = str(Path(model).resolve())  # the grader runs in another folder
    real_model = model if exercise == REAL_MODEL else None
    [verdict] = check([Job(folder, exercise, seconds, aloud=True, model=real_model)])
    title = f"Exercise {exercise.number}, {exercise.name}"
    if verdict.status == "passed":
        print(f"{title}: passed ({verdict.summary})")
        return 0
    print(f"{title}: {verdict.status}\n\n{verdict.details}\n\nIts page: {folder / exercise.page}")
    return 1


def _check_all(folder: Path, seconds: float) -> int:
    """This needs no download, so the real model does not run."""
    statuses = {}
    verdicts = check([Job(folder, exercise, seconds) for exercise in EXERCISES])
    for exercise, verdict in zip(EXERCISES, verdicts, strict=True):
        statuses[exercise] = verdict.status
        line = f"{exercise.number:2}  {exercise.name:16} {verdict.status:8} {verdict.summary}"
        print(line[:100], flush=True)
    passed = list(statuses.values()).count("passed")
    print(f"\n{passed} of {len(EXERCISES)} passed.")
    to_do = [exercise for exercise, status in statuses.items() if status in ("failed", "blank")]
    if to_do:
        print(f"For the details of the next: python -m course check {folder} {to_do[0].number}")
        return 1
    print(f"To run a real model on your code: python -m course check {folder} {REAL_MODEL.number}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
