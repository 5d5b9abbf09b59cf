"""Brings the hidden states that a request wants back from each step that computes some of them.

The request carries a `Wanted`. The scheduler's hook tells the worker's which rows of the batch to
keep, and hands them over when the step is committed. The result is made once all rows are there, so
it does not depend on how the prompt was cut into chunks.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.hooks import CacheHook, Forward, RunnerHook, SchedulerHook
from nanoserve.model.decoder import Decoder
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Batch
from nanoserve.outputs import Stats
from nanoserve.pooling_outputs import Floats
from nanoserve.request import Request
from nanoserve.runner.batch import last_rows
from nanoserve.runner.transfer import download, upload
from nanoserve.step import Chunk, StepPlan
from nanoserve.support.log import logger

NOT_FINITE = (
    "the model gave non-finite hidden states (NaN or infinity). A weight may be damaged, or a "
    "16-bit type may have overflowed: try kv_cache_dtype='float32', and on a GPU dtype='float32'"
)


@dataclass(eq=False)
class Wanted:
    """The hidden states that one request wants, and what has come of them."""

    positions: range
    reduce: Callable[[Floats], Any]  # from all its rows to the result
    first_length: int  # the tokens that have the type 0
    classifies: bool = False  # whether its rows are the classifier's logits instead
    rows: list[Floats] = field(default_factory=list)  # so far, in pieces
    arrived: int = 0
    result: Any = None
    error: str | None = None

    @property
    def next_position(self) -> int:
        return self.positions.start + self.arrived


class Span(NamedTuple):
    """What one chunk of a plan computes for its request."""

    chunk: int
    positions: range
    first_length: int
    classifies: bool


@dataclass
class Spans:
    """A plan's attachment. The worker of this process adds the results."""

    spans: list[Span] = field(default_factory=list)
    owners: list[tuple[str, Wanted]] = field(default_factory=list)  # of each span, with its id
    rows: dict[bool, Tensor] = field(default_factory=dict)  # of those that classify, and the others

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Spans, ()  # other ranks keep no rows


class Collector(SchedulerHook, CacheHook):
    def __init__(self, stats: Stats, *, whole_prompts: bool) -> None:
        """An encoder needs `whole_prompts`, since its first token's state depends on its last."""
        self._stats = stats
        self._whole_prompts = whole_prompts

    def can_resume_at(self, request: Request, position: int) -> bool:
        """The prefix cache has no hidden states, so a hit must end before those that are wanted."""
        wanted = request.attachments.get(Wanted)
        return wanted is None or position <= wanted.next_position

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        for other in running if self._whole_prompts else ():
            if not other.scheduled:
                return f"request {other.id} waits for a step with room for all of it"
        return None

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        if self._whole_prompts and size < len(request.tokens):
            return 0, f"an encoder reads it in one step, and it does not fit {cause}"
        return size, cause

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> object:
        attachment = Spans()
        for index, chunk in enumerate(chunks):
            wanted: Wanted | None = running[chunk.request_id].attachments.get(Wanted)
            if wanted is None:
                continue
            end = min(chunk.start + chunk.size, wanted.positions.stop)
            positions = range(max(chunk.start, wanted.next_position), end)
            if positions:
                span = Span(index, positions, wanted.first_length, wanted.classifies)
                attachment.spans.append(span)
                attachment.owners.append((chunk.request_id, wanted))
        return attachment if attachment.spans else None

    def before_commit(self, plan: StepPlan) -> None:
        attachment: Spans | None = plan.attachments.get(Spans)
        if attachment is None:
            return
        left = {classifies: rows.numpy() for classifies, rows in attachment.rows.items()}
        for span, (request_id, wanted) in zip(attachment.spans, attachment.owners, strict=True):
            rows = left[span.classifies]
            left[span.classifies] = rows[len(span.positions) :]
            self._receive(request_id, wanted, rows[: len(span.positions)])
        attachment.rows.clear()  # a report may keep the plan
        attachment.owners.clear()

    def _receive(self, request_id: str, wanted: Wanted, rows: Floats) -> None:
        wanted.rows.append(rows)
        wanted.arrived += len(rows)
        if wanted.arrived < len(wanted.positions):
            return
        whole = rows if len(wanted.rows) == 1 else np.concatenate(wanted.rows)
        wanted.rows = []
        if np.isfinite(whole).all():
            wanted.result = wanted.reduce(whole)
        else:
            wanted.error = NOT_FINITE
            self._stats.failed_requests += 1
            logger.error(f"Request {request_id} failed: {NOT_FINITE}.")


class RowKeeper(RunnerHook):
    def __init__(
        self, backend: Backend, model: Decoder, rows_per_type: int, classifier: Sequence[Affine]
    ) -> None:
        """An encoder's table of positions has `rows_per_type` rows for each token type."""
        self._device = backend.device
        self._norm = model.norm
        self._rows_per_type = rows_per_type
        self._classifier = [backend.linear(layer) for layer in classifier]

    def forward(self, plan: StepPlan, forward: Forward, batch: Batch) -> Tensor:
        attachment: Spans | None = plan.attachments.get(Spans)
        if attachment is None:
            return forward(batch)
        needed = list(batch.num_rows_needed)
        second_type: list[int] = []
        for span in attachment.spans:
            chunk = plan.chunks[span.chunk]
            needed[span.chunk] = chunk.start + chunk.size - span.positions.start
            first_row = batch.host_starts[span.chunk]
            if span.classifies:  # then the chunk is a whole prompt, and may be a pair of texts
                second_type += range(first_row + span.first_length, first_row + chunk.size)
        if second_type:
            batch.positions[self._indices(second_type)] += self._rows_per_type
        needed_rows = last_rows(batch.host_starts[1:], needed, self._device)
        hidden = forward(replace(batch, num_rows_needed=needed, needed_rows=needed_rows))

        starts = [0, *accumulate(needed)]
        kept: dict[bool, list[int]] = {}
        for span in attachment.spans:
            first = starts[span.chunk]
            kept.setdefault(span.classifies, []).extend(range(first, first + len(span.positions)))
        for classifies, rows in kept.items():
            x = self._norm(hidden if len(rows) == len(hidden) else hidden[self._indices(rows)])
            attachment.rows[classifies] = download((self._classify(x) if classifies else x).float())
        for_logits = last_rows(starts[1:], batch.num_rows_needed, self._device)
        return hidden if for_logits is None else hidden[for_logits]

    def _indices(self, rows: list[int]) -> Tensor:
        return upload(self._device, np.int64, rows)[0]

    def _classify(self, x: Tensor) -> Tensor:
        """In float32, PyTorch's tanh gives an element other bits at the end of a tensor."""
        first, second = self._classifier
        return second(torch.tanh(first(x).double()).to(x.dtype))
