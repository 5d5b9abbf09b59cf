"""The process of a rank that an engine started."""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil


def _end_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main() -> None:
    parent, port, rank, size = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    briefing = sys.stdin.buffer.read()

    from nanoserve.parallel.feature import work  # only now, since importing torch takes seconds

    work(port, rank, size, briefing)
    os._exit(1)  # it returns only on an error, after which a GPU may never finish its work
