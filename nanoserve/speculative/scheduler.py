"""The one seam of speculation: a scheduler that adds drafts to its plans and verifies the results.

Drafts get only the budget and the blocks that the plan leaves over, and give unused blocks back at
commit, so they never cause a preemption. The target samples after every draft, exactly as it would
have without them. A draft that equals the sample before it makes the next sample count as well.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from os.path import commonprefix
from typing import Any

from nanoserve.cache.manager import BlockManager
from nanoserve.config import MOST_ADAPTIVE_DRAFTS
from nanoserve.outputs import FinishReason
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.speculative.draft_model import DraftModel
from nanoserve.speculative.lengths import Costs, Record, allow_lengths
from nanoserve.speculative.ngram import NgramProposer
from nanoserve.speculative.proposer import DraftRequest, Proposer
from nanoserve.step import Chunk, ChunkResult, StepPlan, StepResult
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

_CONTRACT = "propose() must return a list of token ids for each request, in order"


@dataclass(frozen=True, kw_only=True)
class Speculation:
    proposer: Proposer
    vocab_size: int
    fixed_length: int | None  # or adaptive
    costs: Costs
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext


def verify(chunk: Chunk, result: ChunkResult) -> ChunkResult:
    """Keep the samples up to the first that differs from its draft, that one included."""
    drafts = chunk.token_ids[1:]
    kept = len(commonprefix([drafts, result.token_ids])) + 1
    return result._replace(token_ids=result.token_ids[:kept], logprobs=result.logprobs[:kept])


def _first(items: Any, most: int) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{_CONTRACT}; it gave {brief(items)}")
    return list(islice(items, most))


class SpeculativeScheduler(Scheduler):
    def __init__(
        self, blocks: BlockManager, speculation: Speculation, *, token_budget: int, max_running: int
    ) -> None:
        super().__init__(blocks, token_budget=token_budget, max_running=max_running)
        self.speculation = speculation
        self._records: dict[str, Record] = {}  # of the running requests that might have had drafts
        self._barred: set[str] = set()  # the proposer failed on these, so they get no drafts

    def can_plan_ahead(self) -> bool:
        """Drafting needs every token on the host, so steps overlap only while it does not pay."""
        running = list(self.running.values())
        if any(request.num_uncomputed_tokens < 0 for request in running):  # drafts are in flight
            return False
        hopeful = [r for r in running if not self._record(r).is_resting(len(r.tokens))]
        return not any(self._lengths(hopeful, len(running))) and super().can_plan_ahead()

    def schedule(self) -> StepPlan:
        plan = super().schedule()
        decodes = (c for c in plan.chunks if c.samples and c.size == len(c.token_ids) == 1)
        requests = [self.running[chunk.request_id] for chunk in decodes]
        budget = spare = self.token_budget - plan.num_tokens
        asked = []
        for request, length in zip(requests, self._lengths(requests, plan.num_tokens), strict=True):
            if length := min(length, budget, self.blocks.room(request)):
                asked.append(self._ask(request, length))
                if self.speculation.costs.draft_step:  # a model must not draft in vain
                    budget -= length
        if not asked:
            return plan
        drafts = {}
        for question, guess in zip(asked, self._propose(asked), strict=True):
            record = self._records[question.request_id]
            record.blanks = 0 if guess else record.blanks + 1
            drafts[question.request_id], spare = guess[:spare], max(spare - len(guess), 0)
        return StepPlan(
            tuple(self._with_drafts(c, drafts.get(c.request_id, [])) for c in plan.chunks)
        )

    def commit(self, plan: StepPlan, results: StepResult) -> None:
        verified = list(results)
        for i, chunk in enumerate(plan.chunks):
            if len(chunk.samples) > 1:
                verified[i] = verify(chunk, results[i])
        drafted = [
            (self.running[chunk.request_id], chunk, len(result.token_ids) - 1)
            for chunk, result in zip(plan.chunks, verified, strict=True)
            if len(chunk.samples) > 1 and chunk.request_id in self.running
        ]
        super().commit(plan, tuple(verified))
        for request, chunk, matched in drafted:
            drafts, gained = chunk.size - 1, len(request.tokens) - chunk.start - 1
            accepted = min(matched, gained)  # a stop cuts the rest off
            self.stats.draft_tokens += drafts
            self.stats.accepted_tokens += accepted
            self._note("drafted", request, f"{accepted} of {drafts} drafts were accepted")
            if record := self._records.get(request.id):
                record.add(len(request.tokens), accepted, drafts)

    def finish(self, request: Request, reason: FinishReason) -> None:
        super().finish(request, reason)
        self._forget(request)
        self._barred.discard(request.id)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        if isinstance(self.speculation.proposer, DraftModel):
            self.speculation.proposer.blocks.pool.forget_all()

    def close(self) -> None:
        """Free a draft model, by putting a proposer that holds nothing in its place."""
        self.speculation = replace(self.speculation, proposer=NgramProposer())

    def _requeue(self, request: Request) -> None:
        super()._requeue(request)
        self._forget(request)

    def _forget(self, request: Request) -> None:
        if self._records.pop(request.id, Record()).asked_at:
            try:
                self.speculation.proposer.forget(request.id)
            except Exception:  # it must not stop the bookkeeping half-way
                logger.exception("The proposer's forget() failed.")

    def _record(self, request: Request) -> Record:
        if request.id not in self._records:
            proposer = self.speculation.proposer
            read = proposer.cached_tokens(request) if isinstance(proposer, DraftModel) else 0
            self._records[request.id] = Record(length=read)
        return self._records[request.id]

    def _lengths(self, requests: list[Request], rows: int) -> list[int]:
        fixed, costs = self.speculation.fixed_length, self.speculation.costs
        if not fixed and costs.is_busy(rows):
            return [0] * len(requests)
        rates, most = [], []
        for request in requests:
            length, record = len(request.tokens), self._record(request)
            to_come = request.max_length - length - 1  # after the token that is due anyway
            unread = length - record.length
            pays = fixed or costs.catch_up_pays(unread, rows, request.output_length, to_come)
            pays = pays and request.id not in self._barred
            most.append(min(fixed or MOST_ADAPTIVE_DRAFTS, max(to_come, 0)) if pays else 0)
            rates.append(record.rate(length))
        return most if fixed else allow_lengths(costs, rows, rates, most)

    def _ask(self, request: Request, length: int) -> DraftRequest:
        self._record(request).asked_at = len(request.tokens)
        return DraftRequest(
            request_id=request.id,
            token_ids=tuple(request.tokens),
            prompt_length=request.prompt_length,
            max_drafts=length,
            _source=request,
        )

    def _propose(self, asked: list[DraftRequest]) -> list[list[int]]:
        try:
            with self.speculation.interruptible():
                guesses = _first(self.speculation.proposer.propose(asked), len(asked) + 1)
                if len(guesses) != len(asked):
                    raise ValueError(f"{_CONTRACT}: {len(asked)} of them, not {len(guesses)}")
                return [self._usable(g, a.max_drafts) for g, a in zip(guesses, asked, strict=True)]
        except Exception:
            self._barred.update(question.request_id for question in asked)
            raise

    def _usable(self, guess: Any, most: int) -> list[int]:
        """Up to the first entry that is no token id."""
        entries, drafts = _first(guess, most), []
        with suppress(TypeError):
            for token in map(operator.index, entries):
                if not 0 <= token < self.speculation.vocab_size:
                    break
                drafts.append(token)
        return drafts

    def _with_drafts(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        if not drafts:
            return chunk
        request = self.running[chunk.request_id]
        drafts = drafts[: self.blocks.room(request)]  # others' drafts may have taken the blocks
        self._extend(request, len(drafts))
        ends = range(len(drafts) + 1)
        return chunk._replace(
            size=1 + len(drafts),
            token_ids=(*chunk.token_ids, *drafts),
            tables=request.tables,
            samples=tuple(request.sample_at(len(request.tokens) + n, drafts[:n]) for n in ends),
        )
