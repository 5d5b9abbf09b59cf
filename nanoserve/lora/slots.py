"""A runner's room for `max_loras` adapters, and which of them each token of a step has."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch

from nanoserve.backends.base import Linear
from nanoserve.families.llama import Llama
from nanoserve.loading.parts import WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.lora.files import Adapter, Factors
from nanoserve.lora.masked import MaskedSite
from nanoserve.lora.sites import find_sites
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
    def __init__(self, r: Resolved, family: Llama, transforms: Sequence[WeightTransform]) -> None:
        self.find_sites = partial(find_sites, r=r, family=family, transforms=transforms)
        config = r.config
        tokens = r.token_budget + config.max_num_seqs  # a warm-up step may round the budget up
        self._slot_of_token = torch.full([tokens], NO_ADAPTER, device=r.backend.device)
        sites = self.find_sites(None)
        ranks = {site: config.max_lora_rank * len(own.terms) for site, own in sites.items()}
        self._kernels: dict[Site, _Kernel] = {}
        if r.backend.name == "cpu":
            from nanoserve.lora.cpu import CpuSite

            low = np.zeros((tokens, max(ranks.values()) + 16), np.float32)
            shared, half = (config.max_loras, self._slot_of_token, low), r.backend.traits.integers
            self._kernels |= {site: CpuSite(*shared, ranks[site], half) for site in sites}
        else:
            for site, own in sites.items():
                self._kernels[site] = MaskedSite(r, self._slot_of_token, own.shape, ranks[site])

    def attach(self, linear: Linear, site: Site) -> Linear:
        return self._kernels[site].attach(linear)

    def select(self, plan: StepPlan) -> None:
        if (step := cast(StepAdapters | None, plan.adapters)) is None:
            self._slot_of_token.fill_(NO_ADAPTER)
            return
        for slot, adapter in step.loads.items():
            for site, matrix in self.find_sites(adapter).items():
                self._kernels[site].load(slot, matrix.joined())
        slots = np.repeat(step.slots, [chunk.size for chunk in plan.chunks])
        (self._slot_of_token[: len(slots)],) = upload(self._slot_of_token.device, np.int64, slots)
