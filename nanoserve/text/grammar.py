"""A request's seam, for a feature that decides from the text so far which tokens may follow."""

from collections.abc import Sequence
from typing import Protocol

from nanoserve.step import TokenMask


class Grammar(Protocol):
    """Follows one completion, and says which tokens may come next."""

    @property
    def error(self) -> str | None:
        """Why no token can come next, if none can."""

    def mask(self, drafts: Sequence[int], usual: TokenMask | None) -> TokenMask | None:
        """For the token that follows the output and these drafts. It includes the `usual` mask."""

    def advance(self, token: int) -> bool:
        """Add a token to the output. Returns True if nothing can follow it."""
