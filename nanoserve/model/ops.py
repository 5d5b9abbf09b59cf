"""The operations in which the model is written. Each back end has its own version of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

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


class TokenOp(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A function of each row of x, plus the residual."""


# Is given a linear layer's input after the norm, and its result is added to the product before any
# activation. With a gate it has the gate's outputs, and then the layer's. See cpu/linear.py too.
Addend = Callable[[Tensor], Tensor]


class Linear(TokenOp, Protocol):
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


class Fused(Protocol):
    def __call__(
        self, x: Tensor, cos_sin: Sequence[Tensor], caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        """What the layers give, in the rows of the batch's `outputs`. It may overwrite x."""

    def forget_caches(self) -> None:
        """Keep no reference to those of the last call."""
