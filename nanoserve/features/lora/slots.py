"""A runner's room for `max_loras` adapters, and which of them each token of a step has."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch

from nanoserve.families.llama import Llama
from nanoserve.features.lora.files import Adapter, Factors
from nanoserve.features.lora.masked import MaskedSite
from nanoserve.features.lora.pairs import PairSite
from nanoserve.features.lora.sites import find_sites
from nanoserve.loading.parts import WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.model.ops import Linear
from nanoserve.runner.transfer import upload
from nanoserve.seams.adapters import Site
from nanoserve.step import StepPlan

NO_ADAPTER = -1


class StepAdapters(NamedTuple):
    """A plan's `adapters`."""

    slots: Sequence[int]  # for each chunk
    loads: dict[int, Adapter]  # by slot, to be done first


class _Kernel(Protocol):
    """All slots of one linear layer."""

    def attach(self, linear: Linear) -> Linear: ...

    def load(self, slot: int, factors: Factors) -> None: ...


class Slots:
    """At a site of the experts, a slot is divided into one for each expert, and rows are pairs."""

    def __init__(self, r: Resolved, family: Llama, transforms: Sequence[WeightTransform]) -> None:
        self.find_sites = partial(find_sites, r=r, family=family, transforms=transforms)
        config = r.config
        device = r.backend.device
        tokens = r.token_budget + config.max_num_seqs  # a warm-up step may round the budget up
        sites = {site: matrices[0] for site, matrices in self.find_sites(None).items()}
        ranks = {site: config.max_lora_rank * len(own.terms) for site, own in sites.items()}
        has_experts = any(map(_is_of_experts, sites))
        self._experts = r.model.experts.count if r.model.experts and has_experts else 0
        self._slot_of_token = torch.full([tokens], NO_ADAPTER, device=device)
        self._slot_of_pair = torch.full([tokens * self._experts], NO_ADAPTER, device=device)
        self._kernels: dict[Site, _Kernel] = {}
        if r.backend.name == "cpu":
            from nanoserve.features.lora.cpu import CpuSite

            rows = max(tokens, len(self._slot_of_pair))
            low = np.zeros((rows, max(ranks.values()) + 16), np.float32)
            half = r.backend.traits.integers
            for site, rank in ranks.items():
                slots = config.max_loras * (self._experts if _is_of_experts(site) else 1)
                slot_of_row = self._slot_of_pair if _is_of_experts(site) else self._slot_of_token
                self._kernels[site] = CpuSite(slots, slot_of_row, low, rank, half)
            return
        for site, matrix in sites.items():
            if _is_of_experts(site):
                self._kernels[site] = PairSite(self._slot_of_pair, matrix.shape[0])
            else:
                self._kernels[site] = MaskedSite(r, self._slot_of_token, matrix.shape, ranks[site])

    def attach(self, linear: Linear, site: Site) -> Linear:
        return self._kernels[site].attach(linear)

    def select(self, plan: StepPlan) -> None:
        if (step := cast(StepAdapters | None, plan.adapters)) is None:
            self._slot_of_token.fill_(NO_ADAPTER)
            if self._experts:
                self._slot_of_pair.fill_(NO_ADAPTER)
            return
        for slot, adapter in step.loads.items():
            self._load(slot, adapter)
        slots = np.repeat(step.slots, [chunk.size for chunk in plan.chunks])
        device = self._slot_of_token.device
        (self._slot_of_token[: len(slots)],) = upload(device, np.int64, slots)
        if self._experts:
            by_pair = slots[:, None] * self._experts + np.arange(self._experts)
            by_pair[slots == NO_ADAPTER] = NO_ADAPTER
            (self._slot_of_pair[: by_pair.size],) = upload(device, np.int64, by_pair.ravel())

    def _load(self, slot: int, adapter: Adapter) -> None:
        for site, matrices in self.find_sites(adapter).items():
            count = self._experts if _is_of_experts(site) else 1
            # If the adapter changes no expert, one empty matrix stands for them all.
            each = cycle(matrix.joined() for matrix in matrices)
            for expert in range(count):
                self._kernels[site].load(slot * count + expert, next(each))


def _is_of_experts(site: Site) -> bool:
    return site[1] in ("up", "down")
