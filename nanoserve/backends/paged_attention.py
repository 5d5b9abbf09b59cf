"""Paged attention in plain PyTorch: the `reference` back end's, and the oracle of the kernels.

One layer's cache is [block, 2, offset in the block, KV head, head size]: keys, then values. A
request's tokens have the *slots* 0, 1, 2 and so on. Slot `s` is at the offset `s % block_size` of
the block `table[s // block_size]`.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import AttentionContext, Norm

QUERY_TILE = 64  # queries at a time, which bounds the size of the matrix of scores


@dataclass(frozen=True)
class PagedAttention:
    spec: AttentionSpec
    q_norm: Norm | None  # over each head, as in Qwen3
    k_norm: Norm | None
    slopes: Tensor | None  # [heads] float32, for ALiBi
    # [heads] float32: gpt-oss adds one learned score to each softmax, which has no value vector.
    sink_scores: Tensor | None = field(default=None, kw_only=True)

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, self.spec.head_size))  # [tokens, all heads, head size]
        key_cos_sin = cos_sin[:, :2]
        query_cos_sin = cos_sin[:, -2:]  # the same, unless the model scales its queries
        if self.spec.kv_from is None:  # a layer that reads another layer's KV stores nothing
            kv_heads = heads[:, self.spec.heads :]
            keys, values = kv_heads.chunk(2, dim=1)  # each [tokens, KV head, head size]
            keys = self.k_norm(keys) if self.k_norm else keys
            keys = _rotate(keys, key_cos_sin)
            kv = torch.stack([keys, values], dim=1)  # [tokens, 2, KV head, head size]
            _store(narrowed(kv, cache.dtype), cache, slot_mapping)
        queries = heads[:, : self.spec.heads]
        queries = self.q_norm(queries) if self.q_norm else queries
        return _rotate(queries, query_cos_sin)

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        """softmax(queries @ keys.T * scale) @ values, for one chunk after another.

        `queries` is [tokens, heads, head size], and the result is [tokens, heads * head size].
        """
        spec = self.spec
        block_size = cache.shape[2]
        starts = context.starts.tolist()
        # [tokens, KV head, the query heads that share it, head size]
        grouped = queries.float().unflatten(1, (spec.kv_heads, -1))
        out = torch.empty_like(grouped)
        for chunk, length in enumerate(context.lengths.tolist()):
            start = starts[chunk]
            end = starts[chunk + 1]
            first_query_slot = length - (end - start)  # its queries have the request's last slots
            all_slots = torch.arange(length, device=cache.device)

            # Gather the request's keys and values through its block table.
            key_slots = self._slots_to_read(all_slots, first_query_slot)
            blocks = context.tables[chunk, key_slots // block_size]
            kv = cache[blocks, :, key_slots % block_size].float()
            keys, values = kv.unbind(1)  # each [slots, KV head, head size]

            for row in range(start, end, QUERY_TILE):
                rows = slice(row, min(row + QUERY_TILE, end))
                tile_start = first_query_slot + row - start
                query_slots = all_slots[tile_start : tile_start + QUERY_TILE]
                # q is a query, k a key, h a KV head, g one of its query heads, and d a dimension.
                scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], keys) * spec.scale
                scores = adjust_scores(scores, spec, self.slopes, query_slots, key_slots)
                out[rows] = torch.einsum("hgqk,khd->qhgd", self._softmax(scores), values)
        return out.flatten(1).to(queries.dtype)

    def _slots_to_read(self, all_slots: Tensor, first_query_slot: int) -> Tensor:
        """All of a request's slots, but for any behind a window, whose blocks are gone."""
        if self.spec.window is None:
            return all_slots
        oldest = max(0, first_query_slot - self.spec.window + 1)
        return torch.cat([all_slots[: min(self.spec.sinks, oldest)], all_slots[oldest:]])

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.sink_scores is None:
            return scores.softmax(-1)
        sinks = self.sink_scores.view(*scores.shape[:2], 1, 1).expand_as(scores[..., :1])
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _store(kv: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """Write each token's KV at its entry of `slot_mapping`: block * block size + offset."""
    block_size = cache.shape[2]
    cache[slot_mapping // block_size, :, slot_mapping % block_size] = kv


def adjust_scores(
    scores: Tensor,
    spec: AttentionSpec,
    slopes: Tensor | None,
    query_slots: Tensor,
    key_slots: Tensor,
) -> Tensor:
    """Hide the future from each query, and apply any cap, bias or window."""
    distance = query_slots[:, None] - key_slots  # [queries, keys]
    if spec.soft_cap is not None:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    if slopes is not None:
        scores = scores - slopes.view(spec.kv_heads, -1, 1, 1) * distance
    masked = (distance < 0) & spec.causal
    if spec.window is not None:
        masked |= (distance >= spec.window) & (key_slots >= spec.sinks)
    return scores.masked_fill(masked, -torch.inf)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE: turn each pair of dimensions (i, i + pairs) by an angle that the position sets."""
    cos, sin = cos_sin[:, None].unbind(2)  # each [tokens, 1, pairs]
    pairs = cos_sin.shape[2]
    a = x[..., :pairs]
    b = x[..., pairs : 2 * pairs]
    unrotated = x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1).to(x.dtype)


def narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values in a cache's type. fp8 is lossy by choice, and saturates.

    In any other type, a number that is too large becomes NaN and fails its request. An infinite
    key could pass for a masked one.
    """
    limit = min(torch.finfo(dtype).max, torch.finfo(kv.dtype).max)
    if dtype.itemsize == 1:
        return kv.clamp(-limit, limit).to(dtype)
    return kv.where(kv.abs() <= limit, torch.nan).to(dtype)
