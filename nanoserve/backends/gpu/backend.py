"""The `triton` back end: the reference's weights and cache layout, with fused kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends import base
from nanoserve.backends.gpu import attention, dense, elementwise, sampling
from nanoserve.backends.gpu.device import Gpu, open_gpu
from nanoserve.backends.gpu.tiles import has_tensor_cores
from nanoserve.backends.paged_attention import PagedAttention
from nanoserve.backends.reference import ReferenceBackend, embed
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine, FloatMatrix
from nanoserve.model.ops import (
    Activation,
    Addend,
    Attention,
    AttentionContext,
    Linear,
    Norm,
    TokenOp,
)


@dataclass(frozen=True)
class TritonLinear:
    layer: Affine
    activation: Activation | None
    gated: bool
    gpu: Gpu
    addend: Addend | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        matrix = self.layer.matrix
        bias = self.layer.bias
        added = self.addend(x) if self.addend else None
        if not isinstance(matrix, FloatMatrix):
            y = matrix.kernel_for("triton")(self.gpu, x, matrix, bias)
        elif self.gpu.invariant or self._gains_by_fusing(x):
            fused = bias, residual, self.activation, self.gated, added
            return dense.product(self.gpu, x, matrix.values, *fused)
        elif residual is None:
            y = F.linear(x, matrix.values, bias)
        else:  # cuBLAS adds the product to the residual in place, which saves a kernel
            y = residual.addmm_(x, matrix.values.T)
            residual = None
            y = y if bias is None else y.add_(bias)
        y = y if added is None else y.add_(added)
        if self.activation:
            return elementwise.activate(y, self.activation, gated=self.gated)
        return y if residual is None else residual.add_(y)

    def _gains_by_fusing(self, x: Tensor) -> bool:
        """With more rows, or without tensor cores, cuBLAS saves more than a launch costs."""
        is_quick = len(x) <= dense.FEW_ROWS and has_tensor_cores(self.gpu.capability, x.dtype)
        return is_quick and self.activation is not None

    def rows(self, ids: Tensor) -> Tensor:
        return embed(self.layer, ids)


@dataclass(frozen=True)
class TritonAttention(PagedAttention):
    gpu: Gpu

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        return elementwise.rotate_and_store(
            self.spec, self.q_norm, self.k_norm, qkv, cos_sin, slot_mapping, cache
        )

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        return attention.attend(
            self.spec, self.slopes, queries, cache, context, self.gpu, sink_scores=self.sink_scores
        )


class TritonBackend(ReferenceBackend):
    name = "triton"
    traits = base.Traits(graphs=True, invariant=True, top_k=True, head_sizes=range(2, 513, 2))

    def __init__(self, device: torch.device, threads: int, invariant: bool = False) -> None:
        super().__init__(device, threads)
        self.gpu = open_gpu(device, self.name, invariant)

    def linear(
        self, layer: Affine, *, gate: Affine | None = None, activation: Activation | None = None
    ) -> Linear:
        both = layer.map(self._copy)
        if gate:
            both = gate.map(self._copy).stack(both)
        return TritonLinear(both.map(Tensor.contiguous), activation, gate is not None, self.gpu)

    def norm(self, norm: Norm) -> TokenOp:
        on_device = self._copy_norm(norm)
        return lambda x, residual=None: elementwise.normalize(x, on_device, residual)

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: object = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        q_norm, k_norm, slopes = self._attention_weights(spec, qk_norms)
        sinks = None if sinks is None else self._copy(sinks.float())
        return TritonAttention(spec, q_norm, k_norm, slopes, self.gpu, sink_scores=sinks)

    def sample(self, logits: Tensor, settings: base.SamplingBatch) -> Tensor:
        return sampling.sample(logits, settings)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return sampling.log_softmax(logits) if self.gpu.invariant else logits.log_softmax(-1)
