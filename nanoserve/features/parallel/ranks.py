"""The processes that share a model, and all communication between them.

They use their own process groups and not PyTorch's default one. So two engines can live in one
process, and a program's own use of torch.distributed is not disturbed.
"""

import math
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nanoserve.support.log import logger

STEP_SECONDS = 120.0  # a rank that keeps the others waiting for longer is taken to be stuck
START_SECONDS = 3600.0  # loading a large model can take many minutes
_IDLE_SECONDS = 10 * 365 * 86400.0
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One process's place among those that share the model."""

    index: int
    size: int  # the number of ranks
    local_index: int  # these two count only the ranks on its machine
    local_size: int


class Ranks:
    def __init__(
        self, rank: Rank, store: Any, dead: Callable[[], str | None] = lambda: None
    ) -> None:
        """`dead` returns a message if a rank's process is known to have ended, and else None."""
        self.rank = rank
        self._store = store
        self._dead = dead
        self._control: Any = None  # the process group for plans and counts, always on the CPU
        self._data: Any = None  # the process group for activations
        self._start_timeout = timedelta(seconds=START_SECONDS)
        self.ordered_sums = False  # on a GPU too, which takes more time
        self.discard_graphs: Callable[[], None] = lambda: None
        self.deadline = math.inf  # when the current step times out, on `time.monotonic`
        self._ended = threading.Event()
        self._aborting: threading.Thread | None = None

    def barrier(self, occasion: str) -> None:
        """Wait until all ranks reach this point. Raises if one fails or takes too long."""
        self._store.set(f"{occasion}/{self.rank.index}", "")
        start = time.monotonic()
        told = False
        while missing := [
            r for r in range(self.rank.size) if not self._store.check([f"{occasion}/{r}"])
        ]:
            if failure := self.failure():
                raise RuntimeError(failure)
            if time.monotonic() > start + START_SECONDS:
                raise RuntimeError(
                    f"ranks {missing} had not {occasion} after {START_SECONDS:.0f} s"
                )
            if time.monotonic() > start + 30 and not told:
                logger.info(f"Waiting until ranks {missing} have {occasion}.")
                told = True
            time.sleep(0.01)

    def connect(self, device: torch.device) -> None:
        self.barrier("started")
        self._control = self._gloo("control")
        if device.type == "cpu":
            self._data = self._gloo("data")
        else:
            options = dist.ProcessGroupNCCL.Options()
            # NCCL's watchdog kills the process on a timeout, so this one is long, and `_watch`
            # gives up first.
            options._timeout = self._start_timeout
            store = dist.PrefixStore("data", self._store)
            self._data = dist.ProcessGroupNCCL(store, self.rank.index, self.rank.size, options)
            threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Abort NCCL if a rank fails or is late. Otherwise the GPU and host would wait for ever."""
        while not self._ended.wait(0.5):
            if self.failure() or time.monotonic() > self.deadline:
                self._abort()

    def _abort(self) -> None:
        """Abort NCCL on another thread, since the call blocks while CUDA graphs use its kernels."""
        if not self._ended.is_set():
            self._ended.set()
            self._aborting = threading.Thread(target=self._data.abort, daemon=True)
            self._aborting.start()

    def check(self) -> None:
        """Raise if NCCL was aborted, since the step then ends with wrong values and no error."""
        if self._ended.is_set():
            raise RuntimeError("the ranks' exchange was aborted")

    def _gloo(self, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        rank = self.rank
        store = dist.PrefixStore(name, self._store)
        if rank.local_size < rank.size:
            return gloo(store, rank.index, rank.size, self._start_timeout)
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=LOOPBACK)]
        options._timeout = self._start_timeout
        return gloo(store, rank.index, rank.size, options)

    def begin_serving(self) -> None:
        """Switch to the timeouts for serving: short within a step, and long for an idle worker."""
        self._control.set_timeout(
            timedelta(seconds=_IDLE_SECONDS if self.rank.index else STEP_SECONDS)
        )
        if self._data.name() == "gloo":
            self._data.set_timeout(timedelta(seconds=STEP_SECONDS))

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank."""
        data = bytearray(b"" if self.rank.index else pickle.dumps(message))
        size = torch.tensor([len(data)])
        self._control.broadcast([size]).wait()
        data = data or bytearray(int(size))
        self._control.broadcast([torch.frombuffer(data, dtype=torch.uint8)]).wait()
        return pickle.loads(data) if self.rank.index else message

    def least(self, number: int) -> int:
        return int(self._gather(self._control, torch.tensor([number])).min())

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, [ranks, ...]."""
        return self._gather(self._data, x)

    def share(self, x: Tensor) -> Tensor:
        """Overwrite every rank's x with that of rank 0."""
        self._data.broadcast([x]).wait()
        return x

    def _gather(self, group: Any, x: Tensor) -> Tensor:
        parts = x.new_empty((self.rank.size, *x.shape))
        group.allgather([list(parts)], [x.contiguous()]).wait()
        return parts

    def sum(self, x: Tensor) -> Tensor:
        """The sum of every rank's x (an all-reduce). It may overwrite x."""
        # A ring all-reduce would add a row's parts in an order that depends on where the row is in
        # the batch, and so change the rounding.
        if x.is_cpu or self.ordered_sums:
            return reduce(Tensor.add, self.gather(x).unbind())
        self._data.allreduce([x]).wait()
        return x

    def report(self, error: BaseException) -> None:
        """Tell the other ranks of an error. Only the first is kept, since it causes the rest."""
        text = f"rank {self.rank.index} failed with {type(error).__name__}: {error}"
        with suppress(RuntimeError):  # the process that hosted the store has ended
            self._store.compare_set("error", "", text)

    def failure(self) -> str | None:
        """A message about the first rank that reported an error or died, or None."""
        with suppress(RuntimeError):
            if self._store.check(["error"]):
                return str(self._store.get("error").decode())
        return self._dead()

    def disconnect(self) -> None:
        """Close the process groups. With gloo, the other ranks' exchanges then fail at once."""
        if self._data is not None and self._data.name() == "nccl":
            self._abort()
            self.discard_graphs()
            if self._aborting:
                self._aborting.join(10)
        self._control = None
        self._data = None
        self.discard_graphs = lambda: None  # the worker's method would keep the weights alive
