"""Runs the learner's code under a time limit, and decides whether it may print or pause.

A grader plays hundreds of histories. They are silent, and only the one that is reported is played
aloud. So `print()` shows a few lines, and `breakpoint()` stops where the mistake is.
"""

import _thread
import faulthandler
import io
import os
import pdb
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO
from unittest import mock

MOST_LINES = 200  # of the learner's output, since an endless loop may print
GRACE_SECONDS = 20  # after the limit, for code that ignores an interrupt


class OutOfTime(Exception):
    """Its cause is the interrupt, whose traceback says where the code was."""


@contextmanager
def supervised(
    seconds: float, *, aloud: bool, on_debugging: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """`on_debugging` hears of every print and breakpoint, even of those that are silenced.

    Stopping at a breakpoint ends the supervision, so that the learner can take their time.
    """
    expired = threading.Event()

    def interrupt() -> None:
        expired.set()
        _thread.interrupt_main()

    with ExitStack() as supervision:

        def set_trace(**_: object) -> None:
            on_debugging()
            if aloud:
                supervision.close()
                pdb.Pdb().set_trace(sys._getframe(1))

        # A loop inside C code never sees the interrupt. Then only ending the process helps.
        nowhere = supervision.enter_context(open(os.devnull, "wb"))
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=nowhere, exit=True)
        supervision.callback(faulthandler.cancel_dump_traceback_later)
        timer = threading.Timer(seconds, interrupt)
        supervision.callback(timer.cancel)

        output = _FirstLines(sys.stdout, MOST_LINES if aloud else 0, on_debugging)
        supervision.enter_context(redirect_stdout(output))
        supervision.enter_context(redirect_stderr(output))
        supervision.enter_context(mock.patch.object(pdb, "set_trace", set_trace))
        try:
            timer.start()
            yield
        except KeyboardInterrupt as interruption:
            if expired.is_set():
                raise OutOfTime(f"did not finish in {seconds:g} seconds") from interruption
            raise


class _FirstLines(io.StringIO):
    """Passes on so many lines, and drops the rest."""

    def __init__(self, target: TextIO, lines: int, on_write: Callable[[], None]) -> None:
        super().__init__()
        self._target = target
        self._lines_left = lines
        self._on_write = on_write

    def write(self, text: str) -> int:
        self._on_write()
        if self._lines_left > 0:
            self._target.write(text)
            self._lines_left -= text.count("\n")
            if self._lines_left <= 0:
                self._target.write("(The rest of your output is left out.)\n")
            self._target.flush()
        return len(text)
