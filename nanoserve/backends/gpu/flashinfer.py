"""The `flashinfer` back end: `triton`, with FlashInfer for attention.

FlashInfer works through *wrappers*. Before each step, a wrapper's `plan` is given the batch's
lengths and a layer's settings on the host. Its `run` then computes one layer by that plan. So a
wrapper holds the state of one model's step, and each worker's planner has wrappers of its own.

Every batch goes to the paged prefill wrapper, which FlashInfer also uses for decodes on tensor
cores. Its `fa2` kernels are asked for by name, as their launches depend only on a graph's sizes.
"""

import importlib
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.backends.base import Planner, Traits
from nanoserve.backends.gpu.backend import TritonAttention, TritonBackend
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Attention, AttentionContext, Batch, Norm

OLDEST_VERSION = (0, 7, 8)  # this file follows the source of that version
SCRATCH_BYTES = 128 << 20  # for partial results, when a chunk's keys are split into ranges
# FlashInfer's smallest and largest tile. A tile has a row for each query head of a KV head, for
# each of its tokens.
MIN_TILE = 16
MAX_TILE = 128

Wrappers = Mapping[AttentionSpec, Any]  # a planned wrapper for each kind of layer in a group


class FlashInferAttention(TritonAttention):
    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        if context.plan is None or self.spec.sinks:  # a KV policy's own batch, or its window
            return super().attend(queries, cache, context)
        output: Tensor = cast(Wrappers, context.plan)[self.spec].run(queries, cache)
        return output.flatten(1)


class FlashInferPlanner:
    """Keeps a wrapper for each kind of layer, both for eager steps and for each CUDA graph."""

    def __init__(
        self, library: Any, scratch: Tensor, layers: Sequence[AttentionSpec], cache: Tensor
    ) -> None:
        self._make = library.BatchPrefillWithPagedKVCacheWrapper
        self._scratch = scratch
        self._block_size = cache.shape[2]
        self._dtype = cache.dtype
        self._specs = [spec for spec in dict.fromkeys(layers) if not spec.sinks]
        self._wrappers: dict[tuple[AttentionSpec, Hashable], Any] = {}
        self._blocks: dict[AttentionSpec, Tensor] = {}  # for a step's block ids; graphs share it

    def __call__(self, batch: Batch, graph: Hashable | None) -> Sequence[Wrappers]:
        starts = np.array(batch.host_starts)
        lengths = np.array(batch.host_lengths)
        if not starts[-1]:
            # A graph is about to be recorded, for which `run` needs every row to be in a chunk.
            # Later plans may have fewer rows, and the padding then comes out as zeros.
            starts = np.arange(len(starts)) * len(batch.token_ids) // (len(starts) - 1)
            lengths[:] = np.diff(starts)
        plans: list[dict[AttentionSpec, Any]] = [{} for _ in lengths]
        for spec in self._specs:
            tables = batch.tables[spec.group]
            rows = len(batch.token_ids)
            if (spec, graph) not in self._wrappers:
                self._wrappers[spec, graph] = self._new_wrapper(spec, graph, tables, rows)
            wrapper = self._wrappers[spec, graph]
            plans[spec.group][spec] = wrapper
            # `plan` reuses its pinned memory only after its own copies from there have finished.
            wrapper.plan(
                self._staged(starts),
                *self._compact_tables(spec, tables, np.diff(starts), lengths[spec.group]),
                num_qo_heads=spec.heads,
                num_kv_heads=spec.kv_heads,
                head_dim_qk=spec.head_size,
                page_size=self._block_size,
                causal=True,
                sm_scale=spec.scale,
                window_left=-1 if spec.window is None else spec.window - 1,
                logits_soft_cap=spec.soft_cap,
                q_data_type=self._dtype,
                disable_split_kv=graph is not None and not _can_split(spec, len(tables), rows),
            )
        return plans

    def _new_wrapper(
        self, spec: AttentionSpec, graph: Hashable | None, tables: Tensor, rows: int
    ) -> Any:
        if graph is None:
            return self._make(self._scratch, "NHD", backend="fa2")
        if spec not in self._blocks or len(self._blocks[spec]) < tables.numel():
            self._blocks[spec] = tables.new_zeros(tables.numel())
        chunks = len(tables)
        wrapper = self._make(
            self._scratch,
            "NHD",
            backend="fa2",
            use_cuda_graph=True,
            qo_indptr_buf=tables.new_zeros(chunks + 1),
            paged_kv_indptr_buf=tables.new_zeros(chunks + 1),
            paged_kv_indices_buf=self._blocks[spec],
            paged_kv_last_page_len_buf=tables.new_zeros(chunks),
            max_total_num_rows=rows,
        )
        # By default each wrapper keeps 8 MB on the GPU and 16 MB of pinned memory for its plan. It
        # needs 13 bytes for a tile, and 4 for a chunk or a row. Splitting makes up to two tiles
        # for each of the GPU's cores.
        tiles = rows * spec.heads // spec.kv_heads // MIN_TILE + chunks + 1024
        size = 16 * tiles + 4 * (chunks + rows)
        wrapper.reset_workspace_buffer(self._scratch, tables.new_empty(size, dtype=torch.uint8))
        return wrapper

    def _compact_tables(
        self, spec: AttentionSpec, tables: Tensor, sizes: NDArray[Any], lengths: NDArray[Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Where each chunk's blocks start, their ids end to end, and how full each last one is.

        The ids stay on the GPU. The rest is on the host, where `plan` reads it without waiting.
        Blocks behind a window are left out, since they may have been released.
        """
        size = self._block_size
        chunks, width = tables.shape
        oldest = 0 if spec.window is None else np.maximum(lengths - sizes - spec.window + 1, 0)
        counts = -(-lengths // size) - oldest // size
        starts = np.concatenate([[0], counts.cumsum()])
        firsts = np.arange(chunks) * width + oldest // size  # as places in the flattened tables
        places = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        blocks = tables.flatten()[self._staged(places).to(tables.device, non_blocking=True)]
        return self._staged(starts), blocks, self._staged((lengths - 1) % size + 1)

    def _staged(self, array: NDArray[Any]) -> Tensor:
        """In new pinned memory, so that no later step can rewrite it before it is copied."""
        tensor = torch.from_numpy(array.astype(np.int32))
        return tensor if self._scratch.is_cpu else tensor.pin_memory()


def _can_split(spec: AttentionSpec, chunks: int, rows: int) -> bool:
    """Whether a graph's partial results fit. Unlike an eager step, it reserves them for all tiles.

    A result is a head's values and their weight, in float32.
    """
    results = rows * spec.heads + (chunks + 1) * MAX_TILE * spec.kv_heads
    return 4 * (spec.head_size + 1) * results <= SCRATCH_BYTES


class FlashInferBackend(TritonBackend):
    name = "flashinfer"
    traits = Traits(
        graphs=True,
        top_k=True,
        capability=(8, 0),
        head_sizes=(64, 128, 256),  # its kernel for merging partial results has no 192
        half_only=True,
        alibi=False,  # it takes no slopes, and would derive wrong ones from a rank's own heads
        attention_extras=False,
    )

    def __init__(self, device: torch.device, threads: int) -> None:
        super().__init__(device, threads)
        self._library = importlib.import_module("flashinfer")
        version = self._library.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_VERSION:
            raise ValueError(
                f"backend='flashinfer' needs FlashInfer {'.'.join(map(str, OLDEST_VERSION))} or "
                f"later, not {version}; upgrade it, or use backend='triton'"
            )

    @cached_property
    def _scratch(self) -> Tensor:
        """It holds nothing between two calls of `run`, so all wrappers of all models share it."""
        return torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device=self.device)

    def planner(self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]) -> Planner:
        return FlashInferPlanner(self._library, self._scratch, layers, caches[0])

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: object = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        return FlashInferAttention(spec, *self._attention_weights(spec, qk_norms), self.gpu)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return super().empty(shape, dtype).zero_()  # recording a graph reads an unwritten block
