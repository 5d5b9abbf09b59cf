"""Joins adapters to an engine: to its loader, its input processor, its scheduler and its runner."""

from pathlib import Path
from typing import NamedTuple

from nanoserve.config import EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.features.lora.files import Adapter, adapter_version, read_adapter
from nanoserve.features.lora.scheduling import AssigningSlots, ResidentAdaptersPass, WaitForSlot
from nanoserve.features.lora.slots import Slots
from nanoserve.features.lora.versions import Version
from nanoserve.loading.files import ADAPTER_CONFIG, ModelFiles
from nanoserve.loading.loader import Plugin
from nanoserve.loading.resolved import Resolved
from nanoserve.prompts import LoRARequest
from nanoserve.runner.executor import Executor
from nanoserve.scheduler import Scheduler
from nanoserve.seams.scheduler import NoSchedulerHooks, SchedulerHooks
from nanoserve.support import checks

KEPT_ON_HOST = 16  # adapters that are not read again, beside those that requests hold


class _Kept(NamedTuple):
    adapter: Adapter
    was_recent: bool  # when it was read, so its files may have changed with no new version


class Lora:
    def __init__(
        self, config: EngineConfig, default: ModelFiles | None, sharding: Plugin | None
    ) -> None:
        """`default` is for requests that name no adapter."""
        self._config = config
        self._sharding = sharding
        self._default = read_adapter(default, adapter_version(default)) if default else None
        self.max_rank = max(config.max_lora_rank, self._default.rank if self._default else 0)
        self._kept: dict[Version, _Kept] = {}
        self.plugin = Plugin(make_slots=self._make_slots)

    def _make_slots(self, r: Resolved, family: Llama) -> Slots:
        make = self._sharding.make_transform if self._sharding else None
        slots = Slots(r, family, [make(r)] if make else [])
        self._find_sites = slots.find_sites
        if self._default:
            self._check(self._default)
        return slots

    def hooks(self, others: SchedulerHooks | None) -> SchedulerHooks:
        return WaitForSlot(self._config.max_loras, others or NoSchedulerHooks())

    def admission_order(self) -> ResidentAdaptersPass:
        return ResidentAdaptersPass(self._config.max_loras, self._config.max_num_seqs)

    def executor(self, inner: Executor, scheduler: Scheduler) -> Executor:
        return AssigningSlots(inner, scheduler, self._config.max_loras)

    def open(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter as its files are now: a trainer may have saved over them."""
        if request is None:
            return self._default
        if not isinstance(path := request.lora_path, str | Path) or not path:
            raise TypeError(f"lora_path must be a folder or a hub id, not {checks.brief(path)}")
        files = ModelFiles(path, None, self._config.download_dir, ADAPTER_CONFIG)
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

    def _check(self, adapter: Adapter) -> None:
        try:
            if adapter.rank > self.max_rank:
                raise ValueError(f"it needs max_lora_rank={adapter.rank}, not {self.max_rank}")
            self._find_sites(adapter)
        except ValueError as error:
            raise ValueError(f"the adapter {adapter.name}: {error}") from None
