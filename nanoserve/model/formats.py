"""The formats in which a linear layer's weights are stored.

A format slices and stacks itself, so tensor parallelism can cut a layer without knowing which it
has. The back ends know only `FloatMatrix`. Any other format brings its kernels with it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.support.log import logger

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
        matrices = (self, *others)
        if not all(isinstance(matrix, FloatMatrix) for matrix in matrices):
            warn_of_unpacking()
        return FloatMatrix(torch.cat([matrix.dense() for matrix in matrices]))

    def without_order(self) -> tuple["Matrix", Tensor | None]:
        """The matrix with its columns as stored and, if they are shuffled, the input of each."""
        return self, None

    def kernel_for(self, backend: str) -> Any:
        """The kernel for this format, or None if the back end has one built in."""
        return None


@dataclass(frozen=True)
class FloatMatrix(Matrix):
    values: Tensor  # [outputs, inputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def map(self, function: Callable[[Tensor], Any]) -> Matrix:
        return FloatMatrix(function(self.values))

    def take_outputs(self, rows: Rows) -> Matrix:
        if isinstance(rows, slice):
            return FloatMatrix(self.values[rows])
        if rows.is_cpu:  # random weights start on a GPU
            rows = rows.to(self.values.device)
        return FloatMatrix(F.embedding(rows, self.values))

    def take_inputs(self, span: slice) -> Matrix:
        return FloatMatrix(self.values[:, span].contiguous())

    def dense(self) -> Tensor:
        return self.values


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
        like = next((x.bias for x in layers if x.bias is not None), None)
        if like is None:
            return Affine(weight)
        biases = [like.new_zeros(x.matrix.shape[0]) if x.bias is None else x.bias for x in layers]
        return Affine(weight, torch.cat(biases))


def _unwrapped(matrix: Matrix) -> Tensor | Matrix:
    return matrix.values if isinstance(matrix, FloatMatrix) else matrix
