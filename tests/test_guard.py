"""Threads take turns, and no handler or finaliser waits for what its own thread holds."""

import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from nanoserve.support.guard import Guard


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda action: signal.signal(signal.SIGTERM, lambda *_: action())
    signal.signal(signal.SIGTERM, before)


def take_turn(guard, turns, name):
    with guard.held():
        turns.append(name)


def until_someone_waits(guard):
    while guard._turnstile.acquire(blocking=False):
        guard._turnstile.release()
        time.sleep(0.001)


def test_a_waiting_thread_goes_before_one_that_comes_straight_back():
    guard, turns = Guard(), []
    waiter = threading.Thread(target=take_turn, args=[guard, turns, "waiter"])
    with guard.held():
        waiter.start()
        until_someone_waits(guard)
    take_turn(guard, turns, "holder")
    waiter.join()
    assert turns == ["waiter", "holder"]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it signals the main thread")
def test_a_signal_during_the_wait_may_join_the_thread_that_was_ahead(on_sigterm):
    guard, turns, holding = Guard(), [], threading.Event()

    def work():
        with guard.held():
            holding.set()
            until_someone_waits(guard)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(0.05)
        take_turn(guard, turns, "worker")

    worker = threading.Thread(target=work, daemon=True)
    on_sigterm(lambda: (worker.join(20), turns.append("handler")))
    worker.start()
    holding.wait()
    take_turn(guard, turns, "main")
    assert turns == ["main", "worker", "handler"]


@pytest.mark.parametrize("moment", ["installed", "restored"])
def test_a_signal_as_handlers_are_swapped_finds_the_lock_free(on_sigterm, monkeypatch, moment):
    guard, locked, swap = Guard(), [], signal.signal
    on_sigterm(lambda: locked.append(guard._lock.locked()))

    def swapping(number, handler):
        swap(number, handler)
        if (handler == guard._on_signal) == (moment == "installed"):
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", swapping)
        guard.run(lambda: None)
    assert locked and not any(locked)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_as_handlers_are_restored_loses_none(on_sigterm, monkeypatch, number):
    guard, swap, both = Guard(), signal.signal, [signal.SIGINT, signal.SIGTERM]
    on_sigterm(sys.exit)
    own = list(map(signal.getsignal, both))

    def interrupted(*arguments):
        swap(*arguments)
        signal.raise_signal(number)

    with (
        pytest.raises((KeyboardInterrupt, SystemExit)),
        monkeypatch.context() as patch,
        guard.held(),
    ):
        patch.setattr(signal, "signal", interrupted)
    assert (list(map(signal.getsignal, both)) == own) == (number == signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    guard.run(lambda: None)
    assert list(map(signal.getsignal, both)) == own


def test_a_finaliser_leaves_its_chore_to_a_thread_that_is_about_to_step():
    guard, ran_in, left = Guard(), [], threading.Event()
    waiter = threading.Thread(target=guard.run, args=[lambda: left.wait(20)])
    with guard._turnstile:  # so the lock is free, and someone is next
        waiter.start()
        while not guard._inside:
            time.sleep(0.001)
        guard.run(lambda: ran_in.append(threading.current_thread()), wait=False)
    left.set()
    waiter.join()
    assert ran_in == [waiter]


def test_a_pause_of_the_collector_never_disables_it_unless_it_will_enable_it(monkeypatch):
    """Another thread's pause may end between this one's look at the collector and its next line."""
    from nanoserve.support import guard

    calls = []
    fake = SimpleNamespace(disable=lambda: calls.append("off"), enable=lambda: calls.append("on"))
    monkeypatch.setattr(guard, "gc", fake)
    for state in (False, True):
        fake.isenabled = lambda state=state: state
        with guard.collector_paused():
            calls.append("work")
    assert calls == ["work", "off", "work", "on"]
