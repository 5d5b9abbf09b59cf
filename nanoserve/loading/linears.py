"""Names each linear layer of a model, and takes it through the features' weight transforms.

Sharding, rounding and adapters all address a linear layer by its `Site`. So no family needs a line
for any of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nanoserve.families.variants import LayerWeights
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.weights import (
    AttentionWeights,
    Expert,
    ExpertWeights,
    MlpWeights,
    OuterWeights,
    RecurrentWeights,
    Weights,
)

Role = Literal[
    # Outside the layers. An embedding and the head are both "vocabulary".
    "vocabulary",
    "positions",
    "per_layer_projection",
    # In attention. With norms over all heads, every rank needs the whole of q, k and v.
    "qkv",
    "whole_qkv",
    "attention_gate",
    "out",
    # In a recurrent layer, which also has "out". These two come already cut to the rank's heads.
    "recurrent_input",
    "rates",
    # In an MLP. The gate is a part of "up".
    "up",
    "down",
    # In a mixture of experts. "experts" is the operation that runs them all.
    "router",
    "expert_up",
    "expert_down",
    "experts",
    "dense_gate",
    # At the end of a layer of Gemma 4.
    "end_gate",
    "end_out",
]


class Site(NamedTuple):
    layer: int | None  # None outside the layers
    role: Role


class Projection(NamedTuple):
    """One linear operation's weights."""

    layer: Affine
    gate: Affine | None = None


class WeightTransform:
    """A seam: changes linear layers as they load. Every method does nothing by default."""

    rounds = False  # whether it changes the values of weights, and does not only cut or move them
    wraps_each_expert = False  # whether `wrap` must also get the router and the experts' layers

    def read_from(self, weights: Weights) -> Weights:
        """Is called at the start of each load, and may watch the tensors that are read."""
        return weights

    def transform(self, layer: Affine, site: Site) -> Affine:
        return layer

    def wrap(self, operation: Any, site: Site) -> Any:
        """The operation to use, given the one that the back end has made of the new weights."""
        return operation

    def share(self, heads: int) -> range:
        """Which of a layer's heads this process computes."""
        return range(heads)


@dataclass(frozen=True)
class Transforms:
    """Weights pass through them in order, and the operations pass back in reverse."""

    steps: Sequence[WeightTransform]

    def apply(self, site: Site, layer: Affine, gate: Affine | None = None) -> Projection:
        for step in self.steps:
            gate = step.transform(gate, site) if gate else None
            layer = step.transform(layer, site)
        return Projection(layer, gate)

    def wrap(self, operation: Any, site: Site) -> Any:
        for step in reversed(self.steps):
            operation = step.wrap(operation, site)
        return operation

    def rank_rows(self, *runs: tuple[int, int]) -> Tensor:
        """This process's outputs, of a layer that has runs of heads. Each is a count and a size."""
        rows = []
        start = 0
        for heads, size in runs:
            kept = min((step.share(heads) for step in self.steps), key=len, default=range(heads))
            rows.append(start + torch.arange(kept.start * size, kept.stop * size))
            start += heads * size
        return torch.cat(rows)


def outer_linears(outer: OuterWeights, transforms: Transforms) -> dict[Site, Projection]:
    """Those outside the layers that multiply, but for the head."""
    if outer.layer_embeddings is None:
        return {}
    site = Site(None, "per_layer_projection")
    return {site: transforms.apply(site, outer.layer_embeddings.projection)}


def layer_linears(
    weights: LayerWeights, spec: AttentionSpec, index: int, transforms: Transforms
) -> dict[Role, Projection]:
    """All of one layer's, but for its experts and their router. `spec` is before any sharding."""
    found: dict[Role, Projection] = {}

    def add(role: Role, layer: Affine, gate: Affine | None = None) -> None:
        found[role] = transforms.apply(Site(index, role), layer, gate)

    mixer = weights.mixer
    if isinstance(mixer, AttentionWeights):
        add("whole_qkv" if mixer.whole_qk_norms else "qkv", mixer.qkv)
        if mixer.gate:
            add("attention_gate", mixer.gate)
    else:
        qkv_rows, gate_rows, heads = recurrent_rows(mixer, spec, transforms)
        qkv = mixer.qkv.take_outputs(qkv_rows)
        add("recurrent_input", qkv.stack(mixer.gate.take_outputs(gate_rows)))
        # The rates are few, and an error in them grows from token to token, so none is rounded.
        rates = mixer.rates.take_outputs(torch.cat([heads, spec.heads + heads]))
        found["rates"] = Projection(rates)
    add("out", mixer.out)

    dense = weights.mlp if isinstance(weights.mlp, MlpWeights) else weights.mlp.beside
    if dense:
        add("up", dense.up, dense.gate)
        add("down", dense.down)
    if isinstance(weights.mlp, ExpertWeights) and weights.mlp.beside_gate:
        found["dense_gate"] = Projection(weights.mlp.beside_gate)

    if weights.end and weights.end.gate and weights.end.out:
        add("end_gate", weights.end.gate)
        add("end_out", weights.end.out)
    return found


def recurrent_rows(
    weights: RecurrentWeights, spec: AttentionSpec, transforms: Transforms
) -> tuple[Tensor, Tensor, Tensor]:
    """This process's outputs of `qkv` and of `gate`, and its heads."""
    keys = (spec.kv_heads, spec.state_key_size)
    values = (spec.heads, spec.head_size)
    device = weights.convolution.device
    qkv_rows = transforms.rank_rows(keys, keys, values).to(device)
    heads = transforms.rank_rows((spec.heads, 1)).to(device)
    return qkv_rows, transforms.rank_rows(values), heads


def each_expert(weights: ExpertWeights, index: int, transforms: Transforms) -> Iterator[Expert]:
    """One at a time, since all of a layer's experts together may be large."""
    for expert in weights.experts:
        up, gate = transforms.apply(Site(index, "expert_up"), expert.up, expert.gate)
        down, _ = transforms.apply(Site(index, "expert_down"), expert.down)
        assert gate
        yield Expert(gate, up, down)
