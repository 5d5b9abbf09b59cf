"""The formats in which a linear layer's weights are stored.

A format slices and stacks itself, so tensor parallelism can cut a layer without knowing which it
has. The back ends know the two formats here. Any other brings its own kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.support.log import logger

INT8_GROUP_SIZE = 32  # consecutive inputs of one output that share a scale

Rows = slice | Tensor  # a range of outputs, or their indices


@cache
def warn_of_unpacking() -> None:
    logger.warning(
        "Layers that are multiplied together differ in format, so they are kept as floats."
    )


class Matrix(ABC):
    """A weight matrix in one storage format."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs."""

    @abstractmethod
    def map(self, function: Callable[[Tensor], Any]) -> "Matrix":
        """Apply `function` to each of its tensors."""

    @abstractmethod
    def take_outputs(self, rows: Rows) -> "Matrix": ...

    @abstractmethod
    def take_inputs(self, span: slice) -> "Matrix": ...

    @abstractmethod
    def dense(self) -> Tensor:
        """The weights as plain floats, [outputs, inputs]."""

    def stack(self, *others: "Matrix") -> "Matrix":
        """This matrix's outputs, and then those of the others. Floats can hold any mixture."""
        warn_of_unpacking()
        return FloatMatrix(torch.cat([matrix.dense() for matrix in (self, *others)]))

    def without_order(self) -> tuple["Matrix", Tensor | None]:
        """If its columns are shuffled: them as they are stored, and the input of each."""
        return self, None

    def kernel_for(self, backend: str) -> Any:
        """What multiplies by it on that back end, in the back end's terms; None if that knows."""
        return None


@dataclass(frozen=True)
class BuiltInMatrix(Matrix):
    """Each of its tensors has a row for each output."""

    values: Tensor  # [outputs, inputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def map(self, function: Callable[..., Any], *others: Matrix) -> "BuiltInMatrix":
        """`function` also gets the same tensor of each of the `others`."""
        names = [name for name, value in vars(self).items() if isinstance(value, Tensor)]
        return replace(self, **{n: function(*(vars(m)[n] for m in (self, *others))) for n in names})

    def take_outputs(self, rows: Rows) -> Matrix:
        if isinstance(rows, slice):
            return self.map(lambda tensor: tensor[rows])
        own = rows.to(self.values.device) if rows.is_cpu else rows  # random weights start on a GPU
        return self.map(lambda tensor: F.embedding(own, tensor))

    def stack(self, *others: Matrix) -> Matrix:
        if any(type(other) is not type(self) for other in others):
            return super().stack(*others)
        return self.map(lambda *tensors: torch.cat(tensors), *others)

    @abstractmethod
    def pack(self, arrange: Callable[..., Tensor], *others: Any) -> tuple[Tensor, Tensor, int]:
        """Values and scales, each laid out with those of `others`; and the inputs to a scale."""


class FloatMatrix(BuiltInMatrix):
    def take_inputs(self, span: slice) -> Matrix:
        return FloatMatrix(self.values[:, span].contiguous())

    def dense(self) -> Tensor:
        return self.values

    def pack(self, arrange: Callable[..., Tensor], *others: Any) -> tuple[Tensor, Tensor, int]:
        ones = [torch.ones(len(matrix.values), 1).half() for matrix in (self, *others)]
        return self.map(arrange, *others).values, arrange(*ones), self.values.shape[1]


@dataclass(frozen=True)
class Int8Matrix(BuiltInMatrix):
    """8-bit codes. Each group of them has a scale, which maps its largest weight to 127."""

    scales: Tensor  # [outputs, groups] float16
    dtype: torch.dtype = torch.float32  # of `dense`, and so of the model's activations on a GPU

    @classmethod
    def quantize(cls, weight: Tensor, device: torch.device) -> "Int8Matrix":
        (outputs, inputs) = weight.shape
        on_cpu = device.type == "cpu"
        groups = -(-inputs // INT8_GROUP_SIZE)
        codes = torch.empty((outputs, inputs), dtype=torch.int8, device=device)
        scales = torch.empty((outputs, groups), dtype=torch.float16, device=device)
        # A few rows at a time, because large temporary copies would fragment the host's heap.
        step = max((1 << 16 if on_cpu else 1 << 24) // inputs, 1)
        for rows in (slice(first, first + step) for first in range(0, outputs, step)):
            part = F.pad(weight[rows].to(device).float(), (0, -inputs % INT8_GROUP_SIZE))
            part = part.view(-1, groups, INT8_GROUP_SIZE)
            steps = part.abs().amax(2) / 127
            scales[rows] = steps.clamp(2**-24, 65504).where(steps.isfinite(), torch.nan)
            rounded = (part / scales[rows, :, None]).round().clamp(-127, 127)
            codes[rows] = rounded.flatten(1)[:, :inputs]
        return cls(codes, scales, torch.float32 if on_cpu else weight.dtype)

    def take_inputs(self, span: slice) -> Matrix:
        if span.start % INT8_GROUP_SIZE:  # the cut goes through a group, so round again
            return self.quantize(self.dense()[:, span], self.values.device)
        scales = self.scales[:, span.start // INT8_GROUP_SIZE : -(-span.stop // INT8_GROUP_SIZE)]
        return replace(self, values=self.values[:, span].contiguous(), scales=scales.contiguous())

    def dense(self) -> Tensor:
        scales = self.scales.float().repeat_interleave(INT8_GROUP_SIZE, 1)
        return (self.values * scales[:, : self.values.shape[1]]).to(self.dtype)

    def pack(self, arrange: Callable[..., Tensor], *others: Any) -> tuple[Tensor, Tensor, int]:
        scales = arrange(*(matrix.scales for matrix in (self, *others)))
        return arrange(*(matrix.values for matrix in (self, *others))), scales, INT8_GROUP_SIZE


@dataclass(frozen=True, slots=True)
class Affine:
    """A linear layer as a checkpoint stores it."""

    weight: Tensor | Matrix  # [outputs, inputs]; a tensor, unless it is quantised
    bias: Tensor | None = None  # [outputs]

    @property
    def matrix(self) -> Matrix:
        if isinstance(self.weight, Matrix):
            return self.weight
        return FloatMatrix(self.weight)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Affine":
        """As `Matrix.map`, with the bias as one more tensor."""
        bias = None if self.bias is None else function(self.bias)
        return Affine(_unwrapped(self.matrix.map(function)), bias)

    def take_outputs(self, rows: Rows) -> "Affine":
        if isinstance(rows, Tensor) and self.bias is not None:
            rows = rows.to(self.bias.device)
        bias = None if self.bias is None else self.bias[rows]
        return Affine(_unwrapped(self.matrix.take_outputs(rows)), bias)

    def stack(self, *others: "Affine") -> "Affine":
        """One layer that has this layer's outputs, and then those of the others."""
        layers = (self, *others)
        weight = _unwrapped(self.matrix.stack(*(o.matrix for o in others)))
        if (like := next((x.bias for x in layers if x.bias is not None), None)) is None:
            return Affine(weight)
        biases = [like.new_zeros(x.matrix.shape[0]) if x.bias is None else x.bias for x in layers]
        return Affine(weight, torch.cat(biases))


def _unwrapped(matrix: Matrix) -> Tensor | Matrix:
    return matrix.values if isinstance(matrix, FloatMatrix) else matrix
