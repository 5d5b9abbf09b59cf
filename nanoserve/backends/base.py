"""What a back end offers. Models are written once against this, and the back end owns all layouts.

Activations are [tokens, features] tensors. No operation changes its inputs unless it says so,
except that a linear layer may write its result over its residual.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from nanoserve.backends.formats import Affine
from nanoserve.config import AttentionSpec
from nanoserve.support.fork import claim_threads

NO_SLOT = -1  # in a slot mapping, for a padding token of a CUDA graph: its KV is not stored


class AttentionContext(NamedTuple):
    """What attention reads: which queries belong to each chunk, and which blocks hold its KV."""

    starts: Tensor  # [chunks + 1]: chunk i has the queries from starts[i] to starts[i + 1]
    lengths: Tensor  # [chunks]: how many slots each chunk's last query sees
    tables: Tensor  # [chunks, blocks], padded with any blocks
    longest_chunk: int  # these two are upper bounds, which the host knows without asking the GPU
    longest_context: int
    plan: object = None  # from the back end's `Planner`, if it has one and this is a whole batch


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's chunks, end to end. Every tensor is int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], for RoPE
    slot_mapping: Tensor  # [layer groups, tokens]: block * block size + offset, to store KV at
    starts: Tensor  # the rest is an `AttentionContext` for each layer group
    lengths: Tensor  # [layer groups, chunks]
    tables: Tensor  # [layer groups, chunks, blocks]
    drafts: Tensor  # [chunks]: see `Chunk.drafts`
    longest_chunk: int
    longest_context: int
    outputs: tuple[int, ...] = ()  # how many of each chunk's last rows are read, if not all are
    stage: object = None  # for `Fused`: attention to use in place of its own, in its own terms
    host_starts: Sequence[int] = ()  # `starts` and `lengths` again, for a `Planner`
    host_lengths: Sequence[Sequence[int]] = ()
    plans: Sequence[object] = ()  # what that made of them, for each layer group

    def context(self, layer_group: int) -> AttentionContext:
        own = self.lengths[layer_group], self.tables[layer_group]
        plan = self.plans[layer_group] if self.plans else None
        return AttentionContext(self.starts, *own, self.longest_chunk, self.longest_context, plan)


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each row of logits."""

    temperature: Tensor  # [rows] float32; 0 is greedy
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32
    keys: Tensor  # [rows, 2] int64, each under 2**32: the key of `noise.bits`


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm; or, with a bias, a layer norm, which first subtracts the mean."""

    weight: Tensor  # [features]
    eps: float
    bias: Tensor | None = None


Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
# All are x * sigmoid(a * x + b * x**3), so one kernel serves for them. These are a and b.
SIGMOID_FORMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
    "clamped_swiglu": (1.702, 0.0),
}
# gpt-oss's limits its gate from above, and multiplies by 1 + the value, which is limited both ways.
SWIGLU_LIMITS: dict[Activation | None, float] = {"clamped_swiglu": 7.0}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a back end can do, for the rules in loading/resolve.py."""

    graphs: bool = False  # can run in a CUDA graph: it never synchronises, and skips NO_SLOT
    invariant: bool = False  # it can make a row's bits independent of its batch
    capability: tuple[int, int] = (0, 0)  # of the oldest GPU that it runs on
    min_block_size: int = 4
    head_sizes: Container[int] = range(2, 2**31, 2)
    half_only: bool = False  # model and cache must share one 16-bit type
    alibi: bool = True
    unusual_attention: bool = True  # see `ModelConfig.unusual_attention`
    integers: bool = False  # it multiplies int16, and is fastest with a cache of that type


class RowMap(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A function of each row of x, plus the residual."""


# Is given a linear layer's input after the norm, and its result is added to the product before any
# activation. With a gate it has the gate's outputs, and then the layer's. See cpu/linear.py too.
Addend = Callable[[Tensor], Tensor]


class Linear(RowMap, Protocol):
    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids]: the layer read as an embedding."""


class Rotary(Protocol):
    def __call__(self, positions: Tensor) -> Tensor:
        """RoPE's cosines and sines, [tokens, 2, rotated pairs of dimensions] in float32.

        Attention also takes [tokens, 4, pairs], in which the last two rows are for the queries.
        """


class Attention(Protocol):
    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        """Norm and rotate q and k, store k and v, and return q as [tokens, heads, head size].

        If `qkv` has only queries, nothing is stored.
        """

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        """Causal attention over the cache, [tokens, heads * head size]."""


class Planner(Protocol):
    """For attention that must be prepared on the host before each step. Each runner has its own."""

    def __call__(self, batch: Batch, graph: Hashable | None) -> Sequence[object]:
        """A plan for each layer group. It is good until the next call.

        `graph` names the CUDA graph that will be recorded or replayed. Its batch then has the same
        tensors every time, ends in empty chunks, and must get plans that use the same memory.
        """


class Source(NamedTuple):
    """What makes a layer's q, k and v. A back end that rounds them can tell their sizes from it."""

    norm: Norm
    qkv: Affine
    rope_pairs: int


class LayerOps(NamedTuple):
    """The operations of a layer that is attention followed by a dense MLP or by experts."""

    qkv: RowMap
    attention: Attention
    out: RowMap
    up: RowMap | None  # these two are None if it has experts
    down: RowMap | None
    out_norm: RowMap | None  # these two, if they exist, come between a product and the residual
    down_norm: RowMap | None
    rope: int  # which of the model's different ropes it uses
    whole_qk_norms: tuple[RowMap, RowMap] | None = None  # these follow `qkv`
    experts: RowMap | None = None


class Fused(Protocol):
    def __call__(
        self, x: Tensor, cos_sin: Sequence[Tensor], caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        """What the layers give, in the rows of the batch's `outputs`. It may overwrite x."""

    def forget_caches(self) -> None:
        """Keep no reference to those of the last call."""


class Backend(Protocol):
    name: str
    device: torch.device
    traits: Traits

    def running(self) -> AbstractContextManager[object]:
        """Operations must be called inside this context."""

    def linear(
        self,
        layer: Affine,
        *,
        norm: Norm | None = None,
        gate: Affine | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        """Copy a layer, and the norm that precedes it, into this back end's layout.

        With an activation it computes activation(gate(x)) * layer(x), or activation(layer(x)) if
        there is no gate, and takes no residual.
        """

    def norm(self, norm: Norm) -> RowMap: ...

    def rotary(self, frequencies: Tensor, scale: float) -> Rotary: ...

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: Source | None = None,
        sinks: Tensor | None = None,
    ) -> Attention: ...

    def planner(self, layers: Sequence[AttentionSpec], caches: Sequence[Tensor]) -> Planner | None:
        """None, unless this back end's attention needs one."""

    def sigmoid(self, x: Tensor) -> Tensor: ...

    def fuse(self, layers: Sequence[LayerOps]) -> Fused | None:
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


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run PyTorch on `count` threads, and leave the program's own setting as it was."""
    if count > 1:
        claim_threads()
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
