"""The entry point of a worker process: a rank other than 0 that an engine has started."""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil


def _end_with(parent: int) -> None:
    """Exit this process as soon as its parent has ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main() -> None:
    parent, port, rank, size = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    startup_args = sys.stdin.buffer.read()

    from nanoserve.features.parallel.feature import (
        work,  # only now, since importing torch takes seconds
    )

    work(port, rank, size, startup_args)
    # `work` returns only after an error. The GPU may then be stuck, so skip the normal clean-up.
    os._exit(1)
