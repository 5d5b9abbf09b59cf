"""Grades feeding a recorded graph. `replay.py` stands in for CUDA, and freezes what CUDA would.

In place of a model, the graphs hold copies from their input buffers to a `_Witness`. So the facts
are exactly what a model's kernels would have read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from course.graders.replay import FakeGraph, fake_cuda_graphs
from course.graders.tensors import Requests, Sizes, numbers, random_tensor
from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve.backends.base import SamplingBatch
from nanoserve.model.ops import NO_SLOT, Batch
from nanoserve.runner.graphs import HeadGraphs, LayerGraphs
from nanoserve.step import counted

MAX_ROWS = 8
MAX_CHUNKS = 4
WIDTH = 6  # of the block tables
VOCABULARY = 5
BATCH_TENSORS = ("token_ids", "positions", "slot_mapping", "starts", "lengths", "drafts", "tables")
UNUSED = -99


class _Witness:
    """Buffers into which a graph copies its inputs, flattened, each time that it is replayed."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._buffers = {name: torch.zeros(64, dtype=torch.float64) for name in names}

    def copy_from(self, record: object) -> None:
        for name, buffer in self._buffers.items():
            values = getattr(record, name).flatten()
            buffer.fill_(UNUSED)
            buffer[: len(values)] = values

    def saw(self, name: str) -> tuple[float, ...]:
        values = [value for value in self._buffers[name].tolist() if value != UNUSED]
        return tuple(int(value) if value.is_integer() else value for value in values)


@dataclass(frozen=True)
class LayerReplays(Case):
    steps: tuple[Sizes, ...] = shrinks_to(())

    def is_valid(self) -> bool:
        return all(sizes.by_request() for sizes in self.steps)

    def setting(self) -> str:
        return f"Graphs of the layers for 1, 2, 4 and {MAX_ROWS} rows, and blocks of 4 slots."

    def play(self) -> Play:
        witness = _Witness(BATCH_TENSORS)

        def forward(batch: Batch) -> Tensor:
            witness.copy_from(batch)
            return batch.token_ids[:, None] + 0.5

        with fake_cuda_graphs():
            tables = torch.zeros((1, MAX_CHUNKS, WIDTH), dtype=torch.int32)
            graphs = LayerGraphs(forward, None, tables, MAX_ROWS, 4 * WIDTH)
        requests = Requests(block_size=4)
        for sizes in self.steps:
            batch, words = requests.next_batch(sizes)
            yield Action(f"Replay for {words}")
            graphs(batch)
            yield from _batch_facts(witness, batch)


def _batch_facts(witness: _Witness, batch: Batch) -> Play:
    rows = len(batch.token_ids)
    _, chunks, width = batch.tables.shape
    copied = "A graph reads only the memory that it was recorded with. Copy into that memory."
    for name in ("token_ids", "positions"):
        yield Fact(f"the {name} that the graph reads", witness.saw(name)[:rows], copied)
        hint = "The graph looks these up too, so they must stay valid: old values or zeros."
        yield Fact(f"whether spare {name} are negative", min(witness.saw(name)) < 0, hint)
    hint = (
        f"A spare row needs NO_SLOT, which is {NO_SLOT}. With a slot left from an earlier step, it "
        "overwrites some request's KV."
    )
    yield Fact("the slots in which the graph stores KV", witness.saw("slot_mapping"), hint)
    hint = "A spare chunk is empty: it starts and ends at the number of real rows."
    yield Fact("the starts of the chunks that the graph runs", witness.saw("starts"), hint)
    hint = "A spare chunk has the length 0."
    yield Fact("the lengths that the graph reads", witness.saw("lengths"), hint)
    yield Fact("the drafts that the graph reads", witness.saw("drafts")[:chunks], copied)
    flat = witness.saw("tables")
    tables = [flat[chunk * WIDTH :][:width] for chunk in range(chunks)]
    yield Fact("the block tables that the graph reads", tables, copied)


@dataclass(frozen=True)
class HeadCall:
    rows: int = shrinks_to(1)


@dataclass(frozen=True)
class HeadReplays(Case):
    calls: tuple[HeadCall, ...] = shrinks_to(())

    def setting(self) -> str:
        return "Graphs of the head for 1, 2 and 4 rows."

    def play(self) -> Play:
        names = tuple(column.name for column in fields(SamplingBatch))
        witness = _Witness(names)
        graphs = _head_graphs(witness)
        earlier_tokens: list[Tensor] = []
        for number, call in enumerate(self.calls):
            hidden = random_tensor(number, call.rows, VOCABULARY)
            row = torch.arange(call.rows) + 10 * number + 1
            keys = torch.stack([row, row + 5], dim=1)
            settings = SamplingBatch(row / 2, row / 64, row / 128, row, keys)
            yield Action(f"Call the head's graphs for {counted(call.rows, 'row')}")
            replays_before = FakeGraph.replays
            result = graphs(hidden, settings)
            hint = "Replay the smallest graph that holds the rows. If none does, return None."
            yield Fact("the number of graphs replayed", FakeGraph.replays - replays_before, hint)
            yield Fact("whether the result is None", result is None, hint)
            if result is None:
                continue
            yield Fact("the rows of the graph that ran", len(witness.saw("top_k")), hint)
            hint = (
                "A graph reads only the memory that it was recorded with. Assigning a new tensor "
                "to an attribute changes nothing there: copy into a slice of the buffer."
            )
            for name in names:
                read = witness.saw(name)[: getattr(settings, name).numel()]
                yield Fact(f"the {name} that the graph reads", read, hint)
            logits, tokens = result
            yield numbers("the logits", logits, "row, token", f"{hint} Return only the real rows.")
            yield numbers("the tokens", tokens, "row", "Return only the real rows.")
            hint = "The next replay overwrites the buffer while they are still needed: clone them."
            kept = [each.tolist() for each in earlier_tokens]
            yield Fact("the tokens that earlier calls returned", kept, hint)
            earlier_tokens.append(tokens)


def _head_graphs(witness: _Witness) -> HeadGraphs:
    def sample(logits: Tensor, settings: SamplingBatch) -> Tensor:
        witness.copy_from(settings)
        return logits.argmax(-1) + settings.top_k  # no two calls get the same tokens

    model: Any = SimpleNamespace(
        config=SimpleNamespace(vocab_size=VOCABULARY),
        embedding=SimpleNamespace(rows=lambda ids: torch.zeros(len(ids), VOCABULARY)),
        logits=lambda hidden, out: out.copy_(2 * hidden),
    )
    backend: Any = SimpleNamespace(device=torch.device("cpu"), sample=sample)
    with fake_cuda_graphs():
        return HeadGraphs(model, backend, max_rows=4)


def cases() -> Iterator[Case]:
    yield LayerReplays((Sizes(4), Sizes(3)))
    yield LayerReplays((Sizes(3, 2, 3), Sizes(5), Sizes(1, 1, 1), Sizes(0, 1, 2), Sizes(0, 0, 1)))
    yield LayerReplays((Sizes(1, 1, 2), Sizes(2, 1), Sizes(1, 1), Sizes(0, 6), Sizes(1, 1, 1)))
    yield HeadReplays(tuple(map(HeadCall, (4, 3, 1, 5, 2))))
