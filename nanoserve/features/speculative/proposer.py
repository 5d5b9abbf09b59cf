"""The contract between the engine and whatever guesses tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from nanoserve.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftRequest:
    """A request that wants drafts. Later versions may add fields."""

    request_id: str
    token_ids: tuple[int, ...]  # the prompt, then the output so far
    prompt_length: int
    max_drafts: int
    _source: Request | None = field(default=None, repr=False)  # for a draft model's sampling


@runtime_checkable
class Proposer(Protocol):
    """Guesses how requests go on. A bad guess costs time, and never changes an output."""

    def propose(self, requests: Sequence[DraftRequest]) -> Iterable[Iterable[int]]:
        """For each request, in order, its next tokens: up to `max_drafts`, or none."""

    def forget(self, request_id: str) -> None:
        """A request that was asked about has ended or was preempted: drop what is kept for it."""
