"""One paged-attention kernel for prefill chunks and decodes alike.

A program takes one KV head and a tile of rows: all the query heads of that KV head, for as many
tokens of one chunk as fit. It walks the slots that those rows can see with an online softmax. When
too few programs exist to fill the GPU, the walk is split, and a second kernel merges the parts.

Sinks, and the pages that a KV policy selects, are walked as if they lay just before the rest.

The grid depends on shapes alone, and programs find their work in device memory, so that a CUDA
graph can replay the launch for any batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.base import AttentionContext
from nanoserve.config import AttentionSpec

MAX_SPLITS = 32
LEAST_SHARE = tl.constexpr(128)  # slots in a split; with fewer, merging costs more than it gains
LOG2_E = tl.constexpr(1.4426950408889634)


class Gpu(NamedTuple):
    cores: int
    old: bool  # before compute capability 8.0, where Triton has no tensor cores for tall tiles


@triton.jit
def _find_chunk(
    starts: tl.tensor, chunks: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Chunk i owns the tiles from starts[i] // TOKENS + i on: enough, with at most one to spare."""
    found = -1
    for base in range(0, chunks, 256):
        i = base + tl.arange(0, 256)
        first_tile = tl.load(starts + i, mask=i < chunks, other=0) // TOKENS + i
        found += tl.sum(((i < chunks) & (first_tile <= tile)).to(tl.int32))
    return found


@triton.jit(
    do_not_specialize=["chunks", "table_width", "list_width"],
    do_not_specialize_on_alignment=["tables", "lengths"],
)
def _attend(
    queries: tl.tensor, cache: tl.tensor, slopes: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, lengths: tl.tensor, chunks: tl.tensor,
    table_width: tl.tensor, lists: tl.tensor, list_width: tl.tensor, sink_scores: tl.tensor,
    KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, SOFT_CAP: tl.constexpr,
    PAGE: tl.constexpr, COPIES: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    TOKENS: tl.constexpr = ROWS // Q_PER_KV
    STORED: tl.constexpr = KV_HEADS // COPIES  # query heads that select alone each count as one
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    chunk = _find_chunk(starts, chunks, tile, TOKENS)
    start, end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
    first = start + (tile - start // TOKENS - chunk) * TOKENS
    if first >= end:
        return
    stop = tl.minimum(first + TOKENS, end)
    shift = tl.load(lengths + chunk) - end  # from a token's row in the batch to its slot

    token = first + tl.arange(0, ROWS) // Q_PER_KV
    head = kv_head * Q_PER_KV + tl.arange(0, ROWS) % Q_PER_KV
    row = token.to(tl.int64) * (KV_HEADS * Q_PER_KV) + head
    dim = tl.arange(0, DIMS)[None, :]
    wanted = (token < stop)[:, None] & (dim < SIZE)
    q = tl.load(queries + row[:, None] * SIZE + dim, mask=wanted, other=0.0)

    low, high = 0, stop + shift
    if WINDOW is not None:
        low = tl.maximum(first + shift - WINDOW + 1, 0)
    early = 0  # slots that are walked ahead of `edge`, and lie elsewhere
    if SINKS > 0:
        early = tl.minimum(low, SINKS)
    if lists is not None:
        listed = lists + (chunk.to(tl.int64) * KV_HEADS + kv_head) * list_width
        low, early = (start + shift) // PAGE * PAGE, tl.load(listed) * PAGE
    edge, low = low, low - early
    share = tl.maximum(tl.cdiv(tl.cdiv(high - low, COLUMNS), splits) * COLUMNS, LEAST_SHARE)
    low += split * share
    high = tl.minimum(high, low + share)

    table = tables + chunk.to(tl.int64) * table_width
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees nothing is no NaN
    total = tl.zeros([ROWS], tl.float32)
    if sink_scores is not None:  # the first split starts with that score, whose value is zero
        peak = tl.where(split == 0, tl.load(sink_scores + head) * LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    for base in range(low, high, COLUMNS):
        slot = base + tl.arange(0, COLUMNS)
        walked = slot < high
        if SINKS > 0 or lists is not None:
            nth = slot - (edge - early)
            if lists is not None:
                nth = tl.load(listed + 1 + nth // PAGE, mask=slot < edge) * PAGE + nth % PAGE
            slot = tl.where(slot < edge, nth, slot)
        block = tl.load(table + slot // BLOCK_SIZE, mask=walked, other=0).to(tl.int64)
        line = block * BLOCK_STRIDE + (slot % BLOCK_SIZE * STORED + kv_head // COPIES) * SIZE
        keys = cache + line[:, None] + dim
        written = walked[:, None] & (dim < SIZE)
        k = tl.load(keys, mask=written, other=0.0).to(q.dtype)
        v = tl.load(keys + BLOCK_SIZE * STORED * SIZE, mask=written, other=0.0).to(q.dtype)

        # "ieee" keeps float32 from being rounded to TF32; 16-bit types use tensor cores anyway.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        distance = (token + shift)[:, None] - slot[None, :]
        if SOFT_CAP is not None:
            scores = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(scores * (2 / SOFT_CAP)) + 1)  # tanh
        if slopes is not None:
            scores -= tl.load(slopes + head)[:, None] * distance
        visible = distance >= 0
        if WINDOW is not None:
            visible &= (distance < WINDOW) | (slot < SINKS)[None, :]
        scores = tl.where(visible, scores * LOG2_E, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1.0)  # the peak's own weight is 1, unless nothing was seen
    part = row * splits + split
    tl.store(out + part[:, None] * SIZE + dim, weighted / total[:, None], mask=wanted)
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total), mask=token < stop)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr,
    DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, split, dim = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    part = row * splits + split
    log_sum = tl.load(log_sums + part, mask=split < splits, other=-float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    present = (split < splits)[:, None] & (dim < SIZE)[None, :]
    weighted = tl.load(parts + part[:, None] * SIZE + dim[None, :], mask=present, other=0.0)
    merged = tl.sum(weighted * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * SIZE + dim, merged, mask=dim < SIZE)


def attend(
    spec: AttentionSpec,
    slopes: Tensor | None,
    queries: Tensor,
    cache: Tensor,
    context: AttentionContext,
    gpu: Gpu,
    lists: Tensor | None = None,
    page: int = 1,
    sink_scores: Tensor | None = None,
) -> Tensor:
    """`queries` is [tokens, heads, size], and `cache` is [block, 2, slot, KV head, size].

    With `lists`, [chunks, KV heads or heads, 1 + pages], a chunk reads the page that it starts in
    and those after; and of the earlier ones, as many as the list's first entry says, which follow.
    """
    kv_heads = spec.kv_heads if lists is None else lists.shape[1]
    q_per_kv, size = spec.heads // kv_heads, spec.head_size
    dims = max(16, triton.next_power_of_2(size))
    # Tiles shrink as a head's bytes grow, to stay within the shared memory of every GPU.
    line_bytes = dims * max(queries.itemsize, cache.itemsize)
    columns = max(16, min(64, (8192 if gpu.old else 16384) // line_bytes))
    rows = 16 if context.longest_chunk * q_per_kv <= 16 or line_bytes > 512 or gpu.old else 64
    rows = max(rows, triton.next_power_of_2(q_per_kv))

    lengths, tables = context.lengths, context.tables
    programs = (len(queries) // (rows // q_per_kv) + len(lengths)) * kv_heads
    visible = min(context.longest_context, spec.window or context.longest_context)
    # Decodes aim at many programs a core, so that one long request among short ones is split too.
    wanted = gpu.cores * (16 if rows == 16 else 4)
    splits = max(1, min(wanted // programs, visible // LEAST_SHARE.value, MAX_SPLITS))

    out = parts = torch.empty_like(queries)
    log_sums = None
    if splits > 1:
        parts = queries.new_empty((*queries.shape[:2], splits, size), dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:3])
    _attend[programs, splits](
        queries, cache, slopes, parts, log_sums,
        tables, context.starts, lengths, len(lengths), tables.stride(0),
        lists, 0 if lists is None else lists.shape[2], sink_scores,
        kv_heads, q_per_kv, size, cache.shape[2],
        spec.scale, spec.window, spec.sinks, spec.soft_cap,
        page, kv_heads // spec.kv_heads, cache.stride(0),
        rows, columns, dims,
        num_warps=8 if rows * dims > 8192 else 4,
        # The table's load takes two stages, and K and V need two more to be fetched ahead.
        num_stages=1 if line_bytes > 1024 else 5 if rows == 16 else 3,
    )  # fmt: skip
    if splits > 1:
        _merge[(len(queries) * spec.heads,)](parts, log_sums, out, splits, size, dims, MAX_SPLITS)
    return out.flatten(1)
