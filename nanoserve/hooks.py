"""The seams: the interfaces through which a feature changes what the core does.

    Feature         feature.py   what the builder makes. It supplies all that follows
    SchedulerHook   here         who starts next, where a chunk ends, what a plan carries
    Drafter         here         guesses the tokens that follow a decode
    CacheHook       here         what the prefix cache shares, and where evicted blocks go
    RunnerHook      here         what the worker does around the forward pass, and to the logits
    Grammar         request.py   which tokens one request may sample next
    WeightTransform loading/linears.py   changes linear layers as they load

Hooks, drafters and transforms are kept in lists, and called in order. So a second user of a seam
needs no wrapper. A request has at most one grammar. Every method does nothing by default.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nanoserve.request import Request
from nanoserve.step import Chunk, StepPlan, Table, Tables

if TYPE_CHECKING:  # the scheduler runs without torch
    from torch import Tensor

    from nanoserve.model.ops import Batch

Queue = OrderedDict[str, Request]


class SchedulerHook:
    def reorder(self, running: Queue, waiting: Queue) -> None:
        """Before a step is planned. The first of a queue is served first, and preempted last."""

    def next_to_admit(
        self, candidate: Request, waiting: Mapping[str, Request], running: Collection[Request]
    ) -> Request:
        """`candidate`, or another waiting request to try first. Pass over none for ever."""
        return candidate

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        """Why this request must not be admitted yet, or None if it may be."""
        return None

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        """The size of the request's next chunk, from 0 to `size`, and words for what limits it."""
        return size, cause

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Whether every request can go on before the step in flight is committed."""
        return True

    def before_launch(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> object:
        """The plan is complete. A result other than None joins its `attachments`, and is pickled
        if there are other ranks."""
        return None

    def before_commit(self, plan: StepPlan) -> None:
        """The worker has computed this plan."""

    def on_failure(self) -> None:
        """A step has failed, so the worker may have carried out only a part of its plan."""


class Drafter:
    """The scheduler has the model verify each guess, so a drafter cannot change an output."""

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        """Drafts by request id, at most `budget` in all, for a step of `num_tokens` so far.

        The requests that are not in the result go on to the next drafter.
        """
        return {}

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        """Whether it can do without drafting in the next step. No drafts are in flight."""
        return True

    def on_verified(self, request: Request, accepted: int, drafts: int) -> None:
        """The model has checked drafts that came from this drafter."""

    def on_release(self, request: Request) -> None:
        """The request has finished, or has gone back to the queue."""

    def forget_prefixes(self) -> None:
        """The prefix cache has been emptied."""


class TableContents(NamedTuple):
    """What a block table's slots hold, for a snapshot. By default, slot i holds position i."""

    layer_group: int
    per_block: int
    sinks: int = 0  # leading blocks that a window never releases
    survivors: int = 0  # leading slots that compression filled; each head may keep other tokens
    dropped: int = 0  # in later slots, position = slot + dropped
    packed: int | None = None  # for a table of packed blocks, the slots that are filled


DescribedTables = list[tuple[Table, TableContents]]


class CacheHook:
    eviction_note = ""  # if it keeps evicted KV: the end of an `evicted` event's sentence

    def block_hash(self, request: Request, depth: int, block_hash: bytes) -> bytes | None:
        """A hash of all that the block's KV depends on, or None if it must not be shared."""
        return block_hash

    def can_resume_at(self, request: Request, position: int) -> bool:
        """Whether a cache hit may end at this position."""
        return True

    def restore(self, request: Request, hit: Tables, find_prefix: Callable[..., Tables]) -> Tables:
        """The hit to admit a request with, after bringing back any blocks that lengthen it."""
        return hit

    def on_written(self, request: Request, depths: range) -> None:
        """The request's blocks at these depths, if any, are now full, and their KV is final."""

    def on_evict(self, block_id: int) -> None:
        """The block still has its key, and its KV lasts until the next step is launched."""

    def forget_prefixes(self) -> None:
        """The prefix cache has been emptied."""

    def describe(self, request: Request, tables: DescribedTables) -> DescribedTables:
        """The request's block tables as a snapshot should show them."""
        return tables


Forward = Callable[["Batch"], "Tensor"]  # as `Decoder.forward`


class RunnerHook:
    """It runs on every rank, and learns about requests only from a plan's `attachments`."""

    def before_batch(self, plan: StepPlan, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        """The chunks to build the batch from. Only their tables and first slots may change."""
        return chunks

    def forward(self, plan: StepPlan, forward: Forward, batch: "Batch") -> "Tensor":
        """Run the model. `forward` is how it would run without this hook.

        A hook that runs the model in its own way does not call `forward`, so it must come first.
        """
        return forward(batch)

    def edit_logits(self, plan: StepPlan, logits: "Tensor") -> bool:
        """Change them in place, before penalties and masks. Returns whether it has done so.

        There is a row for each of the chunks' `sample_specs`.
        """
        return False
