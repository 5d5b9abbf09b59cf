"""Starts the workers: check the models, load them, and give the memory that is left to KV pools.

The first model is the engine's own, and any other is a feature's, such as a draft model. Their
pools all hold the same number of tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.backends.select import select_backend
from nanoserve.feature import Feature, Setup
from nanoserve.hooks import RunnerHook
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.loader import Loader, open_model
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder
from nanoserve.runner.memory import MemoryBudget
from nanoserve.runner.worker import Worker
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Chunk, History, SampleRequest, StepPlan
from nanoserve.support.host import readable
from nanoserve.support.log import logger


class CheckedModel(NamedTuple):
    loader: Loader
    features: Sequence[Feature]


class LoadedModel(NamedTuple):
    loader: Loader
    features: Sequence[Feature]
    decoder: Decoder

    def worker(self, num_blocks: int, *, profiling: bool = False) -> Worker:
        make_hooks = partial(_runner_hooks, self.features, self.loader.resolved)
        return Worker(self.loader, self.decoder, num_blocks, make_hooks, profiling=profiling)


def start_workers(setup: Setup, features: Sequence[Feature]) -> list[Worker]:
    backend = select_backend(setup.config)
    memory = MemoryBudget(backend.device, setup.config)
    checked = check_models(setup, features, backend, memory.free)
    models = load_models(checked)
    return make_workers(models, count_blocks(models, memory))


def check_models(
    setup: Setup, features: Sequence[Feature], backend: Backend, free_memory: int
) -> list[CheckedModel]:
    """Every refusal that needs no weights comes from here, before the slow part starts."""
    needs = [feature.needs for feature in features]
    loader = open_model(setup.checkpoint, setup.config, backend, needs, free_memory)
    models = [CheckedModel(loader, features)]
    for feature in features:
        for checkpoint, config in feature.extra_models(loader.resolved):
            extra = setup.for_extra_model(checkpoint, config)
            left = free_memory - sum(model.loader.resolved.weight_bytes for model in models)
            models += check_models(extra, setup.make_features(extra), backend, left)
    return models


def load_models(checked: Sequence[CheckedModel]) -> list[LoadedModel]:
    given = checked[0].loader.resolved.config.kv_cache_memory_bytes
    least = _bytes_per_block(checked)
    if given and given < least:
        raise ValueError(f"kv_cache_memory_bytes is less than one block, which takes {least}")
    models = []
    for loader, features in checked:
        transforms: list[WeightTransform] = []
        for feature in features:
            if transform := feature.weight_transform(loader.resolved, tuple(transforms)):
                transforms.append(transform)
        loader = replace(loader, transforms=transforms)
        models.append(LoadedModel(loader, features, loader.load()))
    return models


def count_blocks(models: Sequence[LoadedModel], memory: MemoryBudget) -> int:
    """The size of the pools, in units of `block_size` tokens."""
    every = [model.loader.resolved for model in models]
    resolved = every[0]

    def run_largest_step() -> None:
        chunks = resolved.max_chunks
        size = min(-(-resolved.token_budget // chunks), resolved.local_model.max_length)
        worker = models[0].worker(1, profiling=True)
        warm_up(worker, chunks, size, min(size, resolved.samples_per_chunk))

    weight_bytes = sum(each.weight_bytes for each in every)
    blocks = memory.count_blocks(
        _bytes_per_block(models), weight_bytes, run_largest_step, resolved.uses_graphs
    )
    slots_per_block = resolved.layout.block_size * max(len(each.layout.windows) for each in every)
    return min(blocks, (2**31 - 1) // slots_per_block)  # a slot mapping is int32


def make_workers(models: Sequence[LoadedModel], num_blocks: int) -> list[Worker]:
    resolved = models[0].loader.resolved
    backend = resolved.backend
    logger.info(
        f"{resolved.checkpoint.name} on {backend.device} with the {backend.name} back end; the "
        f"KV pool holds {num_blocks * resolved.layout.block_size:,} tokens in "
        f"{readable(num_blocks * _bytes_per_block(models))}; the seed is {resolved.config.seed}."
    )
    workers = []
    for model in models:
        worker = model.worker(num_blocks)
        warm_up(worker, 1, 1)  # which compiles or loads the kernels
        if resolved.gpu:  # it has other kernels for many rows
            warm_up(worker, 1, min(96, worker.limits.max_model_len, worker.limits.token_budget))
        workers.append(worker)
    served = workers[0].limits.max_model_len
    if served < resolved.local_model.max_length:
        logger.warning(
            f"max_model_len is lowered from {resolved.local_model.max_length} to the {served} "
            "tokens that the KV pool can serve. For more, raise num_blocks or "
            "kv_cache_memory_bytes."
        )
    return workers


def warm_up(worker: Worker, chunks: int, size: int, samples: int = 1) -> None:
    """Run a step with the sampling that takes most memory. It uses block 0, which is still free."""
    layout = worker.limits.layout
    params = SamplingParams(top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)
    sample = SampleRequest(params, 0, history=History(b"", b"", False))
    tables = ((0,) * layout.blocks_for(size),) * len(layout.windows)
    chunk = Chunk("", 0, size, (0,) * size, tables, (sample,) * samples, None)
    worker.launch(StepPlan((chunk,) * chunks)).wait()


def _bytes_per_block(models: Sequence[CheckedModel] | Sequence[LoadedModel]) -> int:
    """Bytes for `block_size` tokens in all layers of all models."""
    every = [model.loader.resolved for model in models]
    return sum(len(each.layout.windows) * each.block_bytes for each in every)


def _runner_hooks(
    features: Sequence[Feature], resolved: Resolved, model: Decoder, kv: Tensor
) -> list[RunnerHook]:
    hooks = [feature.runner_hook(resolved, model, kv) for feature in features]
    return [hook for hook in hooks if hook]
