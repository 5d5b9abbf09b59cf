"""Chooses how many drafts to ask for: the number that should give the most tokens per second.

With few rows, a step's time goes to reading the weights, so further rows are nearly free. With many
it goes to arithmetic, and every row costs time. So drafts pay in a small batch. In a large one they
take time from real tokens, and the best number is often zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nanoserve.features.speculative.step_times import MOST_ROWS, StepTimes

MOST_ADAPTIVE_DRAFTS = 8
PRIOR_ACCEPTANCE = 0.7  # the acceptance rate assumed for a request with no recent history
DECAY = 0.97  # each new token multiplies the weight of earlier results by this
BUSY = 0.8  # a step is busy if a further row would cost more than this share of its average row
LONGEST_PAUSE = 32  # the most tokens to wait before asking again a proposer that had no guess
MARGIN = 1.03  # drafts are used only if the expected speed-up is above this


@dataclass(slots=True)
class AcceptanceHistory:
    """How many of one request's recent drafts were accepted.

    Old results lose weight as the request grows, so the estimated rate returns to
    `PRIOR_ACCEPTANCE`, and a request whose drafts failed earlier is given drafts again.
    """

    accepted: float = 0.0
    tried: float = 0.0
    # How many tokens the proposer has processed: the request's length when its drafts were last
    # verified, or at first the length of the hit in the draft model's prefix cache.
    length: int = 0
    empty_guesses: int = 0  # how many times in a row the proposer returned no drafts
    asked_at: int = 0  # the request's length when the proposer was last asked

    def rate(self, length: int) -> float:
        weight = DECAY ** (length - self.length)
        return (self.accepted * weight + PRIOR_ACCEPTANCE) / (self.tried * weight + 1)

    def is_paused(self, length: int) -> bool:
        """Whether the proposer had no guess lately, so overlap should not be stopped to ask it."""
        return length < self.asked_at + min(2 * self.empty_guesses, LONGEST_PAUSE)

    def add(self, length: int, accepted: int, drafts: int) -> None:
        weight = DECAY ** (length - self.length)
        self.accepted = self.accepted * weight + accepted
        # Drafts after the first rejected one were never tested, so they do not count as tried.
        self.tried = self.tried * weight + min(accepted + 1, drafts)
        self.length = length


@dataclass(slots=True)
class MissEstimator:
    """Estimates how likely a draft model's drafts are to be rejected.

    A draft's uncertainty is the probability that the draft model gave to all other tokens. It
    predicts a rejection (a miss) well, once it is scaled by the ratio of misses to uncertainty
    among the request's earlier drafts.
    """

    pending: list[float] = field(default_factory=list)  # the uncertainty of each unverified draft
    # `misses` and `total` uncertainty start at the ratio that is usual for prose.
    misses: float = 1.6
    total: float = 2.0

    def chance(self) -> float:
        """The probability that all the pending drafts are accepted."""
        scale = min(self.misses / self.total, 1)
        return math.prod(1 - scale * uncertainty for uncertainty in self.pending)

    def settle(self, accepted: int, missed: bool) -> None:
        """Record how the pending drafts fared when the target verified them."""
        self.total += sum(self.pending[: accepted + missed])
        self.misses += missed
        self.pending = []


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A model of how long steps take. The unit is one step of the target model with one row."""

    times: StepTimes
    draft_step: float  # zero for a proposer without a model

    def step(self, rows: int) -> float:
        return self.times.cost(rows)

    @property
    def prefill_row(self) -> float:
        """The time of one row among many."""
        return self.step(MOST_ROWS) / MOST_ROWS

    def step_with(self, rows: int, lengths: Sequence[int]) -> float:
        """The time of a step with drafts of these lengths, including the time to make them."""
        return self.step(rows + sum(lengths)) + self.draft_step * max(lengths)

    @property
    def least_chance(self) -> float:
        """The chance that all drafts so far are accepted, below which one more does not pay.

        A draft is useful only if all those before it are accepted. To pay, that chance must exceed
        the draft's cost times the current speed-up. The speed-up is roughly 1 / sqrt(cost), so the
        threshold is sqrt(cost). The cost is one step of the draft model, plus one row of the
        target's, which is free about half the time.
        """
        return math.sqrt(self.draft_step + 0.5 * self.prefill_row)

    def is_busy(self, rows: int) -> bool:
        further_row = (self.step(rows + 2) - self.step(rows)) / 2
        return further_row > BUSY * self.step(rows) / rows

    def catch_up_pays(self, unread: int, rows: int, so_far: int, allowed: int) -> bool:
        """Whether drafts should save twice the time that it takes to compute `unread` tokens.

        A draft model must compute those tokens before it can draft. The request may generate
        `allowed` more tokens, but often ends sooner, so the number is estimated from the `so_far`
        that it has generated: a long answer is likely to go on for longer. The time saved in a step
        is shared among its `rows` requests, while each has its own catching up to pay for.
        """
        if not self.draft_step:
            return True
        saved = _expected_saving(self, rows) * min(allowed, 16 + 2 * so_far) / rows
        return 2 * self.draft_step * unread * self.prefill_row <= saved


def _expected_saving(costs: Costs, rows: int) -> float:
    """The share of a batch's time that drafts save at the prior acceptance rate."""
    lengths = choose_lengths(costs, rows, [PRIOR_ACCEPTANCE] * rows, [MOST_ADAPTIVE_DRAFTS] * rows)
    tokens = sum(PRIOR_ACCEPTANCE**depth for length in lengths for depth in range(length + 1))
    time = costs.step_with(rows, lengths)
    return max(1 - time / tokens * rows / costs.step(rows), 0)


def choose_lengths(
    costs: Costs, rows: int, rates: Sequence[float], most: Sequence[int]
) -> list[int]:
    """As `best_lengths`, if each of a request's drafts has the same chance: its acceptance rate."""
    chances = [
        [rate**depth for depth in range(1, limit + 1)]
        for rate, limit in zip(rates, most, strict=True)
    ]
    return best_lengths(costs, rows, chances)


def speed_with(costs: Costs, rows: int, chances: Sequence[Sequence[float]]) -> float:
    """The tokens that a step with these drafts should gain in the time of a step of one row."""
    tokens = rows + sum(map(sum, chances))
    return tokens / costs.step_with(rows, [len(of_request) for of_request in chances])


def best_lengths(costs: Costs, rows: int, chances: Sequence[Sequence[float]]) -> list[int]:
    """The number of drafts for each request that gives the most expected tokens per second.

    `chances` says, for each draft of each request, how likely it and all before it are to be right.
    Drafts are added to a step of `rows` rows, likeliest first, and the best choice is returned.
    """
    ranked = [(chance, i) for i, of_request in enumerate(chances) for chance in of_request]
    ranked.sort(reverse=True)
    lengths = [0] * len(chances)
    best = [0] * len(chances)
    tokens = float(rows)
    speed = rows / costs.step(rows) * MARGIN
    for chance, i in ranked:
        lengths[i] += 1
        tokens += chance
        time = costs.step_with(rows, lengths)
        if tokens / time > speed:
            best = list(lengths)
            speed = tokens / time
    return best


def allow_lengths(
    costs: Costs, rows: int, rates: Sequence[float], most: Sequence[int]
) -> list[int]:
    """The most drafts that each request may get.

    A draft model stops by itself when it is unsure. So it is allowed up to twice the number that
    `choose_lengths` gives, as long as the extra rows are cheap.
    """
    lengths = choose_lengths(costs, rows, rates, most)
    if not (costs.draft_step and any(lengths)):
        return lengths
    most = [min(limit, max(2 * n - 1, 0)) for limit, n in zip(most, lengths, strict=True)]
    return choose_lengths(replace(costs, draft_step=0), rows, rates, most)
