"""A step in words: who ran which positions and why, and what the scheduler did around them.

`StepReport` shows itself with these. The stepper and the trace page use the same words.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from html import escape
from typing import TYPE_CHECKING

from nanoserve.step import Chunk, counted

if TYPE_CHECKING:
    from nanoserve.report import StepReport

Row = tuple[str, str, str]  # who, what and why
Spell = Callable[[Iterable[int]], list[str]]  # from ids to the text of each

REASONS = {
    "prefill": "reads its prompt",
    "decode": "reads its newest token",
    "recompute": "rebuilds the KV that it lost",
    "verify": "checks drafts",
    "wasted": "in vain: it has already ended",
}
AT_COMMIT = ("released", "drafted", "compressed", "finished")  # other events come from planning


def span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first}..{last}"


def purpose_of(report: "StepReport", chunk: Chunk) -> str:
    """With overlap, a plan can outlive a request, and its chunk then has no purpose."""
    return report.purposes.get(chunk.request_id, "wasted")


def headline(report: "StepReport") -> str:
    if not report.plan.chunks:
        return "Nothing ran"
    spent: Counter[str] = Counter()
    for chunk in report.plan.chunks:
        spent[purpose_of(report, chunk)] += chunk.size
    shares = ", ".join(f"{tokens} {purpose}" for purpose, tokens in spent.items())
    budget = f"{report.plan.num_tokens} of its budget of {counted(report.token_budget, 'token')}"
    return f"Step {report.number} spent {budget}: {shares}"


def as_text(report: "StepReport", spell: Spell | None = None) -> str:
    """A report has no tokenizer, so drafts are ids unless the caller can spell them."""
    rows = _rows(report, spell)
    who_width = max((len(who) for who, _, _ in rows), default=0)
    what_width = max((len(what) for _, what, _ in rows), default=0)
    lines = (f"  {who:<{who_width}}  {what:>{what_width}}: {why}" for who, what, why in rows)
    return "\n".join([headline(report), *lines])


def as_html(report: "StepReport") -> str:
    cell = '<td style="text-align: left">{}</td>'
    rows = ("".join(cell.format(escape(text)) for text in row) for row in _rows(report))
    return (
        f"<p><b>{escape(headline(report))}</b> "
        f'<meter value="{report.plan.num_tokens}" max="{report.token_budget}"></meter></p>'
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    )


def _rows(report: "StepReport", spell: Spell | None = None) -> list[Row]:
    """In the order of a step: plan, run, commit."""
    before: list[Row] = []
    after: list[Row] = []
    for event in report.events:
        row = f"request {event.request_id}", event.kind, event.reason
        (after if event.kind in AT_COMMIT else before).append(row)
    ran = [_chunk_row(report, chunk, spell) for chunk in report.plan.chunks]
    gained = [
        # The repr spells out control characters, so no output can drive a terminal.
        (
            f"request {delta.request_id}{f'.{delta.index}' if delta.index else ''}",
            "gained",
            repr(delta.text or delta.token_ids),
        )
        for delta in report.deltas
        if delta.token_ids
    ]
    after.sort(key=lambda row: row[1] == "finished")  # its drafts are counted once it has ended
    return before + ran + gained + after


def _chunk_row(report: "StepReport", chunk: Chunk, spell: Spell | None) -> Row:
    purpose, positions = purpose_of(report, chunk), (chunk.start, chunk.start + chunk.size - 1)
    why = f"{span('position', *positions)}, {REASONS[purpose]}{remark(report, chunk, spell)}"
    return f"request {chunk.request_id}", purpose, why


def remark(report: "StepReport", chunk: Chunk, spell: Spell | None) -> str:
    """What a chunk does beyond the reason for its purpose, if anything."""
    if purpose_of(report, chunk) == "verify":
        drafts = chunk.token_ids[1:]
        return f": |{'|'.join(spell(drafts))}|" if spell else f": ids {list(drafts)}"
    return ""
