"""Puts an engine's parts together. Speculation, KV policies and ranks swap in their own."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from nanoserve.backends.select import select_device
from nanoserve.cache.eviction import eviction_order
from nanoserve.cache.layout import Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.config import EngineConfig
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.loader import Loader
from nanoserve.loading.runners import build_runners, open_model, usual_budget
from nanoserve.parallel.setup import build_sharded, worker_processes
from nanoserve.policies.runtime.blocks import PolicyBlockManager
from nanoserve.policies.runtime.chunks import PolicyScheduler, SpeculativePolicyScheduler
from nanoserve.policies.runtime.policy_set import PolicySet
from nanoserve.policies.runtime.setup import PolicyLoader
from nanoserve.processing.inputs import InputProcessor
from nanoserve.runner.runner import Runner
from nanoserve.scheduler import Scheduler
from nanoserve.speculative.scheduler import SpeculativeScheduler
from nanoserve.speculative.setup import draft_files, open_draft, speculation
from nanoserve.support.guard import Guard
from nanoserve.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Parts:
    intake: InputProcessor
    scheduler: Scheduler
    runner: Runner
    limits: Limits


def step_budget(config: EngineConfig, on_cpu: int, on_gpu: int) -> int:
    """For a front end with defaults of its own. A KV policy may need more than they allow."""
    least = 1 if config.kv_policy is None else PolicySet.of(config.kv_policy).least_budget
    return usual_budget(select_device(config), least, on_cpu, on_gpu)


def assemble(model: str | os.PathLike[str], config: EngineConfig, guard: Guard) -> Parts:
    order = eviction_order(config.prefix_cache_eviction)
    policies = None if config.kv_policy is None else PolicySet.of(config.kv_policy)
    with worker_processes(config) as ranks:
        files = ModelFiles(model, config.revision)
        tokenizer = load_tokenizer(files)
        draft = draft_files(config, tokenizer)
        if config.tensor_parallel_size == 1:
            loader = partial(PolicyLoader, policies) if policies else Loader
            target, memory = open_model(files, config, loader)
            runners = build_runners([target, *open_draft(draft, target, memory)], memory)
        else:
            target, runners = build_sharded(files, draft, config, ranks)
            guard.whole_steps = True
    runner, limits = runners[0]

    manager = PolicyBlockManager if policies else BlockManager
    pool = BlockPool(limits.num_blocks, order)
    blocks = manager(pool, limits.layout, caching=config.enable_prefix_caching)
    bounds: dict[str, Any] = {
        "token_budget": limits.token_budget,
        "max_running": config.max_num_seqs,
    }
    if config.speculative_model is None:
        scheduler = (PolicyScheduler if policies else Scheduler)(blocks, **bounds)
    else:
        kind = SpeculativePolicyScheduler if policies else SpeculativeScheduler
        scheduler = kind(blocks, speculation(config, runners, guard), **bounds)
    planner = target.planner(limits) if isinstance(target, PolicyLoader) else None
    return Parts(
        InputProcessor(files, tokenizer, limits, config.seed, planner), scheduler, runner, limits
    )
