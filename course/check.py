"""Has exercises graded in a second process, so that no mistake of the learner's can end this one.

One process grades them all, since importing torch takes longer than grading. If it dies, the
exercise at hand fails, and a new process takes the rest.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from course.exercises import CHECKOUT, Exercise

TIME_LIMIT = 10.0  # seconds for one history. Ours play most of them in milliseconds
INTERRUPTED = 130  # the exit status after Ctrl-C


class Job(NamedTuple):
    folder: Path
    exercise: Exercise
    seconds: float = TIME_LIMIT
    aloud: bool = False  # whether the learner's prints and breakpoints work
    model: str | None = None  # for the last exercise: what to run once its prediction passes


class Verdict(NamedTuple):
    status: Literal["passed", "failed", "blank", "skipped"]
    summary: str  # a few words, for the progress list
    details: str = ""


def check(jobs: Sequence[Job]) -> Iterator[Verdict]:
    """A verdict for each job, as soon as it is known."""
    done = 0
    while done < len(jobs):
        for verdict in _in_one_process(jobs[done:]):
            done += 1
            yield verdict


def _in_one_process(jobs: Sequence[Job]) -> Iterator[Verdict]:
    """The process keeps the terminal, for the debugger. So verdicts come back through a file."""
    with TemporaryDirectory() as scratch:
        jobs_file = Path(scratch, "jobs")
        jobs_file.write_bytes(pickle.dumps(list(jobs)))
        verdicts_file = Path(scratch, "verdicts")
        verdicts_file.touch()
        search_path = filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(search_path), "TRITON_INTERPRET": "1"}
        command = [sys.executable, "-m", "course.grading", str(jobs_file), str(verdicts_file)]
        process = subprocess.Popen(command, cwd=CHECKOUT, env=os.environ | environment)
        try:
            received = 0
            has_ended = False
            while not has_ended:
                # Ctrl-C reaches the process too, and its debugger may want to go on after it.
                with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    process.wait(timeout=0.1)
                has_ended = process.poll() is not None
                whole_lines = verdicts_file.read_text("utf-8").split("\n")[:-1]
                for line in whole_lines[received:]:
                    received += 1
                    yield Verdict(*json.loads(line))
        finally:
            process.kill()
            process.wait()
    if process.returncode in (INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt
    if received < len(jobs):
        details = (
            f"The grader's process ended with exit status {process.returncode}. Your code may have "
            "used a bad pointer or all memory, or spent far too long in a single call."
        )
        yield Verdict("failed", "the grader's process ended", details)
