"""`quantization="int8"` and `"int4"` round each weight to the nearest level as it loads."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.features.quantized.codes import MAX_BLOCK, RUN, Codes, in_pieces, pack
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.loading.linears import Site, WeightTransform
from nanoserve.model.formats import Affine

INT8_BYTES_PER_WEIGHT = 1 + 2 / RUN
INT4_BYTES_PER_WEIGHT = 0.62


@dataclass(frozen=True)
class QuantizeInt8(WeightTransform):
    device: torch.device
    rounds = True

    def transform(self, layer: Affine, site: Site) -> Affine:
        return Affine(round_to_int8(layer.matrix.dense(), self.device), layer.bias)


@dataclass(frozen=True)
class QuantizeInt4(WeightTransform):
    device: torch.device
    rounds = True

    def transform(self, layer: Affine, site: Site) -> Affine:
        """Errors in the embedding and the head reach the logits undiluted, so those get 6 bits."""
        weight = layer.matrix.dense()
        bits = 6 if site.role in ("vocabulary", "positions") else 4
        codes = in_pieces(
            *layer.matrix.shape, lambda rows: round_to(weight[rows].to(self.device), bits)
        )
        return Affine(QuantizedMatrix((codes,), weight.shape[1], weight.dtype), layer.bias)


def round_to_int8(weight: Tensor, device: torch.device) -> QuantizedMatrix:
    outputs, inputs = weight.shape
    codes = in_pieces(outputs, inputs, lambda rows: _round_to_bytes(weight[rows].to(device)))
    return QuantizedMatrix((codes,), inputs, weight.dtype, int16_inputs=True)


def _round_to_bytes(weight: Tensor) -> Codes:
    """Each run of inputs has a scale, which maps its largest weight to the level 127."""
    runs = F.pad(weight.float(), (0, -weight.shape[1] % RUN)).unflatten(1, (-1, RUN))
    steps = runs.abs().amax(2) / 127
    # A scale must be a float16 other than zero. A run that is not finite gets a NaN.
    scales = steps.clamp(2**-24, 65504).where(steps.isfinite(), torch.nan).half()
    levels = (runs / scales[..., None]).nan_to_num_().round_().clamp_(-127, 127)
    codes = levels.add_(128).flatten(1).byte()
    return Codes(words=pack(codes, 8), block=RUN, group=RUN, scales=scales)


def round_to(weight: Tensor, bits: int) -> Codes:
    """In each run of inputs, the levels span from the least weight to the greatest."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % RUN)).unflatten(1, (-1, RUN))
    offsets, group_offsets, least = _in_two_levels(groups.amin(2))
    steps = (groups.amax(2) - least) / (2**bits - 1)
    scales, group_scales, steps = _in_two_levels(steps)
    codes = ((groups - least[..., None]) / steps[..., None]).nan_to_num().round()
    return Codes(
        words=pack(codes.clamp(0, 2**bits - 1).flatten(1).byte(), bits),
        block=MAX_BLOCK,
        scales=scales,
        offsets=offsets,
        group=RUN,
        group_scales=group_scales,
        group_offsets=group_offsets,
    )


def _in_two_levels(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A float for each block, an int8 for each group, and their products. A NaN stays one."""
    count = values.shape[1]
    per_block = MAX_BLOCK // RUN
    blocks = F.pad(values, (0, -count % per_block)).unflatten(1, (-1, per_block))
    coarse = (blocks.abs().amax(2, keepdim=True) / 126).bfloat16()
    fine = (blocks / coarse).nan_to_num().round().char()
    return coarse[..., 0], fine.flatten(1)[:, :count], (coarse.float() * fine).flatten(1)[:, :count]
