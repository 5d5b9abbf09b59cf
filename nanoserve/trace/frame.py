"""What the page keeps of one step. A frame is the state before the first step, or after any."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nanoserve.session import step_report
from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.session.step_report import StepReport, Work
from nanoserve.step import Event, common_length
from nanoserve.trace.memory import Memory, memory_during


class Drafts(NamedTuple):
    start: int  # the position of the first
    token_ids: tuple[int, ...]
    accepted: int
    gained: int  # tokens: the accepted drafts, and the model's own next one unless it had to stop


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    number: int
    headline: str
    chunks: list[Work]
    events: list[Event]
    drafts: dict[str, Drafts]  # by request id
    memory: Memory
    failed: int = 0  # requests that ended with an error

    @classmethod
    def first(cls, number: int, snapshot: Snapshot) -> "Frame":
        memory = memory_during((), snapshot, {})
        return cls(number=number, headline="", chunks=[], events=[], drafts={}, memory=memory)

    @classmethod
    def of(cls, report: StepReport, after: Snapshot, before: Mapping[str, RequestState]) -> "Frame":
        requests = {request.id: request for request in after.running + after.ended}
        chunks = []
        drafts = {}
        for chunk in report.plan.chunks:
            chunks += step_report.work_of(report, chunk)
            if report.purposes.get(chunk.request_id) == "verify":
                gained = requests[chunk.request_id].token_ids[chunk.start + 1 :]
                accepted = common_length(chunk.token_ids[1:], gained)
                drafts[chunk.request_id] = Drafts(
                    chunk.start + 1, chunk.token_ids[1:], accepted, len(gained)
                )
        return cls(
            number=report.number,
            headline=step_report.headline(report),
            chunks=chunks,
            events=report.events,
            drafts=drafts,
            memory=memory_during(report.plan.chunks, after, before),
            failed=sum(request.finish_reason == "error" for request in after.ended),
        )

    def has(self, kind: str) -> bool:
        return any(event.kind == kind for event in self.events)


def step_names(frames: Sequence[Frame]) -> list[str]:
    """A step in which nothing ran has no number from the engine. After step 2, it is "2.1"."""
    seen: Counter[int] = Counter()
    names = []
    for frame in frames:
        earlier = seen[frame.number]
        names.append(f"{frame.number}.{earlier}" if earlier else str(frame.number))
        seen[frame.number] += 1
    return names
