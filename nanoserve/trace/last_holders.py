"""Remembers which request last held each block. The engine forgets that when it frees the block.

With it, a cached block's text is spelled among its neighbours, and an eviction is told from the
side of the request that loses the block.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nanoserve.session.snapshot import BlockState, RequestState, Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import NULL_BLOCK, Event, format_blocks


class Holder(NamedTuple):
    request_id: str
    start: int  # the position of the block's first token


class LastHolders:
    def __init__(self) -> None:
        self.requests: dict[str, RequestState] = {}  # each as it was last seen
        self._holders: dict[int, Holder] = {}

    def of(self, block: BlockState) -> Holder | None:
        """The last holder of a cached block, if a step that was noted shows one."""
        return self._holders.get(block.id) if block.status == "cached" else None

    def retell(self, report: StepReport, snapshot: Snapshot) -> StepReport:
        """The report with each eviction filed under the loser. Call it before `note`."""
        events = [new for old in report.events for new in self._retell(old, snapshot.eviction_note)]
        return replace(report, events=events)

    def note(self, report: StepReport, snapshot: Snapshot) -> None:
        self.requests |= {r.id: r for r in snapshot.running + snapshot.waiting + snapshot.ended}
        for chunk in report.plan.chunks:
            for table in chunk.tables if chunk.request_id in self.requests else ():
                for depth, block_id in enumerate(table):
                    if block_id != NULL_BLOCK:
                        holder = Holder(chunk.request_id, depth * snapshot.block_size)
                        self._holders[block_id] = holder
        for block in snapshot.blocks:  # A KV policy can fill a block that is in no chunk's table.
            if last := self.of(block):
                tokens = self.requests[last.request_id].token_ids
                if tokens[last.start : last.start + snapshot.block_size] != block.token_ids:
                    del self._holders[block.id]

    def _retell(self, event: Event, eviction_note: str) -> Iterator[Event]:
        if event.kind != "evicted":
            yield event
            return
        lost: dict[str | None, list[int]] = defaultdict(list)
        for block_id in sorted(event.blocks):
            holder = self._holders.get(block_id)
            lost[holder.request_id if holder else None].append(block_id)
        for loser, blocks in lost.items():
            names = format_blocks(blocks)
            verb = "is" if len(blocks) == 1 else "are"
            if loser is None:
                reason = f"it overwrites cached {names}, left by earlier work"
            else:
                itself = loser == event.request_id
                gainer = "its own later tokens" if itself else f"request {event.request_id}"
                reason = f"its cached {names} {verb} overwritten, to make room for {gainer}"
            if eviction_note:
                reason += f", {eviction_note}"
            yield Event("evicted", loser or event.request_id, reason, tuple(blocks))
