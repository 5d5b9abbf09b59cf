"""A quantised weight matrix, as the loader, tensor parallelism and the back ends see it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.features.quantized.codes import RUN, Codes
from nanoserve.model.formats import Matrix, Rows

_KERNELS = {
    "cpu": ("cpu.layout", "pack"),
    "triton": ("gpu", "product"),
    "triton, grouped": ("gpu", "grouped_product"),
}


@dataclass(frozen=True)
class QuantizedMatrix(Matrix):
    parts: tuple[Codes, ...]  # ranges of outputs. A file may store q, k and v in different types
    inputs: int
    dtype: torch.dtype  # of `dense` on a GPU, and so of the model's activations
    # [depth] int32: the input that each stored column multiplies, or `inputs` for none. Without
    # it, they are in order.
    order: Tensor | None = None
    # Whether a CPU rounds each input row as a whole, to int16. The parts must then be 8-bit codes
    # with a float16 scale for each run and no offsets, as `round_to_int8` makes them.
    int16_inputs: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.inputs

    @property
    def depth(self) -> int:
        return self.parts[0].depth

    def map(self, function: Callable[[Tensor], Any]) -> "QuantizedMatrix":
        def optional(tensor: Tensor | None) -> Any:
            return None if tensor is None else function(tensor)

        parts = (replace(p.map_rows(function), table=optional(p.table)) for p in self.parts)
        return replace(self, parts=tuple(parts), order=optional(self.order))

    def take_outputs(self, rows: Rows) -> "QuantizedMatrix":
        if isinstance(rows, Tensor):
            (part,) = self.parts  # only layers straight from a checkpoint are read by index
            taken = part.map_rows(lambda x: F.embedding(rows, x.flatten(1)).view(-1, *x.shape[1:]))
            return replace(self, parts=(taken,))
        start, stop, _ = rows.indices(self.shape[0])
        parts = []
        for part in self.parts:
            in_part = slice(max(start, 0), max(stop, 0))
            parts.append(part.map_rows(itemgetter(in_part)))
            start -= len(part)
            stop -= len(part)
        return replace(self, parts=tuple(filter(len, parts)) or (parts[0],))

    def take_inputs(self, span: slice) -> "QuantizedMatrix":
        """Nothing is rounded again. A run that the cut goes through is kept, partly idle."""
        start = span.start
        count = span.stop - span.start
        if self.order is None and not any(start % max(part.block, RUN) for part in self.parts):
            parts = (p.take_blocks(start, start + count + -count % RUN) for p in self.parts)
            return replace(self, parts=tuple(parts), inputs=count)
        order = (torch.arange(self.depth) if self.order is None else self.order) - start
        order = order.where((order >= 0) & (order < count), count)
        # In each group the wanted columns go first, so that runs without any can be dropped.
        size = min(part.group for part in self.parts)
        idle = order == count
        columns = (2 * (torch.arange(self.depth) // size) + idle).argsort(stable=True).view(-1, RUN)
        columns = columns[~idle[columns].all(1)].flatten()
        parts = (part.take_columns(columns) for part in self.parts)
        return replace(self, parts=tuple(parts), inputs=count, order=order[columns].int())

    def reads_like(self, other: Matrix) -> bool:
        """Whether one prepared input serves both."""
        if not isinstance(other, QuantizedMatrix) or self.int16_inputs != other.int16_inputs:
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return self.order.equal(other.order)

    def stack(self, *others: Any) -> Matrix:
        if not all(map(self.reads_like, others)):
            return super().stack(*others)
        runs = [[part] for part in self.parts]  # of parts that have one form
        for part in filter(len, (part for other in others for part in other.parts)):
            if part.has_form_of(runs[-1][0]):
                runs[-1].append(part)
            else:
                runs.append([part])
        parts = (
            a.map_rows(lambda *tensors: torch.cat(tensors), *rest) if rest else a
            for a, *rest in runs
        )
        return replace(self, parts=tuple(parts))

    def dense(self) -> Tensor:
        weights = torch.cat([part.dense() for part in self.parts])
        if self.order is not None:
            placed = weights.new_zeros(len(weights), self.inputs + 1)
            weights = placed.index_copy_(1, self.order.long(), weights)
        weights = weights[:, : self.inputs].contiguous()
        return weights if weights.is_cpu else weights.to(self.dtype)

    def without_order(self) -> tuple[Matrix, Tensor | None]:
        return replace(self, inputs=self.depth, order=None), self.order

    def kernel_for(self, backend: str) -> Any:
        module, function = _KERNELS[backend]
        return getattr(import_module(f"nanoserve.features.quantized.{module}"), function)
