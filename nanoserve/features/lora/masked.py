"""Adapters as two ordinary products, for every back end but `cpu`.

All slots' a are stacked, and so are their b. Between the two products, each token's values for the
other slots are set to zero. Shapes never depend on the adapters in use, so graphs can record it.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.features.lora.files import Factors
from nanoserve.loading.resolved import Resolved
from nanoserve.model.ops import Linear
from nanoserve.runner.transfer import upload

STEP = 16  # ranks that a tensor core sums at once. Every slot starts at a multiple, so sums alike


class MaskedSite:
    def __init__(
        self, resolved: Resolved, slot_of_token: Tensor, shape: tuple[int, int], rank: int
    ) -> None:
        dtype = resolved.dtype if resolved.gpu else torch.float32
        self._rank = -(-rank // STEP) * STEP
        ranks = resolved.config.max_loras * self._rank
        self._slot_of_token = slot_of_token
        self._a = slot_of_token.new_zeros((ranks, shape[1]), dtype=dtype)
        self._b = slot_of_token.new_zeros((shape[0], ranks), dtype=dtype)
        self._slot_of_rank = torch.arange(ranks, device=slot_of_token.device) // self._rank
        self._product: Any = F.linear
        if resolved.config.batch_invariant:
            from nanoserve.backends.gpu import dense

            self._product = partial(dense.product, vars(resolved.backend)["gpu"])

    def attach(self, linear: Any) -> Linear:
        adapted: Linear = replace(linear, addend=self._add)
        return adapted

    def load(self, slot: int, factors: Factors) -> None:
        first = slot * self._rank
        spare = self._rank - len(factors.a)
        padded = F.pad(factors.a, (0, 0, 0, spare)), F.pad(factors.b, (0, spare))
        a, b = upload(self._a.device, np.float32, *(factor.numpy() for factor in padded))
        self._a[first : first + self._rank] = a
        self._b[:, first : first + self._rank] = b

    def _add(self, x: Tensor) -> Tensor:
        others = self._slot_of_token[: len(x), None] != self._slot_of_rank
        low = self._product(x, self._a.to(x.dtype)).masked_fill_(others, 0)
        added: Tensor = self._product(low, self._b.to(x.dtype))
        return added
