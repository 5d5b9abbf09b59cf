"""How a family reads a checkpoint's tensors, and the records in which it hands them over."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.backends.base import Norm
from nanoserve.backends.formats import Affine, Matrix


class Weights(ABC):
    stored_dtype: torch.dtype  # of most of the weights
    dtype: torch.dtype | None = None  # if set, every tensor is converted to it

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint itself stores this tensor."""

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    def warn_of_unread(self) -> None:  # noqa: B027
        """Call it once the model is built."""

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        """A linear layer's weight, if it is stored quantised. `tensor` gives it as floats."""
        return None

    def affine(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Affine:
        shaped = f"{name}.weight", outputs, inputs
        weight = self.packed(*shaped) or self.tensor(*shaped)
        return Affine(weight, self.tensor(f"{name}.bias", outputs) if bias else None)


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    """x + post_norm(out(attend(qkv(norm(x)))))."""

    norm: Norm
    qkv: Affine  # all queries, then all keys, then all values
    qk_norms: tuple[Norm, Norm] | None = None  # over each head, before RoPE
    out: Affine
    post_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class MlpWeights:
    """x + post_norm(down(act(gate(norm(x))) * up(norm(x)))). With no gate, `up` is activated."""

    norm: Norm
    gate: Affine | None = None
    up: Affine
    down: Affine
    post_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class OuterWeights:
    """What comes before the first layer, and after the last."""

    embedding: Affine
    positions: Affine | None = None  # learned, and added to the embedding
    embedding_norm: Norm | None = None
    norm: Norm
    head: Affine  # the same object as `embedding`, if they are tied
