"""From the `speculative_model` option to a proposer: its files, its loading and what it costs."""

import os
from dataclasses import replace
from functools import partial

from nanoserve.config import EngineConfig
from nanoserve.families.registry import read_family
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.loader import Loader
from nanoserve.loading.runners import Built
from nanoserve.runner.memory import MemoryBudget
from nanoserve.runner.runner import Runner
from nanoserve.speculative.draft_model import DraftModel
from nanoserve.speculative.lengths import PRIOR_ACCEPTANCE, Costs
from nanoserve.speculative.ngram import NgramProposer
from nanoserve.speculative.proposer import Proposer
from nanoserve.speculative.scheduler import Speculation
from nanoserve.step import StepPlan, StepResult
from nanoserve.support.checks import brief
from nanoserve.support.guard import Guard
from nanoserve.support.log import logger
from nanoserve.text.tokenizer import Tokenizer, load_tokenizer, same_vocabulary

CPU_FREE_ROWS, GPU_FREE_ROWS = 6, 192  # rows that cost about what one does
INT8_FREE_ROWS = 32  # on a GPU, well under the rows at which int8 layers are widened for cuBLAS
SMALL_DRAFT = 0.5  # of the target's weights. A model drafting for itself must agree with it
CACHED_WEIGHTS = 16_000_000  # so few stay in a CPU's cache, where int8 would gain nothing
DRAFT_OVERHEAD = 0.02  # of a target's step: the host's part in each step of a draft model


def draft_files(config: EngineConfig, tokenizer: Tokenizer | None) -> ModelFiles | None:
    """The draft model's files, if there is one. Checks the option before any weights load."""
    choice = config.speculative_model
    if (
        choice is None
        or choice == "ngram"
        or (isinstance(choice, Proposer) and not isinstance(choice, type))
    ):
        return None
    if not isinstance(choice, str | os.PathLike):
        raise TypeError(
            "speculative_model must be 'ngram', a model, or an object with propose and forget "
            f"methods; not {brief(choice)}"
        )
    try:
        files = ModelFiles(choice)
    except (FileNotFoundError, TypeError) as error:
        raise type(error)(f"speculative_model is neither 'ngram' nor a model: {error}") from error
    theirs = load_tokenizer(files)
    if tokenizer and not (theirs and same_vocabulary(tokenizer, theirs)):
        fault = "another tokenizer than" if theirs else "no tokenizer.json to compare with"
        raise ValueError(
            f"the draft model {files.name} has {fault} the target's; "
            "choose a smaller model of the same family, or speculative_model='ngram'"
        )
    return files


class DraftLoader(Loader):
    """The draft follows the target's options, but is never cut among ranks."""

    def __init__(self, files: ModelFiles, target: Loader, memory: MemoryBudget) -> None:
        shape, backend = read_family(files).config, target.backend
        config = replace(
            target.config,
            max_model_len=min(target.shape.max_length, shape.max_length),
            disable_sliding_window=False,
            block_size=target.layout.block_size,
            tensor_parallel_size=1,
        )
        # It only guesses, so rounding changes no output. Its steps are all reading of weights.
        most = target.family.config.num_parameters * SMALL_DRAFT
        if backend.name == "cpu" and CACHED_WEIGHTS < shape.num_parameters < most:
            config = replace(config, quantization="int8")
        super().__init__(files, config, backend, memory.free - target.weight_bytes)

    @property
    def decode_sizes(self) -> set[int]:
        """Its chunk is two tokens when all its drafts were accepted."""
        return {1, 2}


def open_draft(files: ModelFiles | None, target: Loader, memory: MemoryBudget) -> list[Loader]:
    return [DraftLoader(files, target, memory)] if files else []


def _compute(runner: Runner, plan: StepPlan) -> StepResult:
    return runner.launch(plan).wait()


def speculation(config: EngineConfig, runners: Built, guard: Guard) -> Speculation:
    (target, limits), *drafts = runners
    free_rows = CPU_FREE_ROWS if target.backend.device.type == "cpu" else GPU_FREE_ROWS
    if config.quantization:
        free_rows = min(free_rows, INT8_FREE_ROWS)
    proposer, costs = config.speculative_model, Costs(free_rows=free_rows, draft_step=0)
    if drafts:
        draft, draft_limits = drafts[0]
        # int8 is not counted: it speeds up reading the weights, and not the rest of a small step.
        sizes = draft.model.config.num_parameters / target.model.config.num_parameters
        costs = replace(costs, draft_step=sizes + DRAFT_OVERHEAD)
        proposer = DraftModel(
            partial(_compute, draft),
            draft_limits,
            caching=config.enable_prefix_caching,
            least_chance=0 if config.num_speculative_tokens else costs.least_chance,
        )
        if costs.draft_step > PRIOR_ACCEPTANCE and not config.num_speculative_tokens:
            logger.warning("The draft model is too near the target's size to be worth asking.")
        if draft_limits.max_model_len < limits.max_model_len:
            logger.info(f"The draft model stops drafting at {draft_limits.max_model_len} tokens.")
    elif proposer == "ngram":
        proposer = NgramProposer()
    return Speculation(
        proposer=proposer,
        vocab_size=limits.vocab_size,
        fixed_length=config.num_speculative_tokens,
        costs=costs,
        interruptible=guard.interruptible,
    )
