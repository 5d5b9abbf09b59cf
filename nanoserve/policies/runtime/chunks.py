"""The scheduler under a policy: some chunks must end early, and some may not be split."""

from nanoserve.policies.runtime.blocks import PolicyBlockManager
from nanoserve.policies.runtime.schedule import PolicyPlan, schedule_of
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.speculative.scheduler import SpeculativeScheduler
from nanoserve.step import Chunk, ChunkResult, counted


class PolicyScheduler(Scheduler):
    blocks: PolicyBlockManager

    def schedule(self) -> PolicyPlan:
        chunks, work = [], []
        for chunk in super().schedule().chunks:
            if not chunk.size:
                continue
            request = self.running[chunk.request_id]
            chunks.append(self.blocks.in_slots(request, chunk))
            work.append(self.blocks.work(request, chunk.start))
            if blending := work[-1].blending:
                documents = counted(len(blending.documents), "document")
                self._note("blended", request, f"its first {chunk.start} tokens, from {documents}")
        return PolicyPlan(tuple(chunks), tuple(work))

    def _admit(self, budget: int) -> Request | None:
        request = next(iter(self.waiting.values()), None)
        if request and budget and len(self.running) < self.max_running:
            # Older requests may have stopped short, and must leave budget for this one's decodes.
            owed = sum(max(len(r.tokens) - r.scheduled, 1) for r in self.running.values())
            if owed >= self.token_budget:
                self._note("waiting", request, "older requests have not caught up")
                return None
            if self.blocks.awaits_documents(request):
                self._note("waiting", request, "one of its documents is being computed")
                return None
        return super()._admit(budget)

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        schedule = schedule_of(request)
        if size := schedule.fit(request.scheduled, budget):
            return super()._next_chunk(request, size)
        stride = schedule.stride(request.scheduled)
        self._note("waiting", request, f"its next {stride} tokens must share a step")
        return Chunk(request.id, request.scheduled, 0, (), (), (), None)

    def _why_chunked(self, request: Request, size: int, budget: int) -> str:
        at_stop = request.scheduled + size == schedule_of(request).next_stop(request.computed)
        return (
            "before the policy's next stop"
            if at_stop
            else super()._why_chunked(request, size, budget)
        )

    def _commit_chunk(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        schedule, end = schedule_of(request), chunk.start + chunk.size
        if end == schedule.boundary and any(schedule.dropped):
            counts = sorted({end - dropped for dropped in schedule.dropped if dropped})
            kept = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
            self._note("compressed", request, f"{kept} of its {end} tokens stay, in fresh blocks")
        if end == schedule.boundary and (packed := max(schedule.packed_at(end))):
            self._note("compressed", request, f"{packed} of its tokens are packed into fewer bits")
        super()._commit_chunk(request, chunk, result)


class SpeculativePolicyScheduler(PolicyScheduler, SpeculativeScheduler):
    """Drafts stop where the policy does, since they take only what `room` allows."""
