"""Builds runners: picks the back end, loads the models, and fits the KV pool to the memory left."""

import math
from collections.abc import Callable, Collection

import torch

from nanoserve.backends.select import select_backend
from nanoserve.cache.layout import Limits
from nanoserve.config import EngineConfig
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.loader import Loader
from nanoserve.runner.graphs import Graphs
from nanoserve.runner.memory import MemoryBudget, explaining_exhaustion, readable
from nanoserve.runner.runner import Runner
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Chunk, SampleRequest, StepPlan
from nanoserve.support.log import logger

Built = list[tuple[Runner, Limits]]


def usual_budget(device: torch.device, least: int, on_cpu: int = 512, on_gpu: int = 8192) -> int:
    """Tokens in a step. Larger steps gain little, and stall running streams."""
    return max(on_cpu if device.type == "cpu" else on_gpu, 2 * least)


def open_model(
    files: ModelFiles, config: EngineConfig, loader: Callable[..., Loader], sharing: int = 1
) -> tuple[Loader, MemoryBudget]:
    """`sharing` is the number of processes that share this machine's memory."""
    backend = select_backend(config)
    memory = MemoryBudget(backend.device, config, sharing)
    return loader(files, config, backend, memory.free), memory


@explaining_exhaustion()
def build_runners(models: list[Loader], memory: MemoryBudget) -> Built:
    """The first model is the engine's. All pools hold as many tokens, within one memory budget."""
    first, config = models[0], models[0].config
    on_gpu = first.backend.device.type != "cpu"
    budget = config.max_num_batched_tokens or usual_budget(first.backend.device, first.least_budget)
    overlap = on_gpu if config.async_scheduling is None else config.async_scheduling
    blocks = _load(models, memory, budget)

    built, length = [], first.shape.max_length
    for model in models:
        pool = blocks * model.groups
        length = model.layout.longest_request(pool, min(length, model.shape.max_length))
        limits = Limits(
            vocab_size=model.shape.vocab_size,
            layout=model.layout,
            num_blocks=pool,
            block_bytes=model.block_bytes,
            max_model_len=length,
            token_budget=budget,
            steps_in_flight=2 if overlap else 1,
        )
        built.append((_warm_runner(model, limits), limits))
    # No request may outgrow the pool: that is why one running alone is never stuck.
    if (served := built[0][1].max_model_len) < first.shape.max_length:
        logger.warning(
            f"max_model_len is lowered from {first.shape.max_length} to the {served} tokens that "
            "the KV pool can serve. For more, raise num_blocks or kv_cache_memory_bytes."
        )
    return built


def _load(models: list[Loader], memory: MemoryBudget, budget: int) -> int:
    """Load the weights, and return how many blocks of all layers there is then room for."""
    first, config, backend = models[0], models[0].config, models[0].backend
    block_bytes = sum(model.groups * model.block_bytes for model in models)
    if (config.kv_cache_memory_bytes or math.inf) < block_bytes:
        raise ValueError(f"kv_cache_memory_bytes is less than one block, which takes {block_bytes}")
    for model in models:
        model.load()

    chunks = min(config.max_num_seqs, budget)
    size = min(-(-budget // chunks), first.shape.max_length)
    # Fixed drafts multiply the rows of logits. Adaptive ones appear only in small batches.
    draws = min(size, 1 + (config.num_speculative_tokens or 0))
    weights = sum(model.weight_bytes for model in models)
    blocks = memory.count_blocks(
        block_bytes, weights, lambda: warm_up(first.runner(1), chunks, size, size, draws)
    )
    slots = first.layout.block_size * max(model.groups for model in models)
    blocks = first.agree_on(min(blocks, (2**31 - 1) // slots))  # they are int32
    logger.info(
        f"{first.name} on {backend.device} with the {backend.name} back end; the KV pool "
        f"holds {blocks * first.layout.block_size:,} tokens in {readable(blocks * block_bytes)}."
    )
    return blocks


def _warm_runner(model: Loader, limits: Limits) -> Runner:
    runner, config, length = model.runner(limits.num_blocks), model.config, limits.max_model_len
    on_gpu = model.backend.device.type != "cpu"
    if on_gpu and model.backend.traits.graphs and not config.enforce_eager:
        chunks = min(config.max_num_seqs, limits.token_budget)
        _record_graphs(runner, chunks, length, model.decode_sizes)
    # Compile or load the kernels now. A GPU has variants for long chunks and long contexts.
    for new, context in [(1, 1), (1, 512), (32, 32), (32, 512)] if on_gpu else [(1, 1)]:
        warm_up(runner, 1, min(new, length), min(context, length))
    return runner


@torch.inference_mode()
def _record_graphs(runner: Runner, chunks: int, length: int, sizes: Collection[int] = (1,)) -> None:
    shape = len(runner.layout.windows), chunks, runner.layout.blocks_for(length)
    tables = torch.zeros(shape, dtype=torch.int32, device=runner.backend.device)
    with runner.backend.running():
        runner.forward = Graphs(runner.forward, tables, length, sorted(sizes))


def warm_up(runner: Runner, chunks: int, size: int, context: int, draws: int = 1) -> None:
    """A step with the hungriest sampling, all in block 0, which nobody holds yet."""
    params = SamplingParams(top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)
    tables = ((0,) * runner.layout.blocks_for(context),) * len(runner.layout.windows)
    drawn = (SampleRequest(params, 0, frozenset()),) * draws
    chunk = Chunk("", context - size, size, (0,) * size, tables, drawn, None)
    runner.launch(StepPlan((chunk,) * chunks)).wait()
