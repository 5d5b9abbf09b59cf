"""Cuts rows of log-probabilities down to the few entries that a request asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.models.decoder import Decoder
from nanoserve.outputs import Logprob, Logprobs
from nanoserve.runner.transfer import download, upload
from nanoserve.step import Chunk

SCORED_ROWS = 32  # at a time, since a long prompt's logits would take gigabytes


class Ranking:
    """For some positions, the actual token and the `top` likeliest. Read it after the step."""

    def __init__(
        self, chunks: list[int], actual: Tensor, top: int, parts: Iterable[Tensor]
    ) -> None:
        """Position i is of chunk `chunks[i]`. `parts` yields their rows, and is overwritten."""
        # Allocated up front: small tensors made between rows of logits would fragment the heap.
        tokens = actual.clamp(min=0)[:, None].repeat(1, 1 + top)  # it may hold NO_TOKEN
        values, ranks = torch.empty_like(tokens, dtype=torch.float32), torch.empty_like(actual)
        rows = slice(0, 0)
        for logprobs in parts:
            rows = slice(rows.stop, rows.stop + len(logprobs))
            values[rows, :1] = logprobs.gather(1, tokens[rows, :1])
            values[rows, 1:], tokens[rows, 1:] = logprobs.topk(top)
            ranks[rows] = logprobs.gt_(values[rows, :1]).sum(1) + 1
        self.chunks, self._columns = chunks, [download(x) for x in (tokens, values, ranks)]

    def read(self) -> list[Logprobs]:
        return [
            {token: Logprob(values[i], i or rank) for i, token in enumerate(tokens)}
            for tokens, values, rank in zip(*(x.tolist() for x in self._columns), strict=True)
        ]


def score_prompts(
    model: Decoder, chunks: Sequence[Chunk], ends: list[int], hidden: Tensor
) -> list[Ranking]:
    rankings = []
    for i, chunk in enumerate(chunks):
        if scoring := chunk.scoring:
            (targets,) = upload(hidden.device, np.int64, scoring.targets)
            first = ends[i] - chunk.size + scoring.start - chunk.start
            parts = hidden[first : first + len(targets)].split(SCORED_ROWS)
            logprobs = (model.backend.log_softmax(model.logits(part)) for part in parts)
            rankings.append(Ranking([i] * len(targets), targets, scoring.top, logprobs))
    return rankings


def raw_logprobs(
    backend: Backend, chunks: Sequence[Chunk], logits: Tensor
) -> Callable[[Tensor], list[Ranking]]:
    """Take the log-softmax of the rows that want it. Give the result the sampled tokens."""
    # Rows are grouped by k, because topk orders ties differently for different k.
    asking: dict[int, list[int]] = defaultdict(list)
    owners = [i for i, chunk in enumerate(chunks) for _ in chunk.samples]
    for row, owner in enumerate(owners):
        if (top := chunks[owner].samples[0].params.logprobs) is not None:
            asking[top].append(row)
    indices = upload(logits.device, np.int64, *asking.values()) if asking else []
    logprobs = [backend.log_softmax(logits[rows]) for rows in indices]
    return lambda tokens: [
        Ranking([owners[row] for row in asking[top]], tokens[rows], top, [own])
        for top, rows, own in zip(asking, indices, logprobs, strict=True)
    ]


def rankings_by_chunk(rankings: Sequence[Ranking]) -> dict[int, tuple[Logprobs, ...]]:
    rows = defaultdict(list)
    for ranking in rankings:
        for chunk, row in zip(ranking.chunks, ranking.read(), strict=True):
            rows[chunk].append(row)
    return {chunk: tuple(own) for chunk, own in rows.items()}
