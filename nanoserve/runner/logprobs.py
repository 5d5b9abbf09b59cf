"""Cuts rows of log-probabilities down to the few entries that a request asked for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend, SamplingBatch
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import Batch
from nanoserve.outputs import Logprob, Logprobs
from nanoserve.runner.transfer import download, upload
from nanoserve.step import Chunk, ChunkResult, StepResult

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
    model: Decoder, backend: Backend, chunks: Sequence[Chunk], batch: Batch, hidden: Tensor
) -> list[Ranking]:
    rankings = []
    for index, rows in enumerate(hidden.split(list(batch.num_rows_needed))):
        if scoring := chunks[index].scoring:
            (targets,) = upload(hidden.device, np.int64, scoring.targets)
            parts = rows[: len(targets)].split(SCORED_ROWS)
            logprobs = (backend.log_softmax(model.logits(part)) for part in parts)
            rankings.append(Ranking([index] * len(targets), targets, scoring.top, logprobs))
    return rankings


class SampledLogprobs:
    """Of the sampled rows that want them, in the form that `logprobs_mode` names."""

    def __init__(self, backend: Backend, chunks: Sequence[Chunk], mode: str, raw: Tensor) -> None:
        """`raw` has the logits before any edit."""
        self._backend = backend
        self._processed = mode.startswith("processed")
        self._normalized = mode.endswith("logprobs")
        self._chunk_of_row = [
            index for index, chunk in enumerate(chunks) for _ in chunk.sample_specs
        ]
        params = [sample.params for chunk in chunks for sample in chunk.sample_specs]
        # Rows are grouped by k, because topk orders ties differently for different k.
        self._rows_by_k: dict[int, list[int]] = defaultdict(list)
        for row, row_params in enumerate(params):
            if row_params.logprobs is not None:
                self._rows_by_k[row_params.logprobs].append(row)
        self._rows = upload(backend.device, np.int64, *self._rows_by_k.values())
        self._filters = self._processed and any(p.top_p < 1 or p.min_p for p in params)
        self._raw = [] if self._processed else [raw[rows] for rows in self._rows]

    def rankings(self, edited: Tensor, tokens: Tensor, settings: SamplingBatch) -> list[Ranking]:
        rankings = []
        for index, (top, row_numbers) in enumerate(self._rows_by_k.items()):
            rows = self._rows[index]
            if self._processed:
                scores = self._as_sampled(edited[rows], tokens[rows], settings.take(rows))
            else:
                scores = self._raw[index]
            if self._normalized:
                scores = self._backend.log_softmax(scores)
            chunks = [self._chunk_of_row[row] for row in row_numbers]
            rankings.append(Ranking(chunks, tokens[rows], top, [scores]))
        return rankings

    def _as_sampled(self, logits: Tensor, tokens: Tensor, settings: SamplingBatch) -> Tensor:
        """With the temperature, min-p and top-p of `Backend.sample`. Greedy rows have none."""
        temperature = settings.temperature[:, None]
        top_p = settings.top_p[:, None]
        min_p = settings.min_p[:, None]
        logits /= temperature.where(temperature > 1e-30, 1)
        if not self._filters:
            return logits
        floor = logits.amax(1, keepdim=True) + min_p.log()
        ordered = logits.masked_fill(logits < floor, -torch.inf).sort(descending=True).values
        chances = self._backend.log_softmax(ordered).double().exp()
        inside = ((chances.cumsum(1) - chances < top_p) | (top_p == 1)).sum(1, keepdim=True)
        floor = floor.maximum(ordered.gather(1, (inside - 1).clamp(min=0)))
        # The sampler may round otherwise at the very edge, and what it drew was possible.
        floor = floor.minimum(logits.gather(1, tokens.clamp(min=0)[:, None]))
        return logits.masked_fill_((logits < floor) & (temperature > 0), -torch.inf)


def with_logprobs(
    results: Sequence[ChunkResult], of_samples: Sequence[Ranking], of_prompts: Sequence[Ranking]
) -> StepResult:
    logprobs = _by_chunk(of_samples)
    prompt_logprobs = _by_chunk(of_prompts)
    return tuple(
        ChunkResult(result.token_ids, tuple(logprobs[index]), tuple(prompt_logprobs[index]))
        for index, result in enumerate(results)
    )


def _by_chunk(rankings: Sequence[Ranking]) -> defaultdict[int, list[Logprobs]]:
    rows = defaultdict(list)
    for ranking in rankings:
        for chunk, row in zip(ranking.chunks, ranking.read(), strict=True):
            rows[chunk].append(row)
    return rows
