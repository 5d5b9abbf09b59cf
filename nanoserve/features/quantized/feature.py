"""Applies the `quantization` option to a checkpoint, which may be quantised already."""

from collections.abc import Iterator, Sequence

from nanoserve.config import ROUNDINGS
from nanoserve.feature import Feature, Setup
from nanoserve.features.quantized.rounding import (
    INT4_BYTES_PER_WEIGHT,
    INT8_BYTES_PER_WEIGHT,
    QuantizeInt4,
    QuantizeInt8,
)
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Requirements, Resolved, Rule

_BYTES_PER_WEIGHT = {"int8": INT8_BYTES_PER_WEIGHT, "int4": INT4_BYTES_PER_WEIGHT}


class Quantization(Feature):
    """Checks the option, and rounds to int4."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = _BYTES_PER_WEIGHT.get(setup.config.quantization or "")
        self.needs = Requirements(rules=_rules, bytes_per_weight=width)

    def weight_transform(
        self, resolved: Resolved, earlier: Sequence[WeightTransform]
    ) -> WeightTransform | None:
        is_int4 = resolved.config.quantization == "int4"
        return QuantizeInt4(resolved.backend.device) if is_int4 else None


class Int8(Feature):
    """Rounds to int8. It is a feature of its own because it comes after any sharding."""

    def weight_transform(
        self, resolved: Resolved, earlier: Sequence[WeightTransform]
    ) -> WeightTransform:
        return QuantizeInt8(resolved.backend.device)


def _rules(resolved: Resolved) -> Iterator[Rule]:
    asked = resolved.config.quantization or ""
    checkpoint = resolved.checkpoint
    stored = checkpoint.quantization
    yield Rule(
        asked in ROUNDINGS and checkpoint.bytes_per_weight,
        f"quantization={asked!r} is for unquantised weights, and {checkpoint.name} is "
        f"already quantised ({stored}); leave quantization out",
    )
    found = f"is in the format {stored!r}" if stored else "is not quantised"
    yield Rule(
        asked not in ROUNDINGS and asked.removesuffix("_marlin") != stored,
        f"quantization={asked!r} names a checkpoint's format, and {checkpoint.name} "
        f"{found}; leave it out, or round unquantised weights with 'int8' or 'int4'",
    )
