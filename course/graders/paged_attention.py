"""Grades storing KV in blocks, and attention that reads it back through block tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch

from course.graders.tensors import Requests, Sizes, numbers, random_tensor
from course.history import Action, Case, Play, shrinks_to
from nanoserve.backends import paged_attention
from nanoserve.model.config import AttentionSpec
from nanoserve.step import NULL_BLOCK

BLOCK_SIZE = 2
HEAD_SIZE = 3
SCALE = 0.8  # not the usual 1 / sqrt(head size), since some models have another


@dataclass(frozen=True)
class Steps(Case):
    steps: tuple[Sizes, ...] = shrinks_to(())
    kv_heads: int = shrinks_to(1)
    group: int = shrinks_to(1)  # query heads for each KV head
    window: int | None = shrinks_to(None)
    has_sink_scores: bool = shrinks_to(False)
    dtype: torch.dtype = shrinks_to(torch.float32)

    def is_valid(self) -> bool:
        return all(sizes.by_request() for sizes in self.steps)

    def setting(self) -> str:
        words = (
            f"Blocks of {BLOCK_SIZE} slots, heads={self.kv_heads * self.group}, "
            f"kv_heads={self.kv_heads}, head_size={HEAD_SIZE}, scale={SCALE}, "
            f"window={self.window}, in {self.dtype}. A slot that nobody has written holds NaN."
        )
        return words + (" The layer has sink scores." if self.has_sink_scores else "")

    def play(self) -> Play:
        heads = self.kv_heads * self.group
        spec = AttentionSpec(heads, self.kv_heads, HEAD_SIZE, SCALE, self.window)
        sinks = random_tensor(0, heads) if self.has_sink_scores else None
        attention = paged_attention.PagedAttention(spec, None, None, None, sink_scores=sinks)
        shape = (Requests.NUM_BLOCKS, 2, BLOCK_SIZE, self.kv_heads, HEAD_SIZE)
        cache = torch.full(shape, torch.nan, dtype=self.dtype)
        requests = Requests(BLOCK_SIZE)
        for number, sizes in enumerate(self.steps):
            batch, words = requests.next_batch(sizes)
            tokens = len(batch.token_ids)
            kv = random_tensor(2 * number, tokens, 2, self.kv_heads, HEAD_SIZE).to(self.dtype)
            queries = random_tensor(2 * number + 1, tokens, heads, HEAD_SIZE).to(self.dtype)

            yield Action(f"_store {words}: slot_mapping={batch.slot_mapping[0].tolist()}")
            paged_attention._store(kv, cache, batch.slot_mapping[0])
            axes = "block, half (0 is keys), offset, KV head, dimension"
            hint = "Entry n of slot_mapping means block n // block_size, offset n % block_size."
            yield numbers("the cache", cache, axes, hint)

            yield Action("attend for those tokens")
            result = attention.attend(queries, cache, batch.context(0))
            yield numbers("attention's result", result, "token, feature", self._hint(sizes))
            yield numbers("the cache after attend", cache, axes, "Attention only reads the cache.")
            self._release_behind_window(requests)

    def _release_behind_window(self, requests: Requests) -> None:
        if self.window is not None:
            for name, table in requests.tables.items():
                behind = max(0, (requests.lengths[name] - self.window + 1) // BLOCK_SIZE)
                table[:behind] = [NULL_BLOCK] * behind

    def _hint(self, sizes: Sizes) -> str:
        """A history that cannot shrink further needs all that it has, which says what is wrong."""
        if self.has_sink_scores:
            return "Use self._softmax, which knows of sink scores."
        if self.window is not None:
            return "Read only self._slots_to_read(...), and mask with adjust_scores."
        if self.kv_heads > 1:
            return "Query head h reads KV head h // (heads // kv_heads): neighbours share one."
        if len(sizes.by_request()) > 1:
            return "Each chunk has its own rows of the queries, its own length and its own table."
        return (
            "A chunk's queries have its request's last slots, and each sees the slots up to its "
            "own, through the block table. Scores are multiplied by spec.scale. NaN means that "
            "you read a slot that nobody wrote."
        )


def cases() -> Iterator[Case]:
    random = Random(0)

    def steps() -> tuple[Sizes, ...]:
        sizes = [[random.choice((0, 1, 1, 2, 5)) for _ in range(2)] for _ in range(3)]
        return tuple(Sizes(random.randint(1, 4), *others) for others in sizes)

    yield Steps((Sizes(3),))
    for kv_heads, group in [(1, 1), (1, 2), (2, 1), (2, 3)]:
        yield Steps(steps(), kv_heads, group)
    yield Steps((Sizes(5, 2), Sizes(1, 4), Sizes(3, 1)), 2, 2, window=3)
    yield Steps(steps(), 2, 2, has_sink_scores=True)
    yield Steps(steps(), 2, 2, dtype=torch.bfloat16)
