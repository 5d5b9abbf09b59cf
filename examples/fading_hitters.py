"""A variant of H2O in which old attention fades, so that early tokens do not win by age alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from nanoserve.policies import DecodeEvictor, Observer


@dataclass(frozen=True)
class FadingHitters(DecodeEvictor, Observer):
    by_kv_head = True

    budget: int = 256
    recent: int = 32
    fade: float = 0.98  # what is left of a query's attention one token later
    interval: int = 16  # tokens between evictions
    span: int = 64  # prompt queries in each call of `observe`

    def keep(self, size):
        return self.budget

    def observe(self, view):
        count = len(view.queries)
        ages = view.length - 1 - view.slots[-count:, None]
        drawn = (view.attention() * self.fade**ages).sum((1, 2))  # [KV heads, slots]
        if view.state:
            drawn += F.pad(view.state["drawn"], (0, count)) * self.fade**count
        view.state["drawn"] = drawn

    def score(self, view):
        return view.state["drawn"].masked_fill(view.slots >= view.length - self.recent, torch.inf)

    def after_eviction(self, view):
        view.state["drawn"] = view.state["drawn"].gather(1, view.kept)
