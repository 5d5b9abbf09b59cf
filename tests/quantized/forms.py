"""Random quantised matrices of every form. Only `dequantized`, the oracle, needs `gguf`."""

from dataclasses import replace

import numpy as np
import torch

from nanoserve.features.quantized.codes import from_groups
from nanoserve.features.quantized.gguf.blocks import TYPES
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.rounding import round_to_int8

# Where a block has its float16 scale; and its offset, with the size that centres the weights.
FLOATS_AT = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0, None, 0)),
    **{"Q4_1": (0, 2, -7.5), "Q5_1": (0, 2, -15.5), "Q4_K": (0, 2, 7.5), "Q5_K": (0, 2, 15.5)},
    **{"Q2_K": (80, 82, 1.5), "Q3_K": (108, None, 0), "Q6_K": (208, None, 0)},
}
KINDS = {kind.name: kind for kind in TYPES.values()}
GGUF = [*FLOATS_AT, "MXFP4"]
OTHERS = ["zeros", "zeros of 8 bits", "fp8", "shuffled", "int8"]


def blocks(name, outputs, inputs, seed=0):
    """Random bytes, with scales that give weights of about the size that `checkpoints` has."""
    kind, rng = KINDS[name], np.random.default_rng(seed)
    size, width = kind.block, kind.block_bytes
    data = rng.integers(0, 256, (outputs * inputs // size, width), np.uint8)
    if name == "MXFP4":
        data[:, 0] = rng.integers(121, 124, len(data))
        return data.reshape(outputs, -1)
    scale_at, offset_at, centring = FLOATS_AT[name]

    def set_scales(scales):
        for at, values in [(scale_at, scales), (offset_at, scales * centring)]:
            if at is not None:
                data[:, at : at + 2] = values.astype(np.float16).view(np.uint8)

    scales = rng.uniform(0.5, 1.5, (len(data), 1))
    set_scales(scales)
    weights = kind.decode(torch.from_numpy(data)).dense().numpy()
    set_scales(scales * 1.5 / inputs**0.5 / weights.std())
    return data.reshape(outputs, -1)


def dequantized(name, data):
    import gguf

    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[name]))


def matrix(name, outputs, inputs, seed=0):
    if name in GGUF:
        codes = KINDS[name].decode(torch.from_numpy(blocks(name, outputs, inputs, seed)))
        return QuantizedMatrix((codes,), inputs, torch.float32)
    if name == "int8":
        weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed))
        return round_to_int8(weight / inputs**0.5, weight.device)
    rng, bits = torch.Generator().manual_seed(seed), 8 if "8" in name else 4
    codes = torch.randint(2**bits, (outputs, inputs), generator=rng).byte()
    scales = (torch.rand(outputs, -(-inputs // 64), generator=rng) + 0.5) / inputs**0.5 / 2**bits
    zeros = torch.randint(2**bits, scales.shape, generator=rng) if "zeros" in name else None
    if name == "fp8":
        codes[codes & 127 == 127] = 0
    stored = replace(from_groups(codes, bits, scales.bfloat16(), 64, zeros), fp8=name == "fp8")
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int()
    return QuantizedMatrix((stored,), inputs, torch.float32, order if name == "shuffled" else None)
