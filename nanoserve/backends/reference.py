"""The `reference` back end: every operation in plain PyTorch. The fast ones are tested against it.

On the CPU it computes in float32. Elsewhere it computes in the weights' type. The first half of
this file runs in every step, and the second half makes the operations while the model loads.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends import noise
from nanoserve.backends.base import Planner, SamplingBatch, Traits
from nanoserve.backends.paged_attention import PagedAttention
from nanoserve.model import ops
from nanoserve.model.config import AttentionSpec
from nanoserve.model.decoder import Layer
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation, Norm
from nanoserve.step import NO_TOKEN
from nanoserve.support.threads import torch_threads


@dataclass(frozen=True)
class ReferenceLinear:
    layer: Affine
    gate: Affine | None
    activation: Activation | None
    addend: ops.Addend | None = None  # computes each token's LoRA update

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = _project(x, self.layer)
        gate = _project(x, self.gate) if self.gate else None
        if self.addend:
            update = self.addend(x)
            width = y.shape[1]
            y = y + update[:, -width:]
            if gate is not None:
                gate = gate + update[:, :width]
        if self.activation:
            y = _activate(self.activation, y) if gate is None else _gated(self.activation, gate, y)
        return y if residual is None else y + residual

    def rows(self, ids: Tensor) -> Tensor:
        rows = embed(self.layer, ids)
        return rows.float() if rows.is_cpu else rows


def _project(x: Tensor, layer: Affine) -> Tensor:
    """x @ weight.T + bias. Quantised weights are first turned into floats."""
    weight = layer.weight if isinstance(layer.weight, Tensor) else layer.weight.dense()
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return F.linear(x, weight.to(x.dtype), bias)


def _activate(activation: Activation, x: Tensor) -> Tensor:
    form = "tanh" if activation == "gelu_tanh" else "none"
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=form)


def _gated(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    limit = ops.SWIGLU_LIMITS.get(activation)
    if limit is None:
        return _activate(activation, gate) * value
    slope, _ = ops.SIGMOID_FORMS[activation]
    gate = gate.clamp(max=limit)
    return gate * (gate * slope).sigmoid() * (value.clamp(-limit, limit) + 1)


def embed(layer: Affine, ids: Tensor) -> Tensor:
    if isinstance(layer.weight, Tensor):
        return F.embedding(ids, layer.weight)
    return layer.weight.take_outputs(ids).dense()


@dataclass(frozen=True)
class ReferenceRotary:
    frequencies: Tensor  # [pairs], in radians per position
    scale: float

    def __call__(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self.frequencies  # [tokens, pairs]
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.scale


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocabulary]: a hash of each row's key and each token's id, with no generator state."""
    token_ids = torch.arange(vocab_size, device=keys.device)
    bits = noise.bits(token_ids, keys[:, :1], keys[:, 1:])
    uniform = (bits.double() + 0.5) / 2**32
    return -torch.log(-torch.log1p(-uniform))  # -log(-log(u)), with u = 1 - uniform


class ReferenceBackend:
    name = "reference"
    traits = Traits()

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads

    @contextmanager
    def running(self) -> Iterator[None]:
        gpu = nullcontext() if self.device.type == "cpu" else torch.cuda.device(self.device)
        with torch_threads(self.threads), gpu:
            yield

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Tensor:
        """A token for each row of logits, or NO_TOKEN if the row's largest is not finite.

        With Gumbel noise added, the largest score is a draw from the softmax of the scores.
        """
        greedy = settings.temperature == 0  # [rows]
        temperature = settings.temperature.masked_fill(greedy, 1)[:, None]
        largest = logits.amax(-1, keepdim=True)
        scores = (logits.double() - largest) / temperature  # [rows, vocabulary]

        # min-p: drop the tokens that are far less likely than the likeliest, whose score is 0.
        scores.masked_fill_(scores < settings.min_p.double().log()[:, None], -torch.inf)

        # top-p: keep the likeliest tokens, until their probabilities add up to top_p.
        top_p = settings.top_p[:, None]
        ordered = scores.sort(descending=True).values
        probabilities = ordered.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        num_kept = ((mass_before < top_p) | (top_p == 1)).sum(-1, keepdim=True)
        lowest_kept = ordered.gather(1, (num_kept - 1).clamp(min=0))
        scores.masked_fill_(scores < lowest_kept, -torch.inf)

        drawn = (scores + gumbel_noise(settings.keys, logits.shape[1])).argmax(-1)
        tokens = torch.where(greedy, logits.argmax(-1), drawn)
        return tokens.where(largest[:, 0].isfinite(), NO_TOKEN)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    # ---- While the model loads. `base.py` says what each method must do --------------------------

    def linear(
        self, layer: Affine, *, gate: Affine | None = None, activation: Activation | None = None
    ) -> ops.Linear:
        gate = gate.map(self._copy) if gate else None
        return ReferenceLinear(layer.map(self._copy), gate, activation)

    def norm(self, norm: Norm) -> ops.TokenOp:
        return self._copy_norm(norm)

    def rotary(self, frequencies: Tensor, scale: float) -> ops.Rotary:
        return ReferenceRotary(self._copy(frequencies), scale)

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: object = None,
        sinks: Tensor | None = None,
    ) -> ops.Attention:
        q_norm, k_norm, slopes = self._attention_weights(spec, qk_norms)
        sinks = None if sinks is None else self._copy(sinks.float())
        return PagedAttention(spec, q_norm, k_norm, slopes, sink_scores=sinks)

    def planner(self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]) -> Planner | None:
        return None

    def fuse(self, layers: Sequence[Layer]) -> None:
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

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)  # the original may map the checkpoint's file

    def _copy_norm(self, norm: Norm) -> Norm:
        bias = None if norm.bias is None else self._copy(norm.bias)
        return Norm(self._copy(norm.weight), norm.eps, bias)

    def _attention_weights(
        self, spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None
    ) -> tuple[Norm | None, Norm | None, Tensor | None]:
        q_norm, k_norm = map(self._copy_norm, qk_norms) if qk_norms else (None, None)
        slopes = torch.tensor(spec.alibi_slopes, dtype=torch.float32)
        return q_norm, k_norm, self._copy(slopes) if spec.alibi_slopes else None
