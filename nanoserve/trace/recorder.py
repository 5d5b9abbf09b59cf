"""Records an engine's steps, and makes one self-contained page of them.

Few things change from one frame to the next, so each request and each block has a track: the frames
at which it changed, and to what. The page looks a frame up in the tracks, and so can jump to any
step at once.
"""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoserve.session import step_report
from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import counted
from nanoserve.support import checks
from nanoserve.trace import page, summary
from nanoserve.trace.frame import Drafts, Frame, step_names
from nanoserve.trace.last_holders import Holder, LastHolders
from nanoserve.trace.spelling import CUT, CUT_DRAFT_NOTE, CUT_NOTE, Speller
from nanoserve.trace.tables import NO_TABLE_NOTE, SURVIVOR, SURVIVOR_NOTE, tables_of

if TYPE_CHECKING:
    from nanoserve.engine import Engine


class _Track(list[tuple[int, Any]]):
    def note(self, frame: int, value: Any) -> None:
        if not self or self[-1][1] != value:
            self.append((frame, value))


@dataclass
class _History:
    latest: RequestState
    progress: _Track = field(default_factory=_Track)
    tables: _Track = field(default_factory=_Track)


class Recorder:
    """Records every step that `engine` runs inside a `with` block, whichever call runs it."""

    def __init__(self, engine: "Engine", *, title: str = "Trace", about: str = "") -> None:
        if not hasattr(engine, "session"):
            raise TypeError(f"a Recorder takes an Engine, not {checks.brief(engine)}")
        self._engine: Engine | None = engine
        self._spell = Speller(engine)
        self._heading = {"title": checks.text("title", title), "about": checks.text("about", about)}
        self._sizes: dict[str, Any] = {}
        self._eviction_note = ""
        self._frames: list[Frame] = []
        self._last_holders = LastHolders()
        self._requests: dict[str, _History] = {}
        self._live: set[str] = set()
        self._blocks: dict[int, _Track] = defaultdict(_Track)

    def __enter__(self) -> "Recorder":
        if (engine := self._engine) is None or self._frames:
            raise RuntimeError("a Recorder records once; make a new one")
        start = engine.snapshot()
        self._sizes = {
            "budget": engine.session.limits.token_budget,
            "numBlocks": start.num_blocks,
            "blockSize": start.block_size,
            "blockBytes": start.block_bytes,
        }
        self._eviction_note = start.eviction_note
        self._add_frame(Frame.first(engine.stats.steps, start), start)
        engine.session.between_steps(lambda: engine.session.watchers.append(self._watch))
        return self

    def __exit__(self, *_: object) -> None:
        engine = self._engine
        self._engine = None  # a trace must not keep the weights alive
        if engine is not None:
            engine.session.between_steps(lambda: engine.session.watchers.remove(self._watch))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page. It needs no network, and holds the text of prompts and outputs."""
        Path(path).expanduser().write_text(self._page(), encoding="utf-8")

    def __repr__(self) -> str:
        steps = counted(sum(bool(frame.chunks) for frame in self._frames), "step")
        return f"Recorder({steps}, {counted(len(self._requests), 'request')})"

    def _repr_html_(self) -> str:
        """An iframe isolates the page's styles, ids and key handlers from the notebook's."""
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{escape(self._page())}" title="Trace" '
            'style="width: 100%; height: 860px; border: 0"></iframe>'
        )

    def _watch(self, report: StepReport, snapshot: Snapshot) -> None:
        if report.plan.chunks or report.events:
            before = {request_id: self._requests[request_id].latest for request_id in self._live}
            frame = Frame.of(self._last_holders.retell(report, snapshot), snapshot, before)
            self._last_holders.note(report, snapshot)
            self._add_frame(frame, snapshot)

    def _add_frame(self, frame: Frame, snapshot: Snapshot) -> None:
        seen = set()
        for status in ("running", "waiting", "ended"):
            for request in getattr(snapshot, status):
                failed = request.finish_reason == "error"
                self._note_request(request, "failed" if failed else status, snapshot)
                seen.add(request.id)
        for request_id in self._live - seen:  # it left between two steps
            self._note_request(aborted(self._requests[request_id].latest), "aborted", snapshot)
        self._live = {request.id for request in snapshot.running + snapshot.waiting}
        for block in snapshot.blocks:
            tokens = block.token_ids if block.status == "cached" else ()
            state = block.status, block.refs, block.hits, self._last_holders.of(block) or tokens
            self._blocks[block.id].note(len(self._frames), state)
        self._frames.append(frame)

    def _note_request(self, request: RequestState, status: str, snapshot: Snapshot) -> None:
        frame = len(self._frames)
        history = self._requests.setdefault(request.id, _History(request))
        before = history.latest
        history.latest = request
        history.progress.note(frame, (status, len(request.token_ids), request.computed))
        if not history.tables or (before.tables, before.contents) != (
            request.tables,
            request.contents,
        ):
            history.tables.note(frame, tables_of(request, snapshot))

    def _page(self) -> str:
        if not self._frames:
            raise RuntimeError("nothing is recorded yet; use `with Recorder(engine) as trace:`")
        return page.render(self._data())

    def _data(self) -> dict[str, Any]:
        """Requests and blocks become text only here, which keeps recording cheap."""
        spell = cache(self._spell)

        def content(known: Holder | tuple[int, ...]) -> dict[str, Any]:
            """A cached block's text is a part of its last holder's, if that is known."""
            return known._asdict() if isinstance(known, Holder) else {"texts": spell(known)}

        def verdict(request_id: str, drafts: Drafts) -> tuple[list[str], int]:
            request = self._requests[request_id].latest
            return self._spell.drafts(request, drafts.start, drafts.token_ids), drafts.accepted

        blocks = [
            [
                (frame, (*state, content(known)) if known else state)
                for frame, (*state, known) in track
            ]
            for track in self._blocks.values()
        ]
        requests = [
            {
                "id": request_id,
                **self._spell.request(history.latest)._asdict(),
                "promptLength": history.latest.prompt_length,
                "progress": history.progress,
                "tables": history.tables,
            }
            for request_id, history in self._requests.items()
        ]
        frames = [
            {
                "number": frame.number,
                "name": name,
                "headline": frame.headline,
                "chunks": frame.chunks,
                "events": [(e.request_id, e.kind, e.reason) for e in frame.events],
                "losses": [(e.request_id, e.kind, e.blocks) for e in frame.events if e.blocks],
                "drafts": {who: verdict(who, drafts) for who, drafts in frame.drafts.items()},
                "memory": frame.memory._asdict(),
            }
            for frame, name in zip(self._frames, step_names(self._frames), strict=True)
        ]
        return {
            **self._heading,
            **self._sizes,
            "findings": summary.findings(
                self._frames, self._sizes["blockBytes"], self._eviction_note
            ),
            "savers": list(summary.savers(self._frames)),
            "reasons": step_report.REASONS,
            "atCommit": step_report.AT_COMMIT,
            "signs": {"survivor": SURVIVOR, "cut": CUT},
            "notes": {
                "survivor": SURVIVOR_NOTE,
                "cut": CUT_NOTE,
                "cutDraft": CUT_DRAFT_NOTE,
                "noTable": NO_TABLE_NOTE,
            },
            "frames": frames,
            "requests": requests,
            "blocks": blocks,
        }


def aborted(request: RequestState) -> RequestState:
    """The final state of an aborted request, which no snapshot shows."""
    return replace(request, computed=0, tables=(), contents=(), finish_reason="abort")
