"""The scheduler's limits under a policy: some chunks must end early, and some cannot be split."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nanoserve.features.kv_policies.blocks import PolicyBlocks, schedule_of
from nanoserve.features.kv_policies.schedule import BlendPass, PolicyStep
from nanoserve.hooks import SchedulerHook
from nanoserve.request import Request
from nanoserve.step import Chunk, Event, counted

_PASSES: dict[BlendPass, str] = {
    "documents": "computed in the documents alone",
    "first layers": "through the first two layers",
    "later layers": "recomputed in all layers",
}


@dataclass(frozen=True)
class PolicyChunks(SchedulerHook):
    blocks: PolicyBlocks
    token_budget: int
    events: list[Event]

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        # A policy may have cut older requests' chunks short. Admit this request only if their
        # remaining tokens leave some of the budget for its decodes.
        if sum(max(self.blocks.backlog(r), 1) for r in running) >= self.token_budget:
            return "older requests have not caught up"
        return self.blocks.reason_to_wait(request)

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        schedule = schedule_of(request)
        start = request.scheduled
        size = schedule.fit(start, size)
        if size == 0:
            return 0, f"its next {schedule.stride(start)} tokens must share a step"
        at_stop = start + size == self.blocks.next_stop(request)
        return size, "before the policy's next stop" if at_stop else cause

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> PolicyStep:
        work = tuple(self.blocks.work(running[chunk.request_id], chunk.start) for chunk in chunks)
        for chunk, of_chunk in zip(chunks, work, strict=True):
            if of_chunk.blending:
                documents = counted(len(of_chunk.blending.documents), "document")
                reason = f"its first {of_chunk.schedule.blended} tokens, from {documents}: "
                reason += f"{counted(chunk.size, 'token')} {_PASSES[of_chunk.blending.stage]}"
                self.events.append(Event("blended", chunk.request_id, reason))
        return PolicyStep(work, self.blocks.live_keys())
