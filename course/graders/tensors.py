"""Facts that are tensors, which agree if they differ only by rounding; and seeded inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from course.history import Fact, shrinks_to, side_by_side
from nanoserve.model.ops import Batch
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}  # both relative and absolute


@dataclass(frozen=True)
class Numbers(Fact):
    axes: Sequence[str] = ()  # a word for each dimension

    def contrast(self, yours: Fact) -> list[str]:
        ours = self.value
        theirs = yours.value
        if _kind(theirs) != _kind(ours):
            return side_by_side(_kind(theirs), _kind(ours))
        form = ".5g" if ours.is_floating_point() else "d"
        tolerance = TOLERANCES.get(ours.dtype, 0)
        agrees = theirs.double().isclose(ours.double(), tolerance, tolerance, equal_nan=True)
        wrong = (~agrees).nonzero().tolist()
        if not wrong:
            return []
        first = tuple(wrong[0])
        place = ", ".join(f"{axis} {index}" for axis, index in zip(self.axes, first, strict=True))
        return [
            f"{len(wrong)} of {ours.numel()} numbers differ. The first is at {place}:",
            *side_by_side(format(theirs[first].item(), form), format(ours[first].item(), form)),
        ]


def numbers(name: str, value: Any, axes: str, hint: str = "") -> Numbers:
    """`axes` names the dimensions, with commas between them."""
    snapshot = value.clone() if isinstance(value, Tensor) else value
    return Numbers(name, snapshot, hint, axes=axes.split(", "))


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)} and type {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"


def random_tensor(seed: int, *shape: int) -> Tensor:
    """Its numbers have one decimal place, so that a learner can work with them by hand."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).round(decimals=1)


def written_out(tensor: Tensor) -> str:
    return str(tensor.double().round(decimals=2).tolist())


@dataclass(frozen=True)
class Sizes:
    """How many tokens one step computes for each of three requests."""

    a: int = shrinks_to(0)
    b: int = shrinks_to(0)
    c: int = shrinks_to(0)

    def by_request(self) -> dict[str, int]:
        sizes = {"A": self.a, "B": self.b, "C": self.c}
        return {name: size for name, size in sizes.items() if size}


class Requests:
    """Lays out the batches of requests that grow, and gives them blocks in no particular order."""

    NUM_BLOCKS = 37  # a prime, so that steps of 5 reach every block. Block 0 comes last

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.lengths = dict.fromkeys("ABC", 0)
        self.tables: dict[str, list[int]] = {name: [] for name in "ABC"}
        self._blocks_taken = 0

    def next_batch(self, sizes: Sizes) -> tuple[Batch, str]:
        """The batch, and words for it."""
        chunks = []
        words = []
        for name, size in sizes.by_request().items():
            start = self.lengths[name]
            self.lengths[name] += size
            table = self.tables[name]
            while len(table) * self.block_size < start + size:
                self._blocks_taken += 1
                table.append(self._blocks_taken * 5 % self.NUM_BLOCKS)
            token_ids = tuple(ord(name) + position for position in range(start, start + size))
            drafts = 1 if size == 2 else 0
            chunks.append(Chunk(name, start, size, token_ids, (tuple(table),), (), None, drafts))
            words.append(f"{name}'s positions {start}..{start + size - 1}, in blocks {table}")
        return build_batch(chunks, self.block_size, torch.device("cpu")), "; ".join(words)
