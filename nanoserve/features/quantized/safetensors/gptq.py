"""GPTQ: codes packed along the inputs. With `desc_act`, a group's inputs are not neighbours."""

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


class Gptq(Method):
    markers = ("qweight",)

    def __init__(self, settings: Settings) -> None:
        self.bits = settings.size("bits")
        if self.bits not in (2, 4, 8):
            raise ValueError(f"bits={self.bits} is not supported, only 2, 4 or 8")
        settings.require("is_marlin_format", False)
        require_integers(settings)
        stated = settings.get("checkpoint_format", settings.get("format", "gptq"))
        version = checks.one_of("checkpoint_format", stated, ("gptq", "gptq_v2"))
        settings.require("format", version)
        self._zeros_less_one = version == "gptq"
        self._group_sizes = group_sizes(settings)

    def read(self, layer: StoredLayer) -> QuantizedMatrix:
        words = layer.read("qweight", WORDS, None, layer.outputs).T
        scales = layer.read("scales", SCALES, None, layer.outputs).T
        bits = layer.bits(words.shape[1])
        size = layer.group_size(scales.shape[1], self._group_sizes)
        zeros = layer.read("qzeros", WORDS, scales.shape[1], -(-layer.outputs * bits // 32))
        if self._zeros_less_one:  # it was subtracted from whole words, so a zero of 0 has borrowed
            zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
        zeros = codes_in(zeros, bits, layer.outputs).T
        needed = unless_middle(zeros, bits)
        order = layer.input_order("g_idx", size)

        def decode(rows: slice) -> Codes:
            codes = codes_in(words[rows], bits, layer.inputs)
            codes = codes if order is None else codes[:, order]
            return from_groups(
                codes, bits, scales[rows], size, None if needed is None else zeros[rows]
            )

        return layer.matrix(decode, order)
