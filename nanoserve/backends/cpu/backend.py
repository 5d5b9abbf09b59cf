"""The `cpu` back end: packs each weight for the Numba kernels, and makes their operations."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends import base
from nanoserve.backends.base import QkvWeights
from nanoserve.backends.cpu import (
    jit,
    linear,
    sampling,
    store,
)
from nanoserve.backends.cpu.fused import CpuLayers, fuse
from nanoserve.backends.cpu.operations import CpuAttention, CpuLinear, CpuNorm, new_floats
from nanoserve.backends.cpu.packing import NOTHING, floats, pack
from nanoserve.backends.cpu.rounding import attention_balance
from nanoserve.backends.cpu.rows import (
    Array,
    padded,
    sigmoid_rows,
    soft_cap_rows,
)
from nanoserve.model.config import AttentionSpec
from nanoserve.model.decoder import Layer
from nanoserve.model.formats import Affine
from nanoserve.model.ops import (
    SIGMOID_FORMS,
    SWIGLU_LIMITS,
    Activation,
    Norm,
    Rotary,
)
from nanoserve.support.threads import torch_threads

SLAB_BYTES = 64 << 20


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
        self, layer: Affine, *, gate: Affine | None = None, activation: Activation | None = None
    ) -> CpuLinear:
        layers = [gate, layer] if gate else [layer]
        weights, codes = pack(layers, self.traits.integers, self.empty, self.threads)
        terms: tuple[float, ...] = (0.0, 0.0)
        if activation:
            terms = linear.GELU_TERMS if activation == "gelu" else SIGMOID_FORMS[activation]
        packed = linear.Packed(
            weights=weights,
            gated=gate is not None,
            norm=NOTHING,
            eps=0.0,
            keeps_norm=False,
            linear_term=terms[0],
            cubic_term=terms[1],
            is_exact_gelu=activation == "gelu",
            limit=SWIGLU_LIMITS.get(activation, 0.0),
            addend=linear.NO_ADDEND,
        )
        return CpuLinear(packed, codes, layer.matrix.shape, self.threads)

    def fuse(self, layers: Sequence[Layer]) -> CpuLayers | None:
        return fuse(layers, self.threads)

    def norm(self, norm: Norm) -> CpuNorm:
        return CpuNorm(norm)

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary:
        (rates,) = floats(frequencies)

        def cos_sin(positions: Tensor) -> Tensor:
            out = new_floats(len(positions), 2, len(rates))
            store.rotation(positions.numpy(), rates, float(scale), out)
            return torch.from_numpy(out)

        return cos_sin

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: QkvWeights | None = None,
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
        sampling.sample(logits.numpy(), *filters, settings.keys.numpy(), tokens, self.threads)
        return torch.from_numpy(tokens)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        soft_cap_rows(logits.numpy(), cap)
        return logits

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        sampling.log_softmax(logits.numpy(), out.numpy(), self.threads)
        return out
