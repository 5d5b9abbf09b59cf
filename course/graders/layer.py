"""Grades the norm, RoPE, the MLP, and the layer that joins them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from course.graders.tensors import Requests, Sizes, numbers, random_tensor, written_out
from course.history import Action, Case, Play, shrinks_to
from nanoserve.backends import paged_attention
from nanoserve.backends.reference import ReferenceLinear, ReferenceRotary
from nanoserve.model.config import AttentionSpec
from nanoserve.model.decoder import Layer, Mlp, SelfAttention
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm

HIDDEN = 4
EPS = 0.1  # large, so that a misplaced one shows
ROWS = "token, feature"
UNCHANGED = "Build a new tensor: the caller still needs x."


def _linear(seed: int, outputs: int, inputs: int) -> Affine:
    return Affine(random_tensor(seed, outputs, inputs) / 2, None)


def _norm(seed: int, features: int = HIDDEN, *, has_bias: bool = False) -> Norm:
    bias = random_tensor(seed + 1, features) if has_bias else None
    return Norm(random_tensor(seed, features), EPS, bias)


def _mlp(post_norm: Norm | None) -> Mlp:
    return Mlp(
        gate_up=ReferenceLinear(_linear(1, 6, HIDDEN), _linear(2, 6, HIDDEN), "silu"),
        down=ReferenceLinear(_linear(3, HIDDEN, 6), None, None),
        post_norm=post_norm,
    )


@dataclass(frozen=True)
class NormCase(Case):
    tokens: int = shrinks_to(1)
    features: int = shrinks_to(2)
    has_bias: bool = shrinks_to(False)
    has_residual: bool = shrinks_to(False)
    dtype: torch.dtype = shrinks_to(torch.float32)

    def setting(self) -> str:
        norm = _norm(1, self.features, has_bias=self.has_bias)
        bias = None if norm.bias is None else written_out(norm.bias)
        return f"A norm with weight {written_out(norm.weight)}, eps {EPS} and bias {bias}."

    def play(self) -> Play:
        x = random_tensor(0, self.tokens, self.features).to(self.dtype)
        residual = random_tensor(3, *x.shape).to(self.dtype) if self.has_residual else None
        added = "" if residual is None else f", residual={written_out(residual)}"
        yield Action(f"norm({written_out(x)}{added}), in {self.dtype}")
        result = _norm(1, self.features, has_bias=self.has_bias)(x, residual)
        hint = (
            "Each token's row is normed by itself, with eps under the root. Only a norm with a "
            "bias subtracts the mean. The residual is added last, and the result has x's type."
        )
        yield numbers("the norm's result", result, ROWS, hint)
        yield numbers("x after the norm", x, ROWS, UNCHANGED)


@dataclass(frozen=True)
class RopeCase(Case):
    tokens: int = shrinks_to(1)
    heads: int = shrinks_to(1)
    pairs: int = shrinks_to(1)
    unrotated: int = shrinks_to(0)
    dtype: torch.dtype = shrinks_to(torch.float32)

    def setting(self) -> str:
        return f"Heads of size {2 * self.pairs + self.unrotated}, with pairs={self.pairs}."

    def play(self) -> Play:
        x = random_tensor(0, self.tokens, self.heads, 2 * self.pairs + self.unrotated)
        x = x.to(self.dtype)
        rotary = ReferenceRotary(0.5 ** torch.arange(self.pairs), 1.0)
        cos_sin = rotary(torch.arange(1, 1 + self.tokens))
        yield Action(f"_rotate({written_out(x)}, cos_sin={written_out(cos_sin)}), in {self.dtype}")
        result = paged_attention._rotate(x, cos_sin)
        hint = (
            "Dimension i is paired with i + pairs, and (a, b) becomes (a cos - b sin, b cos + a "
            "sin). Any later dimensions stay as they are, and the result has x's type."
        )
        yield numbers("the rotated heads", result, "token, head, dimension", hint)
        yield numbers("x after RoPE", x, "token, head, dimension", UNCHANGED)


@dataclass(frozen=True)
class MlpCase(Case):
    tokens: int = shrinks_to(1)
    has_residual: bool = shrinks_to(False)
    has_post_norm: bool = shrinks_to(False)

    def setting(self) -> str:
        return f"An MLP {'with' if self.has_post_norm else 'without'} a post-norm."

    def play(self) -> Play:
        x = random_tensor(0, self.tokens, HIDDEN)
        residual = random_tensor(4, *x.shape) if self.has_residual else None
        yield Action("mlp(x, residual)" if self.has_residual else "mlp(x)")
        result = _mlp(_norm(5) if self.has_post_norm else None)(x, residual)
        hint = "First gate_up, then down, then any post-norm. The residual is added once, last."
        yield numbers("the MLP's result", result, ROWS, hint)


@dataclass(frozen=True)
class LayerCase(Case):
    tokens: int = shrinks_to(1)
    has_norms: bool = shrinks_to(True)

    def setting(self) -> str:
        return "A Llama layer." if self.has_norms else "A layer whose two norms are None."

    def play(self) -> Play:
        inputs: dict[str, Tensor] = {}

        def watched(name: str, half: Callable[..., Tensor]) -> Any:
            def call(x: Tensor, *others: object, **named: object) -> Tensor:
                inputs[name] = x.clone()
                return half(x, *others, **named)

            return call

        spec = AttentionSpec(heads=2, kv_heads=1, head_size=2, scale=0.7)
        attention = SelfAttention(
            qkv=ReferenceLinear(_linear(6, 8, HIDDEN), None, None),
            paged_attention=paged_attention.PagedAttention(spec, None, None, None),
            out=ReferenceLinear(_linear(7, HIDDEN, 4), None, None),
            layer_group=0,
        )
        layer = Layer(
            attention_norm=_norm(8) if self.has_norms else None,
            attention=watched("attention", attention),
            mlp_norm=_norm(9) if self.has_norms else None,
            mlp=watched("mlp", _mlp(None)),
            rotary_index=0,
        )
        batch, _ = Requests(block_size=4).next_batch(Sizes(self.tokens))
        cos_sin = ReferenceRotary(torch.ones(1), 1.0)(batch.positions)
        cache = torch.zeros(Requests.NUM_BLOCKS, 2, 4, 1, 2)
        x = random_tensor(0, self.tokens, HIDDEN)
        yield Action(f"layer.forward({written_out(x)}, ...)")
        result = layer.forward(x, batch, cos_sin, cache)
        hint = "Attention reads attention_norm(x)."
        yield numbers("what attention is given", inputs.get("attention"), ROWS, hint)
        hint = "The MLP reads mlp_norm(x + attention). A residual is x itself, and not its norm."
        yield numbers("what the MLP is given", inputs.get("mlp"), ROWS, hint)
        hint = "The MLP's residual is x as the first half has left it, and not its norm."
        yield numbers("the layer's result", result, ROWS, hint)


def cases() -> Iterator[Case]:
    both = (False, True)
    for dtype in (torch.float32, torch.bfloat16):
        for has_bias, has_residual in product(both, both):
            yield NormCase(3, 4, has_bias, has_residual, dtype)
        yield RopeCase(3, 2, 4, 0, dtype)
        yield RopeCase(2, 2, 2, 3, dtype)
    for has_residual, has_post_norm in product(both, both):
        yield MlpCase(3, has_residual, has_post_norm)
    yield LayerCase(5, has_norms=True)
    yield LayerCase(5, has_norms=False)
