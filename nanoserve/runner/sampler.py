"""From hidden states to tokens, as a pure function: there is no generator state to lose or share.

Each sample brings its own noise key, so its token does not depend on the rest of the batch. The
back end's `sample` does the arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.base import Backend, SamplingBatch
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import Batch
from nanoserve.runner.batch import last_rows
from nanoserve.runner.graphs import HeadGraphs
from nanoserve.runner.logit_edits import edit_logits
from nanoserve.runner.logprobs import Ranking, SampledLogprobs
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, SampleSpec

Edit = Callable[[Tensor], bool]  # a hook's `edit_logits`, for this step


@dataclass(frozen=True)
class Sampler:
    model: Decoder
    backend: Backend
    logprobs_mode: str
    graphs: HeadGraphs | None = None  # on a GPU, these compute the logits and sample them

    def sample(
        self, chunks: Sequence[Chunk], batch: Batch, hidden: Tensor, edits: Sequence[Edit] = ()
    ) -> tuple[Tensor, list[Ranking]]:
        """A token for each of the chunks' `sample_specs`, and any log-probabilities."""
        specs = [spec for chunk in chunks for spec in chunk.sample_specs]
        if not specs:  # every chunk ends in the middle of a prompt
            return torch.empty(0), []

        last_tokens = batch.only_needed(batch.token_ids)  # a penalty needs those that are in flight
        if len(specs) < len(hidden):  # the other rows were needed to score a prompt
            ends = list(accumulate(batch.num_rows_needed))
            rows = last_rows(ends, [len(chunk.sample_specs) for chunk in chunks], hidden.device)
            hidden = hidden[rows]
            last_tokens = last_tokens[rows]
        settings = sampling_batch(specs, hidden.device)
        replayed = self.graphs(hidden, settings) if self.graphs else None
        tokens = None
        if replayed:
            logits, tokens = replayed
        else:
            logits = self.model.logits(hidden)  # [samples, vocabulary]

        logprobs = None
        if any(spec.params.logprobs is not None for spec in specs):
            logprobs = SampledLogprobs(self.backend, chunks, self.logprobs_mode, logits)
        for edit in edits:
            if edit(logits):
                tokens = None  # a graph's tokens came from the unedited logits
        # Log-probabilities may have to show what top-k has cut.
        leaves_top_k = self.backend.traits.top_k and logprobs is None
        if needs_edits(specs, counting_top_k=not leaves_top_k):
            edit_logits(logits, specs, last_tokens, settings, self.backend)
            tokens = None
        if tokens is None:
            tokens = self.backend.sample(logits, settings)
        rankings = logprobs.rankings(logits, tokens, settings) if logprobs else []
        return tokens, rankings


def sampling_batch(specs: Sequence[SampleSpec], device: torch.device) -> SamplingBatch:
    all_params = [spec.params for spec in specs]
    temperature = [params.temperature for params in all_params]
    top_p = [params.top_p for params in all_params]
    min_p = [params.min_p for params in all_params]
    top_k = [params.top_k if params.top_k < 2**31 else 0 for params in all_params]
    keys = np.array([spec.noise_key for spec in specs], np.uint64)
    halves = np.stack(np.divmod(keys, 2**32), axis=1)
    floats = upload(device, np.float32, temperature, top_p, min_p)
    return SamplingBatch(*floats, *upload(device, np.int64, top_k, halves))


def needs_edits(specs: Sequence[SampleSpec], *, counting_top_k: bool = True) -> bool:
    """Whether any has a mask, a penalty, a bias or top-k."""
    for spec in specs:
        params = spec.params
        has_top_k = counting_top_k and params.top_k > 0 and params.temperature > 0
        if spec.mask or spec.history or params.logit_bias or has_top_k:
            return True
    return False
