"""H2O: keep the latest tokens, and the "heavy hitters" that have drawn most attention so far."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.policies.base import DecodeEvictor, LayerSize, Observer, View
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class H2O(DecodeEvictor, Observer):
    by_kv_head = True

    budget: int = 4096
    recent: int | None = None  # this many of the budget are the latest tokens; by default half
    interval: int = 16
    span: int = 64

    def __post_init__(self) -> None:
        self._require(budget=1, interval=1, span=1)
        if self.recent is not None:
            checks.integer("recent", self.recent, 0, self.budget)

    def keep(self, size: LayerSize) -> int:
        return self.budget

    def observe(self, view: View) -> None:
        """Add the attention that each slot draws from these queries to its running total."""
        drawn = view.attention().sum((1, 2))  # [KV heads, slots]
        if view.state:
            drawn += F.pad(view.state["drawn"], (0, len(view.queries)))
        view.state["drawn"] = drawn

    def score(self, view: View) -> Tensor:
        """[KV heads, length]: each slot's total, or infinity for the recent slots."""
        recent = self.budget // 2 if self.recent is None else self.recent
        drawn: Tensor = view.state["drawn"]
        return drawn.masked_fill(view.slots >= view.length - recent, torch.inf)

    def after_eviction(self, view: View) -> None:
        """Move the totals of the kept tokens to their new slots."""
        view.state["drawn"] = view.state["drawn"].gather(1, view.kept)
