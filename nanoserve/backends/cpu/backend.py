"""The `cpu` back end: passes tensors to the kernels as NumPy arrays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends import base
from nanoserve.backends.base import LayerOps, Source
from nanoserve.backends.cpu import (
    attention,
    callbacks,
    jit,
    layers,
    linear,
    sampling,
    stages,
    store,
)
from nanoserve.backends.cpu.packing import NOTHING, PackedCodes, floats, norm_rows, pack
from nanoserve.backends.cpu.rounding import attention_balance
from nanoserve.backends.cpu.rows import (
    Array,
    normalize_rows,
    padded,
    raw,
    sigmoid_rows,
    soft_cap_rows,
)
from nanoserve.backends.cpu.segments import score_rule
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import (
    SIGMOID_FORMS,
    SWIGLU_LIMITS,
    Activation,
    AttentionContext,
    Batch,
    Norm,
    Rotary,
)
from nanoserve.support.threads import torch_threads

SLAB_BYTES = 64 << 20
_NO_EXPERTS = layers.ExpertsKernel(0, np.empty(0, np.uint8))
TOKEN_LAYERS = 1024  # in one call, which Ctrl-C must wait for


def _floats(*shape: int) -> Array:
    return np.empty(shape, np.float32)


class CpuLinear:
    def __init__(
        self, packed: linear.Packed, own: PackedCodes | None, shape: tuple[int, int], threads: int
    ) -> None:
        self.packed = packed
        self.own = own
        (self.width, self.depth) = shape
        self.threads = threads

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = _floats(x.shape[0], self.width)
        added = NOTHING if residual is None else residual.numpy()
        linear.linear(x.numpy(), self.packed, added, y, self.threads)
        return torch.from_numpy(y)

    def rows(self, ids: Tensor) -> Tensor:
        out = _floats(len(ids), self.depth)
        if self.own:
            self.own.read_rows(ids.numpy(), out)
        else:
            linear.weight_rows(self.packed.weights, ids.numpy(), out)
        return torch.from_numpy(out)


class CpuAttention:
    def __init__(
        self,
        spec: AttentionSpec,
        norms: tuple[Norm, Norm] | None,
        balance: Array | None,
        sinks: Tensor | None,
        threads: int,
    ) -> None:
        self.spec = spec
        self.threads = threads
        self.rule = score_rule(spec, balance, () if sinks is None else sinks.tolist())
        weights = floats(*(norm.weight for norm in norms)) if norms else NOTHING
        self.norms = store.HeadNorms(weights, float(norms[0].eps) if norms else 0.0)

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        slots = slot_mapping.numpy()
        queries = _floats(len(slots), self.spec.heads, self.spec.head_size)
        store.rotate_and_store(
            qkv.numpy(), self.norms, self.rule, cos_sin.numpy(), slots, raw(cache), queries,
            self.threads,
        )  # fmt: skip
        return torch.from_numpy(queries)

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        rows = queries.numpy()
        tables = context.tables.numpy()
        out = _floats(len(rows), rows[0].size)
        starts = context.starts.numpy()
        lengths = context.lengths.numpy()[None]
        tables = tables if tables.strides[0] else tables[:1]  # all chunks share one table
        attention.attend(rows, self.rule, raw(cache), tables, starts, lengths, out, self.threads)
        return torch.from_numpy(out)


class CpuNorm:
    def __init__(self, norm: Norm | None) -> None:
        self.parameters = layers.PostNorm(norm_rows(norm), float(norm.eps) if norm else 0.0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        normalize_rows(x.numpy(), *self.parameters, out.numpy())
        return out if residual is None else out.add_(residual)


class CpuLayers:
    """Layers that are alike in shapes and types, run by one kernel."""

    def __init__(self, parts: Sequence[Any], threads: int) -> None:
        self.parts = parts
        self.threads = threads
        self._mlp_size = max(part.up.width if part.up else 0 for part in parts)
        self._experts = next((part.experts for part in parts if part.experts), None)
        self.forget_caches()

    def forget_caches(self) -> None:
        self._caches: Sequence[Tensor] = ()
        self._layers: list[layers.PackedLayer] = []

    def _bind(self, caches: Sequence[Tensor]) -> None:
        self.forget_caches()  # until the table is whole
        self._table = np.empty((len(caches), callbacks.RECORD_BYTES), np.uint8)
        for part, cache, row in zip(self.parts, caches, self._table, strict=True):
            products = [(x or part.out).packed for x in (part.qkv, part.out, part.up, part.down)]
            given = part.out_norm, part.down_norm, *(part.whole_qk_norms or (None, None))
            norms = [(norm or CpuNorm(None)).parameters for norm in given]
            experts = part.experts.callback if part.experts else _NO_EXPERTS
            own = part.attention.norms, part.attention.rule, raw(cache), part.attention.spec.group
            self._layers.append(
                layers.PackedLayer._make(
                    [*products, *norms, experts, *own, part.rope, len(self._layers)]
                )
            )
            callbacks.put(self._layers[-1], row)
        self._caches = caches

    def __call__(
        self, x: Tensor, cos_sin: Sequence[Tensor], caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        if self._experts:
            self._experts.reserve(len(x))
        if caches is not self._caches:
            self._bind(caches)
        spec = self.parts[0].attention.spec
        rows = x.numpy()
        ropes = cos_sin[0].numpy()[None] if len(cos_sin) == 1 else np.stack(cos_sin)
        arrays = batch.slot_mapping.numpy(), batch.tables.numpy(), batch.starts.numpy()
        queries = _floats(len(rows), spec.heads, spec.head_size)
        stage: Any = batch.stage or stages.NO_STAGE
        tokens = np.arange(len(rows))
        lengths = batch.lengths.numpy()
        step = layers.StepArrays(rows, tokens, ropes, *arrays, lengths, queries, stage, True, True)
        if not batch.outputs or batch.stage:
            self._run(step, self._table)
            return x
        # Once the last layer has stored its KV, only the rows that are read need the rest of it.
        self._run(step, self._table[:-1])
        self._run(step._replace(finishes=False), self._table[-1:])
        starts = np.cumsum([0, *batch.outputs], dtype=np.int32)
        read = np.repeat(step.starts[1:] - starts[1:], batch.outputs) + np.arange(starts[-1])
        if len(read):
            step = step._replace(x=rows[read], tokens=read, starts=starts, queries=queries[read])
            self._run(step._replace(stores=False), self._table[-1:])
            rows[read] = step.x
        return x

    def _run(self, step: layers.StepArrays, table: Array) -> None:
        count = max(TOKEN_LAYERS // len(step.x), 1)
        width = self._mlp_size
        for first in range(0, len(table), count):
            layers.forward(self._layers[0], table[first : first + count], step, width, self.threads)


class CpuBackend:
    name = "cpu"

    def __init__(self, device: torch.device, threads: int, integers: bool = False) -> None:
        if device.type != "cpu":
            raise ValueError(
                f"backend='cpu' cannot run on device='{device}'; use device='cpu' or backend='auto'"
            )
        if threads > jit.MAX_THREADS:
            raise ValueError(
                f"num_threads={threads} is more than the {jit.MAX_THREADS} that Numba may start; "
                "lower it, or raise the NUMBA_NUM_THREADS environment variable"
            )
        self.device = device
        self.threads = threads
        self.traits = base.Traits(invariant=True, integers=integers)
        self._slab: Array = np.empty(0, np.uint8)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch_threads(self.threads), jit.launching(self.threads):
            yield

    def linear(
        self,
        layer: Affine,
        *,
        norm: Norm | None = None,
        gate: Affine | None = None,
        activation: Activation | None = None,
    ) -> CpuLinear:
        weights, own = pack([gate, layer] if gate else [layer], self.traits.integers, self.empty)
        packed = linear.Packed(
            weights,
            gate is not None,
            norm_rows(norm),
            float(norm.eps) if norm else 0.0,
            *(SIGMOID_FORMS[activation] if activation else (0.0, 0.0)),
            SWIGLU_LIMITS.get(activation, 0.0),
            linear.NO_ADDEND,
        )
        return CpuLinear(packed, own, layer.matrix.shape, self.threads)

    def fuse(self, layers: Sequence[LayerOps]) -> CpuLayers | None:
        """One kernel is compiled for one type of weights, and has room for one shape of layer."""
        products = [
            (i, x)
            for ops in layers
            for i, x in enumerate([ops.qkv, ops.out, ops.up, ops.down])
            if x
        ]
        own = [(i, x) for i, x in products if isinstance(x, CpuLinear)]
        shapes = {(i, x.width, x.depth) for i, x in own}
        alike = (
            len(shapes) == len({i for i, _ in own})
            and len({x.packed.weights.panels.dtype for _, x in own}) == 1
        )
        bound = all(hasattr(ops.experts, "callback") for ops in layers if ops.experts)
        return (
            CpuLayers(layers, self.threads)
            if len(own) == len(products) and alike and bound
            else None
        )

    def norm(self, norm: Norm) -> CpuNorm:
        return CpuNorm(norm)

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary:
        (rates,) = floats(frequencies)

        def cos_sin(positions: Tensor) -> Tensor:
            out = _floats(len(positions), 2, len(rates))
            store.rotation(positions.numpy(), rates, float(scale), out)
            return torch.from_numpy(out)

        return cos_sin

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: Source | None = None,
        sinks: Tensor | None = None,
    ) -> CpuAttention:
        wanted = source if self.traits.integers else None
        balance = attention_balance(spec, qk_norms, wanted) if wanted else None
        return CpuAttention(spec, qk_norms, balance, sinks, self.threads)

    def planner(
        self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]
    ) -> base.Planner | None:
        return None

    def sigmoid(self, x: Tensor) -> Tensor:
        sigmoid_rows(x.numpy(), (out := torch.empty_like(x)).numpy())
        return out

    def block_shape(
        self, spec: AttentionSpec, block_size: int, dtype: torch.dtype | None = None
    ) -> tuple[int, ...]:
        scale = 2 if dtype == torch.int16 else 0  # a float32 for each key and each value
        return spec.kv_heads, 2, block_size * (padded(spec.head_size) + scale)

    def padded_cache(self, memory: Tensor, spec: AttentionSpec) -> Tensor:
        return memory.view(len(memory), spec.kv_heads, 2, -1)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Cut from large NumPy slabs, which get huge pages and cost nothing until touched."""
        size = math.prod(shape) * dtype.itemsize
        slab = self._slab
        if len(slab) < size + 64:
            slab = np.empty(max(size + 64, SLAB_BYTES), np.uint8)
        start = -slab.ctypes.data % 64  # on a cache line
        memory = slab[start : start + size]
        if size + 64 < SLAB_BYTES:  # a larger tensor has a slab to itself, and frees it
            self._slab = slab[start + size :]
        return torch.from_numpy(memory).view(dtype).view(shape)

    def sample(self, logits: Tensor, settings: base.SamplingBatch) -> Tensor:
        tokens = np.empty(len(logits), np.int64)
        filters = settings.temperature.numpy(), settings.top_p.numpy(), settings.min_p.numpy()
        sampling.sample(logits.numpy(), *filters, settings.keys.numpy(), tokens)
        return torch.from_numpy(tokens)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        soft_cap_rows(logits.numpy(), cap)
        return logits

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        sampling.log_softmax(logits.numpy(), out.numpy())
        return out
