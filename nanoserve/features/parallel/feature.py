"""Starts tensor parallelism. Every rank starts a worker, making the same calls in the same order.

Rank 0 then builds the rest of the engine. The others run its plans until that engine closes.
"""

import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Literal, cast

import torch
import torch.distributed as dist

from nanoserve import startup
from nanoserve.backends.select import select_backend, select_device
from nanoserve.config import EngineConfig
from nanoserve.families.registry import FAMILIES
from nanoserve.feature import Feature, Setup
from nanoserve.features.parallel.launch import (
    Stop,
    join_torchrun,
    own_rank,
    pickle_for_worker,
    start_workers,
    under_torchrun,
)
from nanoserve.features.parallel.lead import LeadWorker, follow
from nanoserve.features.parallel.ranks import LOOPBACK, Rank, Ranks
from nanoserve.features.parallel.shard import Sharding, divides, shard_shape
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.runner.memory import MemoryBudget
from nanoserve.runner.worker import Worker, explaining_out_of_memory
from nanoserve.support.host import usable_cores
from nanoserve.support.log import logger


def _rules(resolved: Resolved) -> Iterator[Rule]:
    model = resolved.model
    size = resolved.config.tensor_parallel_size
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


class TensorParallel(Feature):
    def __init__(self, setup: Setup, ranks: Ranks | None = None) -> None:
        """`ranks` is given in a process that rank 0 has started."""
        super().__init__(setup)
        self._rank = ranks.rank if ranks else own_rank(setup.config.tensor_parallel_size)
        self._ranks = ranks or join_torchrun(self._rank)  # None until the others are started
        self._stop: Stop | None = None
        self._stage: Literal["checking", "loading", "serving"] = "checking"
        self.needs = Requirements(rules=_rules, adapt_model=partial(shard_shape, self._rank))
        setup.cleanup.push(self._tell_others_of_failure)

    def start_workers(self, features: Sequence[Feature]) -> list[Worker]:
        """Only rank 0 returns. The others exit when its engine closes."""
        rank = self._rank
        config = config_of_rank(self.setup.config, rank)
        if rank.index:
            logger.setLevel(logging.ERROR)  # rank 0 logs the same messages
            features = self.setup.make_features(self.setup.changed(scope="rank"), *features)
        backend = select_backend(config)
        memory = MemoryBudget(backend.device, config, rank.local_size)
        setup = self.setup.changed(config=config)
        checked = startup.check_models(setup, features, backend, memory.free)

        if self._ranks is None:
            self._ranks, self._stop = self._start_processes(checked[0].loader.resolved)
        ranks = self._ranks
        self._stage = "loading"
        models = startup.load_models(checked)
        ranks.connect(backend.device)
        blocks = startup.count_blocks(models, memory)
        ranks.barrier("loaded")
        worker, *extra_workers = startup.make_workers(models, ranks.least(blocks))
        ranks.discard_graphs = worker.discard_graphs
        ranks.barrier("warmed up")
        ranks.begin_serving()

        if rank.index:
            follow(worker, ranks)
            ranks.disconnect()
            self._stage = "serving"
            raise SystemExit(0)
        self._stage = "serving"
        lead = LeadWorker(worker, ranks, self._stop)
        self.setup.cleanup.callback(lead.close)
        return [cast(Worker, lead), *extra_workers]

    def weight_transform(self, resolved: Resolved, earlier: Sequence[WeightTransform]) -> Sharding:
        assert self._ranks
        self._ranks.ordered_sums = resolved.config.batch_invariant
        return Sharding(resolved.model, self._ranks)

    def _start_processes(self, resolved: Resolved) -> tuple[Ranks, Stop]:
        # A user's proposer and eviction order are for rank 0, and need not be picklable. The others
        # must only know how many drafts there can be, to prepare for the same shapes of batches.
        config = replace(
            resolved.config,
            speculative_model="ngram" if resolved.config.num_speculative_tokens else "none",
            prefix_cache_eviction="lru",
        )
        checkpoint = resolved.checkpoint
        startup_args = pickle_for_worker(
            checkpoint.path,
            checkpoint.adapter.folder.absolute() if checkpoint.adapter else None,
            config,
            type(resolved.family),
            self.setup.open_checkpoint,
            self.setup.make_features,
        )
        return start_workers(self._rank, startup_args)

    def _tell_others_of_failure(self, _: object, error: BaseException | None, __: object) -> None:
        """If starting fails on one rank, the others hear of it and stop waiting."""
        if error is None or self._ranks is None or self._stage == "serving":
            return
        theirs = self._ranks.failure() if self._stage == "loading" else None
        self._ranks.report(error)
        if self._stop:
            self._stop()
        self._ranks.disconnect()
        if theirs and isinstance(error, Exception):
            raise RuntimeError(theirs) from error


def config_of_rank(config: EngineConfig, rank: Rank) -> EngineConfig:
    """The options with this rank's GPU, or its share of the cores."""
    device = select_device(config)
    if under_torchrun() and device.type == "cuda" and ":" not in config.device:
        device = torch.device("cuda", 0)  # the script may have made its own rank's GPU current
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if gpus < device.index + rank.local_size:
            raise ValueError(
                f"tensor_parallel_size={rank.size} needs {rank.local_size} GPUs on this "
                f"machine, from {device} on, and PyTorch sees {gpus}"
            )
        device = torch.device("cuda", device.index + rank.local_index)
    threads = config.num_threads or max(usable_cores() // rank.local_size, 1)
    return replace(config, device=str(device), num_threads=threads)


def work(port: int, index: int, size: int, startup_args: bytes) -> None:
    """The main function of a process that rank 0 has started. It builds only a worker."""
    rank = Rank(index=index, size=size, local_index=index, local_size=size)
    ranks = Ranks(rank, dist.TCPStore(LOOPBACK, port, use_libuv=False))
    try:
        path, adapter, config, family, open_checkpoint, make_features = pickle.loads(startup_args)
        FAMILIES.append(family)

        def read_checkpoint() -> Checkpoint:
            checkpoint: Checkpoint = open_checkpoint(path, None, config.download_dir)
            return replace(checkpoint, adapter=ModelFiles(adapter) if adapter else None)

        with ExitStack() as cleanup, explaining_out_of_memory():
            setup = Setup(
                config=config,
                read_checkpoint=read_checkpoint,
                scope="rank",
                cleanup=cleanup,
                open_checkpoint=open_checkpoint,
                make_features=make_features,
            )
            parallel = TensorParallel(setup, ranks)
            parallel.start_workers(make_features(setup, parallel))
    except Exception as error:
        ranks.report(error)
