"""The `reference` back end: every operation in plain PyTorch. The fast ones are tested against it.

On the CPU it computes in float32. Elsewhere it computes in the weights' type.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends import noise
from nanoserve.backends.base import (
    Activation,
    Affine,
    Attention,
    Batch,
    LayerOps,
    Linear,
    Norm,
    Rotary,
    RowMap,
    SamplingBatch,
    Traits,
    torch_threads,
)
from nanoserve.backends.int8 import widen
from nanoserve.backends.pages import Pages
from nanoserve.config import AttentionSpec

QUERY_TILE = 64  # bounds the matrix of scores


def _widen_on_cpu(x: Tensor) -> Tensor:
    return x.float() if x.is_cpu else x


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide, weight = x.float(), norm.weight.float()
    if norm.bias is None:
        return F.rms_norm(wide, weight.shape, weight, norm.eps).to(x.dtype)
    return F.layer_norm(wide, weight.shape, weight, norm.bias.float(), norm.eps).to(x.dtype)


def _project(x: Tensor, layer: Affine) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return F.linear(x, widen(layer.weight, layer.scales).to(x.dtype), bias)


def embed(layer: Affine, ids: Tensor) -> Tensor:
    scales = None if layer.scales is None else F.embedding(ids, layer.scales)
    return widen(F.embedding(ids, layer.weight), scales)


@dataclass(frozen=True)
class ReferenceLinear:
    layer: Affine
    gate: Affine | None
    norm: Norm | None
    activation: Activation | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = normalize(x, self.norm)
        y = _project(x, self.layer)
        if self.activation is not None:
            activate = F.silu if self.activation == "silu" else partial(F.gelu, approximate="tanh")
            y = activate(y) if self.gate is None else activate(_project(x, self.gate)) * y
        return y if residual is None else y + residual

    def rows(self, ids: Tensor) -> Tensor:
        return _widen_on_cpu(embed(self.layer, ids))


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].unbind(2)  # each [tokens, 1, pairs]
    pairs = cos_sin.shape[2]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def adjust_scores(
    scores: Tensor, spec: AttentionSpec, slopes: Tensor | None, own_slots: Tensor, slots: Tensor
) -> Tensor:
    """Cap, bias and mask `scores`, [KV head, group, query, key], by the slots of both."""
    distance = own_slots[:, None] - slots
    if spec.soft_cap is not None:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    if slopes is not None:
        scores = scores - slopes.view(spec.kv_heads, -1, 1, 1) * distance
    hidden = distance < 0
    if spec.window is not None:
        hidden |= (distance >= spec.window) & (slots >= spec.sinks)
    return scores.masked_fill(hidden, -torch.inf)


@dataclass(frozen=True)
class ReferenceAttention:
    """The cache is [block, 2, slot, KV head, head size]: keys, then values."""

    spec: AttentionSpec
    q_norm: Norm | None
    k_norm: Norm | None
    slopes: Tensor | None  # [heads] float32, for ALiBi

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        spec, block_size = self.spec, cache.shape[2]
        heads = qkv.unflatten(1, (-1, spec.head_size))
        q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        kv = torch.stack([_rotate(normalize(k, self.k_norm), cos_sin), v], dim=1)
        limit = min(torch.finfo(cache.dtype).max, torch.finfo(kv.dtype).max)
        slots = batch.slots[spec.group]
        cache[slots // block_size, :, slots % block_size] = kv.clamp(-limit, limit).to(cache.dtype)
        return _rotate(normalize(q, self.q_norm), cos_sin)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        spec, block_size, starts = self.spec, cache.shape[2], batch.starts.tolist()
        grouped = queries.float().unflatten(1, (spec.kv_heads, -1))  # [tokens, KV head, group, d]
        out = torch.empty_like(grouped)
        for i, length in enumerate(batch.lengths[spec.group].tolist()):
            first_slot = length - (starts[i + 1] - starts[i])
            oldest = 0 if spec.window is None else max(0, first_slot - spec.window + 1)
            slots = torch.arange(oldest - min(spec.sinks, oldest), length, device=cache.device)
            slots = torch.where(slots < oldest, slots - slots[0], slots)  # the sinks come first
            blocks = batch.tables[spec.group, i, slots // block_size]
            keys, values = cache[blocks, :, slots % block_size].float().unbind(1)
            for first in range(starts[i], starts[i + 1], QUERY_TILE):
                rows = slice(first, min(first + QUERY_TILE, starts[i + 1]))
                own_slots = slots[first - starts[i + 1] :][:QUERY_TILE]
                scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], keys) * spec.scale
                scores = adjust_scores(scores, spec, self.slopes, own_slots, slots)
                out[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values)
        return out.flatten(1).to(queries.dtype)


class ReferenceBackend:
    name = "reference"
    traits = Traits()

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads = device, threads

    @contextmanager
    def running(self) -> Iterator[None]:
        card = nullcontext() if self.device.type == "cpu" else torch.cuda.device(self.device)
        with torch_threads(self.threads), card:
            yield

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)  # the original may map the checkpoint's file

    def _own_layer(self, layer: Affine) -> Affine:
        bias, scales = (None if x is None else self._own(x) for x in (layer.bias, layer.scales))
        return Affine(self._own(layer.weight), bias, scales)

    def _own_norm(self, norm: Norm | None) -> Norm | None:
        if norm is None:
            return None
        return Norm(
            self._own(norm.weight), norm.eps, None if norm.bias is None else self._own(norm.bias)
        )

    def _own_extras(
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
        own_gate = gate and self._own_layer(gate)
        return ReferenceLinear(self._own_layer(layer), own_gate, self._own_norm(norm), activation)

    def norm(self, norm: Norm) -> RowMap:
        own = self._own_norm(norm)
        return lambda x, residual=None: normalize(x, own) + (0 if residual is None else residual)

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary:
        frequencies = self._own(frequencies)

        def cos_sin(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * frequencies
            return torch.stack([angles.cos(), angles.sin()], dim=1) * scale

        return cos_sin

    def attention(self, spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None) -> Attention:
        return ReferenceAttention(spec, *self._own_extras(spec, qk_norms))

    def fuse(self, layers: Sequence[LayerOps]) -> None:
        return None

    def pages(self, spec: AttentionSpec) -> Pages:
        return Pages(self, spec)

    def block_shape(self, spec: AttentionSpec, block_size: int) -> tuple[int, ...]:
        return 2, block_size, spec.kv_heads, spec.head_size

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Tensor:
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
        return torch.where(greedy, logits.argmax(-1), sampled)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)
