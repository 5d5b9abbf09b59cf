"""The operations of KV policies on the CPU's cache layout.

Sparse attention needs no kernel of its own. Each head of each tile of queries is passed to the
dense kernel as a virtual request, whose block table lists only what that head reads. If whole
blocks are selected, the table points into the cache. Otherwise it points to copies of the selected
slots.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.backends.cpu import attention, simd
from nanoserve.backends.cpu.backend import CpuBackend
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, ceil_div, padded, raw
from nanoserve.backends.cpu.segments import KEYS, VALUES, score_rule
from nanoserve.backends.cpu.simd import LANES
from nanoserve.model.config import AttentionSpec
from nanoserve.policies.kernels.codes import load_codes
from nanoserve.policies.kernels.cpu_quest import best_pages
from nanoserve.policies.kernels.reference import Packing, Pages, SelectedPages

# This many slots are copied at a time: few enough to still be in the L3 cache when they are read.
COPIED_SLOTS = 1 << 16


@helper
def _copy(source: Array, old: int, target: Array, new: int, count: int, size: int) -> None:
    """Copy `count` slots of one head between blocks. They cross no multiple of LANES in either."""
    block_size = source.shape[1] // padded(size)
    width = min(block_size, LANES)
    keys = source[KEYS, (old - old % width) * size + old % width :]
    copies = target[KEYS, (new - new % width) * size + new % width :]
    for slot in range(count):
        for d in range(size):
            copies[np.uintp(d * width + slot)] = keys[np.uintp(d * width + slot)]
    for d in range(0, size, LANES):
        values = source[VALUES, d * block_size + old * LANES :]
        copies = target[VALUES, d * block_size + new * LANES :]
        for i in range(count * LANES):
            copies[i] = values[i]


@helper
def _gather(
    cache: Array,
    table: Array,
    head: int,
    mask: Array,
    page: int,
    recent: range,
    copies: Array,
    size: int,
) -> int:
    """Copy one head's selected slots, then those of `recent`, into `copies`. Returns how many."""
    block_size = cache.shape[3] // padded(size)
    width = min(block_size, LANES)
    slot = 0
    count = 0
    while slot < recent.stop:
        run = 0
        most = min(width - slot % width, width - count % width, recent.stop - slot)
        while run < most and (slot + run >= recent.start or mask[(slot + run) // page]):
            run += 1
        if run:
            source = cache[table[slot // block_size], head]
            target = copies[count // block_size, 0]
            _copy(source, slot % block_size, target, count % block_size, run, size)
        slot += max(run, 1)
        count += run
    return count


@kernel
def virtual_requests(
    queries: Array, cache: Array, table: Array, mask: Array, heads: int, first_slot: int, tile: int,
    page: int, copies: Array,
) -> tuple[Array, Array, Array, Array, Array]:  # fmt: skip
    """Build a virtual request for each head and tile, as arguments for the dense `attend`.

    They are ordered by head and then by tile. If `copies` is empty, their block tables point into
    the cache itself.
    """
    tokens, _, size = queries.shape
    tiles = len(mask)
    width = len(table)
    kv_heads = cache.shape[1]
    block_size = cache.shape[3] // padded(size)
    tables = np.empty((heads * tiles, width), np.int32)
    starts = np.empty(len(tables) + 1, np.int32)
    lengths = np.empty((1, len(tables)), np.int32)
    virtual = np.empty((heads * tokens, queries.shape[1] // heads, size), np.float32)
    for row in range(len(virtual)):
        for member in range(virtual.shape[1]):
            query = queries[row % tokens, row // tokens * virtual.shape[1] + member]
            for d in range(size):
                virtual[row, member, d] = query[d]
    for request in range(len(tables)):
        head, tile_index = divmod(request, tiles)
        chosen = mask[tile_index, head % mask.shape[1]]
        kv_head = head * kv_heads // heads
        first = first_slot + tile_index * tile
        end = first_slot + min((tile_index + 1) * tile, tokens)
        recent = range(first - first % page, end)  # these slots are read whatever the mask says
        count = 0
        if len(copies):
            target = copies[request * width :]
            lengths[0, request] = _gather(cache, table, kv_head, chosen, page, recent, target, size)
            for i in range(width):
                tables[request, i] = request * width + i
        else:
            for i in range(ceil_div(end, block_size)):
                if i * block_size >= recent.start or chosen[i * block_size // page]:
                    tables[request, count] = table[i] * kv_heads + kv_head
                    count += 1
            unfilled = -end % block_size  # slots of the last block
            lengths[0, request] = count * block_size - unfilled
        starts[request] = head * tokens + tile_index * tile
    starts[-1] = heads * tokens
    return virtual, tables, starts, lengths, np.empty((len(virtual), virtual[0].size), np.float32)


@helper
def _unpack(header: Array, codes: Array, bits: int, group: int, first: int, target: Array) -> None:
    """Unpack one head of one packed page into the block `target`, starting at offset `first`."""
    size = len(header) // 4
    block_size = target.shape[1] // size
    at = 0
    shift = 0
    for number in range(2 * size):
        token, channel = divmod((number - size) * group, size)
        entry = number if number < size else size + channel + token
        step = simd.splat(header[entry])
        low = simd.splat(header[2 * size + entry])
        for i in range(0, group, LANES):
            shifted = load_codes(codes, at, ((1 << bits) - 1) << shift)
            lanes = simd.fma(shifted, step * simd.splat(1 / (1 << shift)), low)
            if number < size:
                simd.store(lanes, target, KEYS, (first + i) * size + number * LANES)
            else:
                simd.store(
                    lanes, target, VALUES, (channel + i) * block_size + (first + token) * LANES
                )
            at += LANES
            if at >= len(codes):  # the next codes are in the higher bits of the same bytes
                at = 0
                shift += bits


@kernel
def unpack(
    headers: Array, packed: Array, bits: int, group: int, cache: Array, pages: Array
) -> None:
    block_size = cache.shape[3] // (headers.shape[2] // 4)
    for i in prange(len(pages)):
        block, first = divmod(pages[i] * group, block_size)
        for head in range(packed.shape[1]):
            codes = packed[i, head, 2 * headers.shape[2] :]
            _unpack(headers[i, head], codes, bits, group, first, cache[block, head])


class CpuPages(Pages):
    backend: CpuBackend

    def __init__(self, backend: Backend, spec: AttentionSpec) -> None:
        super().__init__(backend, spec)
        self.threads = self.backend.threads
        self.rule = score_rule(self.spec)
        self.padded = padded(spec.head_size)
        # Reused, since the first write to fresh memory is slow.
        self._copies: Array = np.empty(0, np.uint8)

    def read(self, cache: Tensor, blocks: Tensor, part: int) -> Tensor:
        size = self.spec.head_size
        block_size = cache.shape[3] // self.padded
        pages = cache[:, :, part].index_select(0, blocks).float()
        if part == KEYS:
            keys = torch.unflatten(
                pages[..., : block_size * size], 2, (-1, size, min(block_size, LANES))
            )
            return keys.permute(0, 2, 4, 1, 3).flatten(0, 2).contiguous()
        values = torch.unflatten(pages, 2, (-1, block_size, LANES)).permute(0, 3, 1, 2, 4)
        return values.flatten(3).flatten(0, 1)[..., :size].contiguous()

    def attend(
        self, queries: Tensor, cache: Tensor, table: Tensor, selected: SelectedPages
    ) -> Tensor:
        rows = queries.numpy()
        mask = selected.mask.numpy()
        stored = raw(cache)
        heads = max(mask.shape[1], self.spec.kv_heads)
        blocks = table.numpy()
        block_size = stored.shape[3] // self.padded
        tile = selected.tile
        in_place = selected.page % block_size == 0
        step = len(mask) if in_place else max(1, COPIED_SLOTS // (heads * len(blocks) * block_size))

        def some_tiles(first: int) -> Array:
            tile_rows = rows[first * tile : (first + step) * tile]
            tiles = np.ascontiguousarray(mask[first : first + step])
            copies = self._room(stored, 0 if in_place else heads * len(tiles) * len(blocks))
            virtual, tables, starts, lengths, output = virtual_requests(
                tile_rows, stored, blocks, tiles, heads, selected.first_slot + first * tile, tile,
                selected.page, copies,
            )  # fmt: skip
            source = stored.reshape(-1, 1, *stored.shape[2:]) if in_place else copies
            attention.attend(
                virtual, self.rule, source, tables, starts, lengths, output, self.threads
            )
            by_token = output.reshape(heads, len(tile_rows), -1).swapaxes(0, 1)
            return by_token.reshape(len(tile_rows), -1)

        parts = [some_tiles(first) for first in range(0, len(mask), step)]
        return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _room(self, cache: Array, blocks: int) -> Array:
        size = blocks * 2 * cache.shape[3]
        if len(self._copies) < size or self._copies.dtype != cache.dtype:
            self._copies = np.empty(2 * size, cache.dtype)
        return self._copies[:size].reshape(blocks, 1, 2, cache.shape[3])

    def best_pages(
        self, queries: Tensor, bounds: Tensor, rows: Tensor, first_slot: int, page: int, count: int
    ) -> Tensor:
        listed = rows.numpy()
        mask = np.zeros((len(queries), self.spec.kv_heads, len(listed)), np.bool_)
        count = min(count, len(listed))
        best_pages(
            queries.numpy(), raw(bounds), listed, first_slot, page, count, mask, self.threads
        )
        return torch.from_numpy(mask)

    def unpack(self, packed: Tensor, packing: Packing, cache: Tensor, pages: Tensor) -> None:
        headers = packed[..., : 8 * self.spec.head_size].view(torch.float16).float().numpy()
        unpack(headers, packed.numpy(), packing.bits, packing.group, raw(cache), pages.numpy())
