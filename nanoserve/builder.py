"""Puts an engine together, and imports each feature only if an option asks for it."""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nanoserve.backends.select import select_backend
from nanoserve.cache.layout import Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool, EvictionOrder, LeastRecentlyUsed
from nanoserve.config import EngineConfig
from nanoserve.loading.checkpoint import Checkpoint, open_folder
from nanoserve.loading.files import ADAPTER_CONFIG, INDEX, WEIGHTS, ModelFiles
from nanoserve.loading.loader import Loader, Plugin
from nanoserve.loading.models import LocalModels, Models
from nanoserve.loading.runners import count_blocks, load_weights, start_runners
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.runner.block_bytes import LocalBlockBytes
from nanoserve.runner.executor import Executor
from nanoserve.runner.memory import MemoryBudget, explaining_out_of_memory
from nanoserve.scheduler import Scheduler
from nanoserve.seams.host import HostMemory
from nanoserve.seams.layers import LayerKinds, MakeExperts, Recurrence
from nanoserve.seams.scheduler import SchedulerHooks
from nanoserve.session.adapters import no_adapters
from nanoserve.session.inputs import InputProcessor
from nanoserve.step import Event
from nanoserve.support.guard import Guard
from nanoserve.support.startup import once
from nanoserve.text import sandbox
from nanoserve.text.replies import Structure
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanoserve.features.parallel.feature import TensorParallel

_GGUF_NAME = re.compile(r"(\.gguf|..:[\w.-]+)$", re.IGNORECASE)  # a file, or org/repo:Q4_K_M
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # of early GPTQ and AWQ tools


@dataclass(frozen=True)
class Parts:
    inputs: InputProcessor
    scheduler: Scheduler
    runner: Executor
    limits: Limits
    host: HostMemory
    models: Models
    close: Callable[[], None]  # finishes writing to disk, and stops any tensor-parallel workers
    check_ranks: Callable[[], None]  # raises if a tensor-parallel worker is lost


def build(
    model: str | os.PathLike[str],
    config: EngineConfig,
    guard: Guard,
    parallel: "TensorParallel | None" = None,  # passed in by a worker process
) -> Parts:
    if config.seed is None:  # or replicas and restarts would all draw the same samples
        config = replace(config, seed=secrets.randbits(48))
    order: EvictionOrder = LeastRecentlyUsed()
    policies = speculation = offload = quantization = lora = None
    if config.prefix_cache_eviction != "lru":
        from nanoserve.features.eviction import eviction_order

        order = eviction_order(config.prefix_cache_eviction)
    if config.kv_policy is not None:
        from nanoserve.features.kv_policies.feature import KVPolicies

        policies = KVPolicies(config.kv_policy)
    if config.tool_call_parser or config.reasoning_parser:
        from nanoserve.features.structured.formats import check_overrides

        check_overrides(config)
    if config.tensor_parallel_size > 1 and parallel is None:
        from nanoserve.features.parallel.feature import TensorParallel

        parallel = TensorParallel.join(config.tensor_parallel_size)

    with parallel.starting() if parallel else nullcontext(), explaining_out_of_memory():
        checkpoint = open_checkpoint(model, config.revision, config.download_dir)
        _check_format(checkpoint, config.load_format)
        tokenizer = _choose_tokenizer(checkpoint, config)
        if config.quantization and (checkpoint.quantization or config.quantization != "int8"):
            from nanoserve.features.quantized.feature import Quantization

            quantization = Quantization(checkpoint, config.quantization)
            config = replace(config, quantization=quantization.rounding)
        if config.enable_lora or checkpoint.adapter:
            from nanoserve.features.lora.feature import Lora

            lora = Lora(config, checkpoint.adapter, parallel.plugin if parallel else None)
            config = replace(config, enable_lora=True, max_lora_rank=lora.max_rank)
        if config.speculative_model is not None:
            from nanoserve.features.speculative.feature import Speculation

            speculation = Speculation(
                config, tokenizer, open_checkpoint, bool(checkpoint.bytes_per_weight)
            )
        leads = not (parallel and parallel.rank.index)  # rank 0 alone drafts and offloads
        only_a_cap = policies and policies.uses_host and not config.enable_prefix_caching
        if leads and (config.kv_offloading_size or config.kv_cache_dir) and not only_a_cap:
            from nanoserve.features.offload.feature import Offload

            offload = Offload(config)
        config = parallel.own_config(config) if parallel else config
        backend = select_backend(config)
        memory = MemoryBudget(backend.device, config, parallel.rank.local_size if parallel else 1)
        # int4 rounds before the weights are sharded, so that all ranks' parts are those of one.
        plugins = [f.plugin for f in (quantization, parallel, policies, offload, lora) if f]
        if config.quantization == "int8":
            plugins.append(_int8_plugin())
        loaders = [Loader(checkpoint, config, backend, memory.free, _KINDS, plugins)]
        if speculation and leads:
            loaders += speculation.draft_loaders(
                loaders[0].resolved, memory.free, _KINDS, _int8_plugin
            )

        # Every check has passed. Now the slow part starts.
        if parallel:
            parallel.start_workers(build, checkpoint.path, config, type(loaders[0].family))
        load_weights(loaders)
        count = partial(count_blocks, loaders, memory)
        blocks = parallel.agree_on(backend.device, count) if parallel else count()
        runners = start_runners(loaders, blocks)
        runner, limits = runners[0]
        local = LocalModels(loaders, runners)
        leader = parallel.lead_or_follow(runner, local, guard) if parallel else None

    pool = BlockPool(limits.num_blocks, order)
    events = list[Event]()
    host = HostMemory.of(config)
    policy = policies.start(loaders[0].resolved, limits, pool, host, events) if policies else None
    scheduler_hooks: SchedulerHooks | None
    block_hooks, scheduler_hooks, check_prompt = policy or (None, None, None)
    caching = config.enable_prefix_caching
    manager = BlockManager(pool, limits.layout, caching=caching, hooks=block_hooks)
    if limits.layout.max_ahead and caching:
        from nanoserve.features.shared_states import WaitForSnapshots

        scheduler_hooks = WaitForSnapshots(manager)
    scheduler = Scheduler(
        manager,
        token_budget=limits.token_budget,
        max_running=config.max_num_seqs,
        hooks=lora.hooks(scheduler_hooks) if lora else scheduler_hooks,
        order=lora.admission_order() if lora else None,
        drafter=speculation.drafter(runners, manager.room, guard) if speculation else None,
        events=events,
    )

    @once
    def structure() -> Structure:  # requests ask for this feature, and options need not
        from nanoserve.features.structured.feature import Structured

        assert tokenizer
        return Structured(tokenizer, limits.vocab_size, config, scheduler)

    adapters = lora.open if lora else no_adapters
    inputs = InputProcessor(
        checkpoint, tokenizer, limits, config, check_prompt, structure, adapters
    )
    executor: Executor = leader or runner
    closing = ExitStack()
    closing.callback(sandbox.Lease().release)
    if leader:
        closing.callback(leader.close)
    if offload:
        kv = leader or LocalBlockBytes(runner)
        executor = offloading = offload.start(loaders[0], executor, kv, scheduler, host, events)
        closing.callback(offloading.tiers.close)
    if lora:
        executor = lora.executor(executor, scheduler)
    on_update = partial(offload.on_update, loaders[0]) if offload else lambda: None
    models = Models(checkpoint, local, leader.on_all_ranks if leader else None, on_update)
    check_ranks = leader.check_ranks if leader else lambda: None
    return Parts(inputs, scheduler, executor, limits, host, models, closing.close, check_ranks)


def _experts(*given: Any) -> MakeExperts:
    from nanoserve.families.experts.feature import experts_for

    return experts_for(*given)


def _recurrence(*given: Any) -> Recurrence:
    from nanoserve.families.recurrent.feature import recurrence_for

    return recurrence_for(*given)


_KINDS = LayerKinds(_experts, _recurrence)


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, cache: str | None = None
) -> Checkpoint:
    if is_gguf(model):
        from nanoserve.features.quantized.gguf.checkpoint import open_gguf

        return open_gguf(os.fspath(model), revision, cache)
    files = _model_or_adapter(model, revision, cache)
    if files.find(ADAPTER_CONFIG) and not any(map(files.find, (WEIGHTS, INDEX))):
        from nanoserve.features.lora.files import with_base_model

        return with_base_model(files, open_checkpoint)
    checkpoint = open_folder(files)
    levels = checkpoint.config, checkpoint.config.get("text_config") or {}
    says_so = any(level.get(key) for level in levels for key in _QUANTIZATION_KEYS)
    if says_so or any(map(files.find, _QUANTIZATION_FILES)):
        from nanoserve.features.quantized.safetensors.checkpoint import open_quantized

        return open_quantized(checkpoint, files)
    return checkpoint


def _int8_plugin() -> Plugin:
    from nanoserve.features.quantized.feature import int8_plugin

    return int8_plugin()


def _check_format(checkpoint: Checkpoint, asked: str) -> None:
    found = "gguf" if checkpoint.quantization == "gguf" else "safetensors"
    if asked not in ("auto", "dummy", found):
        raise ValueError(
            f"load_format={asked!r}, but {checkpoint.name} is in the format {found!r}. Leave it "
            "out, and name a GGUF file by its path, or like org/repo:Q4_K_M"
        )


def _model_or_adapter(
    model: str | os.PathLike[str], revision: str | None, cache: str | None
) -> ModelFiles:
    """On the hub, an adapter has no config.json."""
    try:
        return ModelFiles(model, revision, cache)
    except FileNotFoundError:
        with suppress(OSError):
            return ModelFiles(model, revision, cache, ADAPTER_CONFIG)
        raise


def is_gguf(model: object) -> bool:
    """By its name; or by its first bytes, since Ollama's files have no suffix."""
    path = os.path.expanduser(str(model))
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(4) == b"GGUF":
                return True
    return bool(_GGUF_NAME.search(path)) and not os.path.isdir(path)


def _choose_tokenizer(checkpoint: Checkpoint, config: EngineConfig) -> Tokenizer | None:
    """The model's own, unless the options name another or want none."""
    if config.skip_tokenizer_init:
        return None
    if (config.tokenizer or checkpoint.name) == checkpoint.name and not config.tokenizer_revision:
        return checkpoint.read_tokenizer()
    name = config.tokenizer or checkpoint.name
    anchor = "tokenizer.json"
    if _GGUF_NAME.search(name):
        return open_checkpoint(
            name, config.tokenizer_revision, config.download_dir
        ).read_tokenizer()
    files = ModelFiles(name, config.tokenizer_revision, config.download_dir, anchor)
    if files.folder.absolute() != checkpoint.path:
        files.require(anchor)
    return load_tokenizer(files)
