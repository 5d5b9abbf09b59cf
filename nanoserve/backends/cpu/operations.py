"""The operations of the `cpu` back end. Each passes tensors to a kernel as NumPy arrays."""

import copy

import numpy as np
import torch
from torch import Tensor

from nanoserve.backends.cpu import (
    attention,
    layers,
    linear,
    store,
)
from nanoserve.backends.cpu.packing import NOTHING, PackedCodes, floats, norm_rows
from nanoserve.backends.cpu.rows import (
    Array,
    normalize_rows,
    raw,
)
from nanoserve.backends.cpu.segments import score_rule
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import (
    AttentionContext,
    Norm,
)


def new_floats(*shape: int) -> Array:
    return np.empty(shape, np.float32)


class CpuLinear:
    def __init__(
        self, packed: linear.Packed, codes: PackedCodes | None, shape: tuple[int, int], threads: int
    ) -> None:
        self.packed = packed
        self.codes = codes
        self.width, self.depth = shape
        self.threads = threads

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = new_floats(x.shape[0], self.width)
        added = NOTHING if residual is None else residual.numpy()
        linear.linear(x.numpy(), self.packed, added, y, self.threads)
        return torch.from_numpy(y)

    def after_norm(self, norm: "CpuNorm", *, keeps_norm: bool = False) -> "CpuLinear":
        """The same layer, but its kernel applies this norm to the input first."""
        fused = copy.copy(self)
        weights, eps = norm.parameters
        fused.packed = self.packed._replace(norm=weights, eps=eps, keeps_norm=keeps_norm)
        return fused

    def rows(self, ids: Tensor) -> Tensor:
        out = new_floats(len(ids), self.depth)
        if self.codes:
            self.codes.read_rows(ids.numpy(), out)
        else:
            linear.weight_rows(self.packed.weights, ids.numpy(), out)
        return torch.from_numpy(out)


class CpuAttention:
    def __init__(
        self,
        spec: AttentionSpec,
        norms: tuple[Norm, Norm] | None,
        balance: Array | None,
        sinks: Tensor | None,
        threads: int,
    ) -> None:
        self.spec = spec
        self.threads = threads
        self.rule = score_rule(spec, balance, () if sinks is None else sinks.tolist())
        weights = floats(*(norm.weight for norm in norms)) if norms else NOTHING
        self.norms = store.HeadNorms(weights, float(norms[0].eps) if norms else 0.0)

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> Tensor:
        slots = slot_mapping.numpy()
        queries = new_floats(len(slots), self.spec.heads, self.spec.head_size)
        store.rotate_and_store(
            qkv.numpy(), self.norms, self.rule, cos_sin.numpy(), slots, raw(cache), queries,
            self.threads,
        )  # fmt: skip
        return torch.from_numpy(queries)

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        rows = queries.numpy()
        tables = context.tables.numpy()
        out = new_floats(len(rows), rows[0].size)
        starts = context.starts.numpy()
        lengths = context.lengths.numpy()[None]
        tables = tables if tables.strides[0] else tables[:1]  # all chunks share one table
        attention.attend(rows, self.rule, raw(cache), tables, starts, lengths, out, self.threads)
        return torch.from_numpy(out)


class CpuNorm:
    def __init__(self, norm: Norm | None) -> None:
        self.parameters = layers.PostNorm(norm_rows(norm), float(norm.eps) if norm else 0.0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        normalize_rows(x.numpy(), *self.parameters, out.numpy())
        return out if residual is None else out.add_(residual)
