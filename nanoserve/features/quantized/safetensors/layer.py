"""What the methods share: checked access to one layer's tensors, and the unpacking of words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.features.quantized.codes import RUN, Codes, in_pieces
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.loading.checkpoint import FLOATS, StoredWeights
from nanoserve.model.config import Settings

WORDS = [torch.int32]
SCALES = FLOATS.values()


@dataclass(frozen=True)
class StoredLayer:
    weights: StoredWeights
    name: str
    outputs: int
    inputs: int
    separator: str  # between its name and that of each tensor

    def __contains__(self, part: str) -> bool:
        return f"{self.name}{self.separator}{part}" in self.weights

    def read(self, part: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """A size of None may be any. With no sizes, so may the shape."""
        tensor = self.weights.stored(f"{self.name}{self.separator}{part}")
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"{part} is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}"
            )
        sizes = zip(shape, tensor.shape, strict=False)
        fits = not shape or (len(shape) == tensor.ndim and all(a in (None, b) for a, b in sizes))
        if not fits or not tensor.numel():
            implied = ", ".join(str(size or "any") for size in shape)
            raise ValueError(
                f"{part} has shape {list(tensor.shape)}, but config.json implies [{implied}]"
            )
        return tensor

    def bits(self, words: int) -> int:
        """Of a code, if an output has this many words. Layers of one model may differ in it."""
        for bits in (4, 8, 2):
            if words == -(-self.inputs * bits // 32):
                return bits
        raise ValueError(
            f"it has {32 * words / self.inputs:.3g} bits a weight; 2, 4 and 8 are supported"
        )

    def group_size(self, groups: int, stated: Collection[int]) -> int:
        sizes = (size for size in stated if size > 0 and -(-self.inputs // size) == groups)
        size = next(sizes, self.inputs // groups)
        if not size or -(-self.inputs // size) != groups:
            raise ValueError(f"its {self.inputs} inputs do not make {groups} groups of one size")
        return size

    def input_order(self, part: str, group_size: int) -> Tensor | None:
        """The inputs sorted by their groups, if the tensor `part` assigns them out of order."""
        if part not in self:
            return None
        groups = self.read(part, [torch.int32, torch.int64], self.inputs)
        in_order = torch.arange(self.inputs) // group_size
        if not (groups.sort().values == in_order).all():
            raise ValueError(f"{part} does not put {group_size} inputs in each group")
        return None if (groups == in_order).all() else groups.argsort(stable=True)

    def matrix(
        self, decode: Callable[[slice], Codes], order: Tensor | None = None
    ) -> QuantizedMatrix:
        if order is not None:
            order = torch.cat([order, torch.full([-self.inputs % RUN], self.inputs)]).int()
        codes = in_pieces(self.outputs, self.inputs, decode)
        return QuantizedMatrix((codes,), self.inputs, self.weights.dtype or torch.float32, order)


class Method(ABC):
    """Making one refuses the settings that it cannot honour."""

    markers: tuple[str, ...]  # a layer that has one of these tensors is quantised
    bits: int
    separator = "."

    @abstractmethod
    def __init__(self, settings: Settings) -> None: ...

    @abstractmethod
    def read(self, layer: StoredLayer) -> QuantizedMatrix: ...


def codes_in(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8. A word holds them from its lowest bits up."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    fields = [(data >> shift) & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1)[:, :count]


def unless_middle(zeros: Tensor, bits: int) -> Tensor | None:
    """Symmetric checkpoints store zero points too, which need not be kept."""
    return None if (zeros == 1 << bits - 1).all() else zeros
