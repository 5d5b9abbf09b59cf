"""What one step did, as data and in words. The stepper and the trace page use the same words."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from typing import Literal, NamedTuple

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import Chunk, Event, StepPlan, counted

Purpose = Literal["prefill", "decode", "recompute", "verify"]
Row = tuple[str, str, str]  # who, what and why
Shares = dict[Purpose, int]  # how many of a chunk's tokens serve each purpose, in their order
Spell = Callable[[Chunk], list[str]]  # gives the text of each of a chunk's drafts

REASONS = {
    "prefill": "reads its prompt",
    "decode": "reads its newest token",
    "recompute": "rebuilds the KV that it lost",
    "verify": "checks drafts",
    "wasted": "in vain: it has already ended",
}
AT_COMMIT = ("released", "drafted", "compressed", "finished")  # other events come from planning


class Work(NamedTuple):
    """A chunk, or the part of one that has a single purpose."""

    request_id: str
    purpose: str
    start: int
    size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StepReport:
    """What one step did and why. Print it, or leave it as the value of a notebook's cell."""

    number: int  # of steps run so far
    token_budget: int
    plan: StepPlan
    purposes: dict[str, Purpose]  # of the plan's chunks, by request id
    shares: dict[str, Shares]  # the same; a recompute may go on to positions that are new
    events: list[Event]
    deltas: list[Delta]
    finished: list[RequestOutput]

    @classmethod
    def of(
        cls, scheduler: Scheduler, plan: StepPlan, events: list[Event], ran: Iterable[Request]
    ) -> "StepReport":
        requests = {request.id: request for request in ran}
        shares = {
            chunk.request_id: _shares(chunk, requests[chunk.request_id])
            for chunk in plan.chunks
            if chunk.request_id in requests
        }
        return cls(
            number=scheduler.stats.steps,
            token_budget=scheduler.token_budget,
            plan=plan,
            purposes={request_id: next(iter(each)) for request_id, each in shares.items()},
            shares=shares,
            events=events,
            deltas=[],
            finished=[],
        )

    def __repr__(self) -> str:
        tokens = f"{self.plan.num_tokens} of {self.token_budget} tokens"
        return f"StepReport(step {self.number}, {tokens}, {counted(len(self.events), 'event')})"

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        """The table's classes keep a notebook from reading "$...$" in an output as a formula."""
        cell = '<td style="text-align: left; white-space: pre-wrap">{}</td>'
        rows = ("".join(cell.format(escape(text)) for text in row) for row in _rows(self))
        return (
            f"<p><b>{escape(headline(self))}</b> "
            f'<meter value="{self.plan.num_tokens}" max="{self.token_budget}"></meter></p>'
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        )


def _shares(chunk: Chunk, request: Request) -> Shares:
    """The usual names for this chunk's work. The scheduler itself treats all kinds alike."""
    if len(chunk.sample_specs) > 1:
        return {"verify": chunk.size}
    ends_in_output = chunk.start + chunk.size > request.prompt_length
    fresh: Purpose = "decode" if ends_in_output else "prefill"
    if ends_in_output or (request.output_length and not chunk.sample_specs):
        again = chunk.size - len(chunk.sample_specs)  # only its newest token never had KV
    else:
        again = min(chunk.size, request.lost_until - chunk.start)
    if again <= 0:
        return {fresh: chunk.size}
    if again == chunk.size:
        return {"recompute": again}
    return {"recompute": again, fresh: chunk.size - again}


def work_of(report: StepReport, chunk: Chunk) -> list[Work]:
    """When steps overlap, a request can end after its next chunk was planned: that is wasted."""
    if chunk.request_id not in report.shares:
        return [Work(chunk.request_id, "wasted", chunk.start, chunk.size)]
    parts = []
    start = chunk.start
    for purpose, size in report.shares[chunk.request_id].items():
        parts.append(Work(chunk.request_id, purpose, start, size))
        start += size
    return parts


def span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first}..{last}"


def headline(report: StepReport) -> str:
    if not report.plan.chunks:
        return "Nothing ran"
    spent: Counter[str] = Counter()
    for chunk in report.plan.chunks:
        for work in work_of(report, chunk):
            spent[work.purpose] += work.size
    shares = ", ".join(f"{tokens} {purpose}" for purpose, tokens in spent.items())
    budget = f"{report.plan.num_tokens} of its budget of {counted(report.token_budget, 'token')}"
    return f"Step {report.number} spent {budget}: {shares}"


def as_text(report: StepReport, spell: Spell | None = None) -> str:
    """A report has no tokenizer, so drafts are shown as ids unless `spell` gives their text."""
    rows = _rows(report, spell)
    who_width = max((len(who) for who, _, _ in rows), default=0)
    what_width = max((len(what) for _, what, _ in rows), default=0)
    lines = (f"  {who:<{who_width}}  {what:>{what_width}}: {why}" for who, what, why in rows)
    return "\n".join([headline(report), *lines])


def remark(report: StepReport, chunk: Chunk, spell: Spell | None) -> str:
    """The drafts that a chunk checks, if it has any."""
    if report.purposes.get(chunk.request_id) != "verify":
        return ""
    return f": |{'|'.join(spell(chunk))}|" if spell else f": ids {list(chunk.token_ids[1:])}"


def _rows(report: StepReport, spell: Spell | None = None) -> list[Row]:
    """In the order of a step: schedule, run, commit."""
    events = [(f"request {event.request_id}", event.kind, event.reason) for event in report.events]
    rows: list[Row] = [row for row in events if row[1] not in AT_COMMIT]
    for chunk in report.plan.chunks:
        for request_id, purpose, start, size in work_of(report, chunk):
            why = f"{span('position', start, start + size - 1)}, {REASONS[purpose]}"
            rows.append((f"request {request_id}", purpose, why + remark(report, chunk, spell)))
    for delta in report.deltas:
        who = f"request {delta.request_id}" + (f".{delta.index}" if delta.index else "")
        if delta.token_ids:  # the repr escapes control characters, which a terminal would obey
            rows.append((who, "gained", repr(delta.text or delta.token_ids)))
    after = (row for row in events if row[1] in AT_COMMIT)
    return rows + sorted(after, key=lambda row: row[1] == "finished")
