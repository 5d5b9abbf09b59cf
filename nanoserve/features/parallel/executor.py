"""Runs each step on all ranks.

Only rank 0 has a scheduler, and it sends only plans, orders to copy blocks, and new weights. The
other ranks keep no scheduling state, so they cannot come to disagree with it.
"""

import math
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.features.parallel import ranks as timeouts
from nanoserve.features.parallel.launch import Stop
from nanoserve.features.parallel.ranks import Ranks
from nanoserve.loading.models import LocalModels
from nanoserve.runner.block_bytes import LocalBlockBytes
from nanoserve.runner.runner import Launched, Runner
from nanoserve.step import StepPlan
from nanoserve.support.threads import claim_threads


class _Run(NamedTuple):
    plan: StepPlan
    overlaps: bool


class _Read(NamedTuple):
    blocks: Sequence[int]


class _Write(NamedTuple):
    blocks: Sequence[int]


class _Change(NamedTuple):
    method: str  # of `LocalModels`
    arguments: tuple[object, ...]


class _Ping(NamedTuple):
    """Asks only for an answer."""


def _change(models: LocalModels, ranks: Ranks, change: _Change) -> None:
    getattr(models, change.method)(*change.arguments)
    ranks.least(0)  # waits for all, so that a rank's failure is reported now


def _read(runner: Runner, ranks: Ranks, blocks: Sequence[int]) -> Tensor:
    parts = ranks.gather(LocalBlockBytes(runner).read_blocks(blocks))  # [ranks, blocks, bytes]
    return parts.transpose(0, 1).flatten(1)


def _write(runner: Runner, ranks: Ranks, blocks: Sequence[int], rows: Tensor | None) -> None:
    """Only rank 0 has the rows."""
    own = LocalBlockBytes(runner)
    rank = ranks.rank
    if rows is None:
        rows = runner.kv.new_empty((len(blocks), rank.size * own.block_bytes), dtype=torch.uint8)
    own.write_blocks(blocks, ranks.share(rows).chunk(rank.size, dim=1)[rank.index])


def follow(runner: Runner, models: LocalModels, ranks: Ranks) -> None:
    """What every rank but the first does: carry out each message that rank 0 sends."""
    previous = None
    while (message := ranks.broadcast()) is not None:
        if isinstance(message, _Run):
            previous = runner.launch(message.plan, previous if message.overlaps else None)
            continue
        if isinstance(message, _Ping):
            ranks.least(0)
            continue
        if isinstance(message, _Change):
            _change(models, ranks, message)
            continue
        with runner.backend.running():
            if isinstance(message, _Read):
                _read(runner, ranks, message.blocks)
            else:
                _write(runner, ranks, message.blocks, None)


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
        self.inner = own
        self._ranks = ranks
        self._failure = ""
        self._stop_workers = weakref.finalize(self, stop_workers, ranks, stop)

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        claim_threads()  # a forked process must not talk to its parent's ranks
        with self._supervised():
            self._ranks.broadcast(_Run(plan, previous is not None))
            launched = self.inner.launch(plan, previous)
        return launched._replace(synchronize=self._supervised()(launched.synchronize))

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        with self._supervised():
            self._ranks.broadcast(_Read(blocks))
            return _read(self.inner, self._ranks, blocks)

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None:
        with self._supervised():
            self._ranks.broadcast(_Write(blocks))
            _write(self.inner, self._ranks, blocks, rows)

    def on_all_ranks(self, own: LocalModels, method: str, *arguments: object) -> None:
        with self._supervised(timeouts.START_SECONDS):
            self._ranks.broadcast(_Change(method, arguments))
            _change(own, self._ranks, _Change(method, arguments))

    def check_ranks(self) -> None:
        """Raise unless every rank answers. Unlike a look at processes, it covers other machines."""
        with self._supervised():
            self._ranks.broadcast(_Ping())
            self._ranks.least(0)

    def close(self) -> None:
        self._stop_workers()

    @contextmanager
    def _supervised(self, seconds: float | None = None) -> Iterator[None]:
        """Give the enclosed work a deadline. If it fails, end all ranks and report the cause."""
        if self._failure:
            raise RuntimeError(self._failure)
        ranks = self._ranks
        limit = seconds or timeouts.STEP_SECONDS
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
