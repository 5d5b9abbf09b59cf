"""llm-compressor's format. Only the weights' part of a scheme such as W8A8 is applied."""

import torch

from nanoserve.features.quantized.codes import RUN, Codes, from_groups
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.safetensors.fp8 import (
    Tile,
    read_bytes,
    read_tile,
    scales_by_output,
)
from nanoserve.features.quantized.safetensors.layer import (
    WORDS,
    Method,
    StoredLayer,
    codes_in,
    unless_middle,
)
from nanoserve.features.quantized.safetensors.mxfp4 import read_mxfp4
from nanoserve.model.config import Settings
from nanoserve.support import checks

_FORMATS = [
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp4-pack")),
]


class CompressedTensors(Method):
    markers = ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        sparsity = settings.get("sparsity_config", {}).get("format", "dense")
        checks.one_of("sparsity_config's format", sparsity, ["dense"])
        if "quantization_config" in settings:
            raise ValueError("SparseML's nested quantization_config is not supported")
        self.bits = 16  # a checkpoint may only be sparse, or have only scales for its KV
        self._tiles: list[Tile] = []
        self._group_sizes: list[int] = []
        for group in map(Settings, settings.get("config_groups", {}).values()):
            if "weights" not in group:  # it rounds only activations
                continue
            layout = checks.one_of("format", group.get("format", settings.get("format")), _FORMATS)
            scheme = Settings(group["weights"])
            bits = scheme.size("num_bits", 8)
            if layout == "pack-quantized" and bits not in (2, 4, 8):
                raise ValueError(f"num_bits={bits} is not supported, only 2, 4 or 8")
            self.bits = min(self.bits, bits)
            self._group_sizes.append(checks.integer("group_size", scheme.get("group_size", -1)))
            if "block_structure" in scheme:
                self._tiles.append(read_tile("block_structure", scheme["block_structure"]))

    def read(self, layer: StoredLayer) -> QuantizedMatrix:
        if "weight_global_scale" in layer:
            raise ValueError("NVFP4 is not supported")
        packed = "weight_packed" in layer
        words = (
            layer.read("weight_packed", [*WORDS, torch.uint8], layer.outputs, None)
            if packed
            else None
        )
        if words is not None and words.dtype == torch.uint8:
            return _mxfp4(layer)
        scales, size = scales_by_output(layer, "weight_scale", self._tiles, self._group_sizes)
        bits = 8 if words is None else layer.bits(words.shape[1])
        zeros = None
        if "weight_zero_point" in layer:
            zeros = unless_middle(_zero_points(layer, bits, scales.shape[1]), bits)
        if words is None:
            return read_bytes(layer, scales, size, zeros)
        order = layer.input_order("weight_g_idx", size)

        def decode(rows: slice) -> Codes:
            codes = codes_in(words[rows], bits, layer.inputs)
            codes = codes if order is None else codes[:, order]
            return from_groups(
                codes, bits, scales[rows], size, None if zeros is None else zeros[rows]
            )

        return layer.matrix(decode, order)


def _zero_points(layer: StoredLayer, bits: int, groups: int) -> torch.Tensor:
    """As codes. They are either packed along the outputs, or signed and one to a byte."""
    zeros = layer.read("weight_zero_point", [*WORDS, torch.int8, torch.float8_e4m3fn])
    zeros = zeros.reshape(len(zeros) if zeros.ndim else 1, -1)
    if zeros.dtype == torch.int32:
        zeros = codes_in(zeros.T, bits, layer.outputs).T
    else:
        zeros = zeros.float().int() + (1 << bits - 1)
    if zeros.numel() > 1 and zeros.shape != (layer.outputs, groups):
        raise ValueError("weight_zero_point does not have the shape of weight_scale")
    return zeros.expand(layer.outputs, groups)


def _mxfp4(layer: StoredLayer) -> QuantizedMatrix:
    pairs = layer.read("weight_packed", [torch.uint8], layer.outputs, -(-layer.inputs // 2))
    exponents = layer.read("weight_scale", [torch.uint8], layer.outputs, -(-layer.inputs // RUN))
    return read_mxfp4(layer, pairs, exponents)
