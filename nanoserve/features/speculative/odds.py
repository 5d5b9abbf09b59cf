"""Learns how likely a draft is to be right, from how earlier drafts of its kind have fared."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

FIRST_GUESS_WEIGHT = 4  # a first guess counts as much as this many drafts
MEMORY = 200  # about this many drafts of each kind count


class Draft(NamedTuple):
    token: int
    kind: Hashable  # drafts of one kind are about equally likely to be right
    first_guess: float  # of that chance


class Odds:
    """It holds only counts, and no client's text."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}  # those that were right, and all

    def chance(self, draft: Draft) -> float:
        """That it is right, if all the drafts before it are."""
        right, total = self._counts.get(draft.kind, (0, 0))
        return (right + FIRST_GUESS_WEIGHT * draft.first_guess) / (total + FIRST_GUESS_WEIGHT)

    def running_chances(self, drafts: Sequence[Draft]) -> list[float]:
        """For each draft, the chance that it and all before it are right."""
        chances = []
        chance = 1.0
        for draft in drafts:
            chance *= self.chance(draft)
            chances.append(chance)
        return chances

    def settle(self, drafts: Sequence[Draft], tokens: Sequence[int]) -> None:
        """Compare drafts with the tokens that followed. They need not have been verified."""
        for draft, token in zip(drafts, tokens, strict=False):
            self.count(draft.kind, is_right=draft.token == token)
            if draft.token != token:
                break

    def count(self, kind: Hashable, *, is_right: bool) -> None:
        right, total = self._counts.get(kind, (0, 0))
        kept = 1 - 1 / MEMORY
        self._counts[kind] = (right * kept + (1 if is_right else 0), total * kept + 1)
