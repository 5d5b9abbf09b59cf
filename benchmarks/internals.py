"""Reaches inside an engine, to time or replace its parts."""

from typing import Any


def worker_of(engine: Any) -> Any:
    """The worker in this process, even if it leads other ranks."""
    worker = engine.session.core.worker
    return getattr(worker, "local", worker)
