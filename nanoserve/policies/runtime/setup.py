"""Loads a model for a policy: what it changes of layout and memory, and which prompts it takes."""

from dataclasses import replace
from functools import partial
from typing import Any

from nanoserve.backends.pages import Packing
from nanoserve.cache.layout import CacheLayout, Limits
from nanoserve.loading.loader import Loader
from nanoserve.models.config import ModelConfig
from nanoserve.policies import Quest
from nanoserve.policies.runtime.forward import PolicyRunner
from nanoserve.policies.runtime.policy_set import PolicySet
from nanoserve.policies.runtime.rules import check_policy, check_prompt
from nanoserve.policies.runtime.schedule import PackedLayout, PolicyRequest
from nanoserve.policies.runtime.stored import CacheLayer, Geometry
from nanoserve.processing.inputs import NewRequest, Planner
from nanoserve.sampling_params import SamplingParams


class PolicyLoader(Loader):
    def __init__(self, policies: PolicySet, *plain: Any) -> None:
        self.policies, self.least_budget = policies, policies.least_budget
        packer = policies.packer
        self._quest = policies.decode if isinstance(policies.decode, Quest) else None
        self._packing = Packing(packer.bits, packer.group) if packer else None
        self.usual_block_size = max(
            16, packer.group if packer else 0, min(self._quest.page, 256) if self._quest else 0
        )
        super().__init__(*plain)

    def arrange(self) -> None:
        policies, spec, size = self.policies, self.shape.layers[0], self.formats.block_size
        self.layout = self._lay_out(self.shape)
        self._packed, per_block = None, size
        if policies.packer and self._packing:
            per_block = self.layer_bytes // self._packing.page_bytes(spec) * policies.packer.group
            self._packed = PackedLayout(policies.packer.group, policies.packer.residual, per_block)
        check_policy(policies, self.config, self.shape, size, per_block)
        if roll := policies.rolling:
            layers = tuple(
                s if s.window else replace(s, window=roll.window, sinks=roll.sinks)
                for s in self.shape.layers
            )
            self.shape = replace(self.shape, layers=layers)
            self.layout = self._lay_out(self.shape)
        page = self._quest.page if self._quest else 0
        self._geometry = Geometry(
            device=self.backend.device, block_size=size, packed_per_block=per_block, bound_page=page
        )
        self._bounds = page and per_block // page, spec.kv_heads, -(-spec.head_size // 8) * 16
        rows, heads, width = self._bounds
        self.layer_bytes += rows * heads * width * self.formats.kv_dtype.itemsize

    def _lay_out(self, shape: ModelConfig) -> CacheLayout:
        per_layer = self.policies.evictor is not None and self.policies.evictor.per_layer
        return CacheLayout.of(
            [s.window for s in shape.layers], self.formats.block_size, 1 if per_layer else None
        )

    def runner(self, blocks: int) -> PolicyRunner:
        backend, shape, (rows, *line) = self.backend, self.policies.shape, self._bounds
        pool, layers = self.pool(blocks), list[CacheLayer | None]()
        bounds = backend.empty((len(pool), blocks * rows, *line), pool.dtype) if rows else None
        for spec, (group, place) in zip(
            self.decoder.config.layers, self.layout.places, strict=True
        ):
            shaped = replace(spec, window=shape.window, sinks=shape.sinks) if shape else None
            layer = CacheLayer(
                index=sum(map(bool, layers)),
                group=group,
                cache=pool[place],
                pages=backend.pages(spec),
                shaped=backend.attention(shaped, None) if shaped else None,
                packing=self._packing,
                bounds=None if bounds is None else bounds[place],
            )
            layers.append(None if spec.window else layer)
        plain = self.decoder, backend, pool, self.layout
        return PolicyRunner(*plain, policies=self.policies, layers=layers, geometry=self._geometry)

    def planner(self, limits: Limits) -> Planner:
        policies, packed = self.policies, self._packed  # it must not keep the weights alive

        def plan(
            length: int, boundary: int, documents: list[int], params: SamplingParams
        ) -> tuple[NewRequest, int]:
            schedule = policies.schedule(limits.layout, packed, boundary, documents)
            longest = check_prompt(schedule, limits, length, params)
            return partial(PolicyRequest, schedule=schedule), longest

        return plan
