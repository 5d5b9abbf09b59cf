"""The real lower tiers and host tier, around a copier and a disk that need no torch."""

from nanoserve.features.offload.host import HostTier
from nanoserve.features.offload.tiers import LowerTiers
from nanoserve.hooks import SchedulerHook
from nanoserve.support.host_budget import HostMemory

ROOMY = 10_000  # more blocks than any history writes


class FakeCopier:
    blocks_at_once = 2

    def __init__(self, memory):
        self._memory = memory  # a dict for each block of the pool

    def to_host(self, blocks):
        return [dict(self._memory[block]) for block in blocks]

    def to_pool(self, blocks, copies):
        for block, copy in zip(blocks, copies, strict=True):
            self._memory[block] = dict(copy)


class FakeDisk:
    def __init__(self):
        self._files = {}  # None stands for a damaged file

    def __contains__(self, content):
        return content in self._files

    def get(self, content):
        """Damage shows only when a file is read, and the file is a miss from then on."""
        if self._files[content] is None:
            del self._files[content]
        return self._files.get(content)

    def touch(self, content, used_at):
        return content in self

    def has_room(self, blocks):
        return True

    def put(self, blocks):
        for content, copy, _ in blocks:
            self._files[content] = copy

    def damage_every_third_file(self):
        for content in list(self._files)[1::3]:
            self._files[content] = None


class Tiers(SchedulerHook):
    """Joins the pool's hooks. As a scheduler's hook, it saves evicted blocks before each step."""

    def __init__(self, pool, memory, stats, events, *, host_blocks, has_disk):
        self.keeps_everything = host_blocks == ROOMY
        self._budget = HostMemory(host_blocks)  # the host tier refers to it only weakly
        self.host = HostTier(self._budget, block_bytes=1) if host_blocks else None
        self.disk = FakeDisk() if has_disk else None
        self.lower = LowerTiers(pool, FakeCopier(memory), self.host, self.disk, stats, events)
        pool.hooks.append(self.lower)

    def before_launch(self, chunks, running):
        self.lower.copy_evicted()
