"""Tokens that a grammar forces are drafts that cannot fail, so one step computes them all."""

from typing import Protocol, cast

from nanoserve.config import MAX_DRAFTS
from nanoserve.hooks import Drafter
from nanoserve.outputs import Stats
from nanoserve.request import Grammar, Request

MAX_IN_STEP = 256  # each needs a row of logits


class Forcing(Grammar, Protocol):
    """Every grammar of this feature is one, and no other feature makes grammars."""

    def forced(self) -> list[int]:
        """The tokens that must come next."""


class ForcedTokens(Drafter):
    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        drafts = {}
        left = min(budget, MAX_IN_STEP)
        for request in decodes:
            if request.grammar is None:
                continue
            to_come = request.max_length - len(request.tokens) - 1
            most = min(MAX_DRAFTS, to_come, left)
            forced = cast(Forcing, request.grammar).forced()[:most] if most > 0 else []
            if forced:
                drafts[request.id] = forced
                left -= len(forced)
        return drafts

    def on_verified(self, request: Request, accepted: int, drafts: int) -> None:
        self._stats.forced_tokens += accepted
