"""Tokens that a grammar forces are drafts that cannot fail, so one step computes them all."""

from collections.abc import Collection
from typing import Protocol, cast

from nanoserve.config import MAX_DRAFTS
from nanoserve.outputs import Stats
from nanoserve.request import Grammar, Request
from nanoserve.seams.scheduler import Drafter

MAX_IN_STEP = 256  # each needs a row of logits


class Forcing(Grammar, Protocol):
    """Every grammar of this feature is one, and no other feature makes grammars."""

    def forced(self) -> list[int]:
        """The tokens that must come next."""


class ForcedTokens(Drafter):
    """Requests with no forced token are passed on to the engine's usual drafter."""

    def __init__(self, usual: Drafter, stats: Stats) -> None:
        self._usual = usual
        self._stats = stats
        self._drafts: dict[str, list[int]] = {}  # those of this step

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        self._drafts = {}
        used = 0
        for request in decodes:
            if grammar := cast(Forcing | None, request.grammar):
                to_come = request.max_length - len(request.tokens) - 1
                most = min(MAX_DRAFTS, to_come, min(budget, MAX_IN_STEP) - used)
                if most > 0 and (forced := grammar.forced()[:most]):
                    self._drafts[request.id], used = forced, used + len(forced)
        others = [request for request in decodes if request.id not in self._drafts]
        return self._drafts | self._usual.propose(others, num_tokens + used, budget - used)

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        return self._usual.can_plan_ahead(running)

    def on_verified(self, request: Request, accepted: int, drafts: int) -> None:
        if request.id in self._drafts:
            self._stats.forced_tokens += accepted
        else:
            self._usual.on_verified(request, accepted, drafts)

    def on_release(self, request: Request) -> None:
        self._usual.on_release(request)

    def forget_prefixes(self) -> None:
        self._usual.forget_prefixes()
