"""The scheduler's seams: who starts next, limits on a chunk, and extra tokens for a decode."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from nanoserve.request import Request
from nanoserve.step import Chunk


class AdmissionOrder(Protocol):
    """For a feature that can keep the oldest request waiting while later ones could run."""

    def next_to_admit(
        self, waiting: Mapping[str, Request], running: Collection[Request]
    ) -> Request:
        """`waiting` is oldest first, and not empty. Only finitely many may pass the oldest."""
        return next(iter(waiting.values()))


class SchedulerHooks(Protocol):
    """For a feature whose chunks cannot end just anywhere, such as a KV policy."""

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        """Why this request must not be admitted yet, if it must not."""
        return None

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        """The size of the next chunk, from 0 to `size`, and the words for what limits it."""
        return size, cause

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Whether every request can go on before the step in flight is committed."""
        return True

    def attachment(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> object:
        """What the runner's `ForwardHook` must know about these chunks. It must be picklable."""
        return None


class Drafter(Protocol):
    """Guesses the tokens that follow a decode. The scheduler has the model verify them."""

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        """Drafts by request id, at most `budget` in all, for a step of `num_tokens` so far."""
        return {}

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """It must be False while drafts are in flight."""
        return True

    def on_verified(self, request: Request, accepted: int, drafts: int) -> None:
        return None

    def on_release(self, request: Request) -> None:
        """The request has finished, or has gone back to the queue."""
        return None

    def forget_prefixes(self) -> None:
        return None


class OldestFirst(AdmissionOrder):
    pass


class NoSchedulerHooks(SchedulerHooks):
    pass


class NoDrafter(Drafter):
    pass
