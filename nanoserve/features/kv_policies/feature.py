"""Builds the hooks, and the wrapper of the block manager, from the `kv_policy` option."""

import math
import weakref
from array import array
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from nanoserve.cache.manager import BlockManager
from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.kv_policies import archives
from nanoserve.features.kv_policies.blocks import PolicyBlocks
from nanoserve.features.kv_policies.chunks import PolicyChunks
from nanoserve.features.kv_policies.forward import PolicyForward
from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.policy_set import PolicySet, name_of
from nanoserve.features.kv_policies.rules import check_prompt, policy_rules
from nanoserve.features.kv_policies.schedule import NEVER, PackedLayout, PolicySchedule
from nanoserve.features.kv_policies.warm_up import warm_up
from nanoserve.loading.resolved import Requirements, Resolved
from nanoserve.model.config import ModelConfig
from nanoserve.model.decoder import Decoder
from nanoserve.policies import Page, PageReader, Quest
from nanoserve.policies.kernels.select import pages_for
from nanoserve.policies.stored import BlockFormat, CacheLayer
from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support.host import readable


class KVPolicies(Feature):
    """Rolling StreamingLLM is just a sliding window with sinks, and needs none of the hooks."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policies = PolicySet.of(setup.config.kv_policy)
        self.policies = policies
        self._memory = Memory()  # the scheduler's side frees it as soon as a request ends
        self.needs = Requirements(
            rules=partial(policy_rules, policies),
            min_block_size=max(
                policies.packer.group if policies.packer else 0, min(policies.summary_page, 256)
            ),
            min_token_budget=policies.least_budget,
            max_layers_per_block=1 if policies.evictor and policies.evictor.per_layer else None,
            float_cache=not policies.rolling,
            uses_host_memory=policies.retriever is not None,
            changes_kv=policies.prefill_label,
            adapt_model=self._with_rolling_window,
            extra_bytes=lambda resolved: (
                math.prod(self._summary_shape(resolved)) * self._summary_dtype(resolved).itemsize
            ),
        )

    def attach(self, parts: Parts) -> None:
        if self.policies.rolling:
            return
        self._resolved = parts.workers[0].resolved
        self._limits = parts.workers[0].limits
        self._host_capacity = parts.host.capacity
        blocks = PolicyBlocks(parts.blocks, parts.host, self._memory, parts.events)
        parts.blocks = cast(BlockManager, blocks)
        blocks.pool.hooks.append(weakref.proxy(blocks))  # which refers to the pool in turn
        parts.scheduler_hooks.append(PolicyChunks(blocks, self._limits.token_budget, parts.events))
        self.setup.cleanup.callback(blocks.forget_prefixes)

    def prepare(self, prompt: TokenizedPrompt, params: SamplingParams) -> TokenizedPrompt:
        """Work out what the policies will do at each position, and whether all that fits."""
        policies = self.policies
        if policies.rolling:
            return prompt
        resolved = self._resolved
        packed = None
        if policies.packer:
            packed = PackedLayout(
                policies.packer.group, policies.packer.residual, policies.packed_per_block(resolved)
            )
        boundary = prompt.kv_boundary or len(prompt.ids)
        is_open = prompt.kv_boundary or params.max_tokens is None
        most = NEVER if is_open else len(prompt.ids) + (params.max_tokens or 0)
        schedule = policies.schedule(resolved.layout, packed, boundary, prompt.chunk_ends, most)
        if policies.retriever:
            schedule = archives.plan(policies.retriever, schedule, resolved)
        if schedule.host_bytes > self._host_capacity:
            raise ValueError(
                f"its KV needs {readable(schedule.host_bytes)} of host memory, and there are "
                f"{readable(self._host_capacity)}; shorten it, or raise kv_offloading_size"
            )
        if (
            prompt.kv_boundary
            and resolved.config.enable_prefix_caching
            and schedule.shared != NEVER
        ):
            schedule = replace(schedule, context=_context_name(prompt, schedule))
        longest = check_prompt(schedule, self._limits, len(prompt.ids), params)
        return replace(
            prompt,
            max_length=min(prompt.max_length, longest),
            attachments={**prompt.attachments, PolicySchedule: schedule},
        )

    def _with_rolling_window(self, model: ModelConfig) -> ModelConfig:
        if (rolling := self.policies.rolling) is None:
            return model
        layers = tuple(
            spec if spec.window else replace(spec, window=rolling.window, sinks=rolling.sinks)
            for spec in model.layers
        )
        return replace(model, layers=layers)

    def _summary_shape(self, resolved: Resolved) -> tuple[int, int, int]:
        """The shape of the summaries in one block's layer: [pages, KV heads, numbers]."""
        policies = self.policies
        spec = resolved.local_model.layers[0]
        pages = (
            policies.summary_page and policies.packed_per_block(resolved) // policies.summary_page
        )
        if isinstance(policies.decode, PageReader):
            return pages, spec.kv_heads, policies.decode.vectors * spec.head_size
        return pages, spec.kv_heads, -(-spec.head_size // 8) * 16  # Quest's maxima and minima

    def _summary_dtype(self, resolved: Resolved) -> torch.dtype:
        return torch.float32 if isinstance(self.policies.decode, PageReader) else resolved.kv_dtype

    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> PolicyForward | None:
        return None if self.policies.rolling else self._forward_hook(resolved, model, kv)

    def _forward_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> PolicyForward:
        policies = self.policies
        backend = resolved.backend
        shape = self._summary_shape(resolved)
        summaries = (
            backend.empty((*kv.shape[:2], *shape), self._summary_dtype(resolved))
            if shape[0]
            else None
        )
        layers: list[CacheLayer | None] = []
        for spec, rope, model_layer, (layer_group, place) in zip(
            resolved.local_model.layers,
            model.config.ropes,
            model.layers,
            resolved.layout.places,
            strict=True,
        ):
            index = sum(map(bool, layers))
            reader = policies.decode
            shaped = policies.shape and replace(
                spec, window=policies.shape.window, sinks=policies.shape.sinks
            )
            layer = CacheLayer(
                index=index,
                layer_group=layer_group,
                cache=kv[place],
                pages=pages_for(backend, spec),
                shaped=backend.attention(shaped, None) if shaped else None,
                packing=policies.packing,
                summaries=None if summaries is None else summaries[place].flatten(0, 1),
                summarize=partial(_summarize, reader, index)
                if isinstance(reader, PageReader)
                else None,
                rotary=model.rotaries[model_layer.rotary_index],
                rope_scale=rope.scale,
            )
            layers.append(None if spec.window else layer)
        geometry = BlockFormat(
            device=backend.device,
            block_size=resolved.layout.block_size,
            packed_per_block=policies.packed_per_block(resolved),
            summary_page=policies.summary_page,
        )
        caches = [kv[place] for _, place in resolved.layout.places]
        contents = [x.flatten(2).view(torch.uint8) for x in (kv, summaries) if x is not None]
        stages = None
        if backend.name == "cpu" and (policies.packer or isinstance(policies.decode, Quest)):
            from nanoserve.features.kv_policies.cpu_stages import CpuStages

            stages = CpuStages(policies, resolved, layers, kv, summaries)
        hook = PolicyForward(
            policies, backend, model, caches, layers, geometry, self._memory, contents, stages
        )
        if backend.name == "cpu":
            warm_up(hook, len(resolved.layout.windows))
        return hook


def _context_name(prompt: TokenizedPrompt, schedule: PolicySchedule) -> bytes:
    """All that the cache at the boundary depends on, unhashed."""
    tokens = array("i", prompt.ids[: schedule.boundary]).tobytes()
    return f"{prompt.cache_salt!a} {schedule.documents} ".encode() + tokens


def _summarize(reader: PageReader, layer: int, keys: Tensor, values: Tensor) -> Tensor:
    summary = reader.summarize(Page(layer=layer, keys=keys.clone(), values=values.clone()))
    shape = [keys.shape[1], reader.vectors, keys.shape[2]]
    if not isinstance(summary, Tensor) or list(summary.shape) != shape:
        raise ValueError(f"{name_of(reader)}.summarize() must return a tensor of {shape}")
    return summary.flatten(1)
