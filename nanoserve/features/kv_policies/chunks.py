"""The scheduler's limits under a policy: some chunks must end early, and some cannot be split."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nanoserve.cache.manager import BlockManager
from nanoserve.features.kv_policies.blocks import PolicyBlocks
from nanoserve.features.kv_policies.schedule import BlendPass, PolicyStep
from nanoserve.request import Request
from nanoserve.step import Chunk, Event, counted

_PASSES: dict[BlendPass, str] = {
    "documents": "computed in the documents alone",
    "first layers": "through the first two layers",
    "later layers": "recomputed in all layers",
}


@dataclass(frozen=True)
class PolicyChunks:
    blocks: PolicyBlocks
    plain: BlockManager
    token_budget: int
    events: list[Event]

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        # A policy may have cut older requests' chunks short. Admit this request only if their
        # remaining tokens leave some of the budget for its decodes.
        if sum(max(self.blocks.backlog(r), 1) for r in running) >= self.token_budget:
            return "older requests have not caught up"
        return self.blocks.reason_to_wait(request)

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        schedule = self.blocks.schedules[request]
        start = request.scheduled
        if not (size := schedule.fit(start, size)):
            return 0, f"its next {schedule.stride(start)} tokens must share a step"
        at_stop = start + size == self.blocks.next_stop(request)
        return size, "before the policy's next stop" if at_stop else cause

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        blocks = self.blocks
        active = [r for r in running if r.num_uncomputed_tokens]
        ends = (r.scheduled + blocks.schedules[r].stride(r.scheduled) for r in active)
        if sum(map(blocks.blocks_to_reach, active, ends)) > self.plain.pool.num_free:
            return False
        return all(blocks.room(request, self.plain.room(request)) for request in active)

    def attachment(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> PolicyStep:
        work = tuple(self.blocks.work(running[chunk.request_id], chunk.start) for chunk in chunks)
        for chunk, own in zip(chunks, work, strict=True):
            if own.blending:
                documents = counted(len(own.blending.documents), "document")
                reason = f"its first {own.schedule.blended} tokens, from {documents}: "
                reason += f"{counted(chunk.size, 'token')} {_PASSES[own.blending.stage]}"
                self.events.append(Event("blended", chunk.request_id, reason))
        return PolicyStep(work, self.blocks.live_keys())
