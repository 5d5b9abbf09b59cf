"""A-shape and Tri-shape: a prompt token reads only the first tokens and the latest ones.

The pattern is fixed, so the attention kernels run it as a window with sinks, without a mask.
"""

from dataclasses import dataclass

from nanoserve.policies.base import Policy, PrefillReader


@dataclass(frozen=True, kw_only=True)
class AShape(Policy):
    task = PrefillReader.task

    sinks: int = 128
    window: int = 3968  # the query's own token included

    def __post_init__(self) -> None:
        self._require(sinks=0, window=1)


@dataclass(frozen=True, kw_only=True)
class TriShape(AShape):
    last: int = 100  # these tokens before the boundary, usually the question, read everything

    def __post_init__(self) -> None:
        self._require(sinks=0, window=1, last=0)
