"""Finds the other ranks: under torchrun they exist already, and otherwise they are started here."""

import io
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nanoserve.features.parallel.ranks import LOOPBACK, START_SECONDS, Rank, Ranks

Stop = Callable[[], None]
# This works like `python -m`, except that the worker gets exactly the parent's import path, which
# may not include the current folder.
_WORKER = "import sys; sys.path[:] = filter(None, sys.path); "
_WORKER += "from nanoserve.features.parallel.process import main; main()"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1"


def own_rank(size: int) -> Rank:
    if not dist.is_available():
        raise ValueError("tensor_parallel_size needs a build of PyTorch with torch.distributed")
    if not under_torchrun():
        return Rank(index=0, size=size, local_index=0, local_size=size)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, world, local_rank, local_size = (int(os.environ[name]) for name in names)
    if world != size:
        raise ValueError(
            f"torchrun started {world} processes, so tensor_parallel_size must be {world}"
        )
    return Rank(index=rank, size=size, local_index=local_rank, local_size=local_size)


def join_torchrun(rank: Rank) -> Ranks | None:
    if not under_torchrun():
        return None
    meeting = dist.rendezvous("env://", timeout=timedelta(seconds=START_SECONDS))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"nanoserve/{attempt}", next(meeting)[0])
    if store.add(f"engines/{rank.index}", 1) > 1:
        raise RuntimeError(
            "under torchrun the other ranks end with the first engine; make only one"
        )
    return Ranks(rank, store)


def start_workers(rank: Rank, startup_args: bytes) -> tuple[Ranks, Stop]:
    """Start the other ranks as new Python processes, and send each its `startup_args`.

    They never import the user's program, so it needs no `if __name__ == "__main__"` guard.
    """
    # If TCPStore opened the socket itself, it would listen on every network interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    workers: list[subprocess.Popen[bytes]] = []
    shared: dict[str, Any] = {"master_listen_fd": listener.detach(), "use_libuv": False}
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, **shared)

    def dead() -> str | None:
        codes = enumerate((worker.poll() for worker in workers), start=1)
        ended = (
            f"rank {rank} ended with status {code}" for rank, code in codes if code is not None
        )
        return next(ended, None)

    def stop() -> None:
        for worker in workers:
            worker.kill()
            worker.wait()

    try:
        for index in range(1, rank.size):
            numbers = map(str, (os.getpid(), port, index, rank.size))
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER, *numbers],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that a terminal's Ctrl-C reaches only rank 0
            )
            workers.append(worker)
            assert worker.stdin
            with suppress(BrokenPipeError), worker.stdin:  # `dead` reports a worker that exited
                worker.stdin.write(startup_args)
    except BaseException:
        stop()
        raise
    return Ranks(rank, store, dead), stop


def pickle_for_worker(*things: Any) -> bytes:
    """Pickle these for a worker, refusing any class or function that it could not import."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> None:
            named = getattr(thing, "__qualname__", None) if callable(thing) else None
            if named and (getattr(thing, "__module__", "") == "__main__" or "<" in named):
                raise ValueError(
                    f"with tensor_parallel_size, other processes must import {named}; "
                    "define it at the top of a module that your program imports"
                )

    buffer = io.BytesIO()
    Pickler(buffer).dump(things)
    return buffer.getvalue()
