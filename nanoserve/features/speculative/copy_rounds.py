"""Runs the model's copy for as many rounds as pay, and learns what those cost and gain.

In a round, the copy computes each request's newest draft and guesses the next. It also checks a few
tokens that lookup expects to follow, so a round may gain several drafts. A request's drafting ends
when its drafts have become too doubtful to build on.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from nanoserve.features.speculative import step_times
from nanoserve.features.speculative.lengths import Costs, choose_lengths, speed_with
from nanoserve.features.speculative.lookup import Lookup
from nanoserve.features.speculative.model_copy import Guess, ModelCopy
from nanoserve.features.speculative.odds import Draft, Odds
from nanoserve.request import Request
from nanoserve.step import NO_TOKEN, Chunk, Tables

ROUND_ROWS = 4  # the quantised product unpacks its weights once for this many rows
LEAST_HINT_CHANCE = 0.3
FIRST_ROUND_COST = 0.35  # the first guess at a round's time, in steps of the model
ANY_DRAFT = Draft(0, "any draft of the copy", first_guess=0.85)
_LEADS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)  # drafts are of one kind between two of these


@dataclass(eq=False)
class _Drafting:
    request: Request
    most: int
    tables: Tables
    drafts: list[Draft] = field(default_factory=list)
    chance: float = 1.0  # that all of them are right


class CopyRounds:
    def __init__(
        self,
        costs: Costs,
        odds: Odds,
        lookup: Lookup,
        *,
        adaptive: bool,
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._interruptible = interruptible
        self._costs = costs
        self._odds = odds
        self._lookup = lookup
        self._adaptive = adaptive  # or else every request gets as many drafts as it may
        self._round_costs: dict[int, float] = {}  # by the number of requests

    def expected_speed(self, rows: int, most: Sequence[int]) -> float:
        """The tokens that a step of `rows` rows should gain in the time of a step of one row."""
        costs = replace(self._costs, draft_step=self._round_cost(len(most)))
        rate = self._odds.chance(ANY_DRAFT)
        lengths = choose_lengths(costs, rows, [rate] * len(most), most)
        chances = [[rate**depth for depth in range(1, length + 1)] for length in lengths]
        return speed_with(costs, rows, chances)

    def settle(self, drafts: Sequence[Draft], tokens: Sequence[int]) -> None:
        self._odds.settle(drafts, tokens)
        self._odds.settle([draft._replace(kind=ANY_DRAFT.kind) for draft in drafts], tokens)

    def draft(
        self, copy: ModelCopy, requests: Sequence[Request], rows: int, most: Sequence[int]
    ) -> list[list[Draft]]:
        speed = self.expected_speed(rows, most)
        every = [
            _Drafting(request, limit, copy.scratch_tables(request, number))
            for number, (request, limit) in enumerate(zip(requests, most, strict=True))
        ]
        active = [drafting for drafting in every if drafting.most]
        while active:
            self._run_round(copy, active)
            active = [drafting for drafting in active if len(drafting.drafts) < drafting.most]
            if active and self._adaptive:
                total_rows = rows + sum(len(drafting.drafts) for drafting in every)
                active = self._worth_another_round(active, total_rows, speed)
        return [drafting.drafts for drafting in every]

    def _worth_another_round(
        self, active: list[_Drafting], rows: int, speed: float
    ) -> list[_Drafting]:
        """Those whose next draft should gain more than their share of its time could elsewhere."""
        verifying = self._costs.step(rows + len(active)) - self._costs.step(rows)
        share = (self._round_cost(len(active)) + verifying) / len(active)
        rate = self._odds.chance(ANY_DRAFT)
        return [drafting for drafting in active if drafting.chance * rate > speed * share]

    def _run_round(self, copy: ModelCopy, active: list[_Drafting]) -> None:
        start = step_times.clock()
        chunks = [self._chunk(drafting, ROUND_ROWS // len(active)) for drafting in active]
        with self._interruptible():  # only here, since making a chunk moves a request's grammar
            guesses = copy.guess(chunks)
        for drafting, chunk in zip(active, chunks, strict=True):
            self._take(drafting, chunk.token_ids[1:], guesses[: chunk.size])
            guesses = guesses[chunk.size :]

        unit = self._costs.times.unit_seconds
        if unit:
            known = self._round_cost(len(active))
            cost = min((step_times.clock() - start) / unit, 2 * known)
            self._round_costs[len(active)] = known + (cost - known) / 8

    def _chunk(self, drafting: _Drafting, rows: int) -> Chunk:
        """The newest token or draft, and then the hints of lookup that are likely enough."""
        request = drafting.request
        drafts = [draft.token for draft in drafting.drafts]
        room = min(rows, drafting.most - len(drafts)) - 1
        guess = self._lookup.guess(request, drafts, room) if room > 0 else []
        chances = self._odds.running_chances(guess)
        hints = [draft.token for draft in guess[: sum(c >= LEAST_HINT_CHANCE for c in chances)]]
        newest = drafts[-1] if drafts else request.tokens[-1]
        length = len(request.tokens) + len(drafts)
        specs = [
            request.sample_spec_at(length + count, drafts + hints[:count])
            for count in range(1 + len(hints))
        ]
        return Chunk(
            request_id=request.id,
            start=length - 1,
            size=len(specs),
            token_ids=(newest, *hints),
            tables=drafting.tables,
            sample_specs=tuple(specs),
            scoring=None,
        )

    def _take(self, drafting: _Drafting, hints: Sequence[int], guesses: Sequence[Guess]) -> None:
        """A guess counts if the hints before it were right, as far as the copy can tell."""
        for guess, hint in zip(guesses, [*hints, None], strict=True):
            if guess.token == NO_TOKEN:
                drafting.most = 0
                return
            lead = max(guess.lead, 0)
            lead_class = sum(lead > edge for edge in _LEADS)
            kind = ("copy", lead_class, bool(drafting.request.attachments))
            draft = Draft(guess.token, kind, first_guess=1 - math.exp(-1.5 * lead) / 2)
            drafting.drafts.append(draft)
            drafting.chance *= self._odds.chance(draft)
            if guess.token in drafting.request.stop_ids:
                drafting.most = 0
                return
            if guess.token != hint:
                return

    def _round_cost(self, requests: int) -> float:
        return self._round_costs.get(requests, FIRST_ROUND_COST * (1 + (requests - 1) / 6))
