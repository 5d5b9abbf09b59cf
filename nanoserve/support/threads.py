"""How many threads PyTorch may use, and a refusal to use any in a forked process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_owner: int | None = None  # the process that started the threads


def claim_threads() -> None:
    """After a fork, the parent's thread pools would hang or abort."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had started an engine, and its threads do not "
            "survive a fork. Start workers with multiprocessing.get_context('spawn'), and make an "
            "engine in each"
        )


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run PyTorch on `count` threads, and leave the program's own setting as it was."""
    if count > 1:
        claim_threads()
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
