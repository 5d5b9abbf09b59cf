"""Puts an engine's parts together. Speculation, KV policies and ranks swap in their own."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from nanoserve.backends.select import select_device
from nanoserve.cache.eviction import eviction_order
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.config import EngineConfig
from nanoserve.guard import Guard
from nanoserve.intake import Intake
from nanoserve.layout import Limits
from nanoserve.model_files import ModelFiles
from nanoserve.parallel.setup import build_sharded, in_company
from nanoserve.runner.loader import Loader
from nanoserve.runner.runner import Runner
from nanoserve.runner.setup import build_runners, open_model, usual_budget
from nanoserve.scheduler import Scheduler
from nanoserve.speculative.scheduler import SpeculativeScheduler
from nanoserve.speculative.setup import draft_files, open_draft, speculation
from nanoserve.stages.manager import PolicyBlockManager
from nanoserve.stages.scheduler import PolicyScheduler, SpeculativePolicyScheduler
from nanoserve.stages.setup import PolicyLoader
from nanoserve.stages.stages import Stages
from nanoserve.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Parts:
    intake: Intake
    scheduler: Scheduler
    runner: Runner
    limits: Limits


def step_budget(config: EngineConfig, on_cpu: int, on_gpu: int) -> int:
    """For a front end with defaults of its own. A KV policy may need more than they allow."""
    least = 1 if config.kv_policy is None else Stages.of(config.kv_policy).least_budget
    return usual_budget(select_device(config), least, on_cpu, on_gpu)


def assemble(model: str | os.PathLike[str], config: EngineConfig, guard: Guard) -> Parts:
    order = eviction_order(config.prefix_cache_eviction)
    stages = None if config.kv_policy is None else Stages.of(config.kv_policy)
    with in_company(config) as ranks:
        files = ModelFiles(model, config.revision)
        tokenizer = load_tokenizer(files)
        draft = draft_files(config, tokenizer)
        if config.tensor_parallel_size == 1:
            loader = partial(PolicyLoader, stages) if stages else Loader
            target, memory = open_model(files, config, loader)
            runners = build_runners([target, *open_draft(draft, target, memory)], memory)
        else:
            target, runners = build_sharded(files, draft, config, ranks)
            guard.whole_steps = True
    runner, limits = runners[0]

    manager = PolicyBlockManager if stages else BlockManager
    pool = BlockPool(limits.num_blocks, order)
    blocks = manager(pool, limits.layout, caching=config.enable_prefix_caching)
    bounds: dict[str, Any] = {
        "token_budget": limits.token_budget,
        "max_running": config.max_num_seqs,
    }
    if config.speculative_model is None:
        scheduler = (PolicyScheduler if stages else Scheduler)(blocks, **bounds)
    else:
        kind = SpeculativePolicyScheduler if stages else SpeculativeScheduler
        scheduler = kind(blocks, speculation(config, runners, guard), **bounds)
    planner = target.planner(limits) if isinstance(target, PolicyLoader) else None
    return Parts(Intake(files, tokenizer, limits, config.seed, planner), scheduler, runner, limits)
