"""The queues, block tables and pool between two steps, copied into plain data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from nanoserve.cache.layout import Limits
from nanoserve.cache.manager import BlockManager
from nanoserve.hooks import TableContents
from nanoserve.outputs import FinishReason
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import Tables, counted
from nanoserve.support.checks import brief

BlockStatus = Literal["held", "shared", "cached", "blank"]  # the last two are free


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestState:
    id: str
    token_ids: tuple[int, ...]  # the prompt, then the output so far
    prompt_length: int
    computed: int
    tables: Tables  # of each layer group, then any of packed blocks
    contents: tuple[TableContents, ...]  # of each table, for the stepper and the page
    preemptions: int
    finish_reason: FinishReason | None

    def __repr__(self) -> str:
        length = len(self.token_ids)
        if self.finish_reason:
            return f"RequestState({self.id}, ended by {self.finish_reason} at {length} tokens)"
        progress = f"{self.computed} of {length} tokens computed"
        return f"RequestState({self.id}, {progress}, tables {brief(self.tables)})"


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockState:
    id: int
    refs: int
    cached: bool  # a later request can find it; with no refs it is free, but not yet overwritten
    token_ids: tuple[int, ...]  # if it is cached
    hits: int

    @property
    def status(self) -> BlockStatus:
        if self.refs:
            return "shared" if self.refs > 1 else "held"
        return "cached" if self.cached else "blank"

    def __repr__(self) -> str:
        return f"BlockState({self.id}, {self.status}, {counted(self.refs, 'ref')})"


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    waiting: tuple[RequestState, ...]  # both oldest first
    running: tuple[RequestState, ...]
    ended: tuple[RequestState, ...]  # for a watcher: those that finished in the last step
    blocks: tuple[BlockState, ...]  # by id. The pool's later blocks have never been used
    num_blocks: int
    block_size: int
    block_bytes: int
    windows: tuple[int | None, ...]  # of each layer group
    eviction_note: str  # if a lower tier keeps evicted KV: the end of a sentence that says so

    @classmethod
    def of(cls, scheduler: Scheduler, limits: Limits, ran: Iterable[Request] = ()) -> "Snapshot":
        blocks = scheduler.blocks
        ended = (request for request in ran if request.finish_reason)
        keeps_evicted = any(hook.eviction_note for hook in blocks.pool.hooks)
        return cls(
            waiting=tuple(_state(request, blocks) for request in scheduler.waiting.values()),
            running=tuple(_state(request, blocks) for request in scheduler.running.values()),
            ended=tuple(_state(request, blocks) for request in ended),
            blocks=tuple(
                BlockState(
                    id=i,
                    refs=block.refs,
                    cached=block.key is not None,
                    token_ids=block.tokens if block.key else (),
                    hits=block.hits,
                )
                for i, block in enumerate(blocks.pool.blocks)
            ),
            num_blocks=limits.num_blocks,
            block_size=limits.layout.block_size,
            block_bytes=limits.block_bytes,
            windows=limits.layout.windows,
            eviction_note=blocks.pool.eviction_note if keeps_evicted else "",
        )

    def block_counts(self) -> dict[BlockStatus, int]:
        """How many of the pool's blocks have each status."""
        counts = Counter(block.status for block in self.blocks)
        counts["blank"] += self.num_blocks - len(self.blocks)
        return {status: counts[status] for status in get_args(BlockStatus)}

    def __repr__(self) -> str:
        queues = f"{len(self.running)} running, {len(self.waiting)} waiting"
        blocks = ", ".join(f"{count} {status}" for status, count in self.block_counts().items())
        return f"Snapshot({queues}; blocks: {blocks})"


def _state(request: Request, blocks: BlockManager) -> RequestState:
    groups = zip(request.tables, blocks.layout.sinks, strict=False)
    shown = [
        (table, TableContents(group, blocks.block_size, sinks))
        for group, (table, sinks) in enumerate(groups)
    ]
    for hook in blocks.pool.hooks:
        shown = hook.describe(request, shown)
    return RequestState(
        id=request.id,
        token_ids=tuple(request.tokens),
        prompt_length=request.prompt_length,
        computed=request.computed,
        tables=tuple(table for table, _ in shown),
        contents=tuple(contents for _, contents in shown),
        preemptions=request.preemptions,
        finish_reason=request.finish_reason,
    )
