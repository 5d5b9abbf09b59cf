"""A worker's room for `max_loras` adapters, and which of them each token of a step has."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, Protocol

import numpy as np
import torch

from nanoserve.features.lora.files import Adapter, Factors
from nanoserve.features.lora.masked import MaskedSite
from nanoserve.features.lora.pairs import PairSite
from nanoserve.features.lora.scheduling import NO_ADAPTER, StepAdapters
from nanoserve.features.lora.sites import LowRank
from nanoserve.hooks import RunnerHook
from nanoserve.loading.linears import Site, WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.model.ops import Linear
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan

FindSites = Callable[[Adapter | None], dict[Site, list[LowRank]]]


class _Kernel(Protocol):
    """All slots of one linear layer."""

    def attach(self, linear: Linear) -> Linear: ...

    def load(self, slot: int, factors: Factors) -> None: ...


class Slots(WeightTransform, RunnerHook):
    """At a site of the experts, a slot is divided into one for each expert, and rows are pairs."""

    wraps_each_expert = True

    def __init__(self, resolved: Resolved, max_rank: int, find_sites: FindSites) -> None:
        self._find_sites = find_sites
        config = resolved.config
        device = resolved.backend.device
        # A warm-up step may round the budget up.
        tokens = resolved.token_budget + config.max_num_seqs
        sites = {site: matrices[0] for site, matrices in find_sites(None).items()}
        ranks = {site: max_rank * len(matrix.terms) for site, matrix in sites.items()}
        has_experts = any(map(_is_of_experts, sites))
        self._experts = (
            resolved.model.experts.count if resolved.model.experts and has_experts else 0
        )
        self._slot_of_token = torch.full([tokens], NO_ADAPTER, device=device)
        self._slot_of_pair = torch.full([tokens * self._experts], NO_ADAPTER, device=device)
        self._kernels: dict[Site, _Kernel] = {}
        if resolved.backend.name == "cpu":
            from nanoserve.features.lora.cpu import CpuSite

            rows = max(tokens, len(self._slot_of_pair))
            low = np.zeros((rows, max(ranks.values()) + 16), np.float32)
            half = resolved.backend.traits.integers
            for site, rank in ranks.items():
                slots = config.max_loras * (self._experts if _is_of_experts(site) else 1)
                slot_of_row = self._slot_of_pair if _is_of_experts(site) else self._slot_of_token
                self._kernels[site] = CpuSite(slots, slot_of_row, low, rank, half)
            return
        for site, matrix in sites.items():
            if _is_of_experts(site):
                self._kernels[site] = PairSite(self._slot_of_pair, matrix.shape[0])
            else:
                self._kernels[site] = MaskedSite(
                    resolved, self._slot_of_token, matrix.shape, ranks[site]
                )

    def wrap(self, operation: Any, site: Site) -> Any:
        """The same linear layer, but it adds each token's LoRA update to its product."""
        kernel = self._kernels.get(site)
        return kernel.attach(operation) if kernel else operation

    def before_batch(self, plan: StepPlan, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        self._select(plan)
        return chunks

    def _select(self, plan: StepPlan) -> None:
        step = plan.attachments.get(StepAdapters)
        if step is None:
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
        for site, matrices in self._find_sites(adapter).items():
            count = self._experts if _is_of_experts(site) else 1
            # If the adapter changes no expert, one empty matrix stands for them all.
            each = cycle(matrix.joined() for matrix in matrices)
            for expert in range(count):
                self._kernels[site].load(slot * count + expert, next(each))


def _is_of_experts(site: Site) -> bool:
    return site.role in ("expert_up", "expert_down")
