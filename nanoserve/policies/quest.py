"""Quest: each new token reads only the pages whose keys could score highest.

For each page, the engine keeps the largest and the smallest key value in every channel (the page's
bounds). No key in the page can score above max(q, 0) . largest + min(q, 0) . smallest. Query heads
that share a KV head add up these upper bounds, and select the same pages.
"""

from dataclasses import dataclass

from torch import Tensor

from nanoserve.policies.base import DecodeReader, View


@dataclass(frozen=True, kw_only=True)
class Quest(DecodeReader):
    by_kv_head = True

    budget: int = 1024  # tokens, the query's own page included
    page: int = 16
    dense_layers: int = 2

    def __post_init__(self) -> None:
        self._require(page=1, budget=self.page, dense_layers=0)

    def select(self, view: View) -> Tensor:
        return view._stored.best_pages(view.queries, view.first_slot, self.budget // self.page - 1)
