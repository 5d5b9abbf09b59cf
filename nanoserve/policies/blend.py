"""CacheBlend: reuse the KV of cached documents in any order, and recompute a share of it.

`features/kv_policies/blending.py` implements it.
"""

from dataclasses import dataclass

from nanoserve.policies.base import Policy
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class Blend(Policy):
    task = "retrieval"

    # The share of the documents' tokens to recompute: those whose values change most.
    ratio: float = 0.15

    def __post_init__(self) -> None:
        checks.number("ratio", self.ratio, 0, 1)
