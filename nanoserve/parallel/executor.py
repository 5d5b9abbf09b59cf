"""Runs each step on all ranks.

Only rank 0 has a scheduler, and its plan is the only message that it sends. The other ranks keep no
scheduling state, so they cannot come to disagree with it.
"""

import math
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nanoserve.parallel import ranks as timeouts
from nanoserve.parallel.launch import Stop
from nanoserve.parallel.ranks import Ranks
from nanoserve.runner.runner import Launched, Runner
from nanoserve.step import StepPlan
from nanoserve.support.fork import claim_threads


def follow(runner: Runner, ranks: Ranks) -> None:
    """What every rank but the first does: run each plan that rank 0 sends."""
    previous = None
    while (message := ranks.broadcast()) is not None:
        plan, overlaps = message
        previous = runner.launch(plan, previous if overlaps else None)


def stop_workers(ranks: Ranks, stop: Stop | None) -> None:
    """Kill the workers that this process started, or tell those of torchrun to exit."""
    if stop:
        stop()
    else:
        with suppress(RuntimeError, AttributeError):  # they have exited or disconnected already
            ranks.broadcast(None)
    ranks.disconnect()


class LeadExecutor:
    """Runs each plan on all ranks. A failed step may leave them out of sync, so it ends them."""

    def __init__(self, own: Runner, ranks: Ranks, stop: Stop | None) -> None:
        claim_threads()
        self.inner, self._ranks, self._failure = own, ranks, ""
        self._stop_workers = weakref.finalize(self, stop_workers, ranks, stop)

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        claim_threads()  # a forked process must not talk to its parent's ranks
        with self._supervised():
            self._ranks.broadcast((plan, previous is not None))
            launched = self.inner.launch(plan, previous)
        return launched._replace(synchronize=self._supervised()(launched.synchronize))

    def close(self) -> None:
        self._stop_workers()

    @contextmanager
    def _supervised(self) -> Iterator[None]:
        """Give the enclosed work a deadline. If it fails, end all ranks and report the cause."""
        if self._failure:
            raise RuntimeError(self._failure)
        ranks, limit = self._ranks, timeouts.STEP_SECONDS
        ranks.deadline = deadline = time.monotonic() + limit
        try:
            yield
            ranks.check()
        except BaseException as error:
            late = time.monotonic() > deadline
            time.sleep(0.1)  # a process closes its sockets a moment before it is seen to end
            cause = f"a step failed with {type(error).__name__}: {error}"
            cause = ranks.failure() or (
                f"a rank gave no answer for {limit:.0f} seconds" if late else cause
            )
            self._failure = f"{cause}. The tensor-parallel ranks have ended; make a new Engine"
            ranks.report(error)
            ranks.disconnect()
            self.close()
            if isinstance(error, Exception):
                raise RuntimeError(self._failure) from error
            raise
        finally:
            ranks.deadline = math.inf
