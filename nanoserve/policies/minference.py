"""MInference's vertical-slash pattern: prompt tokens read the columns and diagonals that matter.

The attention of each span's last queries shows which columns and diagonals of the attention matrix
to keep. A tile of queries reads every key that lies on a kept diagonal for any of them.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.policies.base import PrefillReader, View
from nanoserve.policies.kernels.reference import top_mask

# These are always kept, but take at most half of their budgets.
FIRST_COLUMNS = 30
FIRST_DIAGONALS = 100


@dataclass(frozen=True, kw_only=True)
class MInference(PrefillReader):
    by_kv_head = True

    vertical: int = 512
    slash: int = 2048
    span: int = 2048
    tile: int = 64  # also how many of a span's last queries are used for the estimate

    def __post_init__(self) -> None:
        self._require(vertical=1, slash=1, span=2, tile=1)

    def select(self, view: View) -> Tensor:
        weights = view.attention(self.tile).sum(1)  # [KV heads, queries, slots]
        slots = view.slots
        keys = slots[-weights.shape[1] :, None] - slots  # the key at each distance from each query
        along = weights.gather(2, keys.clamp(min=0).expand_as(weights)) * (keys >= 0)
        columns = weights.sum(1)
        diagonals = along.sum(1)
        columns[:, : min(FIRST_COLUMNS, self.vertical // 2)] = torch.inf
        diagonals[:, : min(FIRST_DIAGONALS, self.slash // 2)] = torch.inf

        kept = F.pad(top_mask(diagonals, self.slash).float(), (0, self.tile - 1))
        widened = F.max_pool1d(kept, self.tile, stride=1).bool()  # by distance from a tile's start
        distance = (slots[view.first_slot :: self.tile, None] - slots).clamp(min=0)
        return widened[:, distance].transpose(0, 1) | top_mask(columns, self.vertical)
