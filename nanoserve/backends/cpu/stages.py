"""Lets a feature put its own attention into the kernel that runs all layers.

A stage is a callback `f(record, thread, layer, queries, out, counters)`, which every thread runs.
`counters` are `COUNTER_SETS` fresh sets for `team`.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from nanoserve.backends.cpu import team
from nanoserve.backends.cpu.callbacks import callback
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array

COUNTER_SETS = 8
binder, call = callback(
    types.intp, types.intp, types.float32[:, :, ::1], types.float32[:, ::1], types.intp[:, ::1]
)


class Stage(NamedTuple):
    functions: Array  # for each layer, a callback's address; or 0 for plain paged attention
    record: Array  # the bytes of the callbacks' record, whose arrays the feature keeps alive


NO_STAGE = Stage(np.empty(0, np.intp), np.empty(0, np.uint8))


@team.together
@helper
def _work(thread: int, stage: Stage, layer: int, queries: Array, out: Array, jobs: Array) -> None:
    call(stage.functions[layer], stage.record, thread, layer, queries, out, jobs)


@kernel
def run(stage: Stage, layer: int, queries: Array, out: Array, threads: int) -> None:
    """Run one layer's stage by itself, outside the kernel that runs all layers."""
    counters = np.zeros((COUNTER_SETS, team.COUNTER_WORDS), np.intp)
    _work(threads, stage, layer, queries, out, counters)
