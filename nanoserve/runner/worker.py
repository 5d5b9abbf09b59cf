"""Owns a model and its KV memory on one device, and computes plans.

A step is: lay the plan's chunks out as a batch, run the model, and sample. The worker knows nothing
of queues or requests. On a GPU, `launch` only starts the step, and `Launched.wait` gets its result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.hooks import Forward, RunnerHook
from nanoserve.loading.loader import Loader, WeightsChange
from nanoserve.model.decoder import Decoder
from nanoserve.model.ops import Batch
from nanoserve.runner.batch import build_batch, carry_tokens
from nanoserve.runner.graphs import Graphs
from nanoserve.runner.logprobs import Ranking, score_prompts, with_logprobs
from nanoserve.runner.memory import return_memory
from nanoserve.runner.sampler import Sampler
from nanoserve.runner.tables import DeviceTables, zero_tables
from nanoserve.runner.transfer import download, fence
from nanoserve.step import Chunk, ChunkResult, StepPlan, StepResult

MakeHooks = Callable[[Decoder, Tensor], list[RunnerHook]]  # for a model and its KV memory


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
        results = []
        start = 0
        for chunk in self.plan.chunks:
            end = start + len(chunk.sample_specs)
            results.append(ChunkResult(tokens[start:end]))
            start = end
        if self.logprobs or self.prompt_logprobs:
            return with_logprobs(results, self.logprobs, self.prompt_logprobs)
        return tuple(results)


class Worker:
    is_interruptible = True  # whether Ctrl-C may stop it in the middle of a step

    def __init__(
        self,
        loader: Loader,
        model: Decoder,  # which the loader has made
        num_blocks: int,  # for each layer group
        make_hooks: MakeHooks | None = None,
        *,
        profiling: bool = False,  # it only shows what memory a step takes, so records no graphs
    ) -> None:
        self.loader = loader
        self.model = model
        self.resolved = loader.resolved
        self.backend = loader.resolved.backend
        self.limits = loader.resolved.limits(num_blocks)
        self._make_hooks = make_hooks
        self._profiling = profiling
        self.wake()  # which allocates the KV pool

    @torch.inference_mode()
    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        """Start a step. `previous` is a step still in flight, whose tokens this one may need."""
        device = self.backend.device
        with self.backend.running(), explaining_out_of_memory():
            chunks: Sequence[Chunk] = plan.chunks
            forward: Forward = self.forward
            for hook in self.hooks:
                chunks = hook.before_batch(plan, chunks)
                forward = partial(hook.forward, plan, forward)

            batch = build_batch(chunks, self.limits.layout.block_size, device, self.tables)
            if previous is not None:
                carry_tokens(previous.plan, previous.tokens, chunks, batch)
            hidden = forward(batch)  # [needed rows, hidden]

            scores = []
            if any(chunk.scoring for chunk in chunks):
                scores = score_prompts(self.model, self.backend, chunks, batch, hidden)
            edits = [partial(hook.edit_logits, plan) for hook in self.hooks]
            tokens, logprobs = self.sampler.sample(chunks, batch, hidden, edits)
            return Launched(plan, tokens, download(tokens), logprobs, scores, fence(device))

    def forward(self, batch: Batch) -> Tensor:
        """Replay a CUDA graph if one fits the batch, and otherwise run the model."""
        hidden = self.graphs.layers(batch) if self.graphs else None
        if hidden is not None:
            return batch.only_needed(hidden)
        if self.planner:
            batch = replace(batch, attention_plans=self.planner(batch, None))
        return self.model.forward(batch, self.caches)

    # ---- Between steps ---------------------------------------------------------------------------

    def wake(self) -> None:
        """Allocate the KV pool, and build everything that points to the pool or the weights."""
        resolved = self.resolved
        self.kv = resolved.allocate_kv(self.limits.num_blocks)  # [layers in a block, blocks, ...]
        self.caches = resolved.geometry.caches(self.kv, self.backend)  # a view for each layer
        self.hooks = self._make_hooks(self.model, self.kv) if self._make_hooks else []
        self.planner = self.backend.planner(self.model.config.layers, self.caches)
        self.sampler = Sampler(self.model, self.backend, resolved.config.logprobs_mode)
        self.tables: DeviceTables | None = None
        self.graphs: Graphs | None = None
        if resolved.gpu and not self._profiling:
            self._prepare_for_gpu()

    def _prepare_for_gpu(self) -> None:
        """Keep the block tables on the device, and record graphs."""
        self.tables = DeviceTables(zero_tables(self.resolved, self.limits))
        if self.resolved.uses_graphs:
            self.graphs = Graphs(self.resolved, self.limits, self.model, self.caches, self.planner)
            self.sampler = replace(self.sampler, graphs=self.graphs.head)

    def sleep(self) -> None:
        """Free the KV pool, by letting go of all that `wake` has built."""
        self.discard_graphs()
        self.kv = torch.empty(0)
        self.caches = []
        self.hooks = []
        self.planner = None
        self.tables = None
        self.graphs = None
        self.sampler = replace(self.sampler, graphs=None)
        if self.model.fused:
            self.model.fused.forget_caches()
        return_memory()

    def load(self, change: WeightsChange) -> None:
        """Build the model again from changed weights. Call it while the worker sleeps."""
        loader = self.loader.changed(change)
        self.model = loader.load(show_progress=False)
        self.loader = loader
        self.sampler = replace(self.sampler, model=self.model)

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A copy on the device, [blocks, bytes]. It is ordered with the steps, and never waits."""
        memory = self._block_bytes()
        return torch.stack([memory[block] for block in blocks]).flatten(1)

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None:
        memory = self._block_bytes()
        for block, row in zip(blocks, rows, strict=True):
            memory[block].copy_(row.view(memory.shape[1:]))

    def discard_graphs(self) -> None:
        """Free them now. Later steps run eagerly."""
        if self.graphs:
            self.graphs.discard()

    def check_health(self) -> None:
        """Raise if no step could run. Only a worker that spans several processes can be lost."""

    def _block_bytes(self) -> Tensor:
        """[blocks, layers, bytes], whatever layout the back end gives a block."""
        return self.kv.flatten(2).view(torch.uint8).transpose(0, 1)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "the GPU ran out of memory. Lower gpu_memory_utilization (or the pool's size, if you "
            "gave one), max_num_batched_tokens or max_num_seqs"
        ) from error
