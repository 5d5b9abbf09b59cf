"""Keeps other threads, signal handlers and finalisers out of the engine's bookkeeping."""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# Ctrl-C, shutdowns and timeouts: the signals whose handlers raise.
_SIGNALS = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, s)]


class Guard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Held while waiting for the lock. Without it, a thread that steps in a loop would take the
        # lock again before a waiting one had woken, for as long as it had work.
        self._line = threading.RLock()
        self._owner: int | None = None
        self._chores: deque[Callable[[], None]] = deque()
        self._handlers: dict[int, Any] = {}  # the program's own
        self._pending: deque[int] = deque()
        self._interruptible = False
        self.whole_steps = False  # ranks that share a step cannot leave it half-way

    @contextmanager
    def held(self) -> Iterator[None]:
        """One thread at a time. Signals take effect at the end, or inside `interruptible`."""
        if self._owner == threading.get_ident():
            raise RuntimeError("the engine was called from inside one of its own steps")
        try:
            self._line.acquire()
            with self._lock, self._deferring_signals():
                self._owner = threading.get_ident()
                self._leave_line()
                try:
                    self._do_chores()
                    yield
                finally:
                    self._do_chores()
                    self._owner = None
        finally:
            self._leave_line()  # a signal may have ended the wait
            self._deliver()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._deliver()
        self._interruptible = not self.whole_steps
        try:
            yield
        finally:
            self._interruptible = False

    def run(self, chore: Callable[[], None], *, wait: bool = True) -> None:
        """Run `chore` guarded. From inside a step, or with no `wait`, leave it to the holder."""
        self._chores.append(chore)
        if self._owner != threading.get_ident() and (wait or not self._lock.locked()):
            with self.held():
                pass

    def _leave_line(self) -> None:
        with suppress(RuntimeError):  # this thread is not in it
            self._line.release()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python runs handlers in the main thread alone
            return
        self._handlers = {s: h for s in _SIGNALS if callable(h := signal.getsignal(s))}
        try:
            for number in self._handlers:
                signal.signal(number, self._on_signal)
            yield
        finally:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._on_signal:  # unless it installed another
                    signal.signal(number, handler)

    def _on_signal(self, number: int, _: Any) -> None:
        self._pending.append(number)
        if self._interruptible:
            self._interruptible = False  # a second Ctrl-C must wait for the clean-up
            self._deliver()
            self._interruptible = True

    def _deliver(self) -> None:
        while self._pending and threading.current_thread() is threading.main_thread():
            number = self._pending.popleft()
            self._handlers[number](number, sys._getframe())
