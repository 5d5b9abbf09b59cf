"""One more SIMD operation for the CPU's kernels: reading codes of 2 or 4 bits."""

from typing import Any

from nanoserve.backends.cpu.simd import BYTES, FLOATS, I32, INTS, LANES, VECTOR, Emitter, operation


@operation(VECTOR)
def load_codes(e: Emitter, row: Any, index: Any, shift: Any, mask: Any) -> Any:
    """(byte >> shift) & mask, for the sixteen bytes that start at `row[index]`."""
    b = e.builder

    def spread(number: Any) -> Any:
        first = b.insert_element(INTS(None), b.trunc(number, I32), I32(0))
        return e.shuffle(first, first, [0] * LANES)

    raw = b.zext(b.load(e.address(e.kinds[0], row, [index], BYTES), align=1), INTS)
    return b.sitofp(b.and_(b.lshr(raw, spread(shift)), spread(mask)), FLOATS)
