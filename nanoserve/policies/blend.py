"""CacheBlend: reuse the KV of cached documents in any order, and recompute a share of it.

`stages/blending.py` has the routine.
"""

from dataclasses import dataclass

from nanoserve.policies.base import Policy
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class Blend(Policy):
    task = "retrieval"

    ratio: float = 0.15  # of the documents' tokens; those whose values change most are recomputed

    def __post_init__(self) -> None:
        checks.number("ratio", self.ratio, 0, 1)
