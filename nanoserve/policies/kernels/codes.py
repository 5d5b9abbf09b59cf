"""One more SIMD operation for the CPU's kernels: reading codes of 2 or 4 bits."""

from typing import Any

from nanoserve.backends.cpu.simd import BYTES, FLOATS, I32, INTS, VECTOR, Emitter, operation


@operation(VECTOR)
def load_codes(e: Emitter, row: Any, index: Any, mask: Any) -> Any:
    """byte & mask, for the sixteen bytes from `row[index]`. It is not shifted down."""
    b = e.builder
    raw = b.zext(b.load(e.address(e.kinds[0], row, [index], BYTES), align=1), INTS)
    return b.sitofp(b.and_(raw, e.splat(b.trunc(mask, I32))), FLOATS)
