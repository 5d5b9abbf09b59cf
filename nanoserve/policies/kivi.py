"""KIVI: from the boundary on, all but the latest tokens are stored in 2 or 4 bits.

A few channels of the keys have large values, so keys are quantised per channel, and values per
token. `Packing` in `kernels/reference.py` defines the format.
"""

from dataclasses import dataclass

from nanoserve.policies.base import Policy


@dataclass(frozen=True, kw_only=True)
class Kivi(Policy):
    task = "packing"

    bits: int = 4
    group: int = 32  # KIVI's group size: how many numbers share a minimum and a quantisation step
    residual: int = 32  # at least this many of the latest tokens stay as they are

    def __post_init__(self) -> None:
        self._require(bits=1, group=1, residual=0)
        if self.bits not in (2, 4):
            raise ValueError(f"bits must be 2 or 4, not {self.bits}")
        if self.group not in (16, 32, 64, 128):
            raise ValueError(f"group must be 16, 32, 64 or 128, not {self.group}")
