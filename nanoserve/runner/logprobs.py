"""Cuts rows of log-probabilities down to the few entries that a request asked for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend, SamplingBatch
from nanoserve.model.decoder import Decoder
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
        values = torch.empty_like(tokens, dtype=torch.float32)
        ranks = torch.empty_like(actual)
        rows = slice(0, 0)
        for logprobs in parts:
            rows = slice(rows.stop, rows.stop + len(logprobs))
            values[rows, :1] = logprobs.gather(1, tokens[rows, :1])
            values[rows, 1:], tokens[rows, 1:] = logprobs.topk(top)
            ranks[rows] = logprobs.gt_(values[rows, :1]).sum(1) + 1
        self.chunks = chunks
        self._columns = [download(x) for x in (tokens, values, ranks)]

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


class SampledLogprobs:
    """Of the sampled rows that want them, in the form that `logprobs_mode` names."""

    def __init__(self, backend: Backend, chunks: Sequence[Chunk], mode: str) -> None:
        self._backend = backend
        self._kept = list[Tensor]()
        self._processed = mode.startswith("processed")
        self._normalized = mode.endswith("logprobs")
        # Rows are grouped by k, because topk orders ties differently for different k.
        self._asking: dict[int, list[int]] = defaultdict(list)
        self._owners = [i for i, chunk in enumerate(chunks) for _ in chunk.samples]
        for row, owner in enumerate(self._owners):
            if (top := chunks[owner].samples[0].params.logprobs) is not None:
                self._asking[top].append(row)
        self._rows = (
            upload(backend.device, np.int64, *self._asking.values()) if self._asking else []
        )
        self._filters = self._processed and any(
            s.params.top_p < 1 or s.params.min_p for chunk in chunks for s in chunk.samples
        )

    def keep(self, logits: Tensor, *, edited: bool) -> None:
        """Call it before the edits and after them. It copies the rows at one of those times."""
        if edited == self._processed:
            self._kept = [logits[rows] for rows in self._rows]

    def rankings(self, tokens: Tensor, settings: SamplingBatch) -> list[Ranking]:
        rankings = []
        for top, rows, scores in zip(self._asking, self._rows, self._kept, strict=True):
            if self._processed:
                scores = self._as_sampled(scores, tokens[rows], rows, settings)
            scores = self._backend.log_softmax(scores) if self._normalized else scores
            owners = [self._owners[row] for row in self._asking[top]]
            rankings.append(Ranking(owners, tokens[rows], top, [scores]))
        return rankings

    def _as_sampled(
        self, logits: Tensor, tokens: Tensor, rows: Tensor, settings: SamplingBatch
    ) -> Tensor:
        """With the temperature, min-p and top-p of `Backend.sample`. Greedy rows have none."""
        heat, top_p, min_p = (
            x[rows, None] for x in (settings.temperature, settings.top_p, settings.min_p)
        )
        logits /= heat.where(heat > 1e-30, 1)
        if not self._filters:
            return logits
        floor = logits.amax(1, keepdim=True) + min_p.log()
        ordered = logits.masked_fill(logits < floor, -torch.inf).sort(descending=True).values
        chances = self._backend.log_softmax(ordered).double().exp()
        inside = ((chances.cumsum(1) - chances < top_p) | (top_p == 1)).sum(1, keepdim=True)
        floor = floor.maximum(ordered.gather(1, (inside - 1).clamp(min=0)))
        # The sampler may round otherwise at the very edge, and what it drew was possible.
        floor = floor.minimum(logits.gather(1, tokens.clamp(min=0)[:, None]))
        return logits.masked_fill_((logits < floor) & (heat > 0), -torch.inf)


def rankings_by_chunk(rankings: Sequence[Ranking]) -> dict[int, tuple[Logprobs, ...]]:
    rows = defaultdict(list)
    for ranking in rankings:
        for chunk, row in zip(ranking.chunks, ranking.read(), strict=True):
            rows[chunk].append(row)
    return {chunk: tuple(own) for chunk, own in rows.items()}
