"""Lets requests that arrive together share a prefix, whose snapshots take a step to write."""

from collections.abc import Collection

from nanoserve.cache.manager import BlockManager
from nanoserve.request import Request
from nanoserve.seams.scheduler import SchedulerHooks


class WaitForSnapshots(SchedulerHooks):
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        blocks = self._blocks
        size = self._blocks.block_size
        for other in running:
            depth = other.computed // size  # of the first snapshot that it has yet to write
            known = min(other.scheduled, len(other.tokens), request.max_cache_hit)
            if depth < known // size and blocks.prefix_hash(other, depth) == blocks.prefix_hash(
                request, depth
            ):
                return f"request {other.id} is computing a prefix that it can share"
        return None
