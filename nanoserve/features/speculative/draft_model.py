"""A small model as the proposer, with a KV pool and a prefix cache of its own.

It keeps its own copy of each request, and brings that copy up to date only when it is asked for
drafts. It samples with the same noise as the target model, so the more alike the two models'
distributions are, the more drafts are accepted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from nanoserve.cache.layout import Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.features.speculative.lengths import MissEstimator
from nanoserve.features.speculative.proposer import DraftRequest
from nanoserve.request import Request
from nanoserve.step import NO_TOKEN, Chunk, StepPlan, StepResult, common_length

# The most draft-model steps that are spent on catching up during one step of the target. The limit
# keeps a long prompt from stalling the other streams.
CATCH_UP_STEPS = 4


@dataclass(eq=False)
class _DraftState:
    """The draft model's copy of one request, and the drafts that it has made for it."""

    request: Request  # holds only real tokens, so that no draft ever enters the prefix cache
    drafts: list[int] = field(default_factory=list)
    wanted: int = 0
    estimator: MissEstimator = field(default_factory=MissEstimator)


class DraftModel:
    def __init__(
        self,
        compute: Callable[[StepPlan], StepResult],
        limits: Limits,
        *,
        caching: bool,
        least_chance: float = 0,
    ) -> None:
        """Drafting stops early once the chance that all drafts pass is below `least_chance`."""
        self._compute = compute
        self._limits = limits
        self._caching = caching
        self._least_chance = least_chance
        self.reset()

    def reset(self) -> None:
        pool = BlockPool(self._limits.num_blocks)
        self.blocks = BlockManager(pool, self._limits.layout, caching=self._caching)
        self._states: dict[str, _DraftState] = {}

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        try:
            states = [self._sync(request) for request in requests]
            for _ in range(CATCH_UP_STEPS + max(state.wanted for state in states)):
                if not self._advance(states):
                    break
        # Ctrl-C can interrupt any line above, so drop all state and recompute it.
        except BaseException:
            self.reset()
            raise
        return [state.drafts for state in states]

    def cached_tokens(self, source: Request) -> int:
        """How many of a request's tokens are in the draft model's own prefix cache."""
        probe = Request(
            id="",
            params=source.params,
            tokens=source.tokens,
            max_length=0,
            cache_salt=source.cache_salt,
        )
        return len(self.blocks.find_prefix(probe, len(source.tokens))[0]) * self.blocks.block_size

    def forget(self, request_id: str) -> None:
        if state := self._states.pop(request_id, None):
            self.blocks.release(state.request)

    def _sync(self, asked: DraftRequest) -> _DraftState:
        """Append the request's new real tokens, and keep the KV of the accepted drafts."""
        if asked.request_id not in self._states:
            assert asked._source
            self._states[asked.request_id] = _DraftState(self._copy(asked._source))
        state = self._states[asked.request_id]
        request = state.request
        known = len(state.request.tokens)
        # The target's vocabulary may be padded to a larger size than the draft model's. Such ids
        # are replaced by 0, which can only make the drafts worse, and never changes the output.
        new = [t if t < self._limits.vocab_size else 0 for t in asked.token_ids[known:]]
        request.tokens += new
        accepted = common_length(state.drafts, new)
        state.estimator.settle(accepted, missed=accepted < min(len(state.drafts), len(new)))
        if request.tables:
            valid = min(known + accepted, request.scheduled, len(request.tokens) - 1)
            self.blocks.commit(request, valid)
            self.blocks.rewind(request)
        state.drafts = []
        state.wanted = min(asked.max_drafts, self._limits.max_model_len - len(request.tokens))
        if state.wanted <= 0:
            self.blocks.release(request)
        return state

    def _copy(self, source: Request) -> Request:
        params = source.params
        size = self._limits.vocab_size
        params = replace(
            params,
            logprobs=0 if self._least_chance else None,
            prompt_logprobs=None,
            logit_bias={t: bias for t, bias in (params.logit_bias or {}).items() if t < size},
            allowed_token_ids=[t for t in params.allowed_token_ids or () if t < size] or None,
        )
        copy = Request(
            id=source.id,
            params=params,
            tokens=[],
            max_length=source.max_length,
            seed=source.seed,
            index=source.index,
            cache_salt=source.cache_salt,
            stop_ids=frozenset(t for t in source.stop_ids if t < size),
            suppressed=frozenset(t for t in source.suppressed if t < size),
            grammar=source.grammar,  # only the source advances it
        )
        copy.prompt_length = source.prompt_length
        return copy

    def _advance(self, states: list[_DraftState]) -> bool:
        """Run one step of the draft model. Returns False if there was nothing to run.

        A request that is behind computes a chunk of its tokens, and one that has caught up gets one
        more draft.
        """
        planned = {}
        budget = self._limits.token_budget
        for state in states:
            if (
                budget
                and len(state.drafts) < state.wanted
                and (chunk := self._chunk(state, budget))
            ):
                planned[state] = chunk
                budget -= chunk.size
        results = self._compute(StepPlan(tuple(planned.values()))) if planned else ()
        for state, result in zip(planned, results, strict=True):
            request = state.request
            self.blocks.commit(request, min(request.scheduled, len(request.tokens)))
            if NO_TOKEN in result.token_ids:  # the target model goes on without more drafts
                state.wanted = 0
                continue
            state.drafts += result.token_ids
            for token, logprobs in zip(result.token_ids, result.logprobs, strict=False):
                state.estimator.pending.append(1 - math.exp(logprobs[token].logprob))
            if state.drafts and state.estimator.chance() < self._least_chance:
                state.wanted = len(state.drafts)
        return bool(planned)

    def _chunk(self, state: _DraftState, budget: int) -> Chunk | None:
        """The request's next chunk, or None if the pool is full and it can get no more drafts."""
        request = state.request
        blocks = self.blocks
        if not request.tables:
            hit = blocks.find_prefix(request)
            if blocks.blocks_needed(request, hit) > blocks.pool.num_free:
                return None
            blocks.admit(request, hit)
        start = request.scheduled
        length = len(request.tokens) + len(state.drafts)
        size = min(length - start, budget, blocks.room(request))
        if size == 0:
            return None
        blocks.extend(request, size)
        tokens = state.drafts[-1:] or request.tokens[start : start + size]
        samples = (request.sample_spec_at(length, state.drafts),) if start + size == length else ()
        return Chunk(
            request.id, start, size, tuple(tokens), request.tables, samples, None, len(state.drafts)
        )
