"""RetrievalAttention: each head reads the keys that score highest for it.

The exact search here reads every key, so it saves nothing. It shows the best that an index could
do. With `index=True`, the engine uses `key_index.py` in its place.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.policies.base import DecodeReader, View
from nanoserve.policies.kernels.reference import top_mask
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class RetrAttn(DecodeReader):
    by_kv_head = True

    top_k: int = 4096  # beside the sinks and the window, which are always read
    sinks: int = 128
    window: int = 512
    index: bool = False
    scan: int = 4  # the index scans this many times `top_k` keys

    def __post_init__(self) -> None:
        self._require(top_k=1, sinks=0, window=1, scan=1)
        checks.flag("index", self.index)
        if self.scan != RetrAttn.scan and not self.index:
            raise ValueError("scan needs index=true")

    def select(self, view: View) -> Tensor:
        keys = view.keys()
        mask = keys.new_ones((*view.queries.shape[:2], view.length), dtype=torch.bool)
        # One query at a time: a product's rounding may depend on its shape.
        for row, query in enumerate(view.queries.float()):
            far = slice(self.sinks, max(view.first_slot + row + 1 - self.window, 0))
            grouped = query.unflatten(0, (keys.shape[1], -1)).clone()
            scores = torch.einsum("hgd,khd->hgk", grouped, keys[far]).flatten(0, 1)
            mask[row, :, far] = top_mask(scores, self.top_k)
        return mask
