"""The drafter of "auto" and "self". In each step it uses lookup, the model's copy, or neither.

Every draft comes with the chance that it is right, and the costs of steps are measured. So the
drafter can take whichever drafts should give the most tokens per second.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from nanoserve.features.speculative import model_copy
from nanoserve.features.speculative.copy_rounds import CopyRounds
from nanoserve.features.speculative.lengths import MARGIN, Costs, best_lengths, speed_with
from nanoserve.features.speculative.lookup import Lookup
from nanoserve.features.speculative.model_copy import ModelCopy
from nanoserve.features.speculative.odds import Draft, Odds
from nanoserve.hooks import Drafter
from nanoserve.request import Request

MOST_DRAFTS = model_copy.MOST_TOKENS - 1
RETRY_STEPS = 64  # a copy that does not pay is tried this seldom, in case the text has changed
# What a row costs is learnt only from steps that have it. So this often, a step with few rows
# gets more drafts than seem to pay.
TRIAL_STEPS = 32
MOST_TRIAL_ROWS = 16
PAUSE_STEPS = 16  # steps may overlap for this long after lookup had nothing likely


class _Pending(NamedTuple):
    """The guesses that were made when a request had this length, whether verified or not."""

    length: int
    by_lookup: list[Draft]
    by_copy: list[Draft]


class AutomaticDrafter(Drafter):
    def __init__(
        self,
        costs: Costs,
        lookup: Lookup,
        *,
        fixed_length: int | None,
        want_copy: Callable[[], ModelCopy | None],  # in each step that a copy should speed up
        room: Callable[[Request], int],  # how many more tokens fit in its blocks and the free ones
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.costs = costs
        self.lookup = lookup
        self._odds = Odds()
        self._rounds = CopyRounds(
            costs, self._odds, lookup, adaptive=fixed_length is None, interruptible=interruptible
        )
        self._fixed_length = fixed_length
        self._want_copy = want_copy
        self._room = room
        self._pending: dict[str, _Pending] = {}  # by request id
        self._steps_without_copy = 0
        self._steps_without_trial = 0
        self._pause = 0

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        self._pause = max(self._pause - 1, 0)
        if not (decodes and budget):
            return {}
        self._steps_without_trial += 1
        is_trial = self._steps_without_trial >= TRIAL_STEPS and num_tokens <= MOST_TRIAL_ROWS
        if not (self._fixed_length or is_trial) and self.costs.is_busy(num_tokens):
            return {}
        most = [self._most_drafts(request, budget) for request in decodes]
        by_lookup = []
        for request, limit in zip(decodes, most, strict=True):
            self._settle(request)
            by_lookup.append(self.lookup.guess(request, (), limit))

        chosen = self._likely_enough(by_lookup, num_tokens)
        by_copy: list[list[Draft]] = [[] for _ in decodes]
        if copy := self._copy_if_better(decodes, num_tokens, most, chosen):
            by_copy = self._rounds.draft(copy, decodes, num_tokens, most)
            chosen = self._likely_enough(by_copy, num_tokens)

        if is_trial:
            self._steps_without_trial = 0
            chosen = self._with_more(decodes, most, chosen, count=max(num_tokens // 2, 3))

        drafts = {}
        for request, of_lookup, of_copy, kept in zip(
            decodes, by_lookup, by_copy, chosen, strict=True
        ):
            self._pending[request.id] = _Pending(len(request.tokens), of_lookup, of_copy)
            drafts[request.id] = [draft.token for draft in kept[:budget]]
            budget -= len(drafts[request.id])
        self._pause = 0 if any(chosen) else PAUSE_STEPS
        return drafts

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Drafting needs every token on the host, so steps overlap only while nobody drafts."""
        if self._fixed_length or not running:
            return False
        return self._pause > 0 or self.costs.is_busy(len(running))

    def on_release(self, request: Request) -> None:
        self._settle(request)
        self.lookup.release(request)

    def forget_prefixes(self) -> None:
        self.lookup.forget_answers()

    def _most_drafts(self, request: Request, budget: int) -> int:
        to_come = request.max_length - len(request.tokens) - 1  # not counting this step's token
        wanted = min(self._fixed_length or MOST_DRAFTS, MOST_DRAFTS)
        return max(min(wanted, to_come, budget, self._room(request)), 0)

    def _settle(self, request: Request) -> None:
        if pending := self._pending.pop(request.id, None):
            followed = request.tokens[pending.length : pending.length + MOST_DRAFTS]
            self._odds.settle(pending.by_lookup, followed)
            self._rounds.settle(pending.by_copy, followed)

    def _likely_enough(self, drafts: list[list[Draft]], rows: int) -> list[list[Draft]]:
        if self._fixed_length:
            return drafts
        chances = [self._odds.running_chances(of_request) for of_request in drafts]
        lengths = best_lengths(self.costs, rows, chances)
        return [of_request[:length] for of_request, length in zip(drafts, lengths, strict=True)]

    def _copy_if_better(
        self, decodes: list[Request], rows: int, most: Sequence[int], by_lookup: list[list[Draft]]
    ) -> ModelCopy | None:
        if len(decodes) > model_copy.MOST_REQUESTS or not any(most):
            return None
        # The KV of a prompt's last token, and of its cache hit, may not have been written yet.
        if not all(request.output_length for request in decodes):
            return None
        if self._fixed_length:
            return self._want_copy()
        chances = [self._odds.running_chances(of_request) for of_request in by_lookup]
        without = speed_with(self.costs, rows, chances)
        if self._rounds.expected_speed(rows, most) <= without * MARGIN:
            self._steps_without_copy += 1
            if self._steps_without_copy < RETRY_STEPS:
                return None
        self._steps_without_copy = 0
        return self._want_copy()

    def _with_more(
        self, decodes: list[Request], most: Sequence[int], chosen: list[list[Draft]], count: int
    ) -> list[list[Draft]]:
        """Add up to `count` drafts in all, however unlikely, from lookup."""
        longer = []
        for request, limit, drafts in zip(decodes, most, chosen, strict=True):
            tokens = [draft.token for draft in drafts]
            more = self.lookup.guess(request, tokens, min(count, limit - len(drafts)))
            count -= len(more)
            longer.append(drafts + more)
        return longer
