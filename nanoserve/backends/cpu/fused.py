"""Turns the decoder's `Layer` records into the table that the kernel in `layers.py` reads."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.cpu import callbacks, layers, stages
from nanoserve.backends.cpu.decode_threads import DecodeThreads
from nanoserve.backends.cpu.operations import CpuAttention, CpuLinear, CpuNorm, new_floats
from nanoserve.backends.cpu.rows import Array, raw
from nanoserve.model.decoder import Layer, Mlp, SelfAttention
from nanoserve.model.encoder import EncoderLayer
from nanoserve.model.ops import Batch

TOKEN_LAYERS = 1024  # tokens times layers in one call, which Ctrl-C must wait for
_NO_EXPERTS = layers.ExpertsKernel(0, np.empty(0, np.uint8))
_NO_NORM = CpuNorm(None)


@runtime_checkable
class CompiledExperts(Protocol):
    callback: layers.ExpertsKernel

    def reserve(self, tokens: int) -> None: ...


class _Operations(NamedTuple):
    """One layer's, with each norm fused into the product that follows it."""

    linears: dict[str, CpuLinear]  # by the kernel's names for them
    attention: CpuAttention
    norms: dict[str, Any]  # those that follow a product, likewise
    experts: CompiledExperts | None
    rope: int


def fuse(model_layers: Sequence[Layer], threads: int) -> "CpuLayers | None":
    """The kernel is compiled for one type of weights, and has room for one shape of layer."""
    every = []
    for layer in model_layers:
        operations = _operations_of(layer)
        if operations is None:
            return None
        every.append(operations)
    linears = [(name, x) for operations in every for name, x in operations.linears.items()]
    names = {name for name, _ in linears}
    shapes = {(name, x.width, x.depth) for name, x in linears}
    types = {x.packed.weights.panels.dtype for _, x in linears}
    return CpuLayers(every, threads) if len(shapes) == len(names) and len(types) == 1 else None


def _operations_of(layer: Layer | EncoderLayer) -> _Operations | None:
    """None if the layer has a part that the kernel lacks, or one that a feature has wrapped."""
    attention = layer.attention
    if not isinstance(attention, SelfAttention) or attention.gate or layer.end:
        return None
    if not isinstance(attention.paged_attention, CpuAttention):
        return None
    linears: dict[str, Any] = {"qkv": attention.qkv, "out": attention.out}
    norms = {"out_norm": attention.post_norm, "down_norm": None, "q_norm": None, "k_norm": None}
    if attention.qkv_norm:
        if attention.qkv_norm.value or not attention.qkv_norm.whole_qk:
            return None
        norms["q_norm"], norms["k_norm"] = attention.qkv_norm.whole_qk

    experts = None
    if isinstance(layer.mlp, Mlp):
        linears |= {"up": layer.mlp.gate_up, "down": layer.mlp.down}
        norms["down_norm"] = layer.mlp.post_norm
    elif layer.mlp.dense or layer.mlp.post_norm:
        return None
    elif isinstance(layer.mlp.experts, CompiledExperts):
        experts = layer.mlp.experts
    else:
        return None

    if not all(isinstance(linear, CpuLinear) for linear in linears.values()):
        return None
    keeps_norm = isinstance(layer, EncoderLayer)
    for name, norm in (("qkv", layer.attention_norm), ("up", layer.mlp_norm)):
        if norm:
            linears[name] = linears[name].after_norm(norm, keeps_norm=keeps_norm)
    return _Operations(linears, attention.paged_attention, norms, experts, layer.rotary_index)


class CpuLayers:
    """Layers that are alike in shapes and types, run by one kernel."""

    def __init__(self, every: Sequence[_Operations], threads: int) -> None:
        self._every = every
        self._threads = DecodeThreads(threads)
        ups = [layer.linears["up"] for layer in every if not layer.experts]
        self._mlp_size = max((up.width for up in ups), default=0)
        self._experts = next((layer.experts for layer in every if layer.experts), None)
        self.forget_caches()

    def forget_caches(self) -> None:
        self._caches: Sequence[Tensor] = ()
        self._records: list[layers.PackedLayer] = []

    def __call__(
        self, x: Tensor, cos_sin: Sequence[Tensor], caches: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        if self._experts:
            self._experts.reserve(len(x))
        if caches is not self._caches:
            self._bind(caches)
        spec = self._every[0].attention.spec
        rows = x.numpy()
        stage: Any = batch.stage or stages.NO_STAGE
        step = layers.StepArrays(
            x=rows,
            tokens=np.arange(len(rows)),
            cos_sin=cos_sin[0].numpy()[None] if len(cos_sin) == 1 else np.stack(cos_sin),
            slot_mapping=batch.slot_mapping.numpy(),
            tables=batch.tables.numpy(),
            starts=batch.starts.numpy(),
            lengths=batch.lengths.numpy(),
            queries=new_floats(len(rows), spec.heads, spec.head_size),
            stage=stage,
            stores=True,
            finishes=True,
        )
        threads = self._threads.count_for(len(rows))
        if batch.stage:  # its scratch memory was made for all threads
            self._run(step, self._table, self._threads.most)
            return batch.only_needed(x)
        if batch.needed_rows is None:
            start = time.perf_counter()
            self._run(step, self._table, threads)
            self._threads.observe(len(rows), time.perf_counter() - start)
            return x

        # Once the last layer has stored its KV, only the rows that are read need the rest of it.
        self._run(step, self._table[:-1], threads)
        self._run(step._replace(finishes=False), self._table[-1:], threads)
        starts = np.cumsum([0, *batch.num_rows_needed], dtype=np.int32)
        read = batch.needed_rows.numpy()
        step = step._replace(x=rows[read], tokens=read, starts=starts, queries=step.queries[read])
        if len(read):
            self._run(step._replace(stores=False), self._table[-1:], threads)
        return torch.from_numpy(step.x)

    def _bind(self, caches: Sequence[Tensor]) -> None:
        self.forget_caches()  # until the table is whole
        self._table = np.empty((len(caches), callbacks.RECORD_BYTES), np.uint8)
        for number, (layer, cache) in enumerate(zip(self._every, caches, strict=True)):
            # A layer with experts has no `up` or `down`, but its record needs some of that type.
            linears = layer.linears
            norms = {name: (norm or _NO_NORM).parameters for name, norm in layer.norms.items()}
            record = layers.PackedLayer(
                qkv=linears["qkv"].packed,
                out=linears["out"].packed,
                up=linears.get("up", linears["out"]).packed,
                down=linears.get("down", linears["out"]).packed,
                out_norm=norms["out_norm"],
                down_norm=norms["down_norm"],
                q_norm=norms["q_norm"],
                k_norm=norms["k_norm"],
                experts=layer.experts.callback if layer.experts else _NO_EXPERTS,
                norms=layer.attention.norms,
                rule=layer.attention.rule,
                cache=raw(cache),
                layer_group=layer.attention.spec.group,
                rope=layer.rope,
                number=number,
            )
            self._records.append(record)  # the table holds only its arrays' addresses
            callbacks.put(record, self._table[number])
        self._caches = caches

    def _run(self, step: layers.StepArrays, table: Array, threads: int) -> None:
        count = max(TOKEN_LAYERS // len(step.x), 1)
        for first in range(0, len(table), count):
            part = table[first : first + count]
            layers.forward(self._records[0], part, step, self._mlp_size, threads)
