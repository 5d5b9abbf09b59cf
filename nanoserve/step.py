"""The messages of one step: the scheduler's plan, the runner's result, and the events.

They are frozen plain data, so that control needs no torch and compute sees no live request.
Those made for every request in every step are named tuples, which are the quickest to build.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nanoserve.cache.layout import Tables
from nanoserve.outputs import Logprobs
from nanoserve.sampling_params import SamplingParams


class SampleRequest(NamedTuple):
    """All that decides a sampled token, apart from the logits."""

    params: SamplingParams
    key: int  # 64 bits, from the seed, the completion's index and the position
    banned: frozenset[int]  # the stop tokens, until `min_tokens` is reached
    prompt: bytes = b""  # this and `output` are int32 ids, and empty unless a penalty reads them
    output: bytes = b""
    in_flight: bool = False  # `output` lacks its last token, which the host has yet to see


class Scoring(NamedTuple):
    """Asks for prompt log-probabilities: position `start + i` is to predict `targets[i]`."""

    start: int
    targets: tuple[int, ...]
    top: int


class Chunk(NamedTuple):
    """Compute one request's positions `start` to `start + size`. A decode is a chunk of one."""

    request_id: str
    start: int
    size: int
    token_ids: tuple[int, ...]  # one short, if the previous step is still sampling the last
    tables: Tables
    samples: tuple[
        SampleRequest, ...
    ]  # after its last rows: one if it catches up, and one for each draft
    scoring: Scoring | None
    dropped: tuple[int, ...] = ()  # each group's position - slot, if they are not equal

    def __repr__(self) -> str:
        span = f"positions {self.start}..{self.start + self.size - 1}"
        return f"Chunk(request {self.request_id}, {span}{', samples' if self.samples else ''})"


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]

    @property
    def num_tokens(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class ChunkResult(NamedTuple):
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if the request asked
    prompt_logprobs: tuple[Logprobs, ...] = ()  # one for each target of the chunk's `scoring`


StepResult = tuple[ChunkResult, ...]  # in the order of the plan's chunks

EventKind = Literal[
    "admitted",
    "cache_hit",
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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
