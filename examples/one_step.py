"""Build an engine's core by hand, and step it from ids to ids: python examples/one_step.py [MODEL]

Put a breakpoint on `core.step()`, and follow it with docs/tour.md.
"""

import sys

from nanoserve import SamplingParams
from nanoserve.backends.select import select_backend
from nanoserve.builder import open_checkpoint
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.config import EngineConfig
from nanoserve.core import EngineCore
from nanoserve.loading.loader import open_model
from nanoserve.request import Request
from nanoserve.runner.worker import Worker
from nanoserve.scheduler import Scheduler

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = EngineConfig(device="cpu", backend="reference", block_size=4)
loader = open_model(open_checkpoint(name), config, select_backend(config))
worker = Worker(loader, loader.load(), num_blocks=16)

blocks = BlockManager(BlockPool(worker.limits.num_blocks), worker.limits.layout)
scheduler = Scheduler(blocks, token_budget=512, max_running=8)  # try a budget of 4
core = EngineCore(scheduler, worker)

prompt = [33, 28, 34, 28, 35, 28, 36]  # "1,2,3,4" to the default model
# An Engine would also set the request's seed and stop_ids, and turn max_tokens into max_length.
request = Request(id="0", params=SamplingParams(temperature=0.3), tokens=prompt, max_length=10)
scheduler.add(request)
while request.finish_reason is None:
    plan, events = core.step()
    print(plan.chunks, "block table", plan.chunks[0].tables[0], "tokens", request.tokens)
