"""Builds the runners of every rank: the engine's own, and those of the workers that follow it."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from nanoserve.backends.select import select_device
from nanoserve.config import EngineConfig
from nanoserve.families.registry import FAMILIES
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.loader import Loader
from nanoserve.loading.runners import Built, build_runners, open_model
from nanoserve.parallel.launch import Stop, join_torchrun, own_seat, portable, start_workers
from nanoserve.parallel.loader import PolicyShardLoader, ShardLoader, seated
from nanoserve.parallel.ranks import LOOPBACK, Rank, Ranks
from nanoserve.parallel.runner import LeadRunner, follow
from nanoserve.policies.runtime.policy_set import PolicySet
from nanoserve.runner.graphs import Graphs
from nanoserve.runner.memory import MemoryBudget
from nanoserve.speculative.setup import open_draft
from nanoserve.support.log import logger


@contextmanager
def worker_processes(config: EngineConfig) -> Iterator[Ranks | None]:
    """Under torchrun, the other ranks hear of any error while the engine is put together."""
    size = config.tensor_parallel_size
    ranks = join_torchrun(own_seat(size)) if size > 1 else None
    try:
        yield ranks
    except Exception as error:
        if ranks:
            ranks.report(error)
        raise


def build_sharded(
    files: ModelFiles, draft: ModelFiles | None, config: EngineConfig, ranks: Ranks | None
) -> tuple[Loader, Built]:
    """A draft model is small, so rank 0 holds it whole. Only rank 0 returns."""
    rank_info, device = own_seat(config.tensor_parallel_size), select_device(config)
    if ranks and device.type == "cuda" and ":" not in config.device:
        device = torch.device("cuda", 0)  # a script may have chosen its own rank's card already
    config = replace(config, device=str(device))
    target, memory = _open(files, config, rank_info)
    models = [target, *open_draft(None if rank_info.rank else draft, target, memory)]
    stop = None
    if ranks is None:
        # Workers draft and evict nothing, but must expect the same shapes of steps.
        drafting = None if config.speculative_model is None else "ngram"
        theirs = replace(config, speculative_model=drafting, prefix_cache_eviction="lru")
        briefing = portable(files.folder.absolute(), theirs, type(target.family))
        ranks, stop = start_workers(rank_info, briefing)
    return target, _run(models, memory, ranks, stop)


def work(port: int, rank: int, size: int, briefing: bytes) -> None:
    rank_info = Rank(rank=rank, size=size, local_rank=rank, local_size=size)
    ranks = Ranks(rank_info, dist.TCPStore(LOOPBACK, port, use_libuv=False))
    try:
        folder, config, family = pickle.loads(briefing)
        FAMILIES.append(family)
        target, memory = _open(ModelFiles(folder), config, rank_info)
        _run([target], memory, ranks, None)
    except Exception as error:
        ranks.report(error)


def _open(files: ModelFiles, config: EngineConfig, rank_info: Rank) -> tuple[Loader, MemoryBudget]:
    if rank_info.rank:
        logger.setLevel(logging.ERROR)  # rank 0 says the same
    config = seated(config, rank_info, torch.device(config.device))
    loader: Callable[..., Loader] = partial(ShardLoader, rank_info)
    if config.kv_policy is not None:
        loader = partial(PolicyShardLoader, rank_info, PolicySet.of(config.kv_policy))
    return open_model(files, config, loader, sharing=rank_info.local_size)


def _run(models: list[Loader], memory: MemoryBudget, ranks: Ranks, stop: Stop | None) -> Built:
    assert isinstance(models[0], ShardLoader)
    models[0].ranks = ranks
    try:
        (runner, limits), *drafts = build_runners(models, memory)
        if isinstance(runner.forward, Graphs):
            ranks.discard_graphs = runner.forward.discard
        ranks.meet("warmed up")
        ranks.begin_serving()
        if ranks.rank_info.rank:
            follow(runner, ranks)
    except BaseException as error:
        theirs = ranks.trouble()
        ranks.report(error)
        if stop:
            stop()
        ranks.disconnect()
        if theirs and isinstance(error, Exception):
            raise RuntimeError(theirs) from error
        raise
    if ranks.rank_info.rank:
        ranks.disconnect()
        raise SystemExit(0)  # the rest of the program is for rank 0
    return [(LeadRunner(runner, ranks, stop), limits), *drafts]
