"""Runs the kernels as they are written for AVX-512 with VNNI, on a processor that lacks it.

They get the same tiles and layouts. The two instructions that they name are spelt out in generic
operations, and LLVM lowers the rest. Import this before any other part of the back end.
"""

from llvmlite import ir

from nanoserve.backends.cpu import simd

simd.FEATURES += ["+avx512f", "+avx512bw", "+avx512vnni"]
simd.TILE_ROWS = 12

from nanoserve.features.quantized.cpu import vectors  # noqa: E402 (it reads those once)


def spelt_out(e, name, result, *operands):
    b = e.builder
    as_bytes = ir.VectorType(ir.IntType(8), 64)
    if name == "x86.avx512.pshuf.b.512":
        table, codes = operands
        levels = as_bytes(0)
        for code in range(16):
            level = b.shuffle_vector(table, table, ir.VectorType(simd.I32, 64)(code))
            levels = b.select(b.icmp_unsigned("==", codes, as_bytes(code)), level, levels)
        return levels
    assert name == "x86.avx512.vpdpbusd.512"
    total, unsigned, signed = operands
    for byte in range(4):
        left = b.and_(b.lshr(unsigned, simd.INTS(8 * byte)), simd.INTS(255))
        right = b.ashr(b.shl(signed, simd.INTS(24 - 8 * byte)), simd.INTS(24))
        total = b.add(total, b.mul(left, right))
    return total


assert vectors.WIDTH == 4
vectors._native = spelt_out

if __name__ == "__main__":
    import sys

    from tests.backends import recorded_bits

    sys.exit(recorded_bits.main(sys.argv[1:]))
