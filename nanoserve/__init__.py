"""nanoserve: an LLM inference engine that is small enough to read. See `Engine`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nanoserve.cache.pool import CachedBlock, EvictionOrder
from nanoserve.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from nanoserve.prompts import LoRARequest, TextPrompt, TokensPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.step_report import StepReport
from nanoserve.structured_params import StructuredOutputsParams
from nanoserve.support.guard import collector_paused

if TYPE_CHECKING:
    from nanoserve.asynchronous.engine import AsyncEngine
    from nanoserve.engine import Engine
    from nanoserve.features.speculative.proposer import DraftRequest, Proposer
    from nanoserve.pooling_outputs import ChoiceOutput, EmbeddingOutput, ScoringOutput

    LLM = Engine

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngine",
    "CachedBlock",
    "ChoiceOutput",
    "CompletionOutput",
    "DraftRequest",
    "EmbeddingOutput",
    "Engine",
    "EvictionOrder",
    "LoRARequest",
    "Logprob",
    "Proposer",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StepReport",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, since torch takes seconds to import and features are optional."""
    if name in ("DraftRequest", "Proposer"):
        return getattr(import_module("nanoserve.features.speculative.proposer"), name)
    if name in ("ChoiceOutput", "EmbeddingOutput", "ScoringOutput"):
        return getattr(import_module("nanoserve.pooling_outputs"), name)
    if name == "AsyncEngine":
        with collector_paused():
            return import_module("nanoserve.asynchronous.engine").AsyncEngine
    if name not in ("Engine", "LLM"):
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    with collector_paused():
        return import_module("nanoserve.engine").Engine
