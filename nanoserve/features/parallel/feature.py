"""Starts tensor parallelism. Every rank runs the builder, making the same calls in the same order.

Rank 0 then returns to the program. The others run its plans until its engine closes.
"""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from nanoserve.backends.select import select_device
from nanoserve.config import EngineConfig
from nanoserve.families.registry import FAMILIES
from nanoserve.features.parallel.executor import LeadExecutor, follow
from nanoserve.features.parallel.launch import (
    Stop,
    join_torchrun,
    own_rank,
    pickle_for_worker,
    start_workers,
)
from nanoserve.features.parallel.ranks import LOOPBACK, Rank, Ranks
from nanoserve.features.parallel.shard import Sharding, divides, shard_shape
from nanoserve.loading.loader import Plugin
from nanoserve.loading.models import LocalModels
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.runner.runner import Runner
from nanoserve.support.guard import Guard
from nanoserve.support.host import usable_cores
from nanoserve.support.log import logger


def _rules(r: Resolved) -> Iterator[Rule]:
    model = r.model
    size = r.config.tensor_parallel_size
    heads = " and ".join(map(str, sorted({spec.heads for spec in model.layers})))
    kv_heads = " and ".join(map(str, sorted({spec.kv_heads for spec in model.layers})))
    width = (
        f"{model.mlp_size} ({model.experts.size} in experts)" if model.experts else model.mlp_size
    )
    sizes = [str(n) for n in range(1, model.layers[0].heads + 1) if divides(model, n)]
    yield Rule(
        not divides(model, size),
        f"tensor_parallel_size={size} does not divide the model's {heads} heads, "
        f"{kv_heads} KV heads and MLP width of {width}; use {' or '.join(sizes)}",
    )


class TensorParallel:
    def __init__(self, rank: Rank, ranks: Ranks | None) -> None:
        """`ranks` is None if the other ranks are workers that have yet to be started."""
        self.rank = rank
        self._ranks = ranks
        self._stop: Stop | None = None
        self._loading = False
        needs = Requirements(rules=_rules, adapt_model=partial(shard_shape, rank))
        self.plugin = Plugin(needs, make_transform=self._sharding)

    def _sharding(self, r: Resolved) -> Sharding:
        self.ranks.ordered_sums = r.config.batch_invariant
        return Sharding(r.model, self.ranks)

    @classmethod
    def join(cls, size: int) -> "TensorParallel":
        rank = own_rank(size)
        return cls(rank, join_torchrun(rank))

    @property
    def ranks(self) -> Ranks:
        assert self._ranks
        return self._ranks

    @contextmanager
    def starting(self) -> Iterator[None]:
        """If starting fails on one rank, the others hear of it and stop waiting."""
        try:
            yield
        except BaseException as error:
            if self._ranks is None:
                raise
            theirs = self._ranks.failure() if self._loading else None
            self._ranks.report(error)
            if self._stop:
                self._stop()
            self._ranks.disconnect()
            if theirs and isinstance(error, Exception):
                raise RuntimeError(theirs) from error
            raise

    def own_config(self, config: EngineConfig) -> EngineConfig:
        """The options with this rank's GPU, or its share of the cores."""
        rank = self.rank
        device = select_device(config)
        if rank.index:
            logger.setLevel(logging.ERROR)  # rank 0 logs the same messages
        if self._ranks and device.type == "cuda" and ":" not in config.device:
            device = torch.device("cuda", 0)  # a torchrun script may have set its own rank's GPU
        if device.type == "cuda":
            if (gpus := torch.cuda.device_count()) < device.index + rank.local_size:
                raise ValueError(
                    f"tensor_parallel_size={rank.size} needs {rank.local_size} GPUs on this "
                    f"machine, from {device} on, and PyTorch sees {gpus}"
                )
            device = torch.device("cuda", device.index + rank.local_index)
        threads = config.num_threads or max(usable_cores() // rank.local_size, 1)
        return replace(config, device=str(device), num_threads=threads)

    def start_workers(
        self, build: Callable[..., object], model: Path, config: EngineConfig, family: type
    ) -> None:
        """`config` is rank 0's. Under torchrun, the other ranks exist already."""
        if self._ranks is None:
            # Workers never draft or evict blocks, so they get simple values for those options. But
            # they must know whether speculation is on, to prepare for the same shapes of batches.
            drafting = None if config.speculative_model is None else "ngram"
            theirs = replace(
                config, speculative_model=drafting, prefix_cache_eviction="lru", revision=None
            )
            startup_args = pickle_for_worker(build, model, theirs, family)
            self._ranks, self._stop = start_workers(self.rank, startup_args)
        self._loading = True

    def agree_on(self, device: torch.device, count_blocks: Callable[[], int]) -> int:
        """Connect the ranks, and return the size of pool that they all have room for."""
        self.ranks.connect(device)
        blocks = count_blocks()
        self.ranks.barrier("loaded")
        return self.ranks.least(blocks)

    def lead_or_follow(self, runner: Runner, models: LocalModels, guard: Guard) -> LeadExecutor:
        """On rank 0, return the executor. Other ranks run its plans, and then exit the process."""
        self.ranks.discard_graphs = runner.discard_graphs
        self.ranks.barrier("warmed up")
        self.ranks.begin_serving()
        if self.rank.index:
            follow(runner, models, self.ranks)
            self.ranks.disconnect()
            self._ranks = None  # so that `starting` does not take the exit for a failure
            raise SystemExit(0)
        guard.whole_steps = True
        return LeadExecutor(runner, self.ranks, self._stop)


def work(port: int, index: int, size: int, startup_args: bytes) -> None:
    """The main function of a worker process that rank 0 has started."""
    rank = Rank(index=index, size=size, local_index=index, local_size=size)
    ranks = Ranks(rank, dist.TCPStore(LOOPBACK, port, use_libuv=False))
    try:
        build, folder, config, family = pickle.loads(startup_args)
        FAMILIES.append(family)
        build(folder, config, Guard(), TensorParallel(rank, ranks))
    except Exception as error:
        ranks.report(error)
