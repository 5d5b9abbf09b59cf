"""Builds the tiers that `kv_offloading_size` and `kv_cache_dir` ask for."""

import errno
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nanoserve.config import EngineConfig
from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.offload.copies import Copier
from nanoserve.features.offload.disk import DiskTier, file_bytes
from nanoserve.features.offload.folder import Folder, least_cap
from nanoserve.features.offload.host import HostTier, host_bytes
from nanoserve.features.offload.namespace import HashingWeights, namespace
from nanoserve.features.offload.tiers import LowerTiers
from nanoserve.hooks import SchedulerHook
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.request import Request
from nanoserve.step import Chunk
from nanoserve.support.host import available_memory

GIB = 2**30
DEFAULT_DIR_SIZE = 10


def _block_bytes(resolved: Resolved) -> int:
    """Of one block's KV on all ranks."""
    return (
        resolved.layout.layers_per_block
        * resolved.layer_bytes
        * resolved.config.tensor_parallel_size
    )


class Offload(Feature):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._folder: Folder | None = None
        self._hashing = HashingWeights()
        self._disk: tuple[DiskTier, Resolved] | None = None
        self.needs = Requirements(rules=_rules)

    def check_machine(self) -> None:
        config = self.setup.config
        free = available_memory()
        if config.enable_prefix_caching and _host_cap(config) > free:
            raise MemoryError(
                f"kv_offloading_size is {config.kv_offloading_size:g} GiB, and the host has "
                f"{free / GIB:.1f} GiB free; lower it"
            )
        if config.kv_cache_dir:
            self._folder = _open_folder(config.kv_cache_dir, _disk_cap(config))

    def weight_transform(
        self, resolved: Resolved, earlier: Sequence[WeightTransform]
    ) -> WeightTransform | None:
        return self._hashing if self._folder else None

    def attach(self, parts: Parts) -> None:
        worker = parts.workers[0]
        resolved = worker.resolved
        if not resolved.config.enable_prefix_caching:  # the size is then only another feature's cap
            return
        size = _block_bytes(resolved)
        host = None
        disk = None
        if _host_cap(resolved.config):
            host = HostTier(parts.host, host_bytes(size, pinned=bool(resolved.gpu)))
        if self._folder:
            disk = DiskTier(self._folder, namespace(resolved, self._hashing), size)
            self._disk = (disk, resolved)
        # The pool refers to the tiers. A circle would keep a dropped engine's memory in use.
        pool = parts.blocks.pool
        copier = Copier(worker, size)
        tiers = LowerTiers(weakref.proxy(pool), copier, host, disk, parts.stats, parts.events)
        pool.hooks.append(tiers)
        parts.scheduler_hooks.append(SavingFirst(tiers))
        self.setup.cleanup.callback(tiers.close)

    def on_new_weights(self) -> None:
        """Files of the old weights become misses. They stay, for engines that still have those."""
        if self._disk:
            disk, resolved = self._disk
            disk.namespace = namespace(resolved, self._hashing)


def _host_cap(config: EngineConfig) -> int:
    return int((config.kv_offloading_size or 0) * GIB)


def _disk_cap(config: EngineConfig) -> int:
    size = config.kv_cache_dir_size
    return int((DEFAULT_DIR_SIZE if size is None else size) * GIB)


def _rules(resolved: Resolved) -> Iterator[Rule]:
    config = resolved.config
    limits_policies_only = not config.enable_prefix_caching and any(
        needs.uses_host_memory for needs in resolved.needs
    )
    has_host_tier = config.kv_offloading_size and not limits_policies_only
    least = host_bytes(_block_bytes(resolved), pinned=bool(resolved.gpu))
    yield Rule(
        has_host_tier and _host_cap(config) < least,
        f"kv_offloading_size is less than one block, which takes {least / GIB:.2g} GiB",
    )
    yield Rule(
        has_host_tier and not config.enable_prefix_caching,
        "kv_offloading_size extends the prefix cache; use enable_prefix_caching=True",
    )
    least = least_cap(file_bytes(_block_bytes(resolved)))
    yield Rule(
        config.kv_cache_dir and _disk_cap(config) < least,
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
class SavingFirst(SchedulerHook):
    """Saves evicted blocks before a step overwrites them."""

    tiers: LowerTiers

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> None:
        self.tiers.copy_evicted()
