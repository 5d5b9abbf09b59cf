"""The operations that KV policies need beyond dense attention, in plain PyTorch.

They work on the reference back end's cache layout. Tests check the faster versions in `cpu.py` and
`gpu.py` against them.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.model.config import AttentionSpec


@dataclass(frozen=True, slots=True)
class SelectedPages:
    """The KV that some consecutive queries of one request read.

    A tile is `tile` consecutive queries, and a page is `page` consecutive slots. Whatever the mask
    says, a query also reads from the page where its tile starts up to its own slot.
    """

    mask: Tensor  # [tiles, 1 or KV heads or heads, pages] bool
    first_slot: int
    tile: int
    page: int

    def earlier(self, kv_heads: int) -> Tensor:
        """The mask, limited to pages before each tile's own, with a row for every KV head."""
        tiles, heads, pages = self.mask.shape
        first = torch.arange(tiles, device=self.mask.device) * self.tile + self.first_slot
        before = torch.arange(pages, device=self.mask.device) < first[:, None, None] // self.page
        return (self.mask & before).expand(-1, max(heads, kv_heads), -1)


@dataclass(frozen=True, slots=True)
class Packing:
    """KIVI's storage format. `group` is KIVI's group size, and a page is that many tokens.

    The numbers are quantised in groups that share a step and a minimum. For keys, such a group is
    one channel of all the page's tokens. For values, it is `group` channels of one token. So one KV
    head of a page has 2 * head size quantisation groups.

    The bytes of one KV head are all the float16 steps, then all the float16 minima, then the codes.
    Keys come first in each. The values' codes are in the order of their tokens, and their steps and
    minima in the order of their groups of channels. The codes are split into 8 / bits equal parts.
    The first part is stored in the lowest bits of each byte, and each further part above it.
    """

    bits: int
    group: int

    def page_bytes(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * 2 * spec.head_size * (4 + self.group * self.bits // 8)

    def pack(self, kv: Tensor) -> Tensor:
        """From [slots, 2, KV heads, size] to bytes, [pages, KV heads, bytes]."""
        keys, values = kv.unflatten(0, (-1, self.group)).unbind(2)  # [pages, token, head, size]
        both = keys.permute(0, 2, 3, 1).flatten(2), values.transpose(1, 2).flatten(2)
        groups = torch.cat(both, dim=2).unflatten(2, (-1, self.group))
        groups = groups.where(groups.abs() <= 65504, torch.nan)  # a header is float16
        low = groups.amin(3, keepdim=True)
        top = 2**self.bits - 1
        step = ((groups.amax(3, keepdim=True) - low) / top).half()
        low = low.half()
        codes = ((groups - low) / step.float().clamp(min=1e-30)).round().clamp(0, top).byte()
        parts = codes.flatten(2).chunk(8 // self.bits, dim=2)
        packed = torch.stack([part << (i * self.bits) for i, part in enumerate(parts)])
        header = _transpose_values(torch.cat([step, low], dim=2), self.group).view(torch.uint8)
        return torch.cat([header, packed.sum(0, dtype=torch.uint8)], dim=2)

    def unpack(self, packed: Tensor, size: int) -> Tensor:
        header = packed[..., : 8 * size].view(torch.float16)
        codes = packed[..., 8 * size :]
        step, low = _transpose_values(header, size // self.group).float()[..., None].chunk(2, dim=2)
        parts = [(codes >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
        groups = torch.cat(parts, dim=2).unflatten(2, (-1, self.group)) * step + low
        keys, values = groups.chunk(2, dim=2)
        values = values.flatten(2).unflatten(2, (self.group, size)).transpose(1, 2)
        return torch.stack([keys.permute(0, 3, 1, 2), values], dim=2).flatten(0, 1)


def _transpose_values(header: Tensor, rows: int) -> Tensor:
    """Transpose the values' steps, and their minima, each as a matrix with this many rows."""
    keys, values = header.flatten(2).unflatten(2, (2, 2, -1)).unbind(3)
    values = values.unflatten(3, (rows, -1)).transpose(3, 4).flatten(3)
    return torch.stack([keys, values], dim=3).flatten(2)


class Pages:
    """Operations on one layer's cache."""

    def __init__(self, backend: Backend, spec: AttentionSpec) -> None:
        self.backend = backend
        self.spec = replace(spec, alibi_slopes=())
        self._storing = backend.attention(replace(self.spec, heads=spec.kv_heads), None)

    def read(self, cache: Tensor, blocks: Tensor, part: int) -> Tensor:
        """Keys (part 0) or values (part 1) of whole blocks, [slots, KV heads, size] in float32."""
        return cache[blocks, part].flatten(0, 1).float()

    def write(
        self,
        cache: Tensor,
        slot_mapping: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: Tensor | None = None,
    ) -> None:
        """Store keys, rotated further by `cos_sin`, and values."""
        if cos_sin is None:
            cos_sin = keys.new_empty((len(keys), 2, 0))  # rotates no channel
        qkv = torch.cat([keys, keys, values], 1).flatten(1)  # the queries are thrown away
        self._storing.rotate_and_store(qkv, cos_sin, cache, slot_mapping.int())

    def attend(
        self, queries: Tensor, cache: Tensor, table: Tensor, selected: SelectedPages
    ) -> Tensor:
        """Attention over only the selected slots, [tokens, heads * size]."""
        spec = self.spec
        device = cache.device
        mask = selected.earlier(self.spec.kv_heads)
        q_per_kv = spec.heads // spec.kv_heads
        keys = self.read(cache, table, 0).repeat_interleave(q_per_kv, 1)
        values = self.read(cache, table, 1).repeat_interleave(q_per_kv, 1)
        slots = torch.arange(len(keys), device=device)
        out = []
        for tile, rows in enumerate(queries.float().split(selected.tile)):
            first = selected.first_slot + tile * selected.tile
            query_slots = torch.arange(first, first + len(rows), device=device)[:, None]
            listed = mask[tile].repeat_interleave(selected.page, 1)
            listed = F.pad(listed, (0, len(slots) - listed.shape[1]))
            listed = listed.repeat_interleave(spec.heads // len(listed), 0)[:, None]
            seen = listed | ((slots >= first - first % selected.page) & (slots <= query_slots))
            scores = torch.einsum("qhd,khd->hqk", rows, keys) * spec.scale
            if spec.soft_cap is not None:
                scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
            weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            read = values.masked_fill(~seen.any(1).T[..., None], 0)  # the rest may be NaN
            out.append(torch.einsum("hqk,khd->qhd", weights, read))
        return torch.cat(out).flatten(1).to(queries.dtype)

    def best_pages(
        self, queries: Tensor, bounds: Tensor, rows: Tensor, first_slot: int, page: int, count: int
    ) -> Tensor:
        """For each query and KV head, a mask of the `count` earlier pages that may score highest.

        Page i has `bounds[rows[i]]`: for each KV head, its keys' maxima and then their minima.
        """
        grouped = queries.float().unflatten(1, (self.spec.kv_heads, -1))
        probes = torch.cat([grouped.clamp(min=0).sum(2), grouped.clamp(max=0).sum(2)], dim=2)
        scores = torch.einsum("qhd,phd->qhp", probes, bounds[rows].float()[..., : probes.shape[2]])
        query_pages = (torch.arange(len(queries), device=rows.device) + first_slot) // page
        later = torch.arange(len(rows), device=rows.device) >= query_pages[:, None, None]
        return top_mask(scores.masked_fill(later, -torch.inf), count) & ~later

    def unpack(self, packed: Tensor, packing: Packing, cache: Tensor, pages: Tensor) -> None:
        """Write packed pages to `cache`, the i-th from slot `pages[i] * packing.group` on."""
        slots = pages[:, None] * packing.group + torch.arange(packing.group, device=pages.device)
        keys, values = packing.unpack(packed, self.spec.head_size).unbind(1)
        self.write(cache, slots.flatten(), keys, values)


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Where the `count` highest scores of the last dimension are. The earlier wins a tie."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def top_mask(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, top_indices(scores, count), True)
