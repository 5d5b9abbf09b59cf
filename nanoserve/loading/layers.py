"""Builds one layer: a mixer, which is attention or a recurrence; and an MLP, dense or of experts.

Anything beyond Llama's layer is composed here from the back end's operations.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanoserve.backends.base import LayerOps, Source
from nanoserve.families.llama import Llama
from nanoserve.families.variants import layer_weights
from nanoserve.loading.parts import Parts
from nanoserve.model.decoder import Layer, LayerInputs, Mlp, SelfAttention
from nanoserve.model.ops import TokenOp
from nanoserve.model.weights import (
    AttentionWeights,
    Expert,
    ExpertWeights,
    MlpWeights,
    RecurrentWeights,
    Weights,
)

Mixer = Callable[[Tensor, LayerInputs], Tensor]
Plain = dict[str, Any] | None  # fields of `LayerOps`, if that can describe the part


def load_layer(
    family: Llama, weights: Weights, parts: Parts, i: int
) -> tuple[Layer, LayerOps | None]:
    """The layer; and its operations, unless it has more than a back end could fuse."""
    first, second = layer_weights(family, weights, i)
    mixer, a = (
        _attention(first, parts, i)
        if isinstance(first, AttentionWeights)
        else _recurrent(first, parts, i)
    )
    mlp, b = (
        _mlp(second, parts, i) if isinstance(second, MlpWeights) else _experts(second, parts, i)
    )
    rope = list(dict.fromkeys(parts.config.ropes)).index(parts.config.ropes[i])
    return Layer(mixer, mlp), LayerOps(**a, **b, rope=rope) if a and b else None


def then(product: TokenOp, norm: TokenOp | None) -> TokenOp:
    return (lambda x, residual=None: norm(product(x), residual)) if norm else product


def _attention(w: AttentionWeights, parts: Parts, i: int) -> tuple[Mixer, Plain]:
    backend = parts.backend
    spec = parts.config.layers[i]
    whole = parts.whole.layers[i]
    role: Any = "whole" if w.whole_qk_norms else "qkv"
    stored = parts.transformed(w.qkv, role, i)
    pairs = len(parts.config.ropes[i].frequencies)
    # With further norms, or another layer's keys, the weights do not tell the channels' sizes.
    shares = any(other.kv_from is not None for other in parts.config.layers)
    telling = not (w.whole_qk_norms or w.value_norm or shares)
    source = Source(w.norm, stored, pairs) if w.norm and telling else None
    sinks = (
        None if w.sinks is None else w.sinks[parts.own_rows((whole.heads, 1)).to(w.sinks.device)]
    )
    qkv: TokenOp = parts.product(stored, role, i, norm=w.norm)
    attention = backend.attention(spec, w.qk_norms, source, sinks)
    out = parts.linear(w.out, "out", i)
    ops: dict[str, Any] = {
        "qkv": qkv,
        "attention": attention,
        "out": out,
        "out_norm": parts.norm(w.post_norm),
    }
    if w.whole_qk_norms:
        ops["whole_qk_norms"] = norms = tuple(map(backend.norm, w.whole_qk_norms))
        qkv = _with_whole_norms(qkv, norms, parts, i)
    if w.value_norm:
        qkv = _with_value_norm(qkv, backend.norm(w.value_norm), spec.kv_heads, spec.head_size)
    mixer = SelfAttention(qkv, attention, then(out, ops["out_norm"]))
    if w.gate is None:
        return mixer, None if w.value_norm else ops
    gate = parts.linear(w.gate, "up", i, norm=w.norm)

    def gated(x: Tensor, inputs: LayerInputs) -> Tensor:
        attended = attention.attend(mixer.store_kv(x, inputs), inputs.cache, inputs.context)
        return mixer.out(attended * backend.sigmoid(gate(x)), residual=x)

    return gated, None


def _with_whole_norms(qkv: TokenOp, norms: tuple[TokenOp, ...], parts: Parts, i: int) -> TokenOp:
    """The norms need all heads, so every rank computes them all, and then keeps its own."""
    spec = parts.whole.layers[i]
    runs = [(heads, spec.head_size) for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    own = parts.own_rows(*runs).to(parts.backend.device)

    def normed(x: Tensor, residual: Tensor | None = None) -> Tensor:
        q, k, v = torch.split(qkv(x), [heads * size for heads, size in runs], 1)
        return torch.cat([norms[0](q.contiguous()), norms[1](k.contiguous()), v], 1)[:, own]

    return normed


def _with_value_norm(qkv: TokenOp, norm: TokenOp, kv_heads: int, size: int) -> TokenOp:
    def normed(x: Tensor, residual: Tensor | None = None) -> Tensor:
        values = (y := qkv(x))[:, -kv_heads * size :]
        values.copy_(norm(values.contiguous().view(-1, size)).view(values.shape))
        return y

    return normed


def _recurrent(w: RecurrentWeights, parts: Parts, i: int) -> tuple[Mixer, Plain]:
    spec = parts.whole.layers[i]
    keys = (spec.kv_heads, spec.state_key_size)
    values = (spec.heads, spec.head_size)
    rows = parts.own_rows(keys, keys, values).to(w.convolution.device)
    heads = parts.own_rows((spec.heads, 1)).to(rows.device)
    both = w.qkv.take_outputs(rows).stack(w.gate.take_outputs(parts.own_rows(values)))
    project = parts.linear(both, "whole", i, norm=w.norm)
    out = parts.linear(w.out, "out", i)
    # The rates are few, and an error in them grows from token to token. So they are never rounded.
    own_rates = w.rates.take_outputs(torch.cat([heads, spec.heads + heads]))
    rates = parts.adapted(parts.backend.linear(own_rates, norm=w.norm), i)
    own = replace(
        w,
        convolution=w.convolution[rows],
        step_bias=w.step_bias[heads],
        log_decay=w.log_decay[heads],
    )
    recurrence = parts.kinds.recurrence(parts.backend, parts.config.layers[i], own, parts.places[i])

    def mix(x: Tensor, inputs: LayerInputs) -> Tensor:
        return out(recurrence(project(x), rates(x), inputs.cache, inputs.batch), residual=x)

    return mix, None


def _mlp(w: MlpWeights, parts: Parts, i: int) -> tuple[Mlp, Plain]:
    up = parts.linear(w.up, "up", i, w.gate, norm=w.norm, activation=parts.config.activation)
    down = parts.linear(w.down, "down", i)
    norm = parts.norm(w.post_norm)
    return Mlp(up, then(down, norm)), {"up": up, "down": down, "down_norm": norm}


def _experts(w: ExpertWeights, parts: Parts, i: int) -> tuple[Callable[[Tensor], Tensor], Plain]:
    def transformed(expert: Expert) -> Expert:
        gate, up = (parts.transformed(layer, "up", i) for layer in (expert.gate, expert.up))
        return Expert(gate, up, parts.transformed(expert.down, "down", i))

    experts = parts.wrapped(parts.experts(w, map(transformed, w.experts), i), "down")
    experts = then(experts, parts.norm(w.post_norm))
    if w.beside is None:
        ops = {"up": None, "down": None, "down_norm": None, "experts": experts}
        # A kernel for all layers does not tell the experts which tokens their rows are.
        return lambda x: experts(x, residual=x), None if parts.has_adapters else ops
    dense = _mlp(w.beside, parts, i)[0]
    joint_norm = parts.norm(w.joint_norm)
    gate = w.beside_gate and parts.adapted(parts.backend.linear(w.beside_gate, norm=w.norm), i)

    def with_dense(x: Tensor) -> Tensor:
        y = dense.down(dense.up(x))
        y = experts(x, residual=y * parts.backend.sigmoid(gate(x)) if gate else y)
        return joint_norm(y, x) if joint_norm else x + y

    return with_dense, None
