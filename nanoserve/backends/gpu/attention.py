"""One paged-attention kernel for prefill chunks and decodes alike.

A program takes one KV head and a tile of rows: all the query heads of that KV head, for as many
tokens of one chunk as fit. It walks the slots that those rows can see with an online softmax. A
walk that is long for its batch is split among programs, and the last to finish merges the parts.

Sinks, and the pages that a KV policy selects, are walked as if they lay just before the rest.

The grid depends on shapes alone, and programs find their work in device memory, so that a CUDA
graph can replay the launch for any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.tiles import Tile
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import AttentionContext

MAX_SPLITS = tl.constexpr(32)
# The fewest slots in a split. With fewer, merging would cost more than splitting gains.
LEAST_SHARE = tl.constexpr(128)
DECODE_ROWS = tl.constexpr(16)  # a batch whose chunks have no more rows is bound by memory
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _extent(
    starts: tl.tensor, lengths: tl.tensor, i: tl.tensor, chunks: tl.tensor, TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """How many tiles chunk i has, and about how many slots each of them walks."""
    start = tl.load(starts + i, mask=i < chunks, other=0)
    end = tl.load(starts + i + 1, mask=i < chunks, other=0)
    slots = tl.load(lengths + i, mask=i < chunks, other=0)
    if WINDOW is not None:
        slots = tl.minimum(slots, WINDOW)
    return tl.cdiv(end - start, TOKENS), slots


@triton.jit
def _splits(slots: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(slots // share, 1), MAX_SPLITS)


@triton.jit
def _find_work(
    starts: tl.tensor, lengths: tl.tensor, chunks: tl.tensor, job: tl.tensor, spare: tl.tensor,
    TOKENS: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Jobs are numbered by chunk, tile and split. At most `spare` of them are of split tiles.

    Returns this job's chunk, its number in that chunk, the chunk's splits, and how many jobs of
    split tiles come before the chunk. A job beyond the last gets a chunk beyond the last.
    """
    work = tl.zeros([], tl.int64)
    for base in range(0, chunks, 256):
        tiles, slots = _extent(starts, lengths, base + tl.arange(0, 256), chunks, TOKENS, WINDOW)
        work += tl.sum(tiles.to(tl.int64) * slots, 0)
    share = tl.minimum(work // tl.maximum(spare, 1) + 1, 2**30).to(tl.int32)
    share = tl.maximum(share, LEAST_SHARE)
    chunk = 0
    counted = 0
    earlier = 0
    earlier_split = 0
    for base in range(0, chunks, 256):
        tiles, slots = _extent(starts, lengths, base + tl.arange(0, 256), chunks, TOKENS, WINDOW)
        jobs = tiles * _splits(slots, share)
        before = counted + tl.cumsum(jobs, 0) <= job
        chunk += tl.sum(before.to(tl.int32), 0)
        earlier += tl.sum(tl.where(before, jobs, 0), 0)
        earlier_split += tl.sum(tl.where(before & (jobs > tiles), jobs, 0), 0)
        counted += tl.sum(jobs, 0)
    _, chunk_slots = _extent(starts, lengths, chunk, chunks, TOKENS, WINDOW)
    return chunk, job - earlier, _splits(chunk_slots, share), earlier_split


@triton.jit
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, first: tl.tensor, splits: tl.tensor, live: tl.tensor,
    ROWS: tl.constexpr, DIMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean of a tile's parts, weighted by their sums. ".cg" reads past this core's cache."""
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    merged = tl.zeros([ROWS, DIMS], tl.float32)
    for split in range(splits):
        row = (first + split) * ROWS + tl.arange(0, ROWS)
        at = parts + row[:, None] * DIMS + tl.arange(0, DIMS)[None, :]
        part = tl.load(at, mask=live[:, None], other=0.0, cache_modifier=".cg")
        log_sum = tl.load(log_sums + row, mask=live, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, log_sum)
        weight = tl.exp2(log_sum - new_peak)
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + weight
        merged = merged * decay[:, None] + part * weight[:, None]
    return merged / total[:, None]


@triton.jit
def _key_addresses(
    cache: tl.tensor, block: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, DIMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to one head's keys, [slots, DIMS]. `block` holds each slot's block id."""
    line = block.to(tl.int64) * BLOCK_STRIDE + (slot % BLOCK_SIZE * HEADS + head) * SIZE
    return cache + line[:, None] + tl.arange(0, DIMS)[None, :]


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, distance: tl.tensor, slopes: tl.tensor, head: tl.tensor,
    SCALE: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """They are yet to be multiplied by SCALE, which `_add_turn` folds into the exponent."""
    # "ieee" keeps float32 from being rounded to TF32; 16-bit types use tensor cores anyway.
    scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
    if SOFT_CAP is not None:
        CAP: tl.constexpr = SOFT_CAP / SCALE
        scores = tl.fma(1 / (tl.exp(scores * (2 / CAP)) + 1), -2 * CAP, CAP)  # CAP * tanh
    if slopes is not None:
        scores = tl.fma(tl.load(slopes + head)[:, None] / -SCALE, distance.to(tl.float32), scores)
    return scores


@triton.jit
def _add_turn(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, total: tl.tensor, weighted: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One turn of the online softmax. Returns the new `peak`, `total` and `weighted`.

    A slot's weight is 2 ** (score * SCALE * LOG2_E - peak), where `peak` is the largest such
    product so far. `total` adds up the weights, and `weighted` the values times their weights.
    """
    # Each `fma` is spelt out, so that both loops round alike.
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(tl.fma(scores, SCALE * LOG2_E, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    total = tl.fma(total, decay, tl.sum(weights, 1))
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return new_peak, total, weighted


@triton.jit(
    do_not_specialize=["chunks", "spare", "table_width", "list_width"],
    do_not_specialize_on_alignment=["tables", "lengths"],
)
def _attend(
    queries: tl.tensor, cache: tl.tensor, slopes: tl.tensor, out: tl.tensor,
    parts: tl.tensor, log_sums: tl.tensor, arrivals: tl.tensor, spare: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, lengths: tl.tensor, chunks: tl.tensor,
    table_width: tl.tensor, lists: tl.tensor, list_width: tl.tensor, sink_scores: tl.tensor,
    KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, SOFT_CAP: tl.constexpr,
    CAUSAL: tl.constexpr, PAGE: tl.constexpr, COPIES: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    TOKENS: tl.constexpr = ROWS // Q_PER_KV
    # If each query head selects its own pages, KV_HEADS counts every stored head COPIES times.
    STORED: tl.constexpr = KV_HEADS // COPIES  # the KV heads that the cache holds
    job = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    chunk, job, splits, split_jobs = _find_work(starts, lengths, chunks, job, spare, TOKENS, WINDOW)
    if chunk >= chunks:
        return
    start = tl.load(starts + chunk)
    end = tl.load(starts + chunk + 1)
    tile = tl.cdiv(end - start, TOKENS) - 1 - job // splits  # the longest walks start first
    split = job % splits
    first = start + tile * TOKENS
    stop = tl.minimum(first + TOKENS, end)
    shift = tl.load(lengths + chunk) - end  # from a token's row in the batch to its slot

    token = first + tl.arange(0, ROWS) // Q_PER_KV
    head = kv_head * Q_PER_KV + tl.arange(0, ROWS) % Q_PER_KV
    row = token.to(tl.int64) * (KV_HEADS * Q_PER_KV) + head
    dim = tl.arange(0, DIMS)[None, :]
    wanted = (token < stop)[:, None] & (dim < SIZE)
    q = tl.load(queries + row[:, None] * SIZE + dim, mask=wanted, other=0.0)

    # Each turn of the walk starts at a multiple of COLUMNS, and one that a row cannot see leaves
    # its sums as they were. So an unsplit row's bits do not depend on the other rows of its tile.
    oldest = 0
    high = (stop if CAUSAL else end) + shift
    seen_by_first = first + shift + 1 if CAUSAL else high
    if WINDOW is not None:
        oldest = tl.maximum(first + shift - WINDOW + 1, 0)
    edge = oldest // COLUMNS * COLUMNS  # from here on, all slots are walked
    early = 0  # how many slots of sinks or selected pages are walked before `edge`
    if SINKS > 0:
        early = tl.minimum(edge, (SINKS + COLUMNS - 1) // COLUMNS * COLUMNS)
    if lists is not None:
        listed = lists + (chunk.to(tl.int64) * KV_HEADS + kv_head) * list_width
        edge = (start + shift) // PAGE * PAGE
        early = tl.load(listed) * PAGE
    share = tl.cdiv(tl.cdiv(high - edge + early, COLUMNS), splits) * COLUMNS
    low = edge - early + split * share
    high = tl.minimum(high, low + share)

    table = tables + chunk.to(tl.int64) * table_width
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees nothing is no NaN
    total = tl.zeros([ROWS], tl.float32)
    if sink_scores is not None:  # the first split starts with that score, whose value is zero
        peak = tl.where(split == 0, tl.load(sink_scores + head) * LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    VALUES: tl.constexpr = BLOCK_SIZE * STORED * SIZE  # from a key to its value
    stored_head = kv_head // COPIES
    if ROWS > DECODE_ROWS and WINDOW is None and lists is None:
        # A prefill is bound by arithmetic, and the turns that all rows see whole need no masks.
        seen_by_all = tl.minimum(seen_by_first, high) // COLUMNS * COLUMNS
        for base in range(low, seen_by_all, COLUMNS):
            slot = tl.multiple_of(base, COLUMNS) + tl.arange(0, COLUMNS)
            block = tl.load(table + slot // BLOCK_SIZE)
            keys = _key_addresses(
                cache, block, slot, stored_head, STORED, SIZE, BLOCK_SIZE, BLOCK_STRIDE, DIMS
            )
            k = tl.load(keys, mask=dim < SIZE, other=0.0)
            v = tl.load(keys + VALUES, mask=dim < SIZE, other=0.0).to(q.dtype)
            distance = (token + shift)[:, None] - slot[None, :]
            scores = _scores(q, k, distance, slopes, head, SCALE, SOFT_CAP)
            peak, total, weighted = _add_turn(scores, v, peak, total, weighted, SCALE)
        low = tl.maximum(low, seen_by_all)
    for base in range(low, high, COLUMNS):
        slot = base + tl.arange(0, COLUMNS)
        walked = slot < high
        if SINKS > 0 or lists is not None:
            nth = slot - (edge - early)
            if lists is not None:
                nth = tl.load(listed + 1 + nth // PAGE, mask=slot < edge) * PAGE + nth % PAGE
            slot = tl.where(slot < edge, nth, slot)
        if WINDOW is not None:  # older blocks may have been given to another request
            walked &= (slot >= oldest) | (slot < SINKS)
        block = tl.load(table + slot // BLOCK_SIZE, mask=walked, other=0)
        keys = _key_addresses(
            cache, block, slot, stored_head, STORED, SIZE, BLOCK_SIZE, BLOCK_STRIDE, DIMS
        )
        written = walked[:, None] & (dim < SIZE)
        k = tl.load(keys, mask=written, other=0.0)
        v = tl.load(keys + VALUES, mask=written, other=0.0).to(q.dtype)
        distance = (token + shift)[:, None] - slot[None, :]
        visible = slot[None, :] <= (token + shift)[:, None] if CAUSAL else walked[None, :]
        if WINDOW is not None:
            visible &= (distance < WINDOW) | (slot < SINKS)[None, :]
        scores = _scores(q, k, distance, slopes, head, SCALE, SOFT_CAP)
        scores = tl.where(visible, scores, -float("inf"))
        peak, total, weighted = _add_turn(scores, v, peak, total, weighted, SCALE)

    total = tl.where(total == 0, 1.0, total)  # it has seen nothing
    weighted /= total[:, None]
    if splits == 1:
        tl.store(out + row[:, None] * SIZE + dim, weighted, mask=wanted)
    else:
        parts_from = (split_jobs + tile * splits) * KV_HEADS + kv_head * splits
        part_row = (parts_from + split) * ROWS + tl.arange(0, ROWS)
        live = token < stop
        tl.store(parts + part_row[:, None] * DIMS + dim, weighted, mask=live[:, None])
        tl.store(log_sums + part_row, peak + tl.log2(total), mask=live)
        tl.debug_barrier()  # all threads have stored, before one of them says so
        arrived_before = tl.atomic_add(arrivals + parts_from, 1, sem="acq_rel")
        if arrived_before == splits - 1:
            tl.store(arrivals + parts_from, 0)  # for the next launch
            merged = _merge(parts, log_sums, parts_from, splits, live, ROWS, DIMS)
            tl.store(out + row[:, None] * SIZE + dim, merged, mask=wanted)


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

    `lists` is [chunks, KV heads or heads, 1 + pages]: a count, then that many page numbers. With
    it, a chunk reads only the listed pages, and everything from the page in which the chunk starts.
    """
    kv_heads = spec.kv_heads if lists is None else lists.shape[1]
    q_per_kv = spec.heads // kv_heads
    size = spec.head_size
    dims = max(16, triton.next_power_of_2(size))
    tile = _tile(gpu, queries, cache, context.longest_chunk * q_per_kv, dims)
    rows = max(tile.rows, triton.next_power_of_2(q_per_kv))

    lengths = context.lengths
    tables = context.tables
    tiles = min(len(queries), len(queries) // (rows // q_per_kv) + len(lengths))
    visible = min(context.longest_context, spec.window or context.longest_context)
    # Splitting may add this many programs. Decodes get more, as they are quick to merge
    # and spend their time waiting for memory.
    if gpu.invariant:
        programs = 0
    elif rows == DECODE_ROWS.value:
        programs = len(gpu.arrivals)
    else:
        programs = len(gpu.arrivals) // 4
    most_splits = min(visible // LEAST_SHARE.value, MAX_SPLITS.value)
    spare = min(programs // kv_heads, tiles * (most_splits + 1)) if most_splits > 1 else 0

    out = torch.empty_like(queries)
    parts = queries.new_empty((max(spare, 1) * kv_heads, rows, dims), dtype=torch.float32)
    log_sums = parts.new_empty(parts.shape[:2])
    _attend[((tiles + spare) * kv_heads,)](
        queries, cache, slopes, out, parts, log_sums, gpu.arrivals, spare,
        tables, context.starts, lengths, len(lengths), tables.stride(0),
        lists, 0 if lists is None else lists.shape[2], sink_scores,
        kv_heads, q_per_kv, size, cache.shape[2],
        spec.scale, spec.window, spec.sinks, spec.soft_cap,
        spec.causal, page, kv_heads // spec.kv_heads, cache.stride(0),
        rows, tile.columns, dims, **tile.options,
    )  # fmt: skip
    return out.flatten(1)


def _tile(gpu: Gpu, queries: Tensor, cache: Tensor, rows_in_chunk: int, dims: int) -> Tile:
    """The card's tile, shrunk if a head has more bytes than those that it was chosen for."""
    tiles = gpu.tiles(queries.dtype)
    if gpu.invariant:
        tile = tiles.invariant_attention
    elif rows_in_chunk <= DECODE_ROWS.value:
        tile = tiles.decode_attention
    else:
        tile = tiles.prefill_attention
    times_larger = max(dims * max(queries.itemsize, cache.itemsize) // (2 * tile.depth), 1)
    tile = tile._replace(columns=max(tile.columns // times_larger, 16))
    if times_larger == 2 and tile.rows >= 64:  # more threads share its sums
        tile = tile._replace(rows=64, warps=8)
    if times_larger > 2:
        tile = tile._replace(rows=16, warps=4)
    if times_larger > 4:  # shared memory has no room to fetch ahead
        tile = tile._replace(stages=1)
    return tile
