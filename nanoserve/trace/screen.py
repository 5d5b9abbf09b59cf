"""A snapshot as text for a terminal. Colour only repeats what the words say."""

import os
import shutil
import sys
from collections import defaultdict
from itertools import groupby

from nanoserve.session.snapshot import BlockState, RequestState, Snapshot
from nanoserve.session.step_report import span
from nanoserve.step import NULL_BLOCK, counted
from nanoserve.trace.last_holders import LastHolders
from nanoserve.trace.spelling import CUT, CUT_NOTE, Speller, Spelling
from nanoserve.trace.tables import (
    NO_TABLE_NOTE,
    PLAIN_TITLE,
    SURVIVOR,
    SURVIVOR_NOTE,
    Table,
    tables_of,
)

_STYLES = {
    "bold": "1",
    "held": "30;43",
    "shared": "97;45",
    "cached": "30;46",
    "blank": "2",
}
_CELL = 14  # columns for a block on the map
_FEWEST_CELLS = 20  # beyond these, blocks that were never used are only counted


def paint(text: str, style: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if sys.stdout.isatty() and not plain else text


def overview(snapshot: Snapshot, most: int) -> str:
    """The queues, and the map of the pool's first `most` blocks."""
    lines = [_summary(request) for request in snapshot.running + snapshot.waiting]
    counts = (paint(f"{n} {status}", status) for status, n in snapshot.block_counts().items())
    lines.append(f"Pool of {snapshot.block_size}-token blocks: {', '.join(counts)}")

    holders = _holders(snapshot)
    shown = min(snapshot.num_blocks, most, max(len(snapshot.blocks), _FEWEST_CELLS))
    cells = [_cell(_block(snapshot, i), holders[i]) for i in range(shown)]
    across = max(1, (shutil.get_terminal_size().columns - 2) // (_CELL + 1))
    lines += ["  " + " ".join(cells[i : i + across]) for i in range(0, shown, across)]
    if hidden := snapshot.num_blocks - shown:
        rest = "`map` shows all that were used" if shown < len(snapshot.blocks) else "never used"
        lines.append(f"  and {hidden:,} more: {rest}")
    return "\n".join(lines)


def request_details(request: RequestState, snapshot: Snapshot, spell: Speller) -> str:
    spelling = spell.request(request)
    split = request.prompt_length
    lines = [
        _summary(request),
        f"  prompt: {''.join(spelling.pieces[:split])}",
        f"  output: {''.join(spelling.pieces[split:])}",
    ]
    tables = tables_of(request, snapshot)
    for table in tables:
        lines.append(f"  {table.title}:")
        for block_id, run in groupby(range(len(table.blocks)), table.blocks.__getitem__):
            depths = list(run)  # only NULL_BLOCK can repeat
            if block_id == NULL_BLOCK:
                lines.append(f"    {counted(len(depths), 'block')} {table.null_reason}")
            else:
                status = snapshot.blocks[block_id].status
                name = paint(f"block {block_id:<3} {status:<6}", status)
                lines.append(f"    {name} {_content(request, table, depths[0], spelling)}")
    if any(table.survivors for table in tables):
        lines.append(f"  {SURVIVOR_NOTE}")
    return _with_cut_note(lines)


def block_details(block_id: int, snapshot: Snapshot, spell: Speller, past: LastHolders) -> str:
    block = _block(snapshot, block_id)
    name = paint(f"Block {block_id} is {block.status}", block.status)
    lines = [f"{name}: {counted(block.refs, 'ref')}, {counted(block.hits, 'cache hit')}"]
    holders = _holders(snapshot)[block_id]
    for request, table, depth in holders:
        content = _content(request, table, depth, spell.request(request))
        lines.append(f"  request {request.id}, {content}")
    if holders:
        _, table, depth = holders[0]
        if table.title != PLAIN_TITLE:
            lines.append(f"  ({table.title})")
        if table.position(depth * table.per_block) is None:
            lines.append(f"  {SURVIVOR_NOTE}")
    elif block.refs:
        lines.append(f"  {NO_TABLE_NOTE}")
    if block.status == "cached":
        texts = spell(block.token_ids)
        origin = ""
        if last := past.of(block):
            spelling = spell.request(past.requests[last.request_id])
            texts = spelling.excerpt(last.start, last.start + snapshot.block_size)
            origin = f"left by request {last.request_id}; "
        lines.append(f"  {origin}free, and findable until it is reused: |{'|'.join(texts)}|")
    return _with_cut_note(lines)


def _with_cut_note(lines: list[str]) -> str:
    is_cut = any(f"|{CUT}" in line or f"{CUT}|" in line for line in lines)
    return "\n".join([*lines, f"  {CUT_NOTE}"] if is_cut else lines)


def _summary(request: RequestState) -> str:
    name = f"Request {request.id}"
    length = counted(len(request.token_ids), "token")
    if request.finish_reason:
        return f"{name} has ended ({request.finish_reason}) at {length}"
    if not request.tables:
        return f"{name} is waiting{' again' if request.preemptions else ''} with {length}"
    return f"{name} is running: {request.computed} of {length} computed"


def _block(snapshot: Snapshot, block_id: int) -> BlockState:
    if block_id < len(snapshot.blocks):
        return snapshot.blocks[block_id]
    return BlockState(id=block_id, refs=0, cached=False, token_ids=(), hits=0)


Holder = tuple[RequestState, Table, int]  # a request, one of its tables, and an index into that


def _holders(snapshot: Snapshot) -> dict[int, list[Holder]]:
    holders = defaultdict(list)
    for request in snapshot.running:
        for table in tables_of(request, snapshot):
            for depth, block_id in enumerate(table.blocks):
                holders[block_id].append((request, table, depth))
    return holders


def _cell(block: BlockState, holders: list[Holder]) -> str:
    names = "req " + ",".join(request.id for request, _, _ in holders)
    fits = len(f"[{block.id} {names}]") <= _CELL
    label = block.status if not holders else names if fits else counted(block.refs, "ref")
    return paint(f"[{block.id} {label}".ljust(_CELL - 1) + "]", block.status)


def _content(request: RequestState, table: Table, depth: int, spelling: Spelling) -> str:
    slots = table.slots(depth, request.computed)
    if not slots:
        return "empty so far"
    positions = [table.position(slot) for slot in slots]
    known = [position for position in positions if position is not None]
    spans = [span("slot", slots[0], slots[-1])] if table.dropped else []
    spans += [span("position", known[0], known[-1])] if known else []
    texts = [SURVIVOR] * (len(slots) - len(known))  # survivors come first
    texts += spelling.excerpt(known[0], known[-1] + 1) if known else []
    return f"{', '.join(spans)}: |{'|'.join(texts)}|"
