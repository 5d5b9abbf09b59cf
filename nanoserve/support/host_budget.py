"""The one budget that features share, if they keep KV in host memory."""

from collections.abc import Callable
from dataclasses import dataclass

from nanoserve.support.host import available_memory


@dataclass
class HostMemory:
    """Counts bytes, and allocates none. KV that is held comes first, and a cache gets the rest."""

    capacity: int
    held: int = 0  # KV that has no other copy
    cached: int = 0  # KV that can be dropped at any time
    shrink_cache: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, gibibytes: float | None) -> "HostMemory":
        return cls(int((gibibytes or 0) * 2**30) or available_memory() // 2)

    @property
    def used(self) -> int:
        return self.held + self.cached

    def hold(self, total: int) -> None:
        self.held = total
        if self.used > self.capacity:
            self.shrink_cache()
