"""Where one request's decode step goes on a CPU, besides reading the weights."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from bench import Contestant, Figures
from benchmarks.limit import best_seconds, measure_machine

SHORT, LONG = 32, 4096  # tokens of context


def decode_costs(who: Contestant, repeats: int) -> list[Figures]:
    """Attention's time is what a long context adds to a step. The two contexts take turns."""
    from nanoserve import Engine, SamplingParams
    from nanoserve.backends.cpu import layers, linear

    who = replace(who, options={**who.options, "device": "cpu", "backend": "cpu"})
    engines = [Engine(who.model, **who.options) for _ in range(2)]
    steps = 50 * repeats
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    for engine, context in zip(engines, (SHORT, LONG), strict=True):
        engine.add_request([i % 100 for i in range(context)], params)
        while not engine.stats.generated_tokens:
            engine.step()
    kv_bytes = engines[1].stats.kv_bytes_used - engines[0].stats.kv_bytes_used
    in_kernels = 0.0

    def timed(kernel: Callable[..., None], *args: Any) -> None:
        nonlocal in_kernels
        start = time.perf_counter()
        kernel(*args)
        in_kernels += time.perf_counter() - start

    python = []
    attention = []
    with (
        mock.patch.object(layers, "forward", partial(timed, layers.forward)),
        mock.patch.object(linear, "linear", partial(timed, linear.linear)),
    ):
        for _ in range(steps):
            in_kernels = 0.0
            short = best_seconds(engines[0].step, 1)
            python.append(short - in_kernels)
            attention.append(best_seconds(engines[1].step, 1) - short)
    rate = kv_bytes / statistics.median(attention) / 1e9
    peak = measure_machine(who)["gb_per_s"]
    figures = {
        "ms of Python in a step of one decode": statistics.median(python) * 1e3,
        "GB/s of KV that decode attention reads": rate,
        "its share of the memory bandwidth": rate / peak,
    }
    return [{"cost": what, "measured": measured} for what, measured in figures.items()]
