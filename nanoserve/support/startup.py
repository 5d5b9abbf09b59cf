"""Saves time by putting off work until it is needed."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and almost no cyclic garbage, such as importing torch."""
    was_enabled = gc.isenabled()
    if was_enabled:  # or another thread could enable it in between, and nobody would again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but `make` runs only once even if threads call at the same time."""
    lock = threading.Lock()
    cached = cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get
