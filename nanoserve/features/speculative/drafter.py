"""The scheduler's `Drafter`: decides who gets how many drafts, and asks the proposer for them."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from nanoserve.features.speculative.draft_model import DraftModel
from nanoserve.features.speculative.lengths import (
    MOST_ADAPTIVE_DRAFTS,
    AcceptanceHistory,
    Costs,
    allow_lengths,
)
from nanoserve.features.speculative.proposer import DraftRequest, Proposer
from nanoserve.hooks import Drafter
from nanoserve.request import Request
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

_CONTRACT = "propose() must return a list of token ids for each request, in order"


def _first(items: Any, most: int) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{_CONTRACT}; it gave {brief(items)}")
    return list(islice(items, most))


@dataclass(kw_only=True)
class SpeculativeDrafter(Drafter):
    proposer: Proposer
    vocab_size: int
    fixed_length: int | None  # None means that the number of drafts is chosen anew in each step
    costs: Costs
    room: Callable[[Request], int]  # how many more tokens fit in its blocks and the free ones
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext
    # Of running requests, by id.
    _histories: dict[str, AcceptanceHistory] = field(default_factory=dict)
    # Requests on which the proposer raised an exception; they get no more drafts.
    _failed: set[str] = field(default_factory=set)

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        asked = []
        spare = budget
        for request, length in zip(decodes, self._lengths(decodes, num_tokens), strict=True):
            if length and (length := min(length, budget, self.room(request))):
                asked.append(self._ask(request, length))
                # A draft model's drafts cost too much to make and then discard.
                if self.costs.draft_step:
                    budget -= length
        drafts = {}
        for question, guess in zip(asked, self._guesses(asked) if asked else (), strict=True):
            history = self._histories[question.request_id]
            history.empty_guesses = 0 if guess else history.empty_guesses + 1
            drafts[question.request_id] = guess[:spare]
            spare = max(spare - len(guess), 0)
        return drafts

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Drafting needs every token on the host, so steps overlap only while nobody drafts."""
        worth_asking = [r for r in running if not self._history(r).is_paused(len(r.tokens))]
        return not any(self._lengths(worth_asking, len(running)))

    def on_verified(self, request: Request, accepted: int, drafts: int) -> None:
        self._history(request).add(len(request.tokens), accepted, drafts)

    def on_release(self, request: Request) -> None:
        if request.finish_reason:
            self._failed.discard(request.id)
        if self._histories.pop(request.id, AcceptanceHistory()).asked_at:
            try:
                self.proposer.forget(request.id)
            except Exception:  # a faulty proposer must not leave the scheduler half updated
                logger.exception("The proposer's forget() failed.")

    def forget_prefixes(self) -> None:
        if isinstance(self.proposer, DraftModel):
            self.proposer.blocks.pool.forget_all()

    def _history(self, request: Request) -> AcceptanceHistory:
        if request.id not in self._histories:
            proposer = self.proposer
            read = proposer.cached_tokens(request) if isinstance(proposer, DraftModel) else 0
            self._histories[request.id] = AcceptanceHistory(length=read)
        return self._histories[request.id]

    def _lengths(self, requests: list[Request], rows: int) -> list[int]:
        """How many drafts each request should get, in a step that has `rows` tokens."""
        fixed = self.fixed_length
        costs = self.costs
        if not requests or (not fixed and costs.is_busy(rows)):
            return [0] * len(requests)
        rates = []
        most = []
        for request in requests:
            length = len(request.tokens)
            history = self._history(request)
            to_come = request.max_length - length - 1  # not counting the token of this step
            unread = length - history.length
            pays = fixed or costs.catch_up_pays(unread, rows, request.output_length, to_come)
            pays = pays and request.id not in self._failed
            most.append(min(fixed or MOST_ADAPTIVE_DRAFTS, max(to_come, 0)) if pays else 0)
            rates.append(history.rate(length))
        return most if fixed else allow_lengths(costs, rows, rates, most)

    def _ask(self, request: Request, length: int) -> DraftRequest:
        self._history(request).asked_at = len(request.tokens)
        return DraftRequest(
            request_id=request.id,
            token_ids=tuple(request.tokens),
            prompt_length=request.prompt_length,
            max_drafts=length,
            _source=request,
        )

    def _guesses(self, asked: list[DraftRequest]) -> list[list[int]]:
        try:
            with self.interruptible():
                guesses = _first(self.proposer.propose(asked), len(asked) + 1)
                if len(guesses) != len(asked):
                    raise ValueError(f"{_CONTRACT}: {len(asked)} of them, not {len(guesses)}")
                return [self._usable(g, a.max_drafts) for g, a in zip(guesses, asked, strict=True)]
        except Exception:
            self._failed.update(question.request_id for question in asked)
            raise

    def _usable(self, guess: Any, most: int) -> list[int]:
        """The guess, up to its first entry that is not a token id."""
        entries = _first(guess, most)
        drafts = []
        with suppress(TypeError):
            for token in map(operator.index, entries):
                if not 0 <= token < self.vocab_size:
                    break
                drafts.append(token)
        return drafts
