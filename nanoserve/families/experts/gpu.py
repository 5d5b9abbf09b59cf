"""Experts in Triton, in seven launches: norm, scores, routing, gate, up, down and the weighted sum.

All sizes follow from the number of tokens, and the host reads nothing from the device, so a CUDA
graph can record them. `backends/gpu/grouped.py` has the products, and says what a *pair* is.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu import dense, grouped
from nanoserve.backends.gpu.backend import TritonBackend
from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.elementwise import form_of, load_floats
from nanoserve.families.experts import AttachToExperts
from nanoserve.families.experts.reference import router_update
from nanoserve.model.config import ExpertSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Activation
from nanoserve.model.weights import Expert, ExpertWeights

INFINITY = tl.constexpr(float("inf"))
SCORES_AT_A_TIME = 8192
SUM_WIDTH = 1024  # channels that one program adds up


@triton.jit
def _rankable(scores: tl.tensor) -> tl.tensor:
    """A NaN ranks first. Every token must get all its experts, and its output stays NaN."""
    return tl.where(scores == scores, scores, INFINITY)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    scores: tl.tensor, chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert lists the tokens that rank it among their first ACTIVE."""
    expert = tl.program_id(0)
    rival = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    count = 0
    for first in range(0, tokens, TOKENS):
        token = first + tl.arange(0, TOKENS)
        row = scores + token.to(tl.int64) * EXPERTS
        ours = _rankable(tl.load(row + expert, mask=token < tokens, other=0.0))[:, None]
        inside = (token < tokens)[:, None] & (rival < EXPERTS)
        theirs = _rankable(tl.load(row[:, None] + rival, mask=inside, other=-INFINITY))
        beats_ours = (theirs > ours) | ((theirs == ours) & (rival < expert))
        rank = tl.sum(beats_ours.to(tl.int32), 1)
        is_chosen = (rank < ACTIVE) & (token < tokens)
        place = count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        pair = token * ACTIVE + rank
        tl.store(pairs + expert.to(tl.int64) * tokens + place, pair, mask=is_chosen)
        tl.store(chosen + pair, expert, mask=is_chosen)
        count += tl.sum(is_chosen.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    outputs: tl.tensor, scores: tl.tensor, chosen: tl.tensor, scales: tl.tensor,
    residual: tl.tensor, out: tl.tensor, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr,
    RENORMALIZE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A token's outputs, weighted by the softmax of their scores, and added in order of rank."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    row = scores + token * EXPERTS
    peak = tl.load(row + tl.load(chosen + token * ACTIVE))
    total = tl.zeros([WIDTH], tl.float32)
    mass = 0.0
    for rank in tl.static_range(ACTIVE):
        pair = token * ACTIVE + rank
        expert = tl.load(chosen + pair)
        weight = tl.exp(tl.load(row + expert) - peak)
        mass += weight
        if scales is not None:
            weight *= tl.load(scales + expert)
        total += weight * load_floats(outputs + pair * SIZE + channel, channel < SIZE)
    if not RENORMALIZE:
        every = tl.arange(0, triton.next_power_of_2(EXPERTS))
        mass = tl.sum(tl.exp(tl.load(row + every, mask=every < EXPERTS, other=-INFINITY) - peak), 0)
    total /= mass
    if residual is not None:
        total += load_floats(residual + token * SIZE + channel, channel < SIZE)
    tl.store(out + token * SIZE + channel, total, mask=channel < SIZE)


class _Stack:
    """The same layer of every expert."""

    def __init__(self, gpu: Gpu, layers: Sequence[Affine], activation: Activation | None) -> None:
        # With GPTQ's desc_act, each expert reads its inputs in a different order.
        matrices, orders = zip(*(layer.matrix.without_order() for layer in layers), strict=True)
        self._orders: Tensor | None = None
        if all(order is not None and order.shape == orders[0].shape for order in orders):
            self._orders = torch.stack(orders).long()
            layers = [Affine(matrix, x.bias) for matrix, x in zip(matrices, layers, strict=True)]
        self._gpu = gpu
        self._stack = layers[0].stack(*layers[1:]).map(Tensor.contiguous)
        self._product: Any = self._stack.matrix.kernel_for("triton, grouped") or grouped.product
        self._form = form_of(activation)

    def __call__(
        self, x: Tensor, chosen: Tensor, groups: grouped.Groups, gates: Tensor | None = None
    ) -> Tensor:
        if self._orders is not None:  # an order may also name the column after the last
            by_token = F.pad(x, (0, 1)).unflatten(0, (len(chosen), -1)).expand(*chosen.shape, -1)
            x = by_token.gather(2, self._orders[chosen]).flatten(0, 1)
        y: Tensor = self._product(self._gpu, x, self._stack, groups, gates, self._form)
        return y


class TritonExperts:
    def __init__(
        self,
        backend: TritonBackend,
        spec: ExpertSpec,
        activation: Activation,
        w: ExpertWeights,
        experts: Iterable[Expert],
        attach: AttachToExperts | None = None,  # only the router takes adapters here
    ) -> None:
        def on_device(layer: Affine) -> Affine:
            return layer.map(lambda x: x.to(backend.device, copy=True))

        self._gpu = backend.gpu
        self._spec = spec
        self._norm = backend.norm(w.norm)
        self._router_norm = backend.norm(w.router_norm) if w.router_norm else None
        router = on_device(w.router)
        self._router_weight = router.matrix.dense().contiguous()
        self._router_bias = router.bias
        self._router_update = router_update(backend, w, attach)
        self._scales = None if w.scales is None else w.scales.float().to(backend.device, copy=True)
        gates, ups, downs = zip(*(map(on_device, expert) for expert in experts), strict=True)
        self._gate = _Stack(backend.gpu, gates, None)
        self._up = _Stack(backend.gpu, ups, activation)
        self._down = _Stack(backend.gpu, downs, None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        normed = self._norm(x)
        scores = self._scores(x, normed)  # [tokens, experts]
        chosen, groups = route(scores, self._spec.active)
        gates = self._gate(normed, chosen, groups)  # [pairs, size]
        inner = self._up(normed, chosen, groups, gates)
        outputs = self._down(inner, chosen, groups)  # [pairs, hidden]
        out = torch.empty_like(x)
        _combine[len(x), triton.cdiv(x.shape[1], SUM_WIDTH)](
            outputs, scores, chosen, self._scales, residual, out, self._spec.count,
            self._spec.active, self._spec.renormalize, x.shape[1], SUM_WIDTH,
        )  # fmt: skip
        return out

    def _scores(self, x: Tensor, normed: Tensor) -> Tensor:
        """They stay in float32, because rounding would make experts tie."""
        inputs = self._router_norm(x) if self._router_norm else normed
        weight = self._router_weight.to(inputs.dtype)
        added = self._router_update(x) if self._router_update else None
        return dense.product(
            self._gpu, inputs, weight, self._router_bias, added=added, dtype=torch.float32
        )


def route(scores: Tensor, active: int) -> tuple[Tensor, grouped.Groups]:
    """Each token's experts, [tokens, active], and each expert's pairs. The first wins a tie."""
    tokens, experts = scores.shape
    chosen = scores.new_empty((tokens, active), dtype=torch.int32)
    groups = grouped.Groups(chosen.new_empty((experts, tokens)), chosen.new_empty(experts), active)
    at_a_time = min(SCORES_AT_A_TIME // triton.next_power_of_2(experts), 256)
    _route[(experts,)](
        scores, chosen, groups.pairs, groups.counts, tokens, experts, active, at_a_time, num_warps=8
    )
    return chosen, groups
