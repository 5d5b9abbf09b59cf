"""How many drafts to ask for: as many as are expected to raise tokens per second, often none.

A step's time goes to reading the weights until it has `free_rows` rows, and to arithmetic after
that. So drafts are nearly free in a small batch, and in a large one only displace surer work.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

MOST_ADAPTIVE_DRAFTS = 8
PRIOR_ACCEPTANCE = 0.7  # the acceptance assumed of a request that has no recent record
MEMORY = 0.97  # how much of a record is left after each token
NEARLY_FREE = 0.12  # what `free_rows` rows add to the time of a step
LONGEST_PAUSE = 32  # tokens
MARGIN = 1.03  # the expected speed-up that is worth the trouble


@dataclass(slots=True)
class Record:
    """One request's recent acceptance. As it fades, hope returns, and drafting is tried again."""

    accepted: float = 0.0
    tried: float = 0.0
    length: int = 0  # how far the proposer has read: to its last drafts, or a hit in its own cache
    empty_guesses: int = 0  # empty guesses in a row
    asked_at: int = 0  # its length, when the proposer was last asked

    def rate(self, length: int) -> float:
        weight = MEMORY ** (length - self.length)
        return (self.accepted * weight + PRIOR_ACCEPTANCE) / (self.tried * weight + 1)

    def is_paused(self, length: int) -> bool:
        """Whether the proposer has lately had no guess, so that asking is not worth a stall."""
        return length < self.asked_at + min(2 * self.empty_guesses, LONGEST_PAUSE)

    def add(self, length: int, accepted: int, drafts: int) -> None:
        weight = MEMORY ** (length - self.length)
        self.accepted = self.accepted * weight + accepted
        # Drafts after the first miss say nothing.
        self.tried, self.length = self.tried * weight + min(accepted + 1, drafts), length


@dataclass(slots=True)
class Doubts:
    """A draft model's doubt of a draft is the probability that it gave to other tokens.

    That foretells a miss well, once it is scaled by how the request's earlier doubts turned out.
    """

    pending: list[float] = field(default_factory=list)  # of the drafts yet to be checked
    misses: float = 1.6  # these two start from the ratio that is usual on prose
    total: float = 2.0

    def chance(self) -> float:
        """That all the pending drafts are accepted."""
        scale = min(self.misses / self.total, 1)
        return math.prod(1 - scale * doubt for doubt in self.pending)

    def settle(self, accepted: int, missed: bool) -> None:
        self.total += sum(self.pending[: accepted + missed])
        self.misses += missed
        self.pending = []


@dataclass(frozen=True, kw_only=True)
class Costs:
    """In steps of the target model with one row."""

    free_rows: int
    draft_step: float  # zero for a proposer without a model

    def step(self, rows: int) -> float:
        load = rows / self.free_rows
        return max(load, 1) + NEARLY_FREE * min(load, 1)

    def step_with(self, rows: int, lengths: Sequence[int]) -> float:
        """With these drafts: the making of them, and their rows."""
        return self.step(rows + sum(lengths)) + self.draft_step * max(lengths)

    @property
    def least_chance(self) -> float:
        """A further draft counts only if all before it do. Below this chance it does not pay.

        It must repay its cost times the speed-up, which goes as one over the cost's square root.
        The cost is a step of the draft model, and a row that is free about half the time.
        """
        return math.sqrt(self.draft_step + 0.5 / self.free_rows)

    def is_busy(self, rows: int) -> bool:
        return rows >= self.free_rows

    def catch_up_pays(self, unread: int, rows: int, so_far: int, allowed: int) -> bool:
        """Whether the tokens to come should repay, twice over, a draft model's reading of others.

        `allowed` is only a limit. The longer an answer has run, the longer it is likely to go on.
        The `rows` of a step share what it saves, but each has its own reading to pay for.
        """
        saved = _usual_saving(self, rows) * min(allowed, 16 + 2 * so_far) / rows
        return 2 * self.draft_step * unread / self.free_rows <= saved


@cache
def _usual_saving(costs: Costs, rows: int) -> float:
    """The share of the time that drafts save a batch whose acceptance is as hoped."""
    lengths = choose_lengths(costs, rows, [PRIOR_ACCEPTANCE] * rows, [MOST_ADAPTIVE_DRAFTS] * rows)
    tokens = sum(PRIOR_ACCEPTANCE**depth for length in lengths for depth in range(length + 1))
    time = costs.step_with(rows, lengths)
    return max(1 - time / tokens * rows / costs.step(rows), 0)


def choose_lengths(
    costs: Costs, rows: int, rates: Sequence[float], most: Sequence[int]
) -> list[int]:
    """Add drafts, likeliest first, to a step of `rows` rows, and keep the best point on the way."""
    chances = sorted(
        ((rate**depth, i) for i, rate in enumerate(rates) for depth in range(1, most[i] + 1)),
        reverse=True,
    )
    lengths, best = [0] * len(rates), [0] * len(rates)
    tokens, speed = float(rows), rows / costs.step(rows) * MARGIN
    for chance, i in chances:
        lengths[i] += 1
        tokens += chance
        time = costs.step_with(rows, lengths)
        if tokens / time > speed:
            best, speed = list(lengths), tokens / time
    return best


def allow_lengths(
    costs: Costs, rows: int, rates: Sequence[float], most: Sequence[int]
) -> list[int]:
    """A draft model stops when it is in doubt. So it may go up to twice as far, if rows allow."""
    lengths = choose_lengths(costs, rows, rates, most)
    if not (costs.draft_step and any(lengths)):
        return lengths
    most = [min(limit, max(2 * n - 1, 0)) for limit, n in zip(most, lengths, strict=True)]
    return choose_lengths(replace(costs, draft_step=0), rows, rates, most)
