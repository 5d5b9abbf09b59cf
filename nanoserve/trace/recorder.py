"""Records an engine's steps, and makes one self-contained page of them.

A frame is the state before the first step, or after any step. Few things change from one frame to
the next, so each request and each block has a track: the frames at which it changed, and to what.
`page.js` looks a frame up in the tracks, and so can jump to any step at once.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from nanoserve.report import step_report
from nanoserve.report.snapshot import RequestState, Snapshot
from nanoserve.report.step_report import StepReport
from nanoserve.step import counted
from nanoserve.support import checks
from nanoserve.trace.spelling import Speller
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
        if not hasattr(engine, "_watchers"):
            raise TypeError(f"a Recorder takes an Engine, not {checks.brief(engine)}")
        self._engine: Engine | None = engine
        self._spell = Speller(engine)
        self._heading = {"title": checks.text("title", title), "about": checks.text("about", about)}
        self._sizes: dict[str, Any] = {}
        self._frames: list[dict[str, Any]] = []
        self._requests: dict[str, _History] = {}
        self._live: set[str] = set()
        self._blocks: dict[int, _Track] = defaultdict(_Track)

    def __enter__(self) -> "Recorder":
        if (engine := self._engine) is None or self._frames:
            raise RuntimeError("a Recorder records once; make a new one")
        start = engine.snapshot()
        self._sizes = {
            "budget": engine._limits.token_budget,
            "numBlocks": start.num_blocks,
            "blockSize": start.block_size,
            "blockBytes": start.block_bytes,
        }
        self._add_frame(start, number=engine.stats.steps, headline="", chunks=[], events=[])
        engine._guard.run(lambda: engine._watchers.append(self._watch))
        return self

    def __exit__(self, *_: object) -> None:
        engine, self._engine = self._engine, None  # a trace must not keep the weights alive
        if engine is not None:
            engine._guard.run(lambda: engine._watchers.remove(self._watch))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page. It needs no network, and holds the text of prompts and outputs."""
        Path(path).expanduser().write_text(self._page(), encoding="utf-8")

    def __repr__(self) -> str:
        steps = counted(sum(bool(frame["chunks"]) for frame in self._frames), "step")
        return f"Recorder({steps}, {counted(len(self._requests), 'request')})"

    def _repr_html_(self) -> str:
        """An iframe isolates the page's styles, ids and key handlers from the notebook's."""
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{escape(self._page())}" title="Trace" '
            'style="width: 100%; height: 860px; border: 0"></iframe>'
        )

    def _watch(self, report: StepReport, snapshot: Snapshot) -> None:
        chunks = [
            (chunk.request_id, step_report.purpose_of(report, chunk), chunk.start, chunk.size)
            for chunk in report.plan.chunks
        ]
        events = [(event.request_id, event.kind, event.reason) for event in report.events]
        remarks = {
            chunk.request_id: remark
            for chunk in report.plan.chunks
            if (remark := step_report.remark(report, chunk, self._spell))
        }
        if chunks or events:
            step = {"headline": step_report.headline(report), "chunks": chunks, "events": events}
            self._add_frame(snapshot, number=report.number, remarks=remarks, **step)

    def _add_frame(self, snapshot: Snapshot, **step: Any) -> None:
        frame, seen = len(self._frames), set()
        for status in ("running", "waiting", "ended"):
            for request in getattr(snapshot, status):
                self._note_request(request, status, snapshot)
                seen.add(request.id)
        for request_id in self._live - seen:  # it left between two steps
            self._note_request(aborted(self._requests[request_id].latest), "aborted", snapshot)
        self._live = {request.id for request in snapshot.running + snapshot.waiting}
        for block in snapshot.blocks:
            self._blocks[block.id].note(
                frame, (block.status, block.refs, block.hits, block.token_ids)
            )
        self._frames.append({**step, "memory": snapshot.block_counts()})

    def _note_request(self, request: RequestState, status: str, snapshot: Snapshot) -> None:
        frame, history = len(self._frames), self._requests.setdefault(request.id, _History(request))
        before, history.latest = history.latest, request
        history.progress.note(frame, (status, len(request.token_ids), request.computed))
        if not history.tables or (before.tables, before._contents) != (
            request.tables,
            request._contents,
        ):
            history.tables.note(frame, tables_of(request, snapshot))

    def _page(self) -> str:
        if not self._frames:
            raise RuntimeError("nothing is recorded yet; use `with Recorder(engine) as trace:`")
        folder = files(__package__)
        page, style, script = (
            (folder / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
        )
        # With no "<" in the data, no prompt can close the script element that holds it.
        data = json.dumps(self._data(), separators=(",", ":")).replace("<", "\\u003c")
        return Template(page).substitute(style=style, script=script, data=data)

    def _data(self) -> dict[str, Any]:
        """Requests and blocks become text only here, which keeps recording cheap."""
        # The tokens of cached blocks, numbered so that each is decoded only once.
        contents: dict[tuple[int, ...], int] = {}
        blocks = [
            [
                (frame, (*state, contents.setdefault(tokens, len(contents))))
                for frame, (*state, tokens) in track
            ]
            for track in self._blocks.values()
        ]
        requests = [
            {
                "id": request_id,
                "pieces": self._spell(history.latest.token_ids),
                "promptLength": history.latest.prompt_length,
                "progress": history.progress,
                "tables": history.tables,
            }
            for request_id, history in self._requests.items()
        ]
        return {
            **self._heading,
            **self._sizes,
            "reasons": step_report.REASONS,
            "atCommit": step_report.AT_COMMIT,
            "survivor": SURVIVOR,
            "notes": {"survivor": SURVIVOR_NOTE, "noTable": NO_TABLE_NOTE},
            "frames": self._frames,
            "requests": requests,
            "blocks": blocks,
            "contents": [self._spell(tokens) for tokens in contents],
        }


def aborted(request: RequestState) -> RequestState:
    """The final state of an aborted request, which no snapshot shows."""
    return replace(request, computed=0, tables=(), _contents=(), finish_reason="abort")
