"""Owns the model and the KV memory, and computes plans. It knows nothing of queues or requests."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend, Batch
from nanoserve.cache.layout import CacheLayout
from nanoserve.models.decoder import Decoder
from nanoserve.runner.batch import build_batch
from nanoserve.runner.logprobs import Ranking, rankings_by_chunk
from nanoserve.runner.memory import explaining_exhaustion
from nanoserve.runner.sampler import sample
from nanoserve.runner.transfer import download, fence, upload
from nanoserve.step import Chunk, ChunkResult, Scoring, StepPlan, StepResult

SCORED_ROWS = 32  # a long prompt's logits would take gigabytes, so few exist at a time


@dataclass(frozen=True, slots=True)
class Launched:
    """A step whose results may still be on their way."""

    plan: StepPlan
    tokens: Tensor  # on the device, one for each draw
    host_tokens: Tensor
    logprobs: list[Ranking]
    prompt_logprobs: list[Ranking]
    finish: Callable[[], None]

    def wait(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.finish()
        tokens, end, results = tuple(self.host_tokens.tolist()), 0, []
        logprobs, scores = rankings_by_chunk(self.logprobs), rankings_by_chunk(self.prompt_logprobs)
        for i, chunk in enumerate(self.plan.chunks):
            start, end = end, end + len(chunk.samples)
            results.append(ChunkResult(tokens[start:end], logprobs.get(i, ()), scores.get(i, ())))
        return tuple(results)


class Runner:
    def __init__(self, model: Decoder, backend: Backend, pool: Tensor, layout: CacheLayout) -> None:
        """`pool` is [place in a group, block, ...], the rest in the back end's layout."""
        self.model, self.backend, self.layout = model, backend, layout
        self.caches = [pool[place] for _, place in layout.places]
        # CUDA graphs stand in for this function.
        self.forward: Callable[[Batch], Tensor] = partial(model.forward, caches=self.caches)

    @torch.inference_mode()
    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        """Start a step. `previous` supplies the tokens that the host has yet to see."""
        device, chunks = self.backend.device, plan.chunks
        with self.backend.running(), explaining_exhaustion():
            batch = build_batch(chunks, self.layout.block_size, device)
            ends = list(accumulate(chunk.size for chunk in chunks))  # of each chunk's rows
            if previous is not None:
                self._carry_tokens(previous, chunks, ends, batch)
            hidden = self._compute(plan, batch)  # [tokens, hidden]
            scores = [
                self._score(
                    i, chunk.scoring, hidden[end - chunk.size + chunk.scoring.start - chunk.start :]
                )
                for i, (chunk, end) in enumerate(zip(chunks, ends, strict=True))
                if chunk.scoring
            ]
            tokens, logprobs = self._draw(chunks, ends, batch, hidden)
            return Launched(plan, tokens, download(tokens), logprobs, scores, fence(device))

    def close(self) -> None:
        """End whatever dropping the runner would not end at once."""

    def _compute(self, plan: StepPlan, batch: Batch) -> Tensor:
        """The seam of KV policies."""
        return self.forward(batch)

    def _carry_tokens(
        self, previous: Launched, chunks: tuple[Chunk, ...], ends: list[int], batch: Batch
    ) -> None:
        drawn = (chunk.request_id for chunk in previous.plan.chunks for _ in chunk.samples)
        row_of = {request_id: row for row, request_id in enumerate(drawn)}
        moves = [
            (row_of[chunk.request_id], end - 1)
            for chunk, end in zip(chunks, ends, strict=True)
            if len(chunk.token_ids) < chunk.size
        ]
        if moves:
            sources, targets = upload(self.backend.device, np.int64, *zip(*moves, strict=True))
            batch.token_ids[targets] = previous.tokens[sources].int()

    def _draw(
        self, chunks: tuple[Chunk, ...], ends: list[int], batch: Batch, hidden: Tensor
    ) -> tuple[Tensor, list[Ranking]]:
        """Sample after the last rows of each chunk, one for each of its draws."""
        drawing = [i for i, chunk in enumerate(chunks) for _ in chunk.samples]
        draws = [draw for chunk in chunks for draw in chunk.samples]
        if not draws:
            return torch.empty(0), []
        latest = batch.token_ids
        if len(draws) < len(hidden):
            last = (
                range(end - len(chunk.samples), end)
                for chunk, end in zip(chunks, ends, strict=True)
            )
            (rows,) = upload(hidden.device, np.int64, list(chain.from_iterable(last)))
            hidden, latest = hidden[rows], latest[rows]
        logits = self.model.logits(hidden)  # [draws, vocabulary]

        # Rows go together only if they want as many entries: the order of ties depends on that.
        asking: dict[int, list[int]] = defaultdict(list)
        for row, draw in enumerate(draws):
            if draw.params.logprobs is not None:
                asking[draw.params.logprobs].append(row)
        groups = upload(logits.device, np.int64, *asking.values()) if asking else []
        raw = [self.backend.log_softmax(logits[group]) for group in groups]  # before any edit
        tokens = sample(self.backend, logits, draws, latest)
        return tokens, [
            Ranking([drawing[row] for row in asking[top]], tokens[group], top, [logprobs])
            for top, group, logprobs in zip(asking, groups, raw, strict=True)
        ]

    def _score(self, index: int, scoring: Scoring, hidden: Tensor) -> Ranking:
        (targets,) = upload(hidden.device, np.int64, scoring.targets)
        parts = hidden[: len(targets)].split(SCORED_ROWS)
        logprobs = (self.backend.log_softmax(self.model.logits(part)) for part in parts)
        return Ranking([index] * len(targets), targets, scoring.top, logprobs)
