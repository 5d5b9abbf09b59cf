"""Experts on the `cpu` back end: holds their weights, and room for `cpu_kernel.py` to work in."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.cpu import callbacks, team
from nanoserve.backends.cpu.backend import CpuNorm
from nanoserve.backends.cpu.layers import ExpertsKernel
from nanoserve.backends.cpu.linear import BAND
from nanoserve.backends.cpu.packing import floats
from nanoserve.backends.cpu.rows import padded
from nanoserve.families.experts import cpu_kernel
from nanoserve.families.experts.cpu_kernel import COUNTER_SETS, JOBS_TO_WORK_ALONE, ROUTER_ROWS
from nanoserve.families.experts.reference import router_update
from nanoserve.model.config import ExpertSpec
from nanoserve.model.ops import Activation
from nanoserve.model.weights import Expert, ExpertWeights
from nanoserve.seams.adapters import AttachToExperts


class Workspace:
    """What the layers of one model share. It grows to the largest batch that it has seen."""

    def __init__(self, backend: Any, spec: ExpertSpec, activation: Activation) -> None:
        self.backend = backend
        self.spec = spec
        self.activation = activation
        self.layers: weakref.WeakSet[CpuExperts] = weakref.WeakSet()
        self.tokens = 0

    def reserve(self, tokens: int) -> None:
        if tokens > self.tokens:
            spec, self.tokens, tokens = self.spec, 0, 1 << (tokens - 1).bit_length()
            depth, hidden = max((layer.depth, layer.hidden) for layer in self.layers)
            sizes = spec.count, spec.active, hidden, spec.size, depth
            room = cpu_kernel.make_room(tokens, *sizes, self.backend.threads)
            for layer in self.layers:
                layer.bind(room)
            self.tokens = tokens  # last, so that after an interruption all is done again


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
        self._layers = [
            (
                backend.linear(up, norm=w.norm, gate=gate, activation=shared.activation),
                backend.linear(down),
            )
            for gate, up, down in experts
        ]
        if attach:
            self._layers = [(attach(up, "up"), attach(down, "down")) for up, down in self._layers]
        self._router_update = router_update(backend, w, attach)
        ups, downs = ([pair[i].packed for pair in self._layers] for i in (0, 1))
        if any(len({x.weights.panels.dtype for x in own}) > 1 for own in (ups, downs)):
            raise ValueError("the experts of one layer are stored in different types; set dtype")
        table = np.empty((2, spec.count, callbacks.RECORD_BYTES), np.uint8)
        for packed, row in zip(ups + downs, table.reshape(2 * spec.count, -1), strict=True):
            callbacks.put(packed, row)
        self.hidden = w.router.matrix.shape[1]
        self.depth = max(self.hidden, spec.size, *(x.weights.own.depth for x in ups + downs))
        padding = 0, padded(self.hidden) - self.hidden, 0, -spec.count % ROUTER_ROWS
        (router,) = floats(F.pad(w.router.matrix.dense(), padding))
        bias = torch.zeros(spec.count) if w.router.bias is None else w.router.bias
        scales = torch.ones(spec.count) if w.scales is None else w.scales
        norm = CpuNorm(w.router_norm or w.norm).parameters
        by_expert = floats(bias, scales)
        routing = cpu_kernel.Routing(norm, router, by_expert[0], by_expert[1], spec.renormalize)
        self._weights = cpu_kernel.Weights(routing, ups[0], downs[0], table)
        self._record = np.empty(callbacks.RECORD_BYTES, np.uint8)
        self.callback = ExpertsKernel(0, self._record)
        shared.layers.add(self)
        shared.tokens = 0

    def bind(self, room: cpu_kernel.Room) -> None:
        most = self._shared.spec.count + len(room.pairs) // BAND
        shape = JOBS_TO_WORK_ALONE * self._shared.backend.threads, COUNTER_SETS, team.COUNTER_WORDS
        own = np.zeros((most + 1, 3), np.intp), np.zeros(shape, np.intp)
        self._bound = bound = cpu_kernel.Layer(self._weights, room, *own)
        self.callback = ExpertsKernel(cpu_kernel.bind(bound, self._record), self._record)

    def reserve(self, tokens: int) -> None:
        """Call it before `callback` is used, with the size of the batch."""
        self._shared.reserve(tokens)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.reserve(len(x))
        if self._router_update:
            self._bound.room.score_updates[: len(x)] = self._router_update(x).numpy()
        y = torch.zeros_like(x) if residual is None else residual.clone()
        cpu_kernel.run(self.callback, x.numpy(), y.numpy(), self._shared.backend.threads)
        return y
