"""What a back end offers: the operations of `model/ops.py`, the cache's layout, and sampling."""

from collections.abc import Container, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nanoserve.model.config import AttentionSpec
from nanoserve.model.decoder import Layer
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation, Attention, Batch, Fused, Linear, Norm, Rotary, TokenOp


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each row of logits."""

    temperature: Tensor  # [rows] float32; 0 is greedy
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32
    top_k: Tensor  # [rows] int64; 0 keeps all. See `Traits.top_k`
    keys: Tensor  # [rows, 2] int64, each under 2**32: the key of `noise.bits`

    def take(self, rows: Tensor) -> "SamplingBatch":
        return SamplingBatch(
            self.temperature[rows],
            self.top_p[rows],
            self.min_p[rows],
            self.top_k[rows],
            self.keys[rows],
        )


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a back end can do, for the rules in loading/resolve.py."""

    graphs: bool = False  # can run in a CUDA graph: it never synchronises, and skips NO_SLOT
    # Its attention divides work by the batch's longest chunk and context, which a graph freezes.
    splits_by_bounds: bool = False
    top_k: bool = False  # its `sample` applies top-k. Others get logits that are cut already
    invariant: bool = False  # it can make a row's bits independent of its batch
    capability: tuple[int, int] = (0, 0)  # of the oldest GPU that it runs on
    min_block_size: int = 4
    head_sizes: Container[int] = range(2, 2**31, 2)
    half_only: bool = False  # model and cache must share one 16-bit type
    alibi: bool = True
    attention_extras: bool = True  # see `ModelConfig.attention_extras`
    integers: bool = False  # it multiplies int16, and is fastest with a cache of that type


class Planner(Protocol):
    """For attention that must be prepared on the host before each step. Each worker has its own."""

    def __call__(self, batch: Batch, graph: Hashable | None) -> Sequence[object]:
        """A plan for each layer group. It is good until the next call.

        `graph` names the CUDA graph that will be recorded or replayed. Its batch then has the same
        tensors every time, ends in empty chunks, and must get plans that use the same memory.
        """


class QkvWeights(NamedTuple):
    """A back end that rounds q, k and v predicts the size of each channel from these weights."""

    norm: Norm
    qkv: Affine
    rope_pairs: int


class Backend(Protocol):
    name: str
    device: torch.device
    threads: int  # of the host
    traits: Traits

    def running(self) -> AbstractContextManager[object]:
        """Operations must be called inside this context."""

    def linear(
        self, layer: Affine, *, gate: Affine | None = None, activation: Activation | None = None
    ) -> Linear:
        """Copy a layer into this back end's layout.

        With an activation it computes activation(gate(x)) * layer(x), or activation(layer(x)) if
        there is no gate, and takes no residual.
        """

    def norm(self, norm: Norm) -> TokenOp: ...

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary: ...

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: QkvWeights | None = None,
        sinks: Tensor | None = None,
    ) -> Attention: ...

    def planner(self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]) -> Planner | None:
        """None, unless this back end's attention needs one."""

    def sigmoid(self, x: Tensor) -> Tensor: ...

    def fuse(self, layers: Sequence[Layer]) -> Fused | None:
        """A faster way to run all these layers, if the back end has one."""

    def block_shape(
        self, spec: AttentionSpec, block_size: int, dtype: torch.dtype | None = None
    ) -> tuple[int, ...]:
        """The shape of one layer's keys and values in one block."""

    def padded_cache(self, memory: Tensor, spec: AttentionSpec) -> Tensor:
        """A layer's cache in [blocks, elements], where a block is larger than the layer needs."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for the cache. It may hold anything, NaN included."""

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Tensor:
        """One int64 token for each row of float32 logits.

        A greedy row takes its first largest logit. Another row drops the tokens less likely than
        `min_p` times the likeliest, and then each token whose strictly likelier tokens already add
        up to `top_p`. Of the rest it takes the largest logit / temperature - log(-log(1 - v)),
        with v = (noise.bits + 0.5) / 2**32. This is Gumbel-max sampling.

        A row that holds NaN, or whose largest logit is infinite, gets NO_TOKEN.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). A back end with graphs must do it in place."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...
