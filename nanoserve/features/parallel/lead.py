"""Runs each step on all ranks: `LeadWorker` on rank 0, and `follow` on the others.

Only rank 0 has a scheduler, and it sends only plans, orders to copy blocks, and new weights. The
other ranks decide nothing. They keep only the last plan's chunks, with their block tables, since a
`PlanStream` sends a steady decode as its difference from those.
"""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.features.parallel import ranks as timeouts
from nanoserve.features.parallel.launch import Stop
from nanoserve.features.parallel.plans import PackedPlan, PlanStream
from nanoserve.features.parallel.ranks import Ranks
from nanoserve.loading.loader import Loader, WeightsChange
from nanoserve.runner.worker import Launched, Worker
from nanoserve.step import StepPlan
from nanoserve.support.threads import claim_threads

Order = Callable[[Worker, Ranks], object]  # it is pickled, and every rank carries it out


class _Run(NamedTuple):
    plan: PackedPlan
    overlaps: bool


def _call(method: Callable[[Worker], None], worker: Worker, ranks: Ranks) -> None:
    method(worker)
    ranks.least(0)  # waits for all, so that a rank's failure is reported now


def _read(blocks: Sequence[int], worker: Worker, ranks: Ranks) -> Tensor:
    with worker.backend.running():
        parts = ranks.gather(worker.read_blocks(blocks))  # [ranks, blocks, bytes]
    return parts.transpose(0, 1).flatten(1)


def _write(blocks: Sequence[int], worker: Worker, ranks: Ranks, rows: Tensor | None = None) -> None:
    """Only rank 0 has the rows."""
    rank = ranks.rank
    if rows is None:
        width = rank.size * worker.kv[:, 0].numel() * worker.kv.itemsize
        rows = worker.kv.new_empty((len(blocks), width), dtype=torch.uint8)
    with worker.backend.running():
        worker.write_blocks(blocks, ranks.share(rows).chunk(rank.size, dim=1)[rank.index])


def follow(worker: Worker, ranks: Ranks) -> None:
    """What every rank but the first does: carry out each message that rank 0 sends."""
    plans = PlanStream()
    previous = None
    while (message := ranks.broadcast()) is not None:
        if isinstance(message, _Run):
            plan = plans.unpack(message.plan)
            previous = worker.launch(plan, previous if message.overlaps else None)
        else:
            message(worker, ranks)


def stop_workers(ranks: Ranks, stop: Stop | None) -> None:
    """Kill the workers that this process started, or tell those of torchrun to exit."""
    if stop:
        stop()
    else:
        with suppress(RuntimeError, AttributeError):  # they have exited or disconnected already
            ranks.broadcast(None)
    ranks.disconnect()


class LeadWorker:
    """The second kind of `Worker`: it has the methods that others call, and acts on all ranks.

    A step that fails may leave the ranks out of sync, so it ends them.
    """

    is_interruptible = False  # the other ranks would be left half-way through a step

    def __init__(self, local: Worker, ranks: Ranks, stop: Stop | None) -> None:
        claim_threads()
        self.local = local
        self.resolved = local.resolved
        self.backend = local.backend
        self.limits = local.limits
        self._ranks = ranks
        self._plans = PlanStream()
        self._failure = ""
        self._stop_workers = weakref.finalize(self, stop_workers, ranks, stop)

    @property
    def loader(self) -> Loader:
        return self.local.loader

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        claim_threads()  # a forked process must not talk to its parent's ranks
        with self._supervised():
            self._ranks.broadcast(_Run(self._plans.pack(plan), previous is not None))
            launched = self.local.launch(plan, previous)
        return launched._replace(synchronize=self._supervised()(launched.synchronize))

    def wake(self) -> None:
        self._call_on_all(methodcaller("wake"), timeouts.START_SECONDS)

    def sleep(self) -> None:
        self._call_on_all(methodcaller("sleep"), timeouts.START_SECONDS)

    def load(self, change: WeightsChange) -> None:
        self._call_on_all(methodcaller("load", change), timeouts.START_SECONDS)

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A row has the parts of all ranks."""
        with self._supervised():
            self._ranks.broadcast(partial(_read, blocks))
            return _read(blocks, self.local, self._ranks)

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None:
        with self._supervised():
            self._ranks.broadcast(partial(_write, blocks))
            _write(blocks, self.local, self._ranks, rows)

    def check_health(self) -> None:
        """Raise unless every rank answers. Unlike a look at processes, it covers other machines."""
        self._call_on_all(methodcaller("check_health"), timeouts.STEP_SECONDS)

    def close(self) -> None:
        self._stop_workers()

    def _call_on_all(self, method: Callable[[Worker], None], seconds: float) -> None:
        order: Order = partial(_call, method)
        with self._supervised(seconds):
            self._ranks.broadcast(order)
            order(self.local, self._ranks)

    @contextmanager
    def _supervised(self, seconds: float | None = None) -> Iterator[None]:
        """Give the enclosed work a deadline. If it fails, end all ranks and report the cause."""
        if self._failure:
            raise RuntimeError(self._failure)
        ranks = self._ranks
        limit = seconds or timeouts.STEP_SECONDS
        deadline = time.monotonic() + limit
        ranks.deadline = deadline
        try:
            yield
            ranks.check()
        except BaseException as error:
            if time.monotonic() > deadline:
                cause = f"a rank gave no answer for {limit:.0f} seconds"
            else:
                cause = f"a step failed with {type(error).__name__}: {error}"
            time.sleep(0.1)  # a process closes its sockets a moment before it is seen to end
            cause = ranks.failure() or cause
            self._failure = f"{cause}. The tensor-parallel ranks have ended; make a new Engine"
            ranks.report(error)
            ranks.disconnect()
            self.close()
            if isinstance(error, Exception):
                raise RuntimeError(self._failure) from error
            raise
        finally:
            ranks.deadline = math.inf
