"""The limit: the least time that a workload could take on this machine.

It follows from two measured ceilings, the peak arithmetic rate and the peak memory bandwidth.
"""

import os
import platform
import statistics
import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from bench import CHATS, Contestant, Figures, Work, on_gpu


def _timings(run: Callable[[], object], times: int) -> list[float]:
    return timeit.repeat(run, number=1, repeat=times)


def best_seconds(run: Callable[[], object], times: int) -> float:
    return min(_timings(run, times))


def median_seconds(run: Callable[[], object], times: int) -> float:
    return statistics.median(_timings(run, times))


@cache
def cpu_probe(threads: int, integers: bool) -> Callable[[], Figures]:
    """It times multiply-adds on data in the L1 cache, and reads of a buffer too big for L3."""
    import numba
    import numpy as np
    import torch

    from nanoserve.backends.cpu import integer, jit, simd

    @simd.tiled(simd.TILE_ROWS)
    @jit.helper
    def multiply(tile: simd.Tile, x: Any, out: Any) -> None:
        for k in range(x.shape[1] - simd.LANES):
            tile = simd.add_outer(tile, x, k, simd.load(x, 0, k & -simd.LANES))
        simd.store_tile(tile, out, 0)

    @integer.tiled
    @jit.helper
    def multiply_pairs(tile: simd.Tile, x: Any, out: Any) -> None:
        across = integer.spaced(0, simd.LANES, x.shape[1])
        for k in range(x.shape[1] - simd.LANES):
            tile = integer.add_dots(tile, x, k, x, across, k & -simd.LANES)
        integer.store_tile(tile, x[0], x[0], out, across)

    product, rows = (multiply_pairs, integer.ROWS) if integers else (multiply, simd.TILE_ROWS)

    def arithmetic(x: Any, repeats: int) -> None:
        for thread in numba.prange(len(x)):
            for _ in range(repeats):
                product(rows, x[thread, 0], x[thread, 1])

    def traffic(buffer: Any, prefetches: bool) -> None:
        for thread in numba.prange(len(buffer)):
            total = simd.splat(0)
            for i in range(0, buffer.shape[1], simd.LANES):
                if prefetches:
                    simd.prefetch(buffer, thread, i + 1024)
                total = simd.maximum(total, simd.load(buffer, thread, i))
            simd.store(total, buffer, thread, 0)

    compute, read = (numba.njit(parallel=True)(kernel) for kernel in (arithmetic, traffic))
    depth = 512
    repeats = 10_000
    # [thread, part, row, depth]. Part 0 is the input and part 1 is the output. The other two are
    # padding, so that threads do not share cache lines.
    x = torch.zeros(threads, 4, rows, depth + simd.LANES).numpy()  # it starts on a cache line
    buffer = np.ones((threads, 2**28 // threads // simd.LANES * simd.LANES), np.float32)
    flops = (
        2 * threads * repeats * depth * rows * simd.LANES * (2 * integer.WIDTH if integers else 1)
    )

    def measure() -> Figures:
        with jit.launching(threads):
            # Prefetching helps some processors, and hinders others.
            reading = min(median_seconds(partial(read, buffer, way), 7) for way in (False, True))
            return {
                "gflops": flops / median_seconds(lambda: compute(x, repeats), 25) / 1e9,
                "gb_per_s": buffer.nbytes / reading / 1e9,
            }

    return measure


def gpu_ceilings(device: str = "cuda", side: int = 8192) -> Figures:
    """Time a large 16-bit matrix product, and a large copy, counting its reads and writes."""
    import torch

    def seconds(operation: Callable[[], torch.Tensor]) -> float:
        def ten_times() -> object:
            for _ in range(9):
                operation()
            return operation().view(-1)[0].item()  # waits for the device

        return best_seconds(ten_times, 5) / 10

    is_old = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    dtype = torch.float16 if is_old else torch.bfloat16
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, 4 * side * side, device=device)
    return {
        "gflops": 2 * side**3 / seconds(lambda: matrix @ matrix) / 1e9,
        "gb_per_s": 2 * source.nbytes / seconds(lambda: target.copy_(source)) / 1e9,
    }


def typical_machine(measurements: list[Figures]) -> Figures:
    """The median of each ceiling."""
    keys = ("gflops", "gb_per_s")
    medians = {key: statistics.median(each[key] for each in measurements) for key in keys}
    return measurements[0] | medians


def measure_machine(who: Contestant) -> Figures:
    import torch

    from nanoserve.config import EngineConfig
    from nanoserve.support.host import usable_cores

    if who.dry_run:
        device = "Triton's interpreter"
        ceilings = gpu_ceilings("cpu", side=64)
    elif on_gpu(who):
        device = torch.cuda.get_device_name()
        ceilings = gpu_ceilings()
        torch.cuda.empty_cache()
    else:
        threads = who.options.get("num_threads") or usable_cores()
        integers = EngineConfig.from_keywords(who.options).integer_arithmetic
        integers = integers and who.options.get("backend", "auto") in ("auto", "cpu")
        device = f"{platform.machine()}, {threads} threads, {'int16' if integers else 'float32'}"
        ceilings = cpu_probe(threads, integers)()
    return {"device": device, **ceilings}


def checkpoint_of(who: Contestant) -> Any:
    from nanoserve.builder import open_checkpoint

    return open_checkpoint(who.model, who.options.get("revision"))


def model_shape(who: Contestant) -> Any:
    from nanoserve.families.registry import family_for

    return family_for(who.model, checkpoint_of(who).config).config


def limit_seconds(shape: Any, work: Work, ceilings: Figures, width: float = 2) -> float:
    """The least time for one batch of requests.

    Prefill runs at the arithmetic ceiling, and a common prefix is computed once. Decode is bound by
    arithmetic or by reading KV and weights of `width` bytes from memory, whichever is slower.
    """
    head = shape.vocab_size * shape.hidden_size
    body = shape.active_parameters - head * (1 if shape.tied_head else 2)
    pair_flops = sum(4 * layer.heads * layer.head_size for layer in shape.layers)
    kv_bytes = sum(4 * layer.kv_heads * layer.head_size for layer in shape.layers)
    shared = len(os.path.commonprefix([prompt for prompt, _ in work])) if len(work) > 1 else 0
    steps = max(count for _, count in work) - 1

    def flops(start: int, end: int) -> float:
        return float((end - start) * (2 * body + pair_flops * (start + end + 1) / 2))

    prefill = flops(0, shared)
    decode = 0.0
    traffic = steps * (width * (body + head) + shared * kv_bytes)
    for prompt, count in work:
        prefill += flops(shared, len(prompt)) + 2 * head
        decode += flops(len(prompt), len(prompt) + count - 1) + 2 * head * (count - 1)
        traffic += (count - 1) * (len(prompt) - shared + count / 2) * kv_bytes
    flop_rate = ceilings["gflops"] * 1e9
    byte_rate = ceilings["gb_per_s"] * 1e9
    return float(prefill / flop_rate + max(decode / flop_rate, traffic / byte_rate))


def workload_limit(who: Contestant, name: str, work: Work, ceilings: Figures) -> float:
    """The least time for a workload. Chat requests run one at a time, and others in one batch."""
    from nanoserve.features.quantized.rounding import INT4_BYTES_PER_WEIGHT, INT8_BYTES_PER_WEIGHT

    batches = [[request] for request in work] if name in CHATS else [work]
    shape = model_shape(who)
    rounded = {"int8": INT8_BYTES_PER_WEIGHT, "int4": INT4_BYTES_PER_WEIGHT}
    width = checkpoint_of(who).bytes_per_weight or rounded.get(
        who.options.get("quantization", ""), 2
    )
    return sum(limit_seconds(shape, batch, ceilings, width) for batch in batches)
