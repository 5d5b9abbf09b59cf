"""Holds a request back while another is computing a prefix that both have."""

from collections.abc import Collection

from nanoserve.cache.manager import BlockManager
from nanoserve.hooks import SchedulerHook
from nanoserve.request import Request


class WaitForSnapshots(SchedulerHook):
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        blocks = self._blocks
        for other in running:
            depth = other.computed // blocks.block_size  # of the first snapshot yet to be written
            known = min(other.scheduled, len(other.tokens), request.max_cache_hit)
            if depth >= known // blocks.block_size:
                continue
            if blocks.prefix_hash(other, depth) == blocks.prefix_hash(request, depth):
                return f"request {other.id} is computing a prefix that it can share"
        return None
