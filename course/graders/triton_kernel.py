"""Grades three parts of the GPU's attention kernel, in Triton's interpreter.

Each part first runs in a small kernel of its own. So a wrong address is reported and never read.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from course.graders.tensors import numbers, random_tensor
from course.history import Action, Case, Play, shrinks_to
from nanoserve.backends.gpu import attention
from nanoserve.backends.gpu.device import open_gpu
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import AttentionContext

SIDE = 16  # of every tile, which is the least that `tl.dot` takes
SCALE = 0.5
BLOCK_SIZE = 4

np.seterr(all="ignore")  # the interpreter computes in NumPy, and a GPU does not warn of infinities


@triton.jit
def _tile(base: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return base + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _call_key_addresses(
    cache: tl.tensor, blocks: tl.tensor, slots: tl.tensor, out: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, STRIDE: tl.constexpr,
    SLOTS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.load(blocks + tl.arange(0, SLOTS))
    slot = tl.load(slots + tl.arange(0, SLOTS))
    keys = attention._key_addresses(cache, block, slot, head, HEADS, SIZE, BLOCK_SIZE, STRIDE, DIMS)
    tl.store(_tile(out, SLOTS, DIMS), (keys.to(tl.int64) - cache.to(tl.int64)) // 4)


@triton.jit
def _call_add_turn(
    scores: tl.tensor, values: tl.tensor, peaks: tl.tensor, totals: tl.tensor, sums: tl.tensor,
    SCALE: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, SIDE)
    peak, total, weighted = attention._add_turn(
        tl.load(_tile(scores, SIDE, 2 * SIDE)),
        tl.load(_tile(values, 2 * SIDE, SIDE)),
        tl.load(peaks + row),
        tl.load(totals + row),
        tl.load(_tile(sums, SIDE, SIDE)),
        SCALE,
    )
    tl.store(peaks + row, peak)
    tl.store(totals + row, total)
    tl.store(_tile(sums, SIDE, SIDE), weighted)


@triton.jit
def _call_merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, first: tl.tensor, splits: tl.tensor,
    live_rows: tl.tensor, ROWS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    live = tl.arange(0, ROWS) < live_rows
    merged = attention._merge(parts, log_sums, first, splits, live, ROWS, DIMS)
    tl.store(_tile(out, ROWS, DIMS), merged)


@dataclass(frozen=True)
class Addresses(Case):
    first_block: int = shrinks_to(0)
    first_slot: int = shrinks_to(0)
    head: int = shrinks_to(0)
    is_far: bool = shrinks_to(False)  # from the cache's start
    padding: int = shrinks_to(0)  # numbers at the end of each block

    HEADS = 3
    SIZE = 6
    DIMS = 8

    @property
    def stride(self) -> int:
        return 2 * BLOCK_SIZE * self.HEADS * self.SIZE + self.padding

    def setting(self) -> str:
        sizes = f"HEADS={self.HEADS}, SIZE={self.SIZE}, BLOCK_SIZE={BLOCK_SIZE}"
        return f"{sizes}, BLOCK_STRIDE={self.stride} and DIMS={self.DIMS}."

    def play(self) -> Play:
        slots = self.first_slot + torch.arange(4, dtype=torch.int32)
        blocks = self.first_block + (slots // BLOCK_SIZE - self.first_slot // BLOCK_SIZE) * 2
        blocks += 2**25 if self.is_far else 0
        out = torch.zeros(len(slots), self.DIMS, dtype=torch.int64)
        arguments = f"block={blocks.tolist()}, slot={slots.tolist()}, head={self.head}"
        yield Action(f"_key_addresses({arguments})")
        sizes = (self.HEADS, self.SIZE, BLOCK_SIZE, self.stride, *out.shape)
        _call_key_addresses[(1,)](torch.zeros(1), blocks, slots, out, self.head, *sizes)
        hint = "A block starts at block * BLOCK_STRIDE, and its keys are [offset, HEADS, SIZE]. "
        hint += "The offset is slot % BLOCK_SIZE."
        if self.is_far:
            hint = "An address in a large cache overflows 32 bits: use block.to(tl.int64)."
        yield numbers("the addresses, counted from the cache's start", out, "row, dimension", hint)


@dataclass(frozen=True)
class Turn:
    level: int = shrinks_to(0)  # is added to every score
    is_masked: bool = shrinks_to(False)


@dataclass(frozen=True)
class Turns(Case):
    turns: tuple[Turn, ...] = shrinks_to(())

    def setting(self) -> str:
        return f"SCALE={SCALE}. At first, peak is -1e30, and total and weighted are zero."

    def play(self) -> Play:
        peak = torch.full((SIDE,), -1e30)
        total = torch.zeros(SIDE)
        weighted = torch.zeros(SIDE, SIDE)
        for number, turn in enumerate(self.turns):
            scores = random_tensor(2 * number, SIDE, 2 * SIDE) + turn.level
            values = random_tensor(2 * number + 1, 2 * SIDE, SIDE)
            if turn.is_masked:
                scores = scores.masked_fill(torch.ones_like(scores).triu().bool(), -torch.inf)
            masked = ", where row r sees r slots and the rest are -inf" if turn.is_masked else ""
            yield Action(f"_add_turn with scores around {turn.level}{masked}")
            _call_add_turn[(1,)](scores, values, peak, total, weighted, SCALE, SIDE)
            hint = (
                "A weight is 2 ** (score * SCALE * LOG2_E - peak). The peak never falls, and when "
                "it rises, the old total must decay by 2 ** (old peak - new peak)."
            )
            name = "peak + log2(total), the logarithm of the softmax's denominator"
            yield numbers(name, peak + total.log2(), "row", hint)
            hint = "When the peak rises, the old weighted sum must decay just as the total does."
            mean = weighted / total[:, None]
            yield numbers("weighted / total, the attention so far", mean, "row, dimension", hint)


@dataclass(frozen=True)
class Merge(Case):
    splits: int = shrinks_to(2)
    first: int = shrinks_to(0)
    level: int = shrinks_to(0)  # is added to every log-sum
    dead_rows: int = shrinks_to(0)

    def setting(self) -> str:
        dead = f" The last {self.dead_rows} rows are not live." if self.dead_rows else ""
        return f"ROWS={SIDE} and DIMS={2 * SIDE}, with log-sums around {self.level}.{dead}"

    def play(self) -> Play:
        live = SIDE - self.dead_rows
        parts = random_tensor(0, 64, SIDE, 2 * SIDE)  # far more than are used, for stray reads
        log_sums = random_tensor(1, 64, SIDE) + self.level
        parts[:, live:] = torch.nan
        log_sums[:, live:] = torch.nan
        out = torch.zeros(SIDE, 2 * SIDE)
        yield Action(f"_merge(first={self.first}, splits={self.splits})")
        _call_merge[(1,)](parts, log_sums, out, self.first, self.splits, live, *out.shape)
        hint = (
            "Part first + i has the weight 2 ** log_sum, and the weights are divided by their "
            "sum. Subtract the largest log-sum before exp2, or it overflows."
        )
        yield numbers("the merged rows", out[:live], "row, dimension", hint)


@dataclass(frozen=True)
class Decodes(Case):
    lengths: tuple[int, ...] = shrinks_to(())

    def setting(self) -> str:
        return "The whole kernel, with 2 query heads that share a KV head, and blocks of 16 slots."

    def play(self) -> Play:
        count = len(self.lengths)
        width = max(self.lengths) // 16 + 1
        tables = torch.arange(count * width, dtype=torch.int32).flip(0).view(count, width)
        starts = torch.arange(count + 1, dtype=torch.int32)
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        context = AttentionContext(starts, lengths, tables, 1, max(self.lengths))
        cache = random_tensor(0, count * width, 2, 16, 1, SIDE)
        queries = random_tensor(1, count, 2, SIDE)
        spec = AttentionSpec(heads=2, kv_heads=1, head_size=SIDE, scale=0.25)
        gpu = open_gpu(torch.device("cpu"), "triton", invariant=False)
        yield Action(f"A decode for requests of the lengths {list(self.lengths)}")
        result = attention.attend(spec, None, queries, cache, context, gpu)
        hint = "Each part passed alone. Does one assume the sizes of its tile, or SCALE's value?"
        yield numbers("attention's result", result, "request, feature", hint)


def cases() -> Iterator[Case]:
    yield Addresses(first_block=3, first_slot=6, head=2)
    yield Addresses(first_block=5, first_slot=9, head=1, padding=16)
    yield Addresses(is_far=True)
    yield Turns((Turn(0), Turn(3), Turn(-2)))
    yield Turns((Turn(0, is_masked=True), Turn(300), Turn(-300, is_masked=True)))
    yield Turns((Turn(-400),))
    yield Merge(splits=3, first=2, dead_rows=3)
    yield Merge(level=200)
    yield Merge(level=-200)
    yield Decodes((5, 260))  # the longer is split in two
