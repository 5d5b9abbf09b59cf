"""Fits the KV pool to the memory that the weights leave, and gets runners ready for a first step.

The first loader is that of the engine's model, and any other is a draft model's. Their pools all
hold the same number of tokens.
"""

from collections.abc import Sequence
from functools import partial

import torch

from nanoserve.cache.layout import Limits
from nanoserve.config import MAX_DRAFTS
from nanoserve.loading.loader import Loader
from nanoserve.loading.resolved import Resolved
from nanoserve.runner.graphs import HeadGraphs, LayerGraphs
from nanoserve.runner.memory import MemoryBudget
from nanoserve.runner.runner import Runner
from nanoserve.runner.tables import DeviceTables
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Chunk, SampleRequest, StepPlan
from nanoserve.support.host import readable
from nanoserve.support.log import logger


def _bytes_per_block(loaders: Sequence[Loader]) -> int:
    """Bytes for `block_size` tokens in all layers, which is the unit of `num_blocks`."""
    return sum(len(x.resolved.layout.windows) * x.resolved.block_bytes for x in loaders)


def load_weights(loaders: Sequence[Loader]) -> None:
    given = loaders[0].resolved.config.kv_cache_memory_bytes
    least = _bytes_per_block(loaders)
    if given and given < least:
        raise ValueError(f"kv_cache_memory_bytes is less than one block, which takes {least}")
    for loader in loaders:
        loader.load()


def count_blocks(loaders: Sequence[Loader], memory: MemoryBudget) -> int:
    r = loaders[0].resolved
    chunks = min(r.config.max_num_seqs, r.token_budget)
    size = min(-(-r.token_budget // chunks), r.local_model.max_length)
    # Each draft adds a row of logits. Adaptive drafts occur only in small batches.
    samples = min(size, 1 + (r.config.num_speculative_tokens or 0))
    blocks = memory.count_blocks(
        _bytes_per_block(loaders),
        weight_bytes=sum(loader.resolved.weight_bytes for loader in loaders),
        largest_step=lambda: warm_up(loaders[0].runner(1), chunks, size, samples),
        graphs=r.uses_graphs,
    )
    per_block = r.layout.block_size * max(len(loader.resolved.layout.windows) for loader in loaders)
    return min(blocks, (2**31 - 1) // per_block)  # a slot mapping is int32


def start_runners(loaders: Sequence[Loader], blocks: int) -> list[tuple[Runner, Limits]]:
    first = loaders[0].resolved
    logger.info(
        f"{loaders[0].name} on {first.backend.device} with the {first.backend.name} back end; the "
        f"KV pool holds {blocks * first.layout.block_size:,} tokens in "
        f"{readable(blocks * _bytes_per_block(loaders))}; the seed is {first.config.seed}."
    )
    started = [_start_runner(loader, blocks) for loader in loaders]
    if (served := started[0][1].max_model_len) < first.local_model.max_length:
        logger.warning(
            f"max_model_len is lowered from {first.local_model.max_length} to the {served} tokens "
            "that the KV pool can serve. For more, raise num_blocks or kv_cache_memory_bytes."
        )
    return started


def _start_runner(loader: Loader, blocks: int) -> tuple[Runner, Limits]:
    r = loader.resolved
    config = loader.resolved.config
    blocks *= len(r.layout.windows)  # in the pool, each layer group has blocks of its own
    # No request may outgrow the pool, so one that runs alone is never stuck.
    length = r.layout.longest_request(blocks, r.local_model.max_length)
    runner = loader.runner(blocks)
    if r.gpu:
        prepare_for_gpu(runner, r, length)
    # Compile or load the kernels now. A GPU has other tiles for many rows.
    for size in (1, min(96, length, r.token_budget)) if r.gpu else (1,):
        warm_up(runner, 1, size)
    return runner, Limits(
        vocab_size=r.local_model.vocab_size,
        layout=r.layout,
        num_blocks=blocks,
        block_bytes=r.block_bytes,
        max_model_len=length,
        token_budget=r.token_budget,
        overlap=bool(r.gpu) if config.async_scheduling is None else config.async_scheduling,
    )


@torch.inference_mode()
def prepare_for_gpu(runner: Runner, r: Resolved, length: int) -> None:
    """Keep the block tables on the device, and record graphs."""
    chunks = min(r.config.max_num_seqs, r.token_budget)
    device = r.backend.device
    shape = len(runner.layout.windows), chunks, runner.layout.blocks_for(length)
    runner.tables = DeviceTables(device, *shape)
    if not r.uses_graphs:
        return
    tokens = min(r.token_budget, chunks * length)
    # Each draft adds a sampled row. Adaptive drafts occur only in small batches.
    samples = max(chunks * (1 + (r.config.num_speculative_tokens or 0)), 1 + MAX_DRAFTS)
    tables = torch.zeros(shape, dtype=torch.int32, device=device)
    forward = partial(runner.model.forward, caches=runner.caches)
    with runner.backend.running():
        runner.layer_graphs = LayerGraphs(forward, runner.planner, tables, tokens, length)
        runner.head_graphs = HeadGraphs(runner.model, min(samples, tokens))


def warm_up(runner: Runner, chunks: int, size: int, samples: int = 1) -> None:
    """Run a step with the sampling that takes most memory. It uses block 0, which is still free."""
    params = SamplingParams(top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)
    tables = ((0,) * runner.layout.blocks_for(size),) * len(runner.layout.windows)
    requests = (SampleRequest(params, 0),) * samples
    chunk = Chunk("", 0, size, (0,) * size, tables, requests, None)
    runner.launch(StepPlan((chunk,) * chunks)).wait()
