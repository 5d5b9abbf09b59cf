"""nanoserve: an LLM inference engine that is small enough to read. See `Engine`."""

from typing import TYPE_CHECKING, Any

from nanoserve.cache.eviction import CachedBlock, EvictionOrder
from nanoserve.outputs import CompletionOutput, Logprob, RequestOutput
from nanoserve.report.step_report import StepReport
from nanoserve.sampling_params import SamplingParams
from nanoserve.speculative.proposer import DraftRequest, Proposer
from nanoserve.support.startup import collector_paused

if TYPE_CHECKING:
    from nanoserve.engine import Engine

    LLM = Engine

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CachedBlock",
    "CompletionOutput",
    "DraftRequest",
    "Engine",
    "EvictionOrder",
    "Logprob",
    "Proposer",
    "RequestOutput",
    "SamplingParams",
    "StepReport",
]


def __getattr__(name: str) -> Any:
    """`Engine` needs torch, which takes seconds to import, so it is loaded on first use."""
    if name not in ("Engine", "LLM"):
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    with collector_paused():
        from nanoserve.engine import Engine

    return Engine
