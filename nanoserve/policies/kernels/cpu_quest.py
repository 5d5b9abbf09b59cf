"""Quest on the CPU: the choice of pages, and a decode stage that both chooses and attends.

The stage needs pages that are whole blocks. It gives the same bits as `CpuPages` does.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from nanoserve.backends.cpu import simd, stages, team
from nanoserve.backends.cpu.jit import helper, kernel
from nanoserve.backends.cpu.rows import Array, slots_per_page
from nanoserve.backends.cpu.segments import SEGMENT
from nanoserve.backends.cpu.simd import LANES
from nanoserve.policies.kernels.cpu_decodes import (
    Tokens,
    attend_plain,
    merge_all,
    scale_queries,
    scratch,
)


@helper
def _make_probes(query: Array, probes: Array) -> None:
    """For each KV head, the sums of its queries' positive parts, and then of the negative ones."""
    heads, size = query.shape
    for head in range(len(probes)):
        for d in range(probes.shape[1]):
            probes[head, d] = 0
    for head in range(heads):
        channels = query[head]
        probe = probes[head * len(probes) // heads]
        negative = probe[size:]
        for d in range(size):
            probe[d] += max(channels[d], np.float32(0))
        for d in range(size):
            negative[d] += min(channels[d], np.float32(0))


@helper
def _bound(probes: Array, bounds: Array, rows: Array, scores: Array) -> None:
    for i in range(len(rows)):
        upcoming = bounds[rows[min(i + 4, len(rows) - 1)]]
        for head in range(len(probes)):
            line = bounds[rows[i], head]
            total = simd.splat(0)
            for d in range(0, len(line), LANES):
                simd.prefetch(upcoming, head, d)
                total = simd.fma(simd.load(probes, head, d), simd.load(line, d), total)
            scores[head, i] = simd.lane_sum(total)


@helper
def _mark_best(scores: Array, heap: Array, mask: Array) -> None:
    """Set `mask` at the `len(heap)` highest scores. `heap` is scratch space for a min-heap."""
    for i in range(len(heap)):
        heap[i] = -np.inf
    for score in scores:
        if score > heap[0]:
            at = 0
            child = 1
            while child < len(heap):
                right_is_lower = child + 1 < len(heap) and heap[child + 1] < heap[child]
                child += int(right_is_lower)  # an `if` would be mispredicted half the time
                if heap[child] >= score:
                    break
                heap[at] = heap[child]
                at = child
                child = 2 * child + 1
            heap[at] = score
    ties = 0  # how many scores that equal the lowest kept one may be marked
    for score in heap:
        if score == heap[0]:
            ties += 1
    for i in range(len(scores)):
        mask[i] = scores[i] > heap[0] or (scores[i] == heap[0] and ties > 0)
        if scores[i] == heap[0]:
            ties -= 1


@kernel
def best_pages(
    queries: Array, bounds: Array, rows: Array, first_slot: int, page: int, count: int,
    mask: Array, threads: int,
) -> None:  # fmt: skip
    kv_heads = bounds.shape[1]
    probes = np.empty(bounds.shape[1:], np.float32)
    scores = np.empty((kv_heads, len(rows)), np.float32)
    heap = np.empty(count, np.float32)
    for token in range(len(queries)):
        pages = (first_slot + token) // page
        _make_probes(queries[token], probes)
        for thread in prange(threads):
            first = pages * np.intp(thread) // threads
            end = pages * (np.intp(thread) + 1) // threads
            _bound(probes, bounds, rows[first:end], scores[:, first:])
        for head in range(kv_heads if count else 0):
            _mark_best(scores[head, :pages], heap, mask[token, head])


class QuestRecord(NamedTuple):
    tokens: Tokens
    bounds: Array  # [layer in a block, block, KV head, maxima and minima]
    scores: Array  # [token, KV head, page]
    chosen: Array  # [token, KV head, count + 1]: a block table
    probes: Array  # `probes`, `heaps` and `masks` have a row for each thread
    heaps: Array
    masks: Array


def record(tokens: Tokens, bounds: Array, count: int) -> QuestRecord:
    units = tokens.last_parts.shape
    threads = len(tokens.scaled)
    pages = tokens.tables.shape[2]
    count = min(count, pages)
    return QuestRecord(
        tokens,
        bounds,
        np.empty((*units, pages), np.float32),
        np.empty((*units, count + 1), np.int32),
        scratch(threads, *bounds.shape[2:]),
        np.empty((threads, count), np.float32),
        np.zeros((threads, pages), np.bool_),
    )


@helper
def _stage(
    quest: QuestRecord, thread: int, layer: int, queries: Array, out: Array, counters: Array
) -> None:
    batch = quest.tokens
    size = queries.shape[2]
    group = batch.places[layer, 0]
    place = batch.places[layer, 1]
    tokens, kv_heads, parts = batch.parts.shape[:3]
    threads = len(quest.heaps)
    cache = batch.kv[place]
    tables = batch.tables[group]
    slots = batch.slots[group]
    page = slots_per_page(cache, size)

    done = 0
    job = team.claim(counters[0])
    while job < tokens * threads:  # score the pages
        token, share = divmod(job, threads)
        pages = slots[token] // page
        table = tables[batch.chunk_of[token]]
        first = pages * share // threads
        end = pages * (share + 1) // threads
        _make_probes(queries[token], quest.probes[thread])
        _bound(
            quest.probes[thread],
            quest.bounds[place],
            table[first:end],
            quest.scores[token][:, first:],
        )
        done += 1
        job = team.claim(counters[0])
    team.finish(counters[0], done, tokens * threads)

    done = 0
    run = team.run_length(tokens * kv_heads, threads)
    job = team.next_job(counters[1], -1, run)
    while job < tokens * kv_heads:  # list the best
        token, head = divmod(job, kv_heads)
        pages = slots[token] // page
        table = tables[batch.chunk_of[token]]
        mask = quest.masks[thread]
        if quest.heaps.shape[1]:
            _mark_best(quest.scores[token, head, :pages], quest.heaps[thread], mask)
        chosen = quest.chosen[token, head]
        count = 0
        for i in range(pages):
            chosen[count] = table[i]
            count += int(mask[i])  # with no branch: the next page overwrites one that is not chosen
        chosen[count] = table[pages]
        batch.last_parts[token, head] = count * page + slots[token] % page
        done += 1
        job = team.next_job(counters[1], job, run)
    team.finish(counters[1], done, tokens * kv_heads)

    done = 0
    run = team.run_length(tokens * kv_heads * parts, threads)
    job = team.next_job(counters[2], -1, run)
    while job < tokens * kv_heads * parts:  # attend to them
        token = job // parts // kv_heads
        head = job // parts % kv_heads
        part = job % parts
        last = batch.last_parts[token, head]
        if part * SEGMENT <= last:
            scaled = batch.scaled[thread]
            table = quest.chosen[token, head]
            scale_queries(queries[token], head, batch.rule, scaled)
            result = batch.parts[token, head, part]
            attend_plain(batch, thread, scaled, size, cache, table, head, 0, last, part, result)
        done += 1
        job = team.next_job(counters[2], job, run)
    team.finish(counters[2], done, tokens * kv_heads * parts)
    merge_all(batch, queries, out, counters[3])


_bind = stages.binder(_stage)


@kernel
def bind(quest: QuestRecord, room: Array) -> int:
    return int(_bind(quest, room))
