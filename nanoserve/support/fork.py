"""Refuses to compute in a forked process, where the parent's thread pools would hang or abort."""

import os

_owner: int | None = None  # the process that started the threads


def claim_threads() -> None:
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had started an engine, and its threads do not "
            "survive a fork. Start workers with multiprocessing.get_context('spawn'), and make an "
            "engine in each"
        )
