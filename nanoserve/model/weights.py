"""How a family reads a checkpoint's tensors, and the records in which it hands them over."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.model.formats import Affine, Matrix
from nanoserve.model.ops import Norm


class Weights(ABC):
    stored_dtype: torch.dtype  # of most of the weights
    stored_bytes: int | None = None  # of all that are needed, if the files' headers tell
    dtype: torch.dtype | None = None  # if set, every tensor is converted to it

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint itself stores this tensor."""

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    def check_all_read(self) -> None:  # noqa: B027
        """Once the model is built, refuse any unread tensor that should have changed it."""

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        """A linear layer's weight, if it is stored quantised. `tensor` gives it as floats."""
        return None

    def affine(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Affine:
        shaped = f"{name}.weight", outputs, inputs
        weight = self.packed(*shaped) or self.tensor(*shaped)
        return Affine(weight, self.tensor(f"{name}.bias", outputs) if bias else None)

    def embedding_and_head(self, name: str, *shape: int, tied: bool) -> tuple[Affine, Affine]:
        """If they are tied, a checkpoint may store either, or both."""
        names = [each for each in (name, "lm_head") if not tied or f"{each}.weight" in self]
        embedding, *rest = (self.affine(each, *shape) for each in names or [name])
        if not rest or (tied and rest[0].matrix.dense().equal(embedding.matrix.dense())):
            return embedding, embedding
        return embedding, rest[0]


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    """x + post_norm(out(attend(qkv(norm(x)))))."""

    norm: Norm | None
    qkv: Affine  # all queries, then all keys, then all values. With shared KV, only queries
    qk_norms: tuple[Norm, Norm] | None = None  # over each head, before RoPE
    out: Affine
    post_norm: Norm | None = None
    whole_qk_norms: tuple[Norm, Norm] | None = None  # over all heads together
    value_norm: Norm | None = None  # over each head
    sinks: Tensor | None = None  # [heads], if the layer has `learned_sinks`
    gate: Affine | None = None  # sigmoid(gate(norm(x))) multiplies what `attend` gives


@dataclass(frozen=True, kw_only=True)
class RecurrentWeights:
    """A Gated DeltaNet layer, in place of attention. See families/recurrent/state.py."""

    norm: Norm
    qkv: Affine
    convolution: Tensor  # [outputs of qkv, taps]
    gate: Affine
    rates: Affine  # for each head the strength of writing, and then for each its time step
    step_bias: Tensor  # [heads]
    log_decay: Tensor  # [heads]
    head_norm: Norm
    out: Affine


@dataclass(frozen=True, kw_only=True)
class MlpWeights:
    """x + post_norm(down(act(gate(norm(x))) * up(norm(x)))). With no gate, `up` is activated."""

    norm: Norm | None
    gate: Affine | None = None
    up: Affine
    down: Affine
    post_norm: Norm | None = None


class Expert(NamedTuple):
    gate: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """x + joint_norm(post_norm(experts(norm(x))) + sigmoid(beside_gate(norm(x))) * beside(x))."""

    norm: Norm
    router: Affine
    experts: Iterable[Expert]  # they are read one at a time
    router_norm: Norm | None = None  # if the router does not share `norm`
    scales: Tensor | None = None  # [experts], which multiply their weights
    post_norm: Norm | None = None
    beside: MlpWeights | None = None  # a dense MLP, without its residual
    beside_gate: Affine | None = None
    joint_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class LayerEnd:
    """Gemma 4's: scale * (x + norm(out(act(gate(x)) * the token's embedding for this layer)))."""

    scale: float
    gate: Affine | None = None  # without per-layer embeddings, only the scale applies
    out: Affine | None = None
    norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    """For each token and layer: norm(projection(embedding)) + scale * table[token]."""

    table: Affine  # [vocabulary, layers * size]
    scale: float
    projection: Affine
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class OuterWeights:
    """What comes before the first layer, and after the last."""

    embedding: Affine
    positions: Affine | None = None  # learned, and added to the embedding
    embedding_norm: Norm | None = None
    norm: Norm
    head: Affine  # the same object as `embedding`, if they are tied
    layer_embeddings: LayerEmbeddings | None = None
