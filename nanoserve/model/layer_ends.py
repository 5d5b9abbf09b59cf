"""What Gemma 4 does after each layer: it adds an embedding of the token, and scales the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nanoserve.model.ops import Linear, TokenOp


class Embeddings(NamedTuple):
    table: Linear
    scale: float
    projection: TokenOp
    norm: TokenOp


class End(NamedTuple):
    scale: float
    parts: tuple[TokenOp, TokenOp] | None  # the activated gate, and the output with its norm


@dataclass(frozen=True)
class LayerEnds:
    embeddings: Embeddings | None
    ends: Sequence[End]

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Callable[[int, Tensor], Tensor]:
        """For one batch: a function of a layer's index and its output."""
        if self.embeddings:
            table, scale, projection, norm = self.embeddings
            shape = len(embedded), len(self.ends), -1  # [tokens, layers, size]
            projected = norm(projection(embedded).view(shape).flatten(0, 1)).view(shape)
            by_layer = projected + table.rows(token_ids).view(shape) * scale

        def end(index: int, x: Tensor) -> Tensor:
            if parts := self.ends[index].parts:
                x = parts[1](parts[0](x) * by_layer[:, index], residual=x)
            return x * self.ends[index].scale

        return end
