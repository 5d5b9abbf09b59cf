"""FP8: E4M3 weights, with a scale for the whole matrix, for each output, or for each tile."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.features.quantized.codes import Codes, from_groups
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.safetensors.layer import SCALES, Method, StoredLayer
from nanoserve.features.quantized.safetensors.settings import overrides
from nanoserve.model.config import Settings
from nanoserve.support import checks

Tile = tuple[int, int]  # outputs and inputs


def read_tile(name: str, value: object) -> Tile:
    sizes = [checks.integer(name, size, 1) for size in checks.listed(name, value)]
    if len(sizes) != 2:
        raise ValueError(f"{name} must have two sizes, not {len(sizes)}")
    return sizes[0], sizes[1]


def scales_by_output(
    layer: StoredLayer, part: str, tiles: Sequence[Tile], group_sizes: Sequence[int] = ()
) -> tuple[Tensor, int]:
    """[outputs, groups], and the inputs in a group. Tiles at the edges may be partial."""
    scales = layer.read(part, SCALES)
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    for outputs, inputs in tiles:
        if scales.shape == (-(-layer.outputs // outputs), -(-layer.inputs // inputs)):
            return scales[torch.arange(layer.outputs) // outputs], inputs
    if len(scales) != layer.outputs and scales.numel() != 1:
        raise ValueError(
            f"{part} has shape {list(scales.shape)}, which config.json does not explain"
        )
    return scales.expand(layer.outputs, -1), layer.group_size(scales.shape[1], group_sizes)


def read_bytes(
    layer: StoredLayer, scales: Tensor, size: int, zeros: Tensor | None = None
) -> QuantizedMatrix:
    """A `weight` of fp8 or int8."""
    weight = layer.read("weight", [torch.float8_e4m3fn, torch.int8], layer.outputs, layer.inputs)
    fp8 = weight.dtype != torch.int8
    if fp8 and zeros is not None:
        raise ValueError("FP8 weights with zero points are not supported")

    def decode(rows: slice) -> Codes:
        codes = weight[rows].view(torch.uint8)
        if fp8 and (codes & 127 == 127).any():  # the kernels would read it as 480
            raise ValueError("weight holds a NaN")
        unsigned = codes if fp8 else codes ^ 128
        row_zeros = None if zeros is None else zeros[rows]
        return replace(from_groups(unsigned, 8, scales[rows], size, row_zeros), fp8=fp8)

    return layer.matrix(decode)


class Fp8(Method):
    markers = ("weight_scale_inv", "weight_scale")
    bits = 8

    def __init__(self, settings: Settings) -> None:
        settings.require("fmt", "e4m3")
        # Despite its name, `weight_scale_inv` multiplies. Only GPTQModel's divides, and says so.
        settings.require("weight_scale_semantics", "inverse")
        self._divides = "weight_scale_semantics" in settings
        self._tiles = [
            read_tile("weight_block_size", scope["weight_block_size"])
            for scope in (settings, *overrides(settings))
            if "weight_block_size" in scope
        ]

    def read(self, layer: StoredLayer) -> QuantizedMatrix:
        part = next(marker for marker in self.markers if marker in layer)
        scales, size = scales_by_output(layer, part, self._tiles)
        if self._divides:
            scales = 1 / scales.float()
        return read_bytes(layer, scales, size)
