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


def _in_main_thread() -> bool:
    """Python runs handlers in that thread alone."""
    return threading.current_thread() is threading.main_thread()


class Guard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Held while waiting for the lock. Without it, a thread that steps in a loop would take the
        # lock again before a waiting one had woken, for as long as it had work.
        self._line = threading.RLock()
        self._inside: set[int] = set()  # the threads that hold the lock or wait for it
        self._chores: deque[Callable[[], None]] = deque()
        self._handlers: dict[int, Any] = {}  # the program's own
        self._pending: deque[int] = deque()
        self._deferring = self._interruptible = False
        self.whole_steps = False  # ranks that share a step cannot leave it half-way

    @contextmanager
    def held(self) -> Iterator[None]:
        """One thread at a time. Signals take effect at the end, or inside `interruptible`."""
        if (thread := threading.get_ident()) in self._inside:
            raise RuntimeError("the engine was called from inside one of its own steps")
        with self._deferring_signals():  # the wait too: a handler may need the line or the lock
            try:
                self._inside.add(thread)
                self._line.acquire()
                with self._lock:
                    self._leave_line()
                    try:
                        self._do_chores()
                        yield
                    finally:
                        self._do_chores()
            finally:
                self._leave_line()
                self._inside.discard(thread)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._deliver()
        self._interruptible = _in_main_thread() and not self.whole_steps
        try:
            yield
        finally:
            self._interruptible = False

    def run(self, chore: Callable[[], None], *, wait: bool = True) -> None:
        """Run `chore` guarded. From inside a step, or with no `wait`, leave it to the holder."""
        self._chores.append(chore)
        if not self._inside or (wait and threading.get_ident() not in self._inside):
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
        if self._deferring or not _in_main_thread():
            yield
            return
        own = {s: h for s in _SIGNALS if callable(h := signal.getsignal(s))}
        self._handlers |= {s: h for s, h in own.items() if h != self._on_signal}
        try:
            for number in own:
                signal.signal(number, self._on_signal)
            self._deferring = True
            yield
        finally:
            try:
                for number in reversed(own):  # Ctrl-C's last, so that it cannot cut this short
                    if signal.getsignal(number) == self._on_signal:  # unless it installed another
                        signal.signal(number, self._handlers[number])
            finally:
                self._deferring = False
                self._deliver()

    def _on_signal(self, number: int, _: Any) -> None:
        self._pending.append(number)
        if not self._deferring:  # so it does no harm if an error has left it installed
            self._deliver()
        elif self._interruptible:
            self._interruptible = False  # a second Ctrl-C must wait for the clean-up
            self._deliver()
            self._interruptible = True

    def _deliver(self) -> None:
        while self._pending and _in_main_thread():
            number = self._pending.popleft()
            self._handlers[number](number, sys._getframe())
