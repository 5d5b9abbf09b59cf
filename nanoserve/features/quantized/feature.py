"""Applies the `quantization` option to a checkpoint, which may be quantised already."""

from nanoserve.config import ROUNDINGS
from nanoserve.features.quantized.rounding import (
    INT4_BYTES_PER_WEIGHT,
    INT8_BYTES_PER_WEIGHT,
    QuantizeInt4,
    QuantizeInt8,
)
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.loader import Plugin
from nanoserve.loading.resolved import Requirements


class Quantization:
    def __init__(self, checkpoint: Checkpoint, asked: str) -> None:
        self.rounding = asked if asked in ROUNDINGS else None  # what is done while loading
        stored = checkpoint.quantization
        if self.rounding and checkpoint.bytes_per_weight:
            raise ValueError(
                f"quantization={asked!r} is for unquantised weights, and {checkpoint.name} is "
                f"already quantised ({stored}); leave quantization out"
            )
        if not self.rounding and asked.removesuffix("_marlin") != stored:
            found = f"is in the format {stored!r}" if stored else "is not quantised"
            raise ValueError(
                f"quantization={asked!r} names a checkpoint's format, and {checkpoint.name} "
                f"{found}; leave it out, or round unquantised weights with 'int8' or 'int4'"
            )
        self.plugin = Plugin()
        if asked == "int4":
            needs = Requirements(bytes_per_weight=INT4_BYTES_PER_WEIGHT)
            self.plugin = Plugin(needs, make_transform=lambda r: QuantizeInt4(r.backend.device))


def int8_plugin() -> Plugin:
    """It comes after the other plugins, so that each rank rounds only its own shard."""
    needs = Requirements(bytes_per_weight=INT8_BYTES_PER_WEIGHT)
    return Plugin(needs, make_transform=lambda r: QuantizeInt8(r.backend.device))
