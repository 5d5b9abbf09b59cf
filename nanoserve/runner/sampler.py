"""From hidden states to tokens, as a pure function: there is no generator state to lose or share.

Each sample brings its own noise key, so its token does not depend on the rest of the batch. The
back end's `sample` does the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend, SamplingBatch
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import Batch
from nanoserve.runner.graphs import HeadGraphs
from nanoserve.runner.logit_edits import edit_logits
from nanoserve.runner.logprobs import Ranking, SampledLogprobs
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, SampleRequest


@dataclass(frozen=True)
class Sampler:
    model: Decoder
    backend: Backend
    logprobs_mode: str
    graphs: HeadGraphs | None  # on a GPU, these compute the logits and sample them, unedited

    def sample(
        self, chunks: Sequence[Chunk], batch: Batch, hidden: Tensor
    ) -> tuple[Tensor, list[Ranking]]:
        """A token for each of the chunks' `samples`, and any log-probabilities asked for."""
        samples = [sample for chunk in chunks for sample in chunk.samples]
        if not samples:  # every chunk ends in the middle of a prompt
            return torch.empty(0), []

        # Only the rows that predict a new token need logits.
        last_tokens = batch.token_ids
        if len(samples) < len(last_tokens):
            rows = _sampled_rows(chunks, batch)
            hidden = hidden[rows]
            last_tokens = last_tokens[rows]
        settings = _settings(samples, hidden.device)
        replayed = self.graphs(hidden, settings) if self.graphs else None
        logits, tokens = replayed or (self.model.logits(hidden), None)  # [samples, vocabulary]

        logprobs = None
        if any(sample.params.logprobs is not None for sample in samples):
            logprobs = SampledLogprobs(self.backend, chunks, self.logprobs_mode, logits)
        if any(map(_needs_edits, samples)):
            edit_logits(logits, samples, last_tokens, settings, self.backend)
            tokens = None
        if tokens is None:
            tokens = self.backend.sample(logits, settings)
        return tokens, logprobs.rankings(logits, tokens, settings) if logprobs else []


def _sampled_rows(chunks: Sequence[Chunk], batch: Batch) -> Tensor:
    rows: list[int] = []
    for chunk, end in zip(chunks, batch.host_starts[1:], strict=True):
        rows += range(end - len(chunk.samples), end)
    return upload(batch.token_ids.device, np.int64, rows)[0]


def _settings(samples: Sequence[SampleRequest], device: torch.device) -> SamplingBatch:
    temperature = [sample.params.temperature for sample in samples]
    top_p = [sample.params.top_p for sample in samples]
    min_p = [sample.params.min_p for sample in samples]
    keys = [divmod(sample.noise_key, 2**32) for sample in samples]
    return SamplingBatch(
        *upload(device, np.float32, temperature, top_p, min_p), *upload(device, np.int64, keys)
    )


def _needs_edits(sample: SampleRequest) -> bool:
    """Whether it has a mask, a penalty, a bias or top-k."""
    params = sample.params
    has_top_k = params.top_k > 0 and params.temperature > 0
    return bool(sample.mask or sample.history or params.logit_bias or has_top_k)
