"""Puts an engine together. The tables here are the only places in the core that name a feature."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from nanoserve import startup
from nanoserve.backends.select import is_batch_invariant
from nanoserve.cache.eviction import eviction_order
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.config import EngineConfig
from nanoserve.core import EngineCore
from nanoserve.feature import Feature, Parts, Scope, Setup
from nanoserve.loading import sources
from nanoserve.loading.checkpoint import Checkpoint, open_folder
from nanoserve.runner.memory import return_memory
from nanoserve.runner.worker import Worker, explaining_out_of_memory
from nanoserve.scheduler import Scheduler
from nanoserve.session.inputs import InputProcessor
from nanoserve.session.session import Session
from nanoserve.session.training import Training
from nanoserve.support.guard import Guard
from nanoserve.support.host_budget import HostMemory
from nanoserve.support.once import once
from nanoserve.text import sandbox


class FeatureEntry(NamedTuple):
    name: str  # in `features/`. It is imported only if it is wanted
    wanted_at_start: Callable[[Setup], object]
    scopes: tuple[Scope, ...] = ("engine",)
    on_demand: str = ""  # under this name, it is also added when the first request needs it
    reads_model: bool = False  # it is made last, so that bad options are refused before a download


_RANKS: tuple[Scope, ...] = ("engine", "rank")
_MODELS: tuple[Scope, ...] = ("engine", "rank", "model")

# Hooks and weight transforms are called in this order, except that a grammar's drafter goes first.
# So `Quantization` rounds to int4 before the weights are cut for the ranks, and `Int8` after that.
FEATURES = (
    FeatureEntry("quantized.feature:Quantization", lambda s: s.config.quantization, _MODELS),
    FeatureEntry(
        "parallel.feature:TensorParallel", lambda s: s.config.tensor_parallel_size > 1, _RANKS
    ),
    FeatureEntry("quantized.feature:Int8", lambda s: s.config.quantization == "int8", _MODELS),
    FeatureEntry("priority.feature:Priority", lambda s: s.config.scheduling_policy == "priority"),
    FeatureEntry(
        "lora.feature:Lora",
        lambda s: s.config.enable_lora or s.checkpoint.adapter,
        _RANKS,
        reads_model=True,
    ),
    FeatureEntry(
        "kv_policies.feature:KVPolicies", lambda s: s.config.kv_policy is not None, _RANKS
    ),
    FeatureEntry(
        "offload.feature:Offload", lambda s: s.config.kv_offloading_size or s.config.kv_cache_dir
    ),
    FeatureEntry(
        "shared_states.feature:SharedStates",
        lambda s: s.model_config.is_recurrent,
        reads_model=True,
    ),
    FeatureEntry(
        "structured.feature:Structured",
        lambda s: s.config.tool_call_parser or s.config.reasoning_parser,
        on_demand="structured",
    ),
    FeatureEntry(
        "speculative.feature:Speculation",
        lambda s: _wants_drafts(s.config) and not _only_pools(s),
        reads_model=True,
    ),
    FeatureEntry(
        "pooling.feature:Pooling", lambda s: _only_pools(s), on_demand="pooling", reads_model=True
    ),
    FeatureEntry("processors.feature:LogitsProcessors", lambda _: False, on_demand="processors"),
)

# The features that read other kinds of checkpoint than a folder of floats.
READERS = {
    "gguf": "quantized.gguf.checkpoint:open_gguf",
    "adapter": "lora.files:with_base_model",
    "quantized": "quantized.safetensors.checkpoint:open_quantized",
    "modules": "pooling.recipe:with_modules",
}
# The feature that rounds a loaded linear layer to fewer bits.
COPIER = "quantized.cpu.copies:copy_in_fewer_bits"


def build(model: sources.ModelName, config: EngineConfig) -> Session:
    order = eviction_order(config.prefix_cache_eviction)
    with ExitStack() as cleanup:
        cleanup.callback(return_memory)
        setup = Setup(
            config=config,
            read_checkpoint=partial(open_checkpoint, model, config.revision, config.download_dir),
            cleanup=cleanup,
            open_checkpoint=open_checkpoint,
            make_features=make_features,
            copy_linear=_copy_linear,
        )
        features = make_features(setup)
        tokenizer = setup.tokenizer  # a bad one is refused before the weights load
        workers = _start_workers(setup, features)
        worker = workers[0]
        limits = worker.limits

        pool = BlockPool(limits.num_blocks, order)
        parts = Parts(
            workers=workers,
            blocks=BlockManager(pool, limits.layout, caching=config.enable_prefix_caching),
            guard=Guard(whole_steps=not worker.is_interruptible),
            host=HostMemory.of(config.kv_offloading_size),
        )
        for feature in features:
            feature.attach(parts)
        scheduler = Scheduler(
            parts.blocks,
            token_budget=limits.token_budget,
            max_running=config.max_num_seqs,
            hooks=parts.scheduler_hooks,
            drafters=parts.drafters,
            events=parts.events,
            stats=parts.stats,
        )
        core = EngineCore(
            scheduler,
            worker,
            overlap=worker.resolved.overlaps_steps,
            interruptible=parts.guard.interruptible,
        )

        on_demand = {
            entry.on_demand: once(partial(_add_on_demand, entry, setup, features, parts))
            for entry in FEATURES
            if entry.on_demand
        }
        inputs = InputProcessor(setup.checkpoint, tokenizer, limits, config, features, on_demand)
        training = Training(workers, scheduler, features)
        cleanup.callback(sandbox.Lease().release)  # of the processes that render chat templates
        cleanup.callback(workers.clear)
        return Session(core, inputs, training, parts.guard, parts.host, cleanup.pop_all())


def make_features(setup: Setup, *given: Feature) -> list[Feature]:
    """Those that the setup wants. One that is `given` stands in for a new one of its class."""
    by_class = {type(feature): feature for feature in given}
    features = {}
    for entry in sorted(FEATURES, key=lambda entry: entry.reads_model):
        if setup.scope in entry.scopes and entry.wanted_at_start(setup):
            kind = _from_features(entry.name)
            features[entry] = by_class.get(kind) or kind(setup)
    return [features[entry] for entry in FEATURES if entry in features]


def open_checkpoint(
    model: sources.ModelName, revision: str | None = None, cache: str | None = None
) -> Checkpoint:
    if sources.is_gguf(model):
        return _read("gguf", os.fspath(model), revision, cache)
    files = sources.model_or_adapter_files(model, revision, cache)
    if sources.is_adapter(files):
        return _read("adapter", files, open_checkpoint)
    checkpoint = open_folder(files)
    if sources.is_quantized(checkpoint, files):
        checkpoint = _read("quantized", checkpoint, files)
    return _read("modules", checkpoint) if files.find("modules.json") else checkpoint


def _start_workers(setup: Setup, features: list[Feature]) -> list[Worker]:
    with explaining_out_of_memory():
        for feature in features:
            if workers := feature.start_workers(features):
                return workers
        return startup.start_workers(setup, features)


def _add_on_demand(entry: FeatureEntry, setup: Setup, features: list[Feature], parts: Parts) -> Any:
    """Any thread may call it. The hooks are attached before the next step starts."""
    kind = _from_features(entry.name)
    for feature in features:
        if type(feature) is kind:
            return feature
    feature = kind(setup)
    features.append(feature)
    parts.guard.run(partial(_attach_late, feature, parts), wait=False)
    return feature


def _attach_late(feature: Feature, parts: Parts) -> None:
    """Only this process's worker gets the runner hook, unless it has just woken and made it."""
    feature.attach(parts)
    for lead in parts.workers[:1]:  # a closed engine has none
        worker = getattr(lead, "local", lead)
        hook = feature.runner_hook(worker.resolved, worker.model, worker.kv)
        if hook and worker.caches and type(hook) not in map(type, worker.hooks):
            worker.hooks.append(hook)


def _only_pools(setup: Setup) -> bool:
    return setup.checkpoint.embeds or setup.model_config.is_encoder


def _wants_drafts(config: EngineConfig) -> bool:
    """By default, an engine speculates wherever that changes no bit of an output."""
    if config.speculative_model != "auto":
        return bool(config.speculative_model != "none")
    is_installed = (Path(__file__).parent / "features" / "speculative").is_dir()
    return is_installed and is_batch_invariant(config)


def _copy_linear(*arguments: object) -> Any:
    return _from_features(COPIER)(*arguments)


def _read(kind: str, *arguments: object) -> Checkpoint:
    checkpoint: Checkpoint = _from_features(READERS[kind])(*arguments)
    return checkpoint


def _from_features(name: str) -> Any:
    return resolve_name(f"nanoserve.features.{name}")
