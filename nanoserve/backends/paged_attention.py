"""Paged attention in plain PyTorch: the `reference` back end's, and the oracle of the kernels.

One layer's cache is [block, 2, offset in the block, KV head, head size]: keys, then values. Slot
`s` of a request is at offset `s % block_size` of the block `table[s // block_size]`.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanoserve.backends.norms import normalize
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import AttentionContext, Norm

QUERY_TILE = 64  # queries at a time, which bounds the size of the matrix of scores


def narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values in a cache's type. fp8 is lossy by choice, and saturates.

    In any other type, a number that is too large becomes NaN and fails its request. An infinite
    key could pass for a masked one.
    """
    limit = min(torch.finfo(dtype).max, torch.finfo(kv.dtype).max)
    if dtype.itemsize == 1:
        return kv.clamp(-limit, limit).to(dtype)
    return kv.where(kv.abs() <= limit, torch.nan).to(dtype)


@dataclass(frozen=True)
class PagedAttention:
    spec: AttentionSpec
    q_norm: Norm | None
    k_norm: Norm | None
    slopes: Tensor | None  # [heads] float32, for ALiBi
    sink_scores: Tensor | None = field(default=None, kw_only=True)  # [heads] float32

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        spec = self.spec
        block_size = cache.shape[2]
        heads = qkv.unflatten(1, (-1, spec.head_size))
        if spec.kv_from is None:
            k, v = heads[:, spec.heads :].chunk(2, dim=1)
            kv = torch.stack([_rotate(normalize(k, self.k_norm), cos_sin[:, :2]), v], dim=1)
            blocks = slot_mapping // block_size
            offsets = slot_mapping % block_size
            cache[blocks, :, offsets] = narrowed(kv, cache.dtype)
        return _rotate(normalize(heads[:, : spec.heads], self.q_norm), cos_sin[:, -2:])

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        spec = self.spec
        block_size = cache.shape[2]
        starts = context.starts.tolist()
        # [tokens, KV head, the query heads that share it, head size]
        queries_by_kv = queries.float().unflatten(1, (spec.kv_heads, -1))
        out = torch.empty_like(queries_by_kv)
        for i, length in enumerate(context.lengths.tolist()):
            first_slot = length - (starts[i + 1] - starts[i])
            oldest = 0 if spec.window is None else max(0, first_slot - spec.window + 1)
            every_slot = torch.arange(length, device=cache.device)
            slots = torch.cat([every_slot[: min(spec.sinks, oldest)], every_slot[oldest:]])
            blocks = context.tables[i, slots // block_size]
            keys, values = cache[blocks, :, slots % block_size].float().unbind(1)
            for first in range(starts[i], starts[i + 1], QUERY_TILE):
                rows = slice(first, min(first + QUERY_TILE, starts[i + 1]))
                query_slots = every_slot[first_slot + first - starts[i] :][:QUERY_TILE]
                scores = torch.einsum("qhgd,khd->hgqk", queries_by_kv[rows], keys) * spec.scale
                scores = adjust_scores(scores, spec, self.slopes, query_slots, slots)
                out[rows] = torch.einsum("hgqk,khd->qhgd", self._softmax(scores), values)
        return out.flatten(1).to(queries.dtype)

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.sink_scores is None:
            return scores.softmax(-1)
        sinks = self.sink_scores.view(*scores.shape[:2], 1, 1).expand_as(scores[..., :1])
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def adjust_scores(
    scores: Tensor, spec: AttentionSpec, slopes: Tensor | None, query_slots: Tensor, slots: Tensor
) -> Tensor:
    """Cap, bias and mask the scores. `slots` are those of the keys."""
    distance = query_slots[:, None] - slots
    if spec.soft_cap is not None:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    if slopes is not None:
        scores = scores - slopes.view(spec.kv_heads, -1, 1, 1) * distance
    masked = distance < 0
    if spec.window is not None:
        masked |= (distance >= spec.window) & (slots >= spec.sinks)
    return scores.masked_fill(masked, -torch.inf)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].unbind(2)  # each [tokens, 1, pairs]
    pairs = cos_sin.shape[2]
    a = x[..., :pairs]
    b = x[..., pairs : 2 * pairs]
    rest = x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
