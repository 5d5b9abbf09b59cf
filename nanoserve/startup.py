"""Starts the workers: check the models, load them, and give the memory that is left to KV pools.

The first model is the engine's own, and any other is a feature's, such as a draft model. Their
pools all hold the same number of tokens.
"""

import math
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
from nanoserve.step import Chunk, History, SampleSpec, StepPlan
from nanoserve.support.host import readable
from nanoserve.support.log import logger

MANY_ROWS = 96  # a GPU has other kernels for a step of this size than for one row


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
    for feature in features:
        feature.check_machine()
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
    requested_bytes = checked[0].loader.resolved.config.kv_cache_memory_bytes
    minimum_bytes = _bytes_per_block_of_tokens(checked)
    if requested_bytes and requested_bytes < minimum_bytes:
        raise ValueError(
            f"kv_cache_memory_bytes is less than one block, which takes {minimum_bytes}"
        )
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
    resolved_models = [model.loader.resolved for model in models]
    resolved = resolved_models[0]

    def run_largest_step() -> None:
        num_chunks = resolved.max_chunks
        size = min(math.ceil(resolved.token_budget / num_chunks), resolved.local_model.max_length)
        worker = models[0].worker(1, profiling=True)
        warm_up(worker, num_chunks, size, num_samples=min(size, resolved.samples_per_chunk))

    weight_bytes = sum(each.weight_bytes for each in resolved_models)
    blocks = memory.count_blocks(
        _bytes_per_block_of_tokens(models), weight_bytes, run_largest_step, resolved.uses_graphs
    )
    if not (resolved.config.num_blocks or resolved.config.kv_cache_memory_bytes):
        blocks = min([blocks, *(needs.most_blocks(resolved) for needs in resolved.needs)])
    slots_per_block = resolved.layout.block_size * max(
        len(each.layout.windows) for each in resolved_models
    )
    return min(blocks, (2**31 - 1) // slots_per_block)  # a slot mapping is int32


def make_workers(models: Sequence[LoadedModel], num_blocks: int) -> list[Worker]:
    resolved = models[0].loader.resolved
    backend = resolved.backend
    pool_bytes = num_blocks * _bytes_per_block_of_tokens(models)
    clauses = [
        f"{resolved.checkpoint.name} on {backend.device} with the {backend.name} back end",
        f"the KV pool holds {num_blocks * resolved.layout.block_size:,} tokens in "
        f"{readable(pool_bytes)}",
        *(feature.describe(resolved, pool_bytes) for feature in models[0].features),
        f"the seed is {resolved.config.seed}.",
    ]
    logger.info("; ".join(filter(None, clauses)))
    workers = []
    for model in models:
        worker = model.worker(num_blocks)
        warm_up(worker, num_chunks=1, chunk_size=1)  # which compiles or loads the kernels
        if resolved.gpu:
            size = min(MANY_ROWS, worker.limits.max_model_len, worker.limits.token_budget)
            warm_up(worker, num_chunks=1, chunk_size=size)
        workers.append(worker)
    served = workers[0].limits.max_model_len
    if served < resolved.local_model.max_length:
        logger.warning(
            f"max_model_len is lowered from {resolved.local_model.max_length} to the {served} "
            "tokens that the KV pool can serve. For more, raise num_blocks or "
            "kv_cache_memory_bytes."
        )
    return workers


def warm_up(worker: Worker, num_chunks: int, chunk_size: int, num_samples: int = 1) -> None:
    """Run a step with the sampling that takes most memory. Its few blocks are still free."""
    layout = worker.limits.layout
    params = SamplingParams(top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)
    history = History(prompt=b"", output=b"", last_in_flight=False)
    spec = SampleSpec(params, noise_key=0, history=history)
    depth = layout.blocks_for(chunk_size)
    chunk = Chunk(
        request_id="",
        start=0,
        size=chunk_size,
        token_ids=(0,) * chunk_size,
        tables=tuple((group,) * depth for group in range(len(layout.windows))),
        sample_specs=(spec,) * num_samples,
        scoring=None,
    )
    worker.launch(StepPlan((chunk,) * num_chunks)).wait()


def _bytes_per_block_of_tokens(models: Sequence[CheckedModel] | Sequence[LoadedModel]) -> int:
    """Bytes for `block_size` tokens in all layers of all models."""
    resolved_models = [model.loader.resolved for model in models]
    return sum(len(each.layout.windows) * each.block_bytes for each in resolved_models)


def _runner_hooks(
    features: Sequence[Feature], resolved: Resolved, model: Decoder, kv: Tensor
) -> list[RunnerHook]:
    hooks = [feature.runner_hook(resolved, model, kv) for feature in features]
    return [hook for hook in hooks if hook]
