"""What the page keeps of one step. A frame is the state before the first step, or after any."""

from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from nanoserve.session import step_report
from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import Event
from nanoserve.trace.memory import Memory, memory_during


class Work(NamedTuple):
    request_id: str
    purpose: str
    start: int
    size: int


class Drafts(NamedTuple):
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
            purpose = step_report.purpose_of(report, chunk)
            chunks.append(Work(chunk.request_id, purpose, chunk.start, chunk.size))
            if purpose == "verify":
                guesses = chunk.token_ids[1:]
                gained = requests[chunk.request_id].token_ids[chunk.start + 1 :]
                accepted = len(commonprefix([guesses, gained]))
                drafts[chunk.request_id] = Drafts(guesses, accepted, len(gained))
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
