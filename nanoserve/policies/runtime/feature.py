"""Builds the hooks for the loader, scheduler and block manager from the `kv_policy` option."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from nanoserve.cache.layout import Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.loading.loader import Plugin
from nanoserve.loading.resolved import Requirements, Resolved
from nanoserve.models.config import ModelConfig
from nanoserve.models.decoder import Decoder
from nanoserve.policies.kernels.select import pages_for
from nanoserve.policies.runtime.blocks import PolicyBlocks
from nanoserve.policies.runtime.chunks import PolicyChunks
from nanoserve.policies.runtime.forward import PolicyForward
from nanoserve.policies.runtime.policy_set import PolicySet
from nanoserve.policies.runtime.rules import check_prompt, policy_rules
from nanoserve.policies.runtime.schedule import PackedLayout
from nanoserve.policies.runtime.warm_up import warm_up
from nanoserve.policies.stored import CacheLayer, Geometry
from nanoserve.processing.inputs import Accepted, PromptCheck, TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support.events import Event


class KVPolicies:
    def __init__(self, option: object) -> None:
        self.policies = p = PolicySet.of(option)
        needs = Requirements(
            rules=partial(policy_rules, p),
            min_block_size=max(p.packer.group if p.packer else 0, min(p.bound_page, 256)),
            min_token_budget=p.least_budget,
            max_layers_per_block=1 if p.evictor and p.evictor.per_layer else None,
            float_cache=not p.rolling,
            changes_kv=p.prefill_label,
            adapt_model=self._with_rolling_window,
            extra_bytes=lambda r: math.prod(self._bounds_shape(r)) * r.kv_dtype.itemsize,
        )
        self.plugin = Plugin(needs, make_hook=None if p.rolling else self._forward_hook)

    def start(
        self, r: Resolved, limits: Limits, pool: BlockPool, events: list[Event]
    ) -> tuple[PolicyBlocks, PolicyChunks, PromptCheck] | None:
        """The block hooks, the chunk limits and the prompt check.

        Returns None for rolling StreamingLLM, which is just a sliding window with sinks.
        """
        p, packed = self.policies, None
        if p.rolling:
            return None
        if p.packer:
            packed = PackedLayout(p.packer.group, p.packer.residual, p.packed_per_block(r))
        plain = BlockManager(pool, limits.layout, caching=r.config.enable_prefix_caching)
        blocks = PolicyBlocks(plain, events)

        def accept(prompt: TokenizedPrompt, params: SamplingParams) -> Accepted:
            boundary = prompt.kv_boundary or len(prompt.ids)
            schedule = p.schedule(limits.layout, packed, boundary, prompt.chunk_ends)
            longest = check_prompt(schedule, limits, len(prompt.ids), params)
            return Accepted(longest, lambda request: blocks.schedules.update({request: schedule}))

        return blocks, PolicyChunks(blocks, plain, limits.token_budget, events), accept

    def _with_rolling_window(self, model: ModelConfig) -> ModelConfig:
        if (rolling := self.policies.rolling) is None:
            return model
        layers = tuple(
            spec if spec.window else replace(spec, window=rolling.window, sinks=rolling.sinks)
            for spec in model.layers
        )
        return replace(model, layers=layers)

    def _bounds_shape(self, r: Resolved) -> tuple[int, int, int]:
        """The shape of Quest's key bounds in one block's layer: [pages, KV heads, max and min]."""
        page, spec = self.policies.bound_page, r.local_model.layers[0]
        pages = page and self.policies.packed_per_block(r) // page
        return pages, spec.kv_heads, -(-spec.head_size // 8) * 16

    def _forward_hook(self, r: Resolved, model: Decoder, kv: Tensor) -> PolicyForward:
        p, backend, (pages, *line) = self.policies, r.backend, self._bounds_shape(r)
        bounds = backend.empty((len(kv), kv.shape[1] * pages, *line), kv.dtype) if pages else None
        layers: list[CacheLayer | None] = []
        for spec, (layer_group, place) in zip(r.local_model.layers, r.layout.places, strict=True):
            shaped = p.shape and replace(spec, window=p.shape.window, sinks=p.shape.sinks)
            layer = CacheLayer(
                index=sum(map(bool, layers)),
                layer_group=layer_group,
                cache=kv[place],
                pages=pages_for(backend, spec),
                shaped=backend.attention(shaped, None) if shaped else None,
                packing=p.packing,
                bounds=None if bounds is None else bounds[place],
            )
            layers.append(None if spec.window else layer)
        geometry = Geometry(
            device=backend.device,
            block_size=r.layout.block_size,
            packed_per_block=p.packed_per_block(r),
            bound_page=p.bound_page,
        )
        caches = [kv[place] for _, place in r.layout.places]
        hook = PolicyForward(p, model, caches, layers, geometry)
        if backend.name == "cpu":
            warm_up(hook, len(r.layout.windows))
        return hook
