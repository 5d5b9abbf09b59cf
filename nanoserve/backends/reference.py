"""The `reference` back end: every operation in plain PyTorch. The fast ones are tested against it.

On the CPU it computes in float32. Elsewhere it computes in the weights' type.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends import base, noise
from nanoserve.backends.base import LayerOps
from nanoserve.backends.norms import normalize
from nanoserve.backends.paged_attention import PagedAttention
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import (
    SIGMOID_FORMS,
    SWIGLU_LIMITS,
    Activation,
    Addend,
    Attention,
    Linear,
    Norm,
    Rotary,
    TokenOp,
)
from nanoserve.step import NO_TOKEN
from nanoserve.support.threads import torch_threads


def _project(x: Tensor, layer: Affine) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return F.linear(x, layer.matrix.dense().to(x.dtype), bias)


def _activate(activation: Activation, gate: Tensor, value: Tensor | None) -> Tensor:
    if (limit := SWIGLU_LIMITS.get(activation)) and value is not None:
        gate = gate.clamp(max=limit)
        slope = SIGMOID_FORMS[activation][0]
        return gate * (gate * slope).sigmoid() * (value.clamp(-limit, limit) + 1)
    gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
    return gate if value is None else gate * value


def embed(layer: Affine, ids: Tensor) -> Tensor:
    return layer.matrix.take_outputs(ids).dense()


@dataclass(frozen=True)
class ReferenceLinear:
    layer: Affine
    gate: Affine | None
    norm: Norm | None
    activation: Activation | None
    addend: Addend | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = normalize(x, self.norm)
        parts = [_project(x, layer) for layer in (self.gate, self.layer) if layer]
        if self.addend:
            parts = list(map(Tensor.add, parts, self.addend(x).chunk(len(parts), 1)))
        y = parts[0]
        value = parts[1] if self.gate else None
        if self.activation is not None:
            y = _activate(self.activation, y, value)
        return y if residual is None else y + residual

    def rows(self, ids: Tensor) -> Tensor:
        rows = embed(self.layer, ids)
        return rows.float() if rows.is_cpu else rows


class ReferenceBackend:
    name = "reference"
    traits = base.Traits()

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads

    @contextmanager
    def running(self) -> Iterator[None]:
        gpu = nullcontext() if self.device.type == "cpu" else torch.cuda.device(self.device)
        with torch_threads(self.threads), gpu:
            yield

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)  # the original may map the checkpoint's file

    def _own_norm(self, norm: Norm | None) -> Norm | None:
        if norm is None:
            return None
        return Norm(
            self._own(norm.weight), norm.eps, None if norm.bias is None else self._own(norm.bias)
        )

    def _attention_weights(
        self, spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None
    ) -> tuple[Norm | None, Norm | None, Tensor | None]:
        q_norm, k_norm = map(self._own_norm, qk_norms or (None, None))
        slopes = torch.tensor(spec.alibi_slopes, dtype=torch.float32)
        return q_norm, k_norm, self._own(slopes) if spec.alibi_slopes else None

    def linear(
        self,
        layer: Affine,
        *,
        norm: Norm | None = None,
        gate: Affine | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        own_gate = gate and gate.map(self._own)
        return ReferenceLinear(layer.map(self._own), own_gate, self._own_norm(norm), activation)

    def norm(self, norm: Norm) -> TokenOp:
        own = self._own_norm(norm)
        return lambda x, residual=None: normalize(x, own) + (0 if residual is None else residual)

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary:
        frequencies = self._own(frequencies)

        def cos_sin(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * frequencies
            return torch.stack([angles.cos(), angles.sin()], dim=1) * scale

        return cos_sin

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: object = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        own = None if sinks is None else self._own(sinks.float())
        return PagedAttention(spec, *self._attention_weights(spec, qk_norms), sink_scores=own)

    def planner(
        self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]
    ) -> base.Planner | None:
        return None

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def fuse(self, layers: Sequence[LayerOps]) -> None:
        return None

    def block_shape(
        self, spec: AttentionSpec, block_size: int, dtype: object = None
    ) -> tuple[int, ...]:
        return 2, block_size, spec.kv_heads, spec.head_size

    def padded_cache(self, memory: Tensor, spec: AttentionSpec) -> Tensor:
        shape = self.block_shape(spec, spec.block_size)
        return memory[:, : math.prod(shape)].view(-1, *shape)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sample(self, logits: Tensor, settings: base.SamplingBatch) -> Tensor:
        greedy = settings.temperature == 0
        temperature = settings.temperature.masked_fill(greedy, 1)[:, None]
        scaled = (logits.double() - logits.amax(-1, keepdim=True)) / temperature
        scaled.masked_fill_(scaled < settings.min_p.double().log()[:, None], -torch.inf)

        ordered = scaled.sort(descending=True).values
        probabilities = ordered.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        kept = ((mass_before < settings.top_p[:, None]) | (settings.top_p[:, None] == 1)).sum(-1)
        edge = ordered.gather(1, (kept[:, None] - 1).clamp(min=0))
        scaled.masked_fill_(scaled < edge, -torch.inf)

        tokens = torch.arange(logits.shape[1], device=logits.device)
        v = (noise.bits(tokens, settings.keys[:, :1], settings.keys[:, 1:]).double() + 0.5) / 2**32
        sampled = (scaled - (-(-v).log1p()).log()).argmax(-1)
        chosen = torch.where(greedy, logits.argmax(-1), sampled)
        return chosen.where(logits.amax(-1).isfinite(), NO_TOKEN)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)
