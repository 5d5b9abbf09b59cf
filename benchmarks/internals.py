"""Reaches inside an engine, to time or replace its parts."""

from typing import Any


def runner_of(engine: Any) -> Any:
    """Its own runner, under the wrappers for signals and for tensor parallelism."""
    runner = engine._loop.core.runner
    while hasattr(runner, "inner"):
        runner = runner.inner
    return runner
