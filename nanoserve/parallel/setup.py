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
from nanoserve.log import logger
from nanoserve.model_files import ModelFiles
from nanoserve.models.loading import FAMILIES
from nanoserve.parallel.launch import Stop, join_torchrun, own_seat, portable, start_workers
from nanoserve.parallel.loader import PolicyShardLoader, ShardLoader, seated
from nanoserve.parallel.ranks import LOOPBACK, Ranks, Seat
from nanoserve.parallel.runner import LeadRunner, follow
from nanoserve.runner.graphs import Graphs
from nanoserve.runner.loader import Loader
from nanoserve.runner.memory import MemoryBudget
from nanoserve.runner.setup import Built, build_runners, open_model
from nanoserve.speculative.setup import open_draft
from nanoserve.stages.stages import Stages


@contextmanager
def in_company(config: EngineConfig) -> Iterator[Ranks | None]:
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
    seat, device = own_seat(config.tensor_parallel_size), select_device(config)
    if ranks and device.type == "cuda" and ":" not in config.device:
        device = torch.device("cuda", 0)  # a script may have chosen its own rank's card already
    config = replace(config, device=str(device))
    target, memory = _open(files, config, seat)
    models = [target, *open_draft(None if seat.rank else draft, target, memory)]
    stop = None
    if ranks is None:
        # Workers draft and evict nothing, but must expect the same shapes of steps.
        drafting = None if config.speculative_model is None else "ngram"
        theirs = replace(config, speculative_model=drafting, prefix_cache_eviction="lru")
        briefing = portable(files.folder.absolute(), theirs, type(target.family))
        ranks, stop = start_workers(seat, briefing)
    return target, _run(models, memory, ranks, stop)


def work(port: int, rank: int, size: int, briefing: bytes) -> None:
    seat = Seat(rank=rank, size=size, local_rank=rank, local_size=size)
    ranks = Ranks(seat, dist.TCPStore(LOOPBACK, port, use_libuv=False))
    try:
        folder, config, family = pickle.loads(briefing)
        FAMILIES.append(family)
        target, memory = _open(ModelFiles(folder), config, seat)
        _run([target], memory, ranks, None)
    except Exception as error:
        ranks.report(error)


def _open(files: ModelFiles, config: EngineConfig, seat: Seat) -> tuple[Loader, MemoryBudget]:
    if seat.rank:
        logger.setLevel(logging.ERROR)  # rank 0 says the same
    config = seated(config, seat, torch.device(config.device))
    loader: Callable[..., Loader] = partial(ShardLoader, seat)
    if config.kv_policy is not None:
        loader = partial(PolicyShardLoader, seat, Stages.of(config.kv_policy))
    return open_model(files, config, loader, sharing=seat.local_size)


def _run(models: list[Loader], memory: MemoryBudget, ranks: Ranks, stop: Stop | None) -> Built:
    assert isinstance(models[0], ShardLoader)
    models[0].ranks = ranks
    try:
        (runner, limits), *drafts = build_runners(models, memory)
        if isinstance(runner.forward, Graphs):
            ranks.discard_graphs = runner.forward.discard
        ranks.meet("warmed up")
        ranks.begin_serving()
        if ranks.seat.rank:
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
    if ranks.seat.rank:
        ranks.disconnect()
        raise SystemExit(0)  # the rest of the program is for rank 0
    return [(LeadRunner(runner, ranks, stop), limits), *drafts]
