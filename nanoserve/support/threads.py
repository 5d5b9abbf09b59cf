"""How many threads PyTorch may use, and a refusal to use any in a forked process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from nanoserve.support.host import in_shares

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


def in_torch_threads(work: Callable[[int], None], count: int) -> None:
    """Call `work(i)` for each i below `count`, on as many threads as PyTorch would use.

    Each thread takes whole calls. For small tensors, that is quicker than sharing every operation.
    """
    threads = torch.get_num_threads()
    is_inference = torch.is_inference_mode_enabled()

    def run(share: range) -> None:
        with torch.inference_mode(is_inference), torch.no_grad():
            for i in share:
                work(i)

    with torch_threads(1):
        in_shares(run, count, threads)
