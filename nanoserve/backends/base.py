"""What a back end offers. Models are written once against this; the back end owns all layouts.

Activations are [tokens, features] tensors. No operation changes its inputs unless it says so,
but a linear layer may reuse its residual's memory.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor

from nanoserve.config import AttentionSpec

if TYPE_CHECKING:
    from nanoserve.backends.pages import Pages

NO_SLOT = -1  # a padding token's, whose KV is stored nowhere; only CUDA graphs pad


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's chunks, end to end. Every tensor is int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], for RoPE
    slots: Tensor  # [groups, tokens]: where each token's KV goes, as block * block size + offset
    starts: Tensor  # [chunks + 1]: chunk i is tokens starts[i] to starts[i + 1]
    lengths: Tensor  # [groups, chunks]: the slots that each chunk's last token sees
    tables: Tensor  # [groups, chunks, blocks], padded with zeros
    longest_chunk: int  # these two are upper bounds, which the host knows without waiting
    longest_context: int


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each row of logits."""

    temperature: Tensor  # [rows] float32; 0 is greedy
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32
    keys: Tensor  # [rows, 2] int64, each under 2**32: the key of `noise.bits`


@dataclass(frozen=True, slots=True)
class Affine:
    """A linear layer as a checkpoint stores it."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    scales: Tensor | None = None  # if the weights are int8: see `int8.py`


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm; or, with a bias, a layer norm, which first subtracts the mean."""

    weight: Tensor  # [features]
    eps: float
    bias: Tensor | None = None


Activation = Literal["silu", "gelu_tanh"]
# Both are x * sigmoid(a * x + b * x**3), so one kernel serves for either. These are a and b.
SIGMOID_FORMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}


def stack(*layers: Affine) -> Affine:
    """One layer whose outputs are those of all the layers, side by side."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    scales = [layer.scales for layer in layers if layer.scales is not None]
    weight = torch.cat([layer.weight for layer in layers])
    return Affine(weight, *(torch.cat(parts) if parts else None for parts in (biases, scales)))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a back end can do, for the rules in runner/compatibility.py."""

    graphs: bool = False  # a forward pass never waits for the device, and honours NO_SLOT
    capability: tuple[int, int] = (0, 0)  # the oldest card that it runs on
    min_block_size: int = 4
    max_head_size: float = math.inf
    head_multiple: int = 2
    half_only: bool = False  # model and cache must share one 16-bit type
    alibi: bool = True


class RowMap(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A function of each row of x, plus the residual."""


class Linear(RowMap, Protocol):
    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids]: the layer read as an embedding."""


class Rotary(Protocol):
    def __call__(self, positions: Tensor) -> Tensor:
        """RoPE's cosines and sines, [tokens, 2, pairs] in float32. Later dimensions stay."""


class Attention(Protocol):
    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Norm and rotate q and k, store k and v, and return q as [tokens, heads, head size]."""

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Each query's mix of the values in the slots up to its own, [tokens, heads * size]."""


class LayerOps(Protocol):
    """A layer of the model, as the operations that a back end made for it."""

    qkv: Linear
    attention: Attention
    out: RowMap
    up: Linear
    down: RowMap


class Fused(Protocol):
    def __call__(
        self, x: Tensor, cos_sin: Tensor, caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        """What the layers give one after another. It may overwrite x."""


class Backend(Protocol):
    name: str
    device: torch.device
    traits: Traits

    def running(self) -> AbstractContextManager[object]:
        """Operations are called inside this context."""

    def linear(
        self,
        layer: Affine,
        *,
        norm: Norm | None = None,
        gate: Affine | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        """Take a layer, and the norm that precedes it, into this back end's layout.

        With an activation it is activation(gate(x)) * layer(x), or with no gate
        activation(layer(x)), and takes no residual.
        """

    def norm(self, norm: Norm) -> RowMap: ...

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary: ...

    def attention(self, spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None) -> Attention: ...

    def fuse(self, layers: Sequence[LayerOps]) -> Fused | None:
        """A quicker way, if it has one, through all these layers."""

    def pages(self, spec: AttentionSpec) -> "Pages":
        """The further operations that KV policies need."""

    def block_shape(self, spec: AttentionSpec, block_size: int) -> tuple[int, ...]:
        """The shape of one layer's keys and values in one block."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Room for the cache. It may hold anything, NaN included."""

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Tensor:
        """One int64 token for each row of float32 logits.

        Greedy rows take the first largest logit. Others drop the tokens under `min_p` times the
        likeliest, then those that strictly likelier tokens already fill `top_p` for, and take the
        largest logit / temperature - log(-log(1 - v)), with v = (noise.bits + 0.5) / 2**32.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). It may overwrite the logits."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Wrapper:
    """Passes for the back end that it wraps. A subclass replaces some of the operations."""

    inner: Backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run PyTorch on `count` threads, and leave the program's own setting as it was."""
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
