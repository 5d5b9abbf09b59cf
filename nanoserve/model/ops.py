"""The batch that the model is given, and the operations in which the model is written.

Each back end has its own version of every operation. Activations are [tokens, features] tensors.
No operation changes its inputs unless it says so, except that it may overwrite its `residual`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch.nn.functional as F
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
    """One step's chunks, end to end. Its tensors are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], for RoPE
    slot_mapping: Tensor  # [layer groups, tokens]: block * block size + offset, to store KV at
    starts: Tensor  # [chunks + 1]: see `AttentionContext`
    lengths: Tensor  # [layer groups, chunks]
    drafts: Tensor  # [chunks]: see `Chunk.num_drafts`
    tables: Tensor  # [layer groups, chunks, blocks]
    longest_chunk: int
    longest_context: int
    num_rows_needed: Sequence[int] = ()  # for each chunk, how many of its last rows become logits
    needed_rows: Tensor | None = None  # their indices, in int64; or None if that is every row
    host_starts: Sequence[int] = ()  # `starts` and `lengths` again, as lists on the host
    host_lengths: Sequence[Sequence[int]] = ()
    attention_plans: Sequence[object] = ()  # for each layer group, if a kernel needs such metadata
    stage: object = None  # an attention kernel for `Fused` to call in place of its usual one

    def only_needed(self, rows: Tensor) -> Tensor:
        return rows if self.needed_rows is None else rows[self.needed_rows]

    def context(self, layer_group: int) -> AttentionContext:
        return AttentionContext(
            self.starts,
            self.lengths[layer_group],
            self.tables[layer_group],
            self.longest_chunk,
            self.longest_context,
            self.attention_plans[layer_group] if self.attention_plans else None,
        )


@dataclass(frozen=True, slots=True)
class Norm:
    """A norm's weights, and the norm in plain PyTorch."""

    weight: Tensor  # [features]
    eps: float
    bias: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Norm each row in float32, convert it to x's type, and add any residual."""
        weight = self.weight.float()
        if self.bias is None:  # RMS norm: x / sqrt(mean(x**2) + eps) * weight
            y = F.rms_norm(x.float(), weight.shape, weight, self.eps)
        else:  # layer norm: it subtracts the mean first, and adds the bias last
            y = F.layer_norm(x.float(), weight.shape, weight, self.bias.float(), self.eps)
        y = y.to(x.dtype)
        return y if residual is None else y + residual


Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"]
# All but the exact GELU are x * sigmoid(a * x + b * x**3), so one kernel serves. These are a and b.
SIGMOID_FORMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
    "clamped_swiglu": (1.702, 0.0),
}
# gpt-oss computes activation(min(gate, limit)) * (1 + clamp(value, -limit, limit)).
SWIGLU_LIMITS: dict[Activation | None, float] = {"clamped_swiglu": 7.0}


class TokenOp(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A function of each token's row of x, plus the residual."""


class Linear(TokenOp, Protocol):
    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids]: the layer read as an embedding."""


# From a linear layer's input to each token's LoRA update, which is added before any activation.
# With a gate, the update has the gate's outputs and then the layer's.
Addend = Callable[[Tensor], Tensor]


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
        """Attention over the cache, [tokens, heads * head size]."""


class Fused(Protocol):
    """All layers in one kernel."""

    def __call__(
        self, x: Tensor, cos_sin: Sequence[Tensor], caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        """What the layers give, in the rows that the batch needs. It may overwrite x."""

    def forget_caches(self) -> None:
        """Keep no reference to the caches of the last call."""
