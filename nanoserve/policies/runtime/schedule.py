"""What a policy will do with one request, as plain numbers that are known before it runs.

    positions   0 . . . . . . . . . . tail . . . boundary . . . . . + 1 page  . . . + 2 pages
    rule        prefill                         | decode
    steps end                         (unsplit) ^ evict, pack       ^ pack          ^ pack

A page here is as many tokens as KIVI's group size. Everything depends on positions, and not on
where steps happen to end. So a request builds the same cache if it is chunked differently, or is
preempted and recomputed.
"""

from dataclasses import dataclass
from typing import NamedTuple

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
    # The KV before this position can be shared with any prompt that has the same prefix.
    shared: int
    dropped: tuple[int, ...]  # how many tokens each layer group drops at the boundary
    packing: PackedLayout | None = None
    documents: tuple[int, ...] = ()  # the end position of each document that is blended
    blended: int = 0  # how many leading positions get their KV from those documents

    def dropped_at(self, position: int) -> tuple[int, ...]:
        return self.dropped if position >= self.boundary else (0,) * len(self.dropped)

    def by_slot(self, tables: Tables, position: int) -> Tables:
        """The tables as attention reads them: without the entries of dropped positions."""
        pairs = zip(tables, self.dropped_at(position), strict=True)
        return tuple(table[dropped // self.layout.block_size :] for table, dropped in pairs)

    def packed_at(self, position: int) -> list[int]:
        """For each layer group, how many leading slots are packed at this position."""
        if self.packing is None or position < self.boundary:
            return [0] * len(self.dropped)
        page, residual = self.packing.group_size, self.packing.residual
        pages = (position - self.boundary) // page
        return [
            0 if window else max((self.boundary - dropped - residual) // page + pages, 0) * page
            for window, dropped in zip(self.layout.windows, self.dropped, strict=True)
        ]

    def packed_blocks(self, position: int) -> list[int]:
        per_block = self.packing.per_block if self.packing else 1
        return [-(-slots // per_block) for slots in self.packed_at(position)]

    def survivor_blocks(self) -> list[int]:
        """For each layer group, how many fresh blocks it needs for the tokens that are kept."""
        depth, size = self.layout.blocks_for(self.boundary), self.layout.block_size
        return [depth - dropped // size if dropped else 0 for dropped in self.dropped]

    def next_stop(self, position: int) -> int:
        """The next position that no step may run past."""
        if position < self.boundary:
            return self.boundary
        page = self.packing.group_size if self.packing else NEVER
        return position + page - (position - self.boundary) % page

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
        layout, size = self.layout, self.layout.block_size
        at_boundary = layout.blocks_to_run(min(self.boundary, tokens)) + sum(self.survivor_blocks())
        after = layout.blocks_to_run(tokens)
        for window, dropped in zip(layout.windows, self.dropped, strict=True):
            after -= dropped // size
            if self.packing and not window:  # only the latest slots stay in plain blocks
                plain = layout.blocks_for(self.packing.residual + 2 * self.packing.group_size) + 2
                after -= max(layout.blocks_for(tokens) - dropped // size - plain, 0)
        peak = max(
            at_boundary + sum(self.packed_blocks(min(self.boundary, tokens))),
            after + sum(self.packed_blocks(tokens)),
        )
        unsplit = layout.blocks_for(max(self.span, self.boundary - self.tail) - 1)
        documents = sum(layout.blocks_to_run(end - start) for start, end in self.document_spans())
        return peak + unsplit * sum(map(bool, layout.windows)) + documents

    def document_spans(self) -> list[tuple[int, int]]:
        return list(zip((0, *self.documents), self.documents, strict=False))


class Blending(NamedTuple):
    token_ids: tuple[int, ...]  # the tokens at the positions to fill
    documents: tuple[Chunk, ...]  # each document's uncached part, at least its last token


class PolicyWork(NamedTuple):
    """What the policy does in one chunk. A plan's attachment has one of these for each chunk."""

    schedule: PolicySchedule
    packed: Tables  # each layer group's packed blocks
    survivors: Tables  # if the chunk ends at the boundary: where the tokens that are kept go
    blending: Blending | None  # done before the chunk is computed
