"""Saves time by putting off work until it is needed."""

import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but `make` runs only once even if threads call at the same time."""
    lock = threading.Lock()
    cached = cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get
