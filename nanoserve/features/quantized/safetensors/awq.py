"""AWQ: 4-bit codes, packed along the outputs, with a scale and a zero point for each group."""

from torch import Tensor

from nanoserve.features.quantized.codes import Codes, from_groups
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.safetensors.layer import (
    SCALES,
    WORDS,
    Method,
    StoredLayer,
    codes_in,
    unless_middle,
)
from nanoserve.features.quantized.safetensors.settings import group_sizes, require_integers
from nanoserve.model.config import Settings
from nanoserve.support import checks


def _by_output(words: Tensor) -> Tensor:
    """A word holds the even ones of eight outputs, and then the odd ones."""
    codes = codes_in(words, 4, 8 * words.shape[1])
    return codes.reshape(len(codes), -1, 2, 4).mT.flatten(1).T


class Awq(Method):
    markers = ("qweight",)
    bits = 4

    def __init__(self, settings: Settings) -> None:
        settings.require("bits", 4)
        require_integers(settings)
        if str(settings.get("backend")).lower() == "llm-awq":  # it packs in another order
            raise ValueError("backend='llm-awq' is not supported")
        for name in ("version", "format", "checkpoint_format"):
            checks.one_of(name, str(settings.get(name, "gemm")).lower(), ["gemm"])
        self._group_sizes = group_sizes(settings)

    def read(self, layer: StoredLayer) -> QuantizedMatrix:
        words = layer.read("qweight", WORDS, layer.inputs, -(-layer.outputs // 8))
        scales = layer.read("scales", SCALES, None, layer.outputs).T
        size = layer.group_size(scales.shape[1], self._group_sizes)
        zeros = _by_output(layer.read("qzeros", WORDS, scales.shape[1], words.shape[1]))
        needed = unless_middle(zeros, 4)

        def decode(rows: slice) -> Codes:
            codes = _by_output(words[:, rows.start // 8 : -(-rows.stop // 8)])[: len(scales[rows])]
            return from_groups(
                codes, 4, scales[rows], size, None if needed is None else zeros[rows]
            )

        return layer.matrix(decode)
