"""The one shape of a feature, and what the builder gives it. `hooks.py` lists all the seams."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from nanoserve.cache.manager import BlockManager
from nanoserve.config import EngineConfig
from nanoserve.families.registry import family_for
from nanoserve.hooks import Drafter, RunnerHook, SchedulerHook
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Requirements, Resolved
from nanoserve.loading.sources import OpenCheckpoint, check_format, choose_tokenizer
from nanoserve.model.config import ModelConfig
from nanoserve.model.decoder import Decoder
from nanoserve.outputs import Stats
from nanoserve.prompts import Adapter, LoRARequest, TokenizedPrompt
from nanoserve.runner.worker import Worker
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import Event
from nanoserve.support.guard import Guard
from nanoserve.support.host_budget import HostMemory
from nanoserve.text.replies import Conversation
from nanoserve.text.tokenizer import Tokenizer

# What features are made for: a whole engine, the worker of a further rank, or an extra model.
Scope = Literal["engine", "rank", "model"]
# From a linear layer of the `cpu` back end, a number of bits and an allocator, to a rounded copy.
CopyLinear = Callable[[Any, int, Callable[..., Tensor]], Any]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What is known before any weight is loaded. Files are opened when they are first needed."""

    config: EngineConfig
    read_checkpoint: Callable[[], Checkpoint]
    scope: Scope = "engine"
    # What is added during the start is unwound if that fails, or else when the engine closes.
    cleanup: ExitStack
    # These are the builder's, for a feature that opens or copies a model, or starts another rank.
    open_checkpoint: OpenCheckpoint
    make_features: Callable[..., list["Feature"]]
    copy_linear: CopyLinear | None = None  # only an engine has it, and no further rank

    def changed(self, **changes: Any) -> "Setup":
        """A copy that does not open the checkpoint again."""
        return replace(self, read_checkpoint=lambda: self.checkpoint, **changes)

    def for_extra_model(self, checkpoint: Checkpoint, config: EngineConfig) -> "Setup":
        return replace(self, config=config, read_checkpoint=lambda: checkpoint, scope="model")

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.read_checkpoint()
        if self.scope != "model":  # a draft model's format need not be the main model's
            check_format(checkpoint, self.config.load_format)
        return checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return choose_tokenizer(self.checkpoint, self.config, self.open_checkpoint)

    @cached_property
    def model_config(self) -> ModelConfig:
        """As its config.json describes it."""
        return family_for(self.checkpoint.name, self.checkpoint.config).config


@dataclass(kw_only=True)
class Parts:
    """The engine's parts before the scheduler exists. A feature's `attach` adds its hooks."""

    workers: list[Worker]  # the model's, and then those of any extra models
    blocks: BlockManager  # a feature may put a wrapper with the same methods in its place
    guard: Guard
    host: HostMemory
    scheduler_hooks: list[SchedulerHook] = field(default_factory=list)
    drafters: list[Drafter] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)


class Feature:
    """Every member does nothing by default. They are in the order in which they are first used.

    A worker refers to its features, so a feature must not keep a reference to a worker. Otherwise
    an engine that is dropped would hold its memory until the garbage collector runs.
    """

    needs = Requirements()
    cannot_generate = ""  # the refusal of every prompt, if the model writes no text

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    # ---- Starting the workers --------------------------------------------------------------------

    def start_workers(self, features: Sequence["Feature"]) -> list[Worker] | None:
        """For a feature that has another kind of worker. By default, `startup.py` starts them."""
        return None

    def check_machine(self) -> None:
        """Refuse what this machine cannot provide, before any weights are downloaded."""

    def extra_models(self, resolved: Resolved) -> list[tuple[Checkpoint, EngineConfig]]:
        """Each gets a worker, whose pool holds as many tokens as the main model's."""
        return []

    def weight_transform(
        self, resolved: Resolved, earlier: Sequence[WeightTransform]
    ) -> WeightTransform | None:
        return None

    def describe(self, resolved: Resolved, pool_bytes: int) -> str | None:
        """A clause for the start-up line."""
        return None

    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> RunnerHook | None:
        """Is called again whenever the worker wakes, since the weights and the pool may be new."""
        return None

    # ---- Building the scheduler ------------------------------------------------------------------

    def attach(self, parts: Parts) -> None:
        """Add scheduler hooks, drafters and cache hooks."""

    # ---- Checking requests. Any thread may call these, and they may refuse -----------------------

    def open_adapter(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter that a request names. None asks for the engine's default."""
        return None

    def prepare_chat(self, given: Conversation) -> Conversation:
        """What the template is to render, for a chat that has tools or may have reasoning."""
        return given

    def prepare(self, prompt: TokenizedPrompt, params: SamplingParams) -> TokenizedPrompt:
        """The prompt, with all that its requests need from this feature."""
        return prompt

    def warm_up(self) -> None:
        """Do now what the first request would have to wait for."""

    # ---- Later -----------------------------------------------------------------------------------

    def on_new_weights(self) -> None:
        """`update_weights` has succeeded."""
