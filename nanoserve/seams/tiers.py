"""The pool's seam, for a feature that keeps cached blocks somewhere below it."""

from collections.abc import Callable
from typing import Protocol

from nanoserve.request import Request
from nanoserve.step import Tables


class Tiers(Protocol):
    fate: str = "which loses that KV"  # ends the sentence of an `evicted` event

    def restore(self, request: Request, hit: Tables, find_prefix: Callable[..., Tables]) -> Tables:
        """The hit to admit a request with, after bringing back any blocks that lengthen it."""
        return hit

    def on_written(self, request: Request, depths: range) -> None:
        """The request's blocks at these depths, if any, are now full, and their KV is final."""
        return None

    def on_evict(self, block_id: int) -> None:
        """The block still has its key. Its KV lasts until the next step is launched."""
        return None

    def forget_all(self) -> None:
        return None


class NoTiers(Tiers):
    pass
