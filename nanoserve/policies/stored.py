"""One request's KV in one layer, wherever it lies: in plain blocks, or packed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.model.ops import Attention, Rotary
from nanoserve.policies.kernels.reference import Packing, Pages
from nanoserve.runner.transfer import upload


@dataclass(frozen=True, kw_only=True)
class CacheLayer:
    """A layer with full attention, and all that policies need of it."""

    index: int  # its index among the layers with full attention
    layer_group: int
    cache: Tensor
    pages: Pages
    shaped: Attention | None  # attention with A-shape's window and sinks
    packing: Packing | None
    summaries: Tensor | None  # [pages of all blocks, KV heads, numbers]
    # A `PageReader`'s function from a page's keys and values to its summary. Without one, a summary
    # is Quest's key bounds.
    summarize: Callable[[Tensor, Tensor], Tensor] | None
    rotary: Rotary
    rope_scale: float

    def rotate(self, x: Tensor, shifts: Tensor) -> Tensor:
        """Keys or queries, [..., head size], as RoPE would give them `shifts` positions later."""
        cos_sin = self.rotary(shifts.flatten().int())[:, :2] / self.rope_scale
        cos, sin = cos_sin.unflatten(0, shifts.shape).unbind(-2)
        pairs = cos.shape[-1]
        a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    @cached_property
    def bytes(self) -> Tensor:
        """The cache as [block, bytes]."""
        return self.cache.flatten(1).view(torch.uint8)

    @cached_property
    def packed(self) -> Tensor:
        """The same memory as [block, packed page, KV head, bytes]."""
        assert self.packing
        memory = self.bytes
        size = self.packing.page_bytes(self.pages.spec)
        count = memory.shape[1] // size
        return memory[:, : count * size].view(len(memory), count, self.pages.spec.kv_heads, -1)


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    """What a block of the pool holds, under the engine's policies."""

    device: torch.device
    block_size: int
    packed_per_block: int  # tokens in a packed block; the block size if nothing is packed
    summary_page: int  # tokens in a page that has a summary, or zero if none has


class RequestBlocks:
    """The blocks of one request in one layer group, during one step."""

    def __init__(
        self,
        block_format: BlockFormat,
        table: tuple[int, ...],
        packed_table: tuple[int, ...] = (),
        packed: int = 0,
    ) -> None:
        self.block_format = block_format
        self.packed = packed  # how many leading slots are packed
        self.table, self.packed_table = upload(block_format.device, np.int32, table, packed_table)

    def slot_mapping(self, start: int, end: int) -> Tensor:
        """Where in the pool the request's slots from `start` to `end` are."""
        slots = torch.arange(start, end, device=self.table.device)
        size = self.block_format.block_size
        return self.table[slots // size] * size + slots % size

    @cached_property
    def summary_rows(self) -> Tensor:
        """Each page's row in `summaries`. Every block has as many rows as a packed block needs."""
        page = self.block_format.summary_page
        rows = self.block_format.packed_per_block // page
        plain_rows = self.block_format.block_size // page
        within = torch.arange(rows, device=self.block_format.device)
        plain = (self.table[:, None] * rows + within[:plain_rows]).flatten()
        packed = (self.packed_table[:, None] * rows + within).flatten()
        edge = self.packed // page
        return torch.cat([packed[:edge], plain[edge:]])


@dataclass(frozen=True, slots=True)
class Stored:
    """Reads and writes one request's KV in one layer."""

    layer: CacheLayer
    blocks: RequestBlocks

    def plain(self, first: int = 0, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A cache and a table that hold the slots unpacked, from the block `first` on.

        If `wanted` is given, only the packed pages in that mask are unpacked. The slots of the
        other packed pages then hold arbitrary values.
        """
        layer = self.layer
        blocks = self.blocks
        size = self.blocks.block_format.block_size
        if blocks.packed <= first * size or layer.packing is None:
            return layer.cache, blocks.table[first:] if first else blocks.table
        group_size = layer.packing.group
        edge = blocks.packed // size
        copy = layer.cache.new_empty((len(blocks.table) - first, *layer.cache.shape[1:]))
        copy[edge - first :] = layer.cache[blocks.table[edge:]]
        first_page = first * size // group_size
        pages = torch.arange(first_page, blocks.packed // group_size, device=copy.device)
        if wanted is not None:
            pages = pages[wanted]
        packed = layer.packed[self._packed_locations(pages)]
        layer.pages.unpack(packed, layer.packing, copy, pages - first_page)
        return copy, torch.arange(len(copy), dtype=torch.int32, device=copy.device)

    def read(self, part: int, start: int, end: int) -> Tensor:
        """Keys (part 0) or values (part 1), [slots, KV heads, size] in float32."""
        size = self.blocks.block_format.block_size
        first, skipped = divmod(start, size)
        cache, table = self.plain(first)
        block_count = -(-end // size) - first
        slots = self.layer.pages.read(cache, table[:block_count], part)
        return slots[skipped:][: end - start]

    def pack(self, end: int) -> None:
        """Pack the slots from `blocks.packed` up to `end`."""
        packing = self.layer.packing
        start = self.blocks.packed
        assert packing
        kv = torch.stack([self.read(part, start, end) for part in (0, 1)], dim=1)
        pages = torch.arange(start // packing.group, end // packing.group, device=kv.device)
        self.layer.packed[self._packed_locations(pages)] = packing.pack(kv)

    def update_summaries(self, start: int, end: int) -> None:
        """Summarise the pages that end after `start`, and at most at `end`."""
        layer = self.layer
        page = self.blocks.block_format.summary_page
        if layer.summaries is None or start // page >= end // page:
            return

        def pages(part: int) -> Tensor:
            slots = self.read(part, start - start % page, end - end % page)
            return torch.unflatten(slots, 0, (-1, page))

        keys = pages(0)
        if layer.summarize:  # page by page, since rounding may depend on a tensor's shape
            made = torch.stack(list(map(layer.summarize, keys, pages(1)))).float()
        else:
            made = key_bounds(keys, layer.summaries)
        layer.summaries[self.blocks.summary_rows[start // page : end // page]] = made

    def summaries(self, slot: int) -> Tensor:
        """The summaries of the pages before the page of this slot."""
        if self.layer.summaries is None or self.layer.summarize is None:
            raise ValueError("view.summaries() is only for a PageReader")
        rows = self.blocks.summary_rows[: slot // self.blocks.block_format.summary_page]
        return torch.unflatten(self.layer.summaries[rows], 2, (-1, self.layer.pages.spec.head_size))

    def best_pages(self, queries: Tensor, first_slot: int, count: int) -> Tensor:
        bounds = self.layer.summaries
        page = self.blocks.block_format.summary_page
        assert bounds is not None
        rows = self.blocks.summary_rows
        pages = -(-(first_slot + queries.shape[0]) // page)
        if rows.shape[0] != pages:
            rows = rows[:pages]
        return self.layer.pages.best_pages(queries, bounds, rows, first_slot, page, count)

    def _packed_locations(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """For each packed page, its block and its index within that block."""
        per_block = self.layer.packed.shape[1]
        return self.blocks.packed_table[pages // per_block], pages % per_block


def key_bounds(keys: Tensor, like: Tensor) -> Tensor:
    """Quest's summaries of [pages, slots, KV heads, size], in the type and width of `like`."""
    bounds = torch.cat([keys.amax(1), keys.amin(1)], dim=2)
    return F.pad(bounds, (0, like.shape[-1] - bounds.shape[2])).to(like.dtype)
