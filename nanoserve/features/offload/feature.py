"""Builds the tiers that `kv_offloading_size` and `kv_cache_dir` ask for."""

import errno
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from nanoserve.config import EngineConfig
from nanoserve.features.offload.copies import Copier
from nanoserve.features.offload.disk import DiskTier, file_bytes
from nanoserve.features.offload.folder import Folder, least_cap
from nanoserve.features.offload.host import HostTier, host_bytes
from nanoserve.features.offload.namespace import HashedWeights, namespace
from nanoserve.features.offload.tiers import LowerTiers
from nanoserve.loading.loader import Loader, Plugin
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.model.weights import Weights
from nanoserve.runner.block_bytes import BlockBytes
from nanoserve.runner.executor import Executor
from nanoserve.runner.runner import Launched
from nanoserve.scheduler import Scheduler
from nanoserve.seams.host import HostMemory
from nanoserve.step import Event, StepPlan
from nanoserve.support.host import available_memory

GIB = 2**30
DEFAULT_DIR_SIZE = 10


def _block_bytes(r: Resolved) -> int:
    """Of one block's KV on all ranks."""
    return r.layout.layers_per_block * r.layer_bytes * r.config.tensor_parallel_size


class Offload:
    def __init__(self, config: EngineConfig) -> None:
        self._host_bytes = int((config.kv_offloading_size or 0) * GIB)
        size = DEFAULT_DIR_SIZE if config.kv_cache_dir_size is None else config.kv_cache_dir_size
        self._disk_bytes = int(size * GIB)
        self._folder = None
        self._weights: HashedWeights | None = None
        self._disk: DiskTier | None = None
        if self._host_bytes > (free := available_memory()):
            raise MemoryError(
                f"kv_offloading_size is {config.kv_offloading_size:g} GiB, and the host has "
                f"{free / GIB:.1f} GiB free; lower it"
            )
        if config.kv_cache_dir:
            self._folder = _open_folder(config.kv_cache_dir, self._disk_bytes)
        needs = Requirements(rules=self._rules)
        self.plugin = Plugin(needs, wrap_weights=self._hashed if self._folder else None)

    def start(
        self,
        loader: Loader,
        executor: Executor,
        kv: BlockBytes,
        scheduler: Scheduler,
        memory: HostMemory,
        events: list[Event],
    ) -> "SavingFirst":
        """Put the tiers below the scheduler's pool. Returns the executor to use from now on."""
        pool = scheduler.blocks.pool
        r = loader.resolved
        size = _block_bytes(loader.resolved)
        host = None
        disk = None
        if self._host_bytes:
            host = HostTier(memory, host_bytes(size, pinned=bool(r.gpu)))
        if self._folder and self._weights:
            disk = self._disk = DiskTier(self._folder, namespace(loader, self._weights), size)
        # The pool refers to the tiers. A circle would keep a dropped engine's memory in use.
        copier = Copier(kv, r.backend, size)
        weak_pool = weakref.proxy(pool)
        pool.tiers = tiers = LowerTiers(weak_pool, copier, host, disk, scheduler.stats, events)
        return SavingFirst(executor, tiers)

    def on_update(self, loader: Loader) -> None:
        """Files of the old weights become misses. They stay, for engines that still have those."""
        if self._disk and self._weights:
            self._disk.namespace = namespace(loader, self._weights)

    def _hashed(self, weights: Weights) -> Weights:
        self._weights = HashedWeights(weights)
        return self._weights

    def _rules(self, r: Resolved) -> Iterator[Rule]:
        least = host_bytes(_block_bytes(r), pinned=bool(r.gpu))
        yield Rule(
            r.config.kv_offloading_size and self._host_bytes < least,
            f"kv_offloading_size is less than one block, which takes {least / GIB:.2g} GiB",
        )
        yield Rule(
            r.config.kv_offloading_size and not r.config.enable_prefix_caching,
            "kv_offloading_size extends the prefix cache; use enable_prefix_caching=True",
        )
        least = least_cap(file_bytes(_block_bytes(r)))
        yield Rule(
            self._folder and self._disk_bytes < least,
            f"kv_cache_dir_size is less than one block, which takes {least / GIB:.2g} GiB",
        )


def _open_folder(path: str, cap: int) -> Folder:
    folder = Folder(path, cap)
    try:
        folder.create()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk only gets a warning
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error
            raise type(error)(f"kv_cache_dir {path} cannot be used: {cause}") from None
    return folder


@dataclass(frozen=True)
class SavingFirst:
    """An executor that saves evicted blocks before a step overwrites them."""

    inner: Executor
    tiers: LowerTiers

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        self.tiers.copy_evicted()
        return self.inner.launch(plan, previous)
