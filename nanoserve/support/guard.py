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
        self._turnstile = threading.RLock()
        self._inside: set[int] = set()  # the threads that hold the lock or wait for it
        self._deferred: deque[Callable[[], None]] = deque()
        self._handlers: dict[int, Any] = {}  # those that ours have replaced
        self._pending: deque[int] = deque()
        self._deferring = self._interruptible = False
        self.whole_steps = False  # if True, no signal interrupts a step, as ranks require

    @contextmanager
    def held(self) -> Iterator[None]:
        """One thread at a time. Signals take effect at the end, or inside `interruptible`."""
        if (thread := threading.get_ident()) in self._inside:
            raise RuntimeError("the engine was called from inside one of its own steps")
        with self._deferring_signals():  # the wait too: a handler may need the lock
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
        self._interruptible = _in_main_thread() and not self.whole_steps
        try:
            yield
        finally:
            self._interruptible = False

    def run(self, call: Callable[[], None], *, wait: bool = True) -> None:
        """Call it under the lock. Inside a step, or if busy and not `wait`, it is deferred."""
        self._deferred.append(call)
        if not self._inside or (wait and threading.get_ident() not in self._inside):
            with self.held():
                pass

    def _leave_turnstile(self) -> None:
        with suppress(RuntimeError):  # this thread does not hold it
            self._turnstile.release()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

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
                for number in reversed(own):  # SIGINT last, so that Ctrl-C cannot cut this short
                    if signal.getsignal(number) == self._on_signal:  # unless a handler replaced it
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
