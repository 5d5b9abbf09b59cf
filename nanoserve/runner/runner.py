"""Owns the model and the KV memory, and computes plans. It knows nothing of queues or requests."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.loading.geometry import Geometry
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import Batch
from nanoserve.runner.batch import build_batch
from nanoserve.runner.graphs import HeadGraphs, LayerGraphs
from nanoserve.runner.hook import ForwardHook
from nanoserve.runner.logprobs import Ranking, SampledLogprobs, rankings_by_chunk, score_prompts
from nanoserve.runner.memory import explaining_out_of_memory
from nanoserve.runner.overlap import carry_tokens
from nanoserve.runner.sampler import edit_logits, sampling_batch
from nanoserve.runner.tables import DeviceTables
from nanoserve.runner.transfer import download, fence, upload
from nanoserve.seams.adapters import AdapterSlots
from nanoserve.step import Chunk, ChunkResult, StepPlan, StepResult


class Launched(NamedTuple):
    """A step that has been started. A GPU may still be working on it."""

    plan: StepPlan
    tokens: Tensor  # on the device: the sampled tokens of all chunks
    host_tokens: Tensor
    logprobs: list[Ranking]
    prompt_logprobs: list[Ranking]
    synchronize: Callable[[], None]  # returns when the device is done

    def wait(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.synchronize()
        tokens = tuple(self.host_tokens.tolist())
        end = 0
        results = []
        logprobs = rankings_by_chunk(self.logprobs)
        scores = rankings_by_chunk(self.prompt_logprobs)
        for i, chunk in enumerate(self.plan.chunks):
            start = end
            end = end + len(chunk.samples)
            results.append(ChunkResult(tokens[start:end], logprobs.get(i, ()), scores.get(i, ())))
        return tuple(results)


class Runner:
    def __init__(
        self, model: Decoder, geometry: Geometry, slots: AdapterSlots | None, logprobs_mode: str
    ) -> None:
        self.model = model
        self.backend = model.backend
        self.slots = slots
        self.geometry = geometry
        self.layout = geometry.layout
        self.logprobs_mode = logprobs_mode
        # On a GPU, loading/runners.py sets these.
        self.tables: DeviceTables | None = None
        self.layer_graphs: LayerGraphs | None = None
        self.head_graphs: HeadGraphs | None = None

    def take_pool(self, kv: Tensor, hook: ForwardHook | None) -> None:
        """`kv` is [layers in a block, blocks, ...]. The back end chooses the other dimensions."""
        self.kv = kv
        self.hook = hook
        self.caches = self.geometry.caches(kv, self.backend)  # one for each layer
        self.planner = self.backend.planner(self.model.config.layers, self.caches)

    def drop_pool(self) -> None:
        """Let go of all that refers to it."""
        self.discard_graphs()
        self.hook = self.planner = self.tables = self.layer_graphs = self.head_graphs = None
        self.kv = torch.empty(0)
        self.caches = []
        if self.model.fused:
            self.model.fused.forget_caches()

    @torch.inference_mode()
    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        """Start a step. `previous` is a step still in flight, whose tokens this one may need."""
        device = self.backend.device
        chunks = plan.chunks
        size = self.layout.block_size
        hook = self.hook if plan.attachment else None
        with self.backend.running(), explaining_out_of_memory():
            if hook:
                batch = hook.build_batch(plan, self.tables)
            else:
                batch = build_batch(chunks, size, device, kept=self.tables)
            ends = list(accumulate(chunk.size for chunk in chunks))  # of each chunk's rows
            if previous is not None:
                carry_tokens(previous.plan, previous.tokens, chunks, ends, batch)
            if self.slots:
                self.slots.select(plan)
            hidden = hook.forward(plan, batch, self.forward) if hook else self.forward(batch)
            scores = score_prompts(self.model, chunks, ends, hidden)
            tokens, logprobs = self._sample(chunks, ends, batch, hidden)
            return Launched(plan, tokens, download(tokens), logprobs, scores, fence(device))

    def forward(self, batch: Batch) -> Tensor:
        if self.layer_graphs and (hidden := self.layer_graphs(batch)) is not None:
            return hidden
        if self.planner:
            batch = replace(batch, plans=self.planner(batch, None))
        return self.model.forward(batch, self.caches)

    def discard_graphs(self) -> None:
        """Free them now. Later steps run eagerly."""
        for graphs in filter(None, (self.layer_graphs, self.head_graphs)):
            graphs.discard()

    def _sample(
        self, chunks: tuple[Chunk, ...], ends: list[int], batch: Batch, hidden: Tensor
    ) -> tuple[Tensor, list[Ranking]]:
        """Sample tokens, computing logits only for the rows that predict one."""
        samples = [spec for chunk in chunks for spec in chunk.samples]
        if not samples:
            return torch.empty(0), []
        last_tokens = batch.token_ids
        if len(samples) < ends[-1]:
            spans = (range(end - len(c.samples), end) for c, end in zip(chunks, ends, strict=True))
            (rows,) = upload(hidden.device, np.int64, list(chain.from_iterable(spans)))
            hidden = hidden[rows]
            last_tokens = last_tokens[rows]
        settings = sampling_batch(samples, hidden.device)
        replayed = self.head_graphs(hidden, settings) if self.head_graphs else None
        logits, tokens = replayed or (self.model.logits(hidden), None)  # [samples, vocabulary]
        logprobs = SampledLogprobs(self.backend, chunks, self.logprobs_mode)
        logprobs.keep(logits, edited=False)
        has_edits = edit_logits(logits, samples, last_tokens, self.backend)
        logprobs.keep(logits, edited=True)
        if has_edits or tokens is None:
            tokens = self.backend.sample(logits, settings)
        return tokens, logprobs.rankings(tokens, settings)
