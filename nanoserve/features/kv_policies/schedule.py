"""What a policy will do with one request, as plain numbers that are known before it runs.

    positions   0 . . . . . . . . . . tail . . . boundary . . . . . + 1 page  . . . + 2 pages
    rule        prefill                         | decode
    steps end                         (unsplit) ^ evict, pack       ^ pack          ^ pack

A page here is as many tokens as KIVI's group size. A `DecodeEvictor` likewise evicts again at fixed
distances from the boundary. Everything depends on positions, and not on
where steps happen to end. So a request builds the same cache if it is chunked differently, or is
preempted and recomputed.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nanoserve.cache.layout import CacheLayout
from nanoserve.step import Chunk, Tables

NEVER = 2**31


@dataclass(frozen=True, slots=True)
class PackedLayout:
    group_size: int  # KIVI's group size: the tokens in a packed page
    residual: int
    per_block: int  # tokens in a block of packed pages


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicySchedule:
    layout: CacheLayout
    boundary: int
    tail: int  # the positions from here to the boundary are computed in one step
    span: int = 1  # before the tail, steps end at multiples of this
    looks_ahead: bool = False  # whether a token's KV depends on the later tokens of its span
    # The KV before this position can be shared with any prompt that has the same prefix.
    shared: int
    dropped: tuple[int, ...]  # how many tokens each layer group drops at the boundary
    packing: PackedLayout | None = None
    documents: tuple[int, ...] = ()  # the end position of each document that is blended
    blended: int = 0  # how many leading positions get their KV from those documents
    recomputed: int = 0  # how many of those go through all layers again
    interval: int = 0  # between evictions after the boundary, or zero if there are none
    kept: tuple[int, ...] = ()  # with an interval: how many tokens each layer group keeps
    observed_prompt: bool = False  # whether observers see its queries before the boundary
    archive_blocks: int = 0  # in each layer group with full attention, for a retriever
    host_bytes: int = 0
    # Names all that the cache at the boundary depends on, if other requests may share that cache.
    context: bytes | None = None

    def dropped_at(self, position: int) -> tuple[int, ...]:
        if position < self.boundary:
            return (0,) * len(self.dropped)
        if not self.interval:
            return self.dropped
        return tuple(max(self.last_eviction(position) - kept, 0) for kept in self.kept)

    def last_eviction(self, position: int) -> int:
        """For a position from the boundary on."""
        return position - (position - self.boundary) % (self.interval or NEVER)

    def by_slot(self, tables: Tables, position: int) -> Tables:
        """The tables as attention reads them: without the entries of dropped positions."""
        pairs = zip(tables, self.dropped_at(position), strict=True)
        return tuple(table[dropped // self.layout.block_size :] for table, dropped in pairs)

    def packed_at(self, position: int) -> list[int]:
        """For each layer group, how many leading slots are packed at this position."""
        if self.packing is None or position < self.boundary:
            return [0] * len(self.dropped)
        page = self.packing.group_size
        residual = self.packing.residual
        pages = (position - self.boundary) // page
        return [
            0 if window else max((self.boundary - dropped - residual) // page + pages, 0) * page
            for window, dropped in zip(self.layout.windows, self.dropped, strict=True)
        ]

    def packed_blocks(self, position: int) -> list[int]:
        """For each layer group, its blocks of packed pages, or of an archive's device part."""
        if self.archive_blocks and position >= self.boundary:
            return [0 if window else self.archive_blocks for window in self.layout.windows]
        per_block = self.packing.per_block if self.packing else 1
        return [-(-slots // per_block) for slots in self.packed_at(position)]

    def survivor_blocks(self, position: int) -> list[int]:
        """For each layer group, the fresh blocks for what an eviction at this position keeps."""
        depth = self.layout.blocks_for(position)
        size = self.layout.block_size
        pairs = zip(self.dropped_at(position - 1), self.dropped_at(position), strict=True)
        return [depth - after // size if after > before else 0 for before, after in pairs]

    def next_stop(self, position: int) -> int:
        """The next position that no step may run past."""
        if position < self.boundary:
            return self.boundary
        if self.interval:  # the first evictions may have nothing to drop
            position = max(position, min(self.kept))
        period = self.packing.group_size if self.packing else self.interval or NEVER
        return position + period - (position - self.boundary) % period

    def fit(self, position: int, most: int) -> int:
        """The longest chunk from here, up to `most`, that splits neither a span nor the tail."""
        if position + most >= self.boundary:
            return most
        size = max(min(most, self.tail - position), 0)
        return size - size % self.span

    def stride(self, position: int) -> int:
        """The size of the shortest chunk that can start here."""
        if position < self.tail:
            return self.span
        return max(self.boundary - position, 1)

    def blocks_to_run(self, tokens: int) -> int:
        """Enough blocks to take the request to this length."""
        layout = self.layout
        reached = min(self.boundary, tokens)
        at_boundary = layout.blocks_to_run(reached) + sum(self.packed_blocks(reached))
        at_boundary += sum(self.survivor_blocks(self.boundary))
        unsplit = layout.blocks_for(max(self.span, self.boundary - self.tail) - 1)
        documents = sum(layout.blocks_to_run(end - start) for start, end in self.document_spans())
        peak = max(at_boundary, self.blocks_after_boundary(tokens))
        return peak + unsplit * sum(map(bool, layout.windows)) + documents

    def blocks_after_boundary(self, tokens: int) -> int:
        """Enough blocks to take the request from its compressed cache to this length."""
        layout = self.layout
        size = self.layout.block_size
        needed = layout.blocks_to_run(tokens) + sum(self.packed_blocks(tokens))
        for group in (group for group, window in enumerate(layout.windows) if not window):
            whole = layout.blocks_for(tokens)
            plain = whole - self.dropped[group] // size
            if packing := self.packing:  # only the latest slots stay in plain blocks
                plain = min(plain, layout.blocks_for(packing.residual + 2 * packing.group_size) + 2)
            if self.interval and tokens > (kept := self.kept[group]):
                plain = min(plain, layout.blocks_for(kept + self.interval) + 1)
                plain += layout.blocks_for(kept) + 1  # the survivors of the next eviction
            needed += plain - whole
        return needed

    def document_spans(self) -> list[tuple[int, int]]:
        return list(zip((0, *self.documents), self.documents, strict=False))


BlendPass = Literal["documents", "first layers", "later layers"]


class Blending(NamedTuple):
    """Makes a chunk stand for a part of one of blending's passes. See `blend_passes.py`."""

    stage: BlendPass
    token_ids: tuple[int, ...]  # the tokens at all the positions to fill
    documents: tuple[Chunk, ...]  # each document's uncached part, at least its last token


class PolicyWork(NamedTuple):
    """What the policy does in one chunk."""

    schedule: PolicySchedule
    packed: Tables  # each layer group's packed blocks
    survivors: Tables  # if the chunk ends with an eviction: where the tokens that are kept go
    blending: Blending | None = None
    run: int = 0  # these two are keys in `Memory`
    context: int = 0
    copies: tuple[tuple[int, int], ...] = ()  # blocks to copy first: source and target


class PolicyStep(NamedTuple):
    """A plan's attachment."""

    work: tuple[PolicyWork, ...]  # for each chunk
    live: frozenset[int]  # the keys that `Memory` must still keep


def part_of(chunk: Chunk, start: int, end: int) -> Chunk:
    """The chunk's tokens from index `start` to `end`."""
    tokens = chunk.token_ids[start:end]
    return chunk._replace(start=chunk.start + start, size=end - start, token_ids=tokens)
