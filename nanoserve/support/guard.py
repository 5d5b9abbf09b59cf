"""Keeps other threads, signal handlers and finalisers out of the engine's bookkeeping.

Any of those could leave the scheduler or the blocks half changed. So the engine works under a lock,
and while it holds that lock, Ctrl-C is noted and only raised later. The one exception is the
model's forward pass, which takes long and is safe to interrupt.
"""

import gc
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# Ctrl-C, shutdowns and timeouts: the signals whose handlers raise.
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


def _in_main_thread() -> bool:
    """Python runs signal handlers only in the main thread."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and almost no cyclic garbage, like a step or an import."""
    was_enabled = gc.isenabled()
    if was_enabled:  # or another thread could enable it in between, and nobody would again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Guard:
    def __init__(self, whole_steps: bool = False) -> None:
        self._lock = threading.Lock()
        # Held while waiting for the lock. Without it, a thread that steps in a loop would take the
        # lock again before a waiting one had woken, for as long as it had work.
        self._turnstile = threading.RLock()
        self._inside: set[int] = set()  # the threads that hold the lock or wait for it
        self._deferred: deque[Callable[[], None]] = deque()
        self._handlers: dict[int, Any] = {}  # the program's handlers, which ours stand in for
        self._pending: deque[int] = deque()  # the signals whose handlers have yet to run
        self._deferring = False
        self._interruptible = False
        self._whole_steps = whole_steps  # if True, no signal interrupts a step, as ranks require

    @contextmanager
    def held(self) -> Iterator[None]:
        """One thread at a time. Signals take effect at the end, or inside `interruptible`."""
        thread = threading.get_ident()
        if thread in self._inside:
            raise RuntimeError("the engine was called from inside one of its own steps")
        with self._deferring_signals():  # during the wait too, as a handler may need the lock
            try:
                self._inside.add(thread)
                self._turnstile.acquire()
                with self._lock:
                    self._leave_turnstile()
                    try:
                        self._run_deferred()
                        yield
                    finally:
                        self._run_deferred()
            finally:
                self._leave_turnstile()
                self._inside.discard(thread)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._deliver()
        self._interruptible = _in_main_thread() and not self._whole_steps
        try:
            yield
        finally:
            self._interruptible = False

    def run(self, call: Callable[[], None], *, wait: bool = True) -> None:
        """Run `call` under the lock.

        If this thread is inside a step, or another is and `wait` is False, then `call` is left for
        the lock's holder, who runs it before releasing the lock.
        """
        self._deferred.append(call)
        is_free = not self._inside
        may_wait = wait and threading.get_ident() not in self._inside
        if is_free or may_wait:
            with self.held():
                pass  # taking the lock runs the deferred calls

    def _leave_turnstile(self) -> None:
        with suppress(RuntimeError):  # this thread does not hold it
            self._turnstile.release()

    def _run_deferred(self) -> None:
        while self._deferred:
            call = self._deferred.popleft()
            call()

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        if self._deferring or not _in_main_thread():
            yield
            return
        handled = []  # the signals that have a handler in Python
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                handled.append(number)
                if handler != self._on_signal:
                    self._handlers[number] = handler
        try:
            for number in handled:
                signal.signal(number, self._on_signal)
            self._deferring = True
            yield
        finally:
            try:
                # SIGINT is restored last, so that Ctrl-C cannot cut this loop short.
                for number in reversed(handled):
                    if signal.getsignal(number) == self._on_signal:  # unless a handler replaced it
                        signal.signal(number, self._handlers[number])
            finally:
                self._deferring = False
                self._deliver()

    def _on_signal(self, number: int, _: Any) -> None:
        self._pending.append(number)
        if not self._deferring:  # an error has left this handler installed: pass the signal on
            self._deliver()
        elif self._interruptible:
            self._interruptible = False  # a second Ctrl-C must wait for the clean-up
            self._deliver()
            self._interruptible = True

    def _deliver(self) -> None:
        while self._pending and _in_main_thread():
            number = self._pending.popleft()
            self._handlers[number](number, sys._getframe())
