"""What an engine needs of a runner. Tensor parallelism and signal handling each wrap one."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from nanoserve.runner.runner import Launched
from nanoserve.step import StepPlan
from nanoserve.support.guard import Guard


class Executor(Protocol):
    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched: ...


@dataclass(frozen=True)
class Interruptible:
    """Lets Ctrl-C through while the model computes. During the bookkeeping, it has to wait."""

    inner: Executor
    guard: Guard

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        with self.guard.interruptible():
            launched = self.inner.launch(plan, previous)
        return launched._replace(synchronize=partial(self._synchronize, launched))

    def _synchronize(self, launched: Launched) -> None:
        with self.guard.interruptible():
            launched.synchronize()
