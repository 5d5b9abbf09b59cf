"""GGUF's tensor types. Each stores a row as blocks of bytes, and is decoded here into `Codes`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanoserve.features.quantized.codes import FP4_LEVELS, Codes, low_bits, pack, powers_of_two

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Both take and give a row for each block: the parts of its bytes, and the fields of `Codes`.
Decoded = dict[str, Any]


@dataclass(frozen=True)
class TensorType:
    name: str
    block: int  # weights
    parts: tuple[int, ...]  # the sizes of a block's parts, in bytes
    dtype: torch.dtype | None = None  # of a type that is plain floats
    decoder: Callable[..., Decoded] | None = None

    @property
    def block_bytes(self) -> int:
        return sum(self.parts)

    def decode(self, rows: Tensor) -> Codes:
        """From the bytes of some rows."""
        assert self.decoder
        parts = rows.view(-1, self.block_bytes).split(self.parts, 1)
        fields = self.decoder(
            *(part.clone(memory_format=torch.contiguous_format) for part in parts)
        )
        codes = fields.pop("codes")
        bits = fields.pop("bits")
        table = fields.pop("table", None)
        return Codes(
            words=pack(codes.view(len(rows), -1), bits),
            block=self.block,
            group=self.block
            // (fields["group_scales"].shape[1] if "group_scales" in fields else 1),
            table=table and torch.tensor(table, dtype=torch.int8),
            **{name: tensor.reshape(len(rows), -1) for name, tensor in fields.items()},
        )


TYPES = {
    0: TensorType("F32", 1, (4,), torch.float32),
    1: TensorType("F16", 1, (2,), torch.float16),
    30: TensorType("BF16", 1, (2,), torch.bfloat16),
}
OTHER_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{21: "IQ3_S", 22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0"},
}


def _type(number: int, block: int, *parts: int) -> Callable[[Callable[..., Decoded]], None]:
    def register(decoder: Callable[..., Decoded]) -> None:
        name = decoder.__name__.removeprefix("_").upper()
        TYPES[number] = TensorType(name, block, parts, decoder=decoder)

    return register


def _fields(data: Tensor, width: int, span: int) -> Tensor:
    """Each `span` bytes hold as many numbers in their lowest bits, and the next ones above."""
    spans = data.unflatten(1, (-1, span))
    mask = 2**width - 1
    if span % 4 == 0:  # four bytes at a time is faster
        spans = spans.view(torch.int32)
        mask = low_bits(width)
    fields = [(spans >> shift) & mask for shift in range(0, 8, width)]
    return torch.stack(fields, 2).view(torch.uint8).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.view(torch.float16)


@_type(2, 32, 2, 16)
def _q4_0(scale: Tensor, codes: Tensor) -> Decoded:
    return {"codes": _fields(codes, 4, 16), "bits": 4, "scales": _half(scale)}


@_type(3, 32, 2, 2, 16)
def _q4_1(scale: Tensor, offset: Tensor, codes: Tensor) -> Decoded:
    return {
        "codes": _fields(codes, 4, 16),
        "bits": 4,
        "scales": _half(scale),
        "offsets": _half(offset),
    }


@_type(6, 32, 2, 4, 16)
def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Decoded:
    codes = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return {"codes": codes, "bits": 5, "scales": _half(scale)}


@_type(7, 32, 2, 2, 4, 16)
def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> Decoded:
    codes = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return {"codes": codes, "bits": 5, "scales": _half(scale), "offsets": _half(offset)}


@_type(8, 32, 2, 32)
def _q8_0(scale: Tensor, levels: Tensor) -> Decoded:
    return {"codes": levels ^ 128, "bits": 8, "scales": _half(scale)}


def _with_minima(scale: Tensor, minimum: Tensor, scales: Tensor, minima: Tensor) -> Decoded:
    by_block = {"scales": _half(scale), "offsets": -_half(minimum)}
    return by_block | {"group_scales": scales.char(), "group_offsets": minima.char()}


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minima. The last four of each use the first four's top bits."""
    scales, minima, rest = data.view(torch.int32).unbind(1)  # four numbers in each
    six = low_bits(6)
    four = low_bits(4)
    two = low_bits(2) << 4
    return (
        torch.stack([scales & six, rest & four | scales >> 2 & two], 1).view(torch.int8),
        torch.stack([minima & six, rest >> 4 & four | minima >> 2 & two], 1).view(torch.int8),
    )


@_type(10, 256, 16, 64, 2, 2)
def _q2_k(groups: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Decoded:
    factors = _with_minima(scale, minimum, groups & 15, groups >> 4)
    return {"codes": _fields(codes, 2, 32), "bits": 2, **factors}


@_type(11, 256, 32, 64, 8, 4, 2)
def _q3_k(
    high: Tensor, low: Tensor, groups_low: Tensor, groups_high: Tensor, scale: Tensor
) -> Decoded:
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    groups = (_fields(groups_low, 4, 8) | _fields(groups_high, 2, 4) << 4).char() - 32
    return {"codes": codes, "bits": 3, "scales": _half(scale), "group_scales": groups}


@_type(12, 256, 2, 2, 12, 128)
def _q4_k(scale: Tensor, minimum: Tensor, groups: Tensor, codes: Tensor) -> Decoded:
    factors = _with_minima(scale, minimum, *_six_bit_pairs(groups))
    return {"codes": _fields(codes, 4, 32), "bits": 4, **factors}


@_type(13, 256, 2, 2, 12, 32, 128)
def _q5_k(scale: Tensor, minimum: Tensor, groups: Tensor, high: Tensor, low: Tensor) -> Decoded:
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return {"codes": codes, "bits": 5, **_with_minima(scale, minimum, *_six_bit_pairs(groups))}


@_type(14, 256, 128, 64, 16, 2)
def _q6_k(low: Tensor, high: Tensor, groups: Tensor, scale: Tensor) -> Decoded:
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {
        "codes": codes,
        "bits": 6,
        "scales": _half(scale),
        "group_scales": groups.view(torch.int8),
    }


@_type(20, 32, 2, 16)
def _iq4_nl(scale: Tensor, codes: Tensor) -> Decoded:
    return {"codes": _fields(codes, 4, 16), "bits": 4, "scales": _half(scale), "table": IQ4_LEVELS}


@_type(23, 256, 2, 2, 4, 128)
def _iq4_xs(scale: Tensor, groups_high: Tensor, groups_low: Tensor, codes: Tensor) -> Decoded:
    groups = (_fields(groups_low, 4, 1) | _fields(groups_high, 2, 1) << 4).char() - 32
    factors = {"scales": _half(scale), "group_scales": groups}
    return {"codes": _fields(codes, 4, 16), "bits": 4, "table": IQ4_LEVELS, **factors}


@_type(39, 32, 1, 16)
def _mxfp4(exponent: Tensor, codes: Tensor) -> Decoded:
    scales = powers_of_two(exponent)
    return {"codes": _fields(codes, 4, 16), "bits": 4, "scales": scales, "table": FP4_LEVELS}
