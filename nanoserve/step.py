"""The records of one step: the scheduler's plan, and the runner's results.

They are immutable plain data, so the scheduler needs no torch and the runner sees no live request.
Those that are made for every request in every step are named tuples, which are quickest to build.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Literal, NamedTuple

from nanoserve.outputs import Logprobs
from nanoserve.sampling_params import SamplingParams

Table = tuple[int, ...]  # a block table: the ids of a request's blocks, in the order of its tokens
Tables = tuple[Table, ...]  # one for each layer group; an ordinary model has one
NULL_BLOCK = -1  # in a table, in place of a block that was released because no token will read it
NO_TOKEN = -1  # in place of a sampled token, if the logits were not finite


class TokenMask(NamedTuple):
    allowed: Collection[int]  # if there are any, only these tokens may be sampled
    banned: Collection[int]
    bits: bytes = b""  # if there are any, a token whose bit is 0 is banned too
    only_if_drawn: Collection[int] = ()  # each is banned, unless a draw without `bits` gives it


class SampleRequest(NamedTuple):
    """Everything that decides a sampled token, apart from the logits."""

    params: SamplingParams
    noise_key: int  # a 64-bit hash of the seed, the completion's index and the position
    mask: TokenMask | None = None
    prompt: bytes = b""  # this and `output` are int32 ids, and empty unless a penalty reads them
    output: bytes = b""
    last_in_flight: bool = False  # `output` lacks its last token, which is still being sampled


class Scoring(NamedTuple):
    """Asks for prompt log-probabilities: position `start + i` predicts `targets[i]`."""

    start: int
    targets: tuple[int, ...]
    top: int  # how many of the likeliest tokens to report too


class Chunk(NamedTuple):
    """Compute one request's positions from `start` to `start + size`. A decode has size 1."""

    request_id: str
    start: int
    size: int
    token_ids: tuple[int, ...]  # without the last, if the previous step is still sampling it
    tables: Tables
    samples: tuple[SampleRequest, ...]  # one for each of its last len(samples) positions
    scoring: Scoring | None
    drafts: int = 0  # how many of the request's positions, up to its end, may yet be taken back

    def __repr__(self) -> str:
        span = f"positions {self.start}..{self.start + self.size - 1}"
        return f"Chunk(request {self.request_id}, {span}{', samples' if self.samples else ''})"


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]
    # From the scheduler's `SchedulerHooks` to the runner's `ForwardHook`. The core never reads it.
    attachment: object = field(default=None, repr=False)
    adapters: object = field(default=None, repr=False)  # likewise, for the runner's `AdapterSlots`

    @property
    def num_tokens(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class ChunkResult(NamedTuple):
    token_ids: tuple[int, ...] = ()  # one for each of the chunk's `samples`
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if the request asked
    prompt_logprobs: tuple[Logprobs, ...] = ()  # one for each target of the chunk's `scoring`

    @property
    def has_bad_scores(self) -> bool:
        return any(isnan(x.logprob) for row in self.prompt_logprobs for x in row.values())


StepResult = tuple[ChunkResult, ...]  # in the order of the plan's chunks


EventKind = Literal[
    "admitted",
    "cache_hit",
    "host_hit",
    "disk_hit",
    "chunked",
    "waiting",
    "preempted",
    "evicted",
    "released",
    "drafted",
    "blended",
    "compressed",
    "finished",
]
NOT_FINITE = (
    "the model gave non-finite logits (NaN or infinity). A weight may be damaged, or a 16-bit type "
    "may have overflowed: try kv_cache_dtype='float32', and on a GPU dtype='float32'"
)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that the scheduler or the cache did, and why."""

    kind: EventKind
    request_id: str
    reason: str
    blocks: tuple[int, ...] = ()  # that the request took by eviction, lost or got back


def eviction(request_id: str, blocks: tuple[int, ...], fate: str) -> Event:
    why = f"it takes {named(blocks)} from the prefix cache, {fate}"
    return Event("evicted", request_id, why, blocks)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named(blocks: Sequence[int]) -> str:
    """As in "blocks 4, 5 and 9". Of a long list, only the first few are named."""
    names = [*map(str, blocks)]
    if len(names) > 8:
        names[6:] = [f"{len(names) - 6} more"]
    if len(names) < 2:
        return f"block {names[0]}" if names else "no blocks"
    return f"blocks {', '.join(names[:-1])} and {names[-1]}"
