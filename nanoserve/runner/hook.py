"""The runner's seam, for a feature that changes what attention reads."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from nanoserve.model.ops import Batch
from nanoserve.runner.tables import DeviceTables
from nanoserve.step import StepPlan


class ForwardHook(Protocol):
    """Takes over the batch and the forward pass of each plan that has an attachment."""

    def build_batch(self, plan: StepPlan, kept: DeviceTables | None) -> Batch: ...

    def forward(self, plan: StepPlan, batch: Batch, usual: Callable[[Batch], Tensor]) -> Tensor:
        """The last hidden state of every token."""
