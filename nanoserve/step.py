"""The records of one step: the scheduler's plan, the worker's results, and events.

They are immutable plain data, so the scheduler needs no torch and the worker sees no live request.
Those that are made for every request in every step are named tuples, which are quickest to build.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any, Literal, NamedTuple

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
    only_if_drawn: Collection[int] = ()  # banned, unless the same draw without `bits` picks it


class History(NamedTuple):
    """The tokens that penalties count, as the bytes of int32 ids."""

    prompt: bytes  # empty unless there is a repetition penalty
    output: bytes
    last_in_flight: bool  # `output` lacks its last token, which is still being sampled


class SampleSpec(NamedTuple):
    """Everything that decides a sampled token, apart from the logits."""

    params: SamplingParams
    noise_key: int  # a 64-bit hash of the seed, the completion's index and the position
    mask: TokenMask | None = None
    history: History | None = None  # if it has a penalty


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
    token_ids: tuple[int, ...]  # one short of `size`, if the last token is still being sampled
    tables: Tables
    # How to sample after each of its last positions. It is empty in the middle of a prompt.
    sample_specs: tuple[SampleSpec, ...]
    scoring: Scoring | None
    num_drafts: int = 0  # how many of the request's last positions are drafts that may be rejected
    # For each layer group, the first token's slot. It is empty unless tokens have been dropped.
    first_slots: tuple[int, ...] = ()

    @property
    def can_take_drafts(self) -> bool:
        """Whether it is a decode whose token is not in flight. Logits processors see no drafts."""
        is_decode = self.size == len(self.token_ids) == len(self.sample_specs) == 1
        return is_decode and not self.sample_specs[0].params.logits_processors

    def __repr__(self) -> str:
        span = f"positions {self.start}..{self.start + self.size - 1}"
        return f"Chunk(request {self.request_id}, {span}{', samples' if self.sample_specs else ''})"


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]
    # By their types: what scheduler hooks tell runner hooks. The core never reads them.
    attachments: Mapping[type, Any] = field(default_factory=dict, repr=False)

    @property
    def num_tokens(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class ChunkResult(NamedTuple):
    token_ids: tuple[int, ...] = ()  # one for each of the chunk's `sample_specs`
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if the request asked
    prompt_logprobs: tuple[Logprobs, ...] = ()  # one for each target of the chunk's `scoring`

    @property
    def has_bad_scores(self) -> bool:
        return any(isnan(x.logprob) for row in self.prompt_logprobs for x in row.values())


StepResult = tuple[ChunkResult, ...]  # in the order of the plan's chunks


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens at their starts are the same."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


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


@dataclass(frozen=True, slots=True)
class Event:
    """Something that the scheduler or the cache did, and why."""

    kind: EventKind
    request_id: str
    reason: str
    blocks: tuple[int, ...] = ()  # that the request took by eviction, gave up or got back


def eviction_event(request_id: str, blocks: tuple[int, ...], eviction_note: str) -> Event:
    why = f"it takes {format_blocks(blocks)} from the prefix cache, {eviction_note}"
    return Event("evicted", request_id, why, blocks)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_blocks(blocks: Sequence[int]) -> str:
    """As in "blocks 4, 5 and 9". Of a long list, only the first few are named."""
    names = [*map(str, blocks)]
    if len(names) > 8:
        names[6:] = [f"{len(names) - 6} more"]
    if len(names) < 2:
        return f"block {names[0]}" if names else "no blocks"
    return f"blocks {', '.join(names[:-1])} and {names[-1]}"
