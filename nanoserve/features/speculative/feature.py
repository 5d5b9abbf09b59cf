"""Builds the scheduler's drafter, and any draft model, from the `speculative_model` option."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from nanoserve.config import ROUNDINGS, EngineConfig
from nanoserve.families.registry import family_for
from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.speculative.automatic import AutomaticDrafter
from nanoserve.features.speculative.copy_keeper import CopyKeeper, obstacle_to_copy
from nanoserve.features.speculative.draft_model import DraftModel
from nanoserve.features.speculative.drafter import SpeculativeDrafter
from nanoserve.features.speculative.lengths import PRIOR_ACCEPTANCE, Costs
from nanoserve.features.speculative.lookup import Lookup
from nanoserve.features.speculative.model_copy import copy_bytes, scratch_blocks
from nanoserve.features.speculative.ngram import NgramProposer
from nanoserve.features.speculative.proposer import Proposer
from nanoserve.features.speculative.step_times import StepTimes
from nanoserve.hooks import RunnerHook
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.loading.sources import OpenCheckpoint
from nanoserve.model.decoder import Decoder
from nanoserve.runner.worker import Worker
from nanoserve.step import StepPlan, StepResult
from nanoserve.support.checks import brief
from nanoserve.support.host import readable
from nanoserve.support.log import logger
from nanoserve.text.tokenizer import Tokenizer

# Until steps have been timed: one with this many rows costs about as much as one with one row.
CPU_FREE_ROWS = 6
CPU_QUANTIZED_FREE_ROWS = 3  # and for experts, of which each row reads others
GPU_FREE_ROWS = 192
# Well below the batch size at which quantised layers convert their weights for cuBLAS.
GPU_QUANTIZED_FREE_ROWS = 32
# A draft model is quantised only if it has less than this share of the target's weights. So a model
# that drafts for itself is not, and still agrees with itself.
SMALL_DRAFT = 0.5
# A model with fewer weights fits in a CPU's cache, so int8 would not speed it up.
CACHED_WEIGHTS = 16_000_000
# The host's time for each step of a draft model, as a share of a step of the target.
DRAFT_OVERHEAD = 0.02


class Speculation(Feature):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._draft = _draft_checkpoint(setup.config, setup.tokenizer, setup.open_checkpoint)
        self._keeper: CopyKeeper | None = None
        choice = setup.config.speculative_model
        if choice in ("auto", "self"):
            assert setup.copy_linear
            keeper = CopyKeeper(setup.copy_linear, is_required=choice == "self")
            self._keeper = keeper
            self.needs = Requirements(
                rules=_rules,
                scratch_blocks=lambda resolved: (
                    scratch_blocks(resolved) if keeper.may_copy(resolved) else 0
                ),
            )

    def describe(self, resolved: Resolved, pool_bytes: int) -> str | None:
        if self._keeper is None:
            return None
        size = copy_bytes(resolved)
        if not (self._keeper.may_copy(resolved) and self._keeper.has_memory(resolved, pool_bytes)):
            return "drafts come from lookup"
        when = " once that pays" if resolved.config.speculative_model == "auto" else ""
        return f"drafts come from lookup, and from a 4-bit copy of {readable(size)}{when}"

    def runner_hook(self, resolved: Resolved, model: Decoder, kv: Tensor) -> RunnerHook | None:
        return self._keeper.hook_for(resolved, model, kv) if self._keeper else None

    def extra_models(self, resolved: Resolved) -> list[tuple[Checkpoint, EngineConfig]]:
        """The draft model, if there is one. It uses the target's options, on one rank."""
        if self._draft is None:
            return []
        draft = family_for(self._draft.name, self._draft.config).config
        config = replace(
            resolved.config,
            max_model_len=min(resolved.local_model.max_length, draft.max_length),
            max_num_batched_tokens=resolved.token_budget,
            disable_sliding_window=False,
            block_size=resolved.layout.block_size,
            tensor_parallel_size=1,
            logprobs_mode="raw_logprobs",
        )
        # A draft model's time goes to reading its weights, so int8 makes it faster. Rounding can
        # change the drafts, but never the output.
        most = resolved.checkpoint_model.num_parameters * SMALL_DRAFT
        small = resolved.backend.name == "cpu" and CACHED_WEIGHTS < draft.num_parameters < most
        wants_int8 = small or config.quantization in ROUNDINGS
        rounded = wants_int8 and not self._draft.bytes_per_weight
        return [(self._draft, replace(config, quantization="int8" if rounded else None))]

    def attach(self, parts: Parts) -> None:
        times = StepTimes(_free_rows(parts.workers[0].resolved))
        parts.scheduler_hooks.append(times)
        costs = Costs(times=times, draft_step=0)
        if self._keeper is None:
            parts.drafters.append(self._drafter_with_proposer(parts, costs))
            return
        config = self.setup.config
        drafter = AutomaticDrafter(
            costs,
            Lookup(across_requests=config.enable_prefix_caching),
            fixed_length=config.num_speculative_tokens,
            want_copy=self._keeper.want,
            room=parts.blocks.room,
            interruptible=parts.guard.interruptible,
        )
        parts.drafters.append(drafter)

    def _drafter_with_proposer(self, parts: Parts, costs: Costs) -> SpeculativeDrafter:
        config = self.setup.config
        target = parts.workers[0].resolved
        limits = parts.workers[0].limits
        proposer = config.speculative_model
        if self._draft:
            draft = next(w for w in parts.workers if w.resolved.checkpoint is self._draft)
            draft_limits = draft.limits
            # The estimate ignores int8, which speeds up reading the weights but not the rest of a
            # step.
            sizes = draft.model.config.active_parameters / target.local_model.active_parameters
            costs = replace(costs, draft_step=sizes + DRAFT_OVERHEAD)
            proposer = DraftModel(
                partial(_compute, draft),
                draft_limits,
                caching=config.enable_prefix_caching,
                least_chance=0 if config.num_speculative_tokens else costs.least_chance,
            )
            if costs.draft_step > PRIOR_ACCEPTANCE and not config.num_speculative_tokens:
                logger.warning("The draft model is too near the target's size to be worth asking.")
            if (reach := draft_limits.max_model_len) < limits.max_model_len:
                logger.info(f"The draft model stops drafting at {reach} tokens.")
        elif proposer == "ngram":
            proposer = NgramProposer()
        return SpeculativeDrafter(
            proposer=proposer,
            vocab_size=limits.vocab_size,
            fixed_length=config.num_speculative_tokens,
            costs=costs,
            room=parts.blocks.room,
            interruptible=parts.guard.interruptible,
        )


def _rules(resolved: Resolved) -> Iterator[Rule]:
    obstacle = obstacle_to_copy(resolved)
    yield Rule(
        resolved.config.speculative_model == "self" and obstacle,
        f"speculative_model='self' needs a dense model with unquantised weights on the cpu back "
        f"end, and this engine has {obstacle}; leave it out, or use 'ngram'",
    )


def _free_rows(resolved: Resolved) -> int:
    is_quantized = resolved.config.quantization or resolved.checkpoint.bytes_per_weight
    if resolved.gpu:
        return GPU_QUANTIZED_FREE_ROWS if is_quantized else GPU_FREE_ROWS
    return CPU_QUANTIZED_FREE_ROWS if is_quantized or resolved.model.experts else CPU_FREE_ROWS


def _draft_checkpoint(
    config: EngineConfig, tokenizer: Tokenizer | None, open_model: OpenCheckpoint
) -> Checkpoint | None:
    """The draft model, if there is one. Checks the option before any weights load."""
    choice = config.speculative_model
    is_proposer = isinstance(choice, Proposer) and not isinstance(choice, type)
    if is_proposer or choice in ("auto", "self", "ngram"):
        return None
    if not isinstance(choice, str | os.PathLike):
        raise TypeError(
            "speculative_model must be 'auto', 'none', 'self', 'ngram', a model, or an object with "
            f"propose and forget methods; not {brief(choice)}"
        )
    try:
        draft = open_model(choice, None, config.download_dir)
    except (FileNotFoundError, TypeError) as error:
        cause = f"speculative_model is not 'auto', 'none', 'self', 'ngram' or a model: {error}"
        raise type(error)(cause) from error
    try:
        theirs = draft.read_tokenizer() if tokenizer else None
    except ValueError:
        if not config.tokenizer:
            raise
        return draft  # the user has named it. If wrongly, its drafts are merely rejected
    if tokenizer and not (theirs and _vocabulary(tokenizer) == _vocabulary(theirs)):
        fault = "another tokenizer than" if theirs else "no tokenizer.json to compare with"
        raise ValueError(
            f"the draft model {draft.name} has {fault} the target's; "
            "choose a smaller model of the same family, or speculative_model='ngram'"
        )
    return draft


def _vocabulary(tokenizer: Tokenizer) -> dict[str, int]:
    """The vocabulary without added tokens, whose names differ between models of one family."""
    added = tokenizer._inner.get_added_tokens_decoder()
    return {text: i for text, i in tokenizer._inner.get_vocab(False).items() if i not in added}


def _compute(worker: Worker, plan: StepPlan) -> StepResult:
    return worker.launch(plan).wait()
