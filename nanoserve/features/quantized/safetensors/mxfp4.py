"""MXFP4: pairs of 4-bit floats in each byte, and a power of two for every 32 of them."""

from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.features.quantized.codes import FP4_LEVELS, RUN, Codes, from_groups, powers_of_two
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.safetensors.layer import Method, StoredLayer, codes_in
from nanoserve.model.config import Settings


class Mxfp4(Method):
    """As gpt-oss stores its experts: all of a layer's in one tensor."""

    markers = ("blocks",)
    bits = 4
    separator = "_"

    def __init__(self, settings: Settings) -> None:
        pass

    def read(self, layer: StoredLayer) -> QuantizedMatrix:
        runs = -(-layer.inputs // RUN)
        pairs = layer.read("blocks", [torch.uint8], None, None, runs, RUN // 2)
        exponents = layer.read("scales", [torch.uint8], *pairs.shape[:3]).flatten(0, 1)
        if len(exponents) != layer.outputs:
            raise ValueError(
                f"it has {len(exponents)} outputs, but config.json implies {layer.outputs}"
            )
        return read_mxfp4(layer, pairs.view(layer.outputs, -1), exponents)


def read_mxfp4(layer: StoredLayer, pairs: Tensor, exponents: Tensor) -> QuantizedMatrix:
    def decode(rows: slice) -> Codes:
        codes = codes_in(pairs[rows], 4, layer.inputs)
        plain = from_groups(codes, 4, powers_of_two(exponents[rows]), RUN)
        return replace(plain, table=torch.tensor(FP4_LEVELS, dtype=torch.int8))

    return layer.matrix(decode)
