"""The blocks that requests hold while a step runs, and how many they would hold with no savings.

A snapshot shows the pool only after the step, when a window, a compression or a finished request
has already freed blocks. So the tables of the step's plan are counted too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.step import NULL_BLOCK, Chunk, Tables


class Memory(NamedTuple):
    held: int  # by one request
    shared: int
    cached: int
    saved: int  # the further blocks that it would take for each request to keep all its own KV
    held_after: int  # by any number of requests, once the step is committed


def memory_during(
    chunks: Iterable[Chunk], after: Snapshot, before: Mapping[str, RequestState]
) -> Memory:
    planned = {chunk.request_id: chunk.tables for chunk in chunks}
    refs: Counter[int] = Counter()
    unsaved = 0
    for request in after.running + after.ended:
        # A request that ended has lost its tables, and a plan does not list the packed ones.
        known = before.get(request.id, request) if request.finish_reason else request
        tables = planned.get(request.id, ())
        blocks = _blocks(known.tables) | _blocks(tables)
        refs.update(blocks)
        depth = max(len(tables[0]) if tables else 0, _depth(known))
        unsaved += depth * len(after.windows)
    statuses = Counter(
        ("shared" if refs[block.id] > 1 else "held") if block.id in refs else block.status
        for block in after.blocks
    )
    return Memory(
        held=statuses["held"],
        shared=statuses["shared"],
        cached=statuses["cached"],
        saved=max(0, unsaved - statuses["held"] - statuses["shared"]),
        held_after=sum(block.refs > 0 for block in after.blocks),
    )


def _blocks(tables: Tables) -> set[int]:
    return {block for table in tables for block in table} - {NULL_BLOCK}


def _depth(request: RequestState) -> int:
    """How many blocks each of its tables would have, if compression had dropped no token."""
    if not request.tables:
        return 0
    contents = request.contents[0]
    return len(request.tables[0]) + contents.dropped // contents.per_block
