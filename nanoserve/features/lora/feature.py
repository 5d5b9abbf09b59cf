"""Joins adapters to an engine: to its loader, its input processor, its scheduler and its worker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from nanoserve import prompts
from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.lora.files import Adapter, adapter_version, read_adapter
from nanoserve.features.lora.scheduling import AdapterScheduling
from nanoserve.features.lora.sites import find_sites
from nanoserve.features.lora.slots import Slots
from nanoserve.features.lora.versions import Version
from nanoserve.loading.files import ADAPTER_CONFIG, ModelFiles
from nanoserve.loading.linears import Transforms, WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder
from nanoserve.prompts import LoRARequest, TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks

KEPT_ON_HOST = 16  # adapters that are not read again, beside those that requests hold


class _Kept(NamedTuple):
    adapter: Adapter
    was_recent: bool  # when it was read, so its files may have changed with no new version


class Lora(Feature):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        files = setup.checkpoint.adapter  # if the model is an adapter, every request gets that one
        self._default = read_adapter(files, adapter_version(files)) if files else None
        self._max_rank = max(setup.config.max_lora_rank, self._default.rank if self._default else 0)
        self._kept: dict[Version, _Kept] = {}
        self._slots: Slots | None = None
        setup.cleanup.callback(self._free_slots)

    def weight_transform(self, resolved: Resolved, earlier: Sequence[WeightTransform]) -> Slots:
        """The slots outlast an update of the weights. An adapter is cut like them, not rounded."""
        exact = [transform for transform in earlier if not transform.rounds]
        self._find_sites = partial(find_sites, resolved, Transforms(exact))
        if self._default:
            self._check(self._default)
        self._slots = Slots(resolved, self._max_rank, self._find_sites)
        return self._slots

    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> Slots | None:
        return self._slots

    def attach(self, parts: Parts) -> None:
        config = self.setup.config
        hook = AdapterScheduling(config.max_loras, config.max_num_seqs, parts.stats)
        parts.scheduler_hooks.append(hook)

    def prepare(self, prompt: TokenizedPrompt, params: SamplingParams) -> TokenizedPrompt:
        """Each adapter has a prefix cache of its own, because its KV differs."""
        if prompt.adapter is None:
            return prompt
        return replace(
            prompt,
            cache_salt=f"\0{prompt.adapter.digest}{prompt.cache_salt}",
            attachments={**prompt.attachments, prompts.Adapter: prompt.adapter},
        )

    def open_adapter(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter as its files are now: a trainer may have saved over them."""
        if request is None:
            return self._default
        if not isinstance(request, LoRARequest):
            raise TypeError(f"lora_request must be a LoRARequest, not {checks.brief(request)}")
        path = request.lora_path
        if not isinstance(path, str | Path) or not path:
            raise TypeError(f"lora_path must be a folder or a hub id, not {checks.brief(path)}")
        files = ModelFiles(path, None, self.setup.config.download_dir, ADAPTER_CONFIG)
        version = adapter_version(files)
        kept = self._kept.get(version)
        if kept and not kept.was_recent:
            return kept.adapter
        adapter = read_adapter(files, version)
        if kept and kept.adapter.digest == adapter.digest:
            adapter = kept.adapter  # so that all requests hold one copy
        else:
            self._check(adapter)
        # Several threads open adapters, so the dictionary is replaced and never changed.
        every = self._kept | {version: _Kept(adapter, version.is_recent)}
        self._kept = dict(list(every.items())[-KEPT_ON_HOST:])
        return adapter

    def _free_slots(self) -> None:
        self._slots = None

    def _check(self, adapter: Adapter) -> None:
        try:
            if adapter.rank > self._max_rank:
                raise ValueError(f"it needs max_lora_rank={adapter.rank}, not {self._max_rank}")
            self._find_sites(adapter)
        except ValueError as error:
            raise ValueError(f"the adapter {adapter.name}: {error}") from None
