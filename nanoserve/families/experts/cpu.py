"""Experts on the `cpu` back end: holds their weights, and room for `cpu_kernel.py` to work in."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.cpu import callbacks, team
from nanoserve.backends.cpu.layers import ExpertsKernel
from nanoserve.backends.cpu.linear import BAND
from nanoserve.backends.cpu.operations import CpuNorm
from nanoserve.backends.cpu.packing import floats
from nanoserve.backends.cpu.rows import padded
from nanoserve.families.experts import AttachToExperts, cpu_kernel
from nanoserve.families.experts.cpu_kernel import COUNTER_SETS, JOBS_TO_WORK_ALONE, ROUTER_ROWS
from nanoserve.families.experts.reference import router_update
from nanoserve.model.config import ExpertSpec
from nanoserve.model.ops import Activation
from nanoserve.model.weights import Expert, ExpertWeights


class Workspace:
    """The working memory that a model's layers share. It grows to fit the largest batch so far."""

    def __init__(self, backend: Any, spec: ExpertSpec, activation: Activation) -> None:
        self.backend = backend
        self.spec = spec
        self.activation = activation
        self.layers: weakref.WeakSet[CpuExperts] = weakref.WeakSet()
        self.tokens = 0

    def reserve(self, tokens: int) -> None:
        if tokens <= self.tokens:
            return
        self.tokens = 0  # until every layer is bound, so that an interrupted call is repeated
        capacity = 1 << (tokens - 1).bit_length()  # the next power of two
        spec = self.spec
        depth, hidden = max((layer.depth, layer.hidden) for layer in self.layers)
        room = cpu_kernel.make_room(
            capacity, spec.count, spec.active, hidden, spec.size, depth, self.backend.threads
        )
        for layer in self.layers:
            layer.bind(room)
        self.tokens = capacity


class CpuExperts:
    def __init__(
        self,
        shared: Workspace,
        w: ExpertWeights,
        experts: Iterable[Expert],
        attach: AttachToExperts | None = None,
    ) -> None:
        self._shared = shared
        backend = shared.backend
        spec = shared.spec
        mlp_norm = CpuNorm(w.norm)
        self._layers = [
            (
                backend.linear(up, gate=gate, activation=shared.activation).after_norm(mlp_norm),
                backend.linear(down),
            )
            for gate, up, down in experts
        ]
        if attach:
            self._layers = [(attach(up, "up"), attach(down, "down")) for up, down in self._layers]
        self._router_update = router_update(backend, w, attach)
        ups = [up.packed for up, _ in self._layers]
        downs = [down.packed for _, down in self._layers]
        up_types = {up.weights.panels.dtype for up in ups}
        down_types = {down.weights.panels.dtype for down in downs}
        if len(up_types) > 1 or len(down_types) > 1:
            raise ValueError("the experts of one layer are stored in different types; set dtype")
        table = np.empty((2, spec.count, callbacks.RECORD_BYTES), np.uint8)
        for packed, row in zip(ups + downs, table.reshape(2 * spec.count, -1), strict=True):
            callbacks.put(packed, row)
        self.hidden = w.router.matrix.shape[1]
        self.depth = max(self.hidden, spec.size, *(x.weights.quantized.depth for x in ups + downs))
        padding = 0, padded(self.hidden) - self.hidden, 0, -spec.count % ROUTER_ROWS
        (router,) = floats(F.pad(w.router.matrix.dense(), padding))
        bias = torch.zeros(spec.count) if w.router.bias is None else w.router.bias
        scales = torch.ones(spec.count) if w.scales is None else w.scales
        norm = CpuNorm(w.router_norm or w.norm).parameters
        by_expert = floats(bias, scales)
        routing = cpu_kernel.Routing(norm, router, by_expert[0], by_expert[1], spec.renormalize)
        self._weights = cpu_kernel.PackedExperts(routing, ups[0], downs[0], table)
        self._record = np.empty(callbacks.RECORD_BYTES, np.uint8)
        self.callback = ExpertsKernel(0, self._record)
        shared.layers.add(self)
        shared.tokens = 0

    def bind(self, room: cpu_kernel.ExpertsScratch) -> None:
        max_jobs = self._shared.spec.count + len(room.pairs) // BAND
        max_shared_jobs = JOBS_TO_WORK_ALONE * self._shared.backend.threads
        jobs = np.zeros((max_jobs + 1, 3), np.intp)
        counters = np.zeros((max_shared_jobs, COUNTER_SETS, team.COUNTER_WORDS), np.intp)
        self._bound = cpu_kernel.BoundExperts(self._weights, room, jobs, counters)
        address = cpu_kernel.bind(self._bound, self._record)
        self.callback = ExpertsKernel(address, self._record)

    def reserve(self, tokens: int) -> None:
        """Make room for a batch of this many tokens. This must come before `callback` is used."""
        self._shared.reserve(tokens)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.reserve(len(x))
        if self._router_update:
            self._bound.room.score_updates[: len(x)] = self._router_update(x).numpy()
        y = torch.zeros_like(x) if residual is None else residual.clone()
        cpu_kernel.run(self.callback, x.numpy(), y.numpy(), self._shared.backend.threads)
        return y
