"""Tells when an adapter's files have been saved over, and when the saving is done.

Times alone cannot tell. A file system's clock ticks as seldom as every two seconds, and a copy may
keep the times of its source. So a version also covers some of the bytes, and a recent one is never
taken as proof that nothing has changed.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanoserve.loading.files import file_version, sampled_hash

LONGEST_TICK = 2.0  # seconds, on FAT
QUIET_TIME = 0.2  # seconds without a write, after which a save of several files counts as done


@dataclass(frozen=True)
class Version:
    files: tuple[tuple[object, ...], ...]
    age: float = field(compare=False)  # seconds since the last write

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Version":
        now = time.time()
        files = tuple((*file_version(path), sampled_hash(path)) for path in paths)
        stats = [path.stat() for path in paths]
        times = [moment for stat in stats for moment in (stat.st_mtime, stat.st_ctime)]
        return cls(files, min(abs(now - moment) for moment in times))

    @property
    def is_recent(self) -> bool:
        """Whether a further write could still get the same time as the last."""
        return self.age < LONGEST_TICK

    def wait_until_quiet(self) -> None:
        """Between the copies of two files, one adapter's settings lie beside another's weights."""
        time.sleep(max(QUIET_TIME - self.age, 0))
