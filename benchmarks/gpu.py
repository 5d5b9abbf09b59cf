"""What only a card can tell: each kernel's time, the best tiles, and where a step's time goes."""

import itertools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from bench import FILTERS, TEMPERATURES, Contestant, Figures, on_gpu, start_nanoserve, work_of

if TYPE_CHECKING:  # they import torch, which other measurements load only in their workers
    from benchmarks.gpu_cases import Cases, Rivals

QWEN = (1024, 3072)  # the hidden size and the MLP's width of Qwen3-0.6B
LLAMA = (4096, 14_336)  # of Llama-3.1-8B
LARGEST_ERROR = 0.02  # between two rivals' results, relative to their length
PROFILED_KERNELS = 15
FAILED = "FAILED"

# For each tile: the rows, columns, depths, warps and stages to try, and the work to time.
CANDIDATES: dict[str, tuple[list[list[int]], Callable[["Cases"], list["Rivals"]]]] = {
    "decode_attention": (
        [[16], [32, 64, 128], [128], [4], [3, 5]],
        lambda cases: [cases.attention(16, 256, 850, 1), cases.attention(32, 1, 4096, 1)],
    ),
    "prefill_attention": (
        [[64, 128], [32, 64, 128], [128], [4, 8], [5]],
        lambda cases: [cases.attention(16, 14, 0, 576), cases.attention(32, 1, 0, 8192)],
    ),
    "invariant_attention": (
        [[16, 32, 64], [32, 64], [128], [4], [5]],
        lambda cases: [cases.attention(16, 256, 850, 1), cases.attention(16, 14, 0, 576)],
    ),
    "decode_product": (
        [[16], [16, 32, 64], [128, 256], [4], [3, 5]],
        lambda cases: [cases.gate_and_up(1, *LLAMA), cases.gate_and_up(16, *QWEN)],
    ),
    "invariant_product": (
        [[64, 128], [32, 64, 128], [64], [4, 8], [4]],
        lambda cases: [
            product(rows, *QWEN)
            for product in (cases.down, cases.gate_and_up)
            for rows in (1, 256, 8192)
        ],
    ),
    "prefill_experts": (
        [[64, 128], [64, 128, 256], [64], [4, 8], [3]],
        lambda cases: [cases.experts(4096)],
    ),
    "decode_quantized": (
        [[16], [16, 32, 64], [128, 256, 512], [4, 8], [3]],
        lambda cases: [cases.gate_and_up(1, *LLAMA, "int4"), cases.down(1, *LLAMA, "int4")],
    ),
    "prefill_quantized": (
        [[64, 128], [64, 128], [64, 128], [8], [3]],
        lambda cases: [cases.experts(4096, "int4")],
    ),
}


def _open_cases(who: Contestant, *, invariant: bool = False) -> "Cases":
    from benchmarks.gpu_cases import Cases

    _require_card(who)
    return Cases(who, invariant=invariant)


def _require_card(who: Contestant) -> None:
    if not (on_gpu(who) or who.dry_run):
        raise SystemExit("this measurement needs a CUDA device, or --dry-run")


def _kernels(cases: "Cases") -> Iterator[tuple[str, "Rivals"]]:
    decodes = [(16, 256, 850, 1), (32, 1, 160, 1), (32, 1, 4096, 1), (32, 1, 32_768, 1)]
    for shape in [*decodes, (16, 14, 0, 576), (32, 1, 0, 2048), (32, 1, 0, 8192)]:
        title = "attention, {} heads, {} x ({} cached + {} new)".format(*shape)
        yield title, cases.attention(*shape)
    for rows in (1, 32):
        yield f"gate and up of Qwen, {rows} rows", cases.gate_and_up(rows, *QWEN)
        yield f"gate and up of Llama, {rows} rows", cases.gate_and_up(rows, *LLAMA)
    for form, rows in itertools.product(("int8", "int4"), (1, 64, 2048)):
        yield f"{form} gate and up of Llama, {rows} rows", cases.gate_and_up(rows, *LLAMA, form)
        yield f"{form} down of Llama, {rows} rows", cases.down(rows, *LLAMA, form)
    for form, tokens in itertools.product(("floats", "int4"), (1, 4096)):
        yield f"routing and gate of experts in {form}, {tokens} tokens", cases.experts(tokens, form)
    for rows, (top_k, top_p) in itertools.product((1, 256), [(0, 1.0), (20, 0.95)]):
        title = f"sampling {rows} rows, top_k={top_k}, top_p={top_p}"
        yield title, cases.sampling(rows, top_k, top_p)


def kernel_costs(who: Contestant, _: int) -> list[Figures]:
    """Each kernel beside its rivals. Rows are also printed as they come, in case the card fails."""
    cases = _open_cases(who)
    rows = []
    for title, rivals in _kernels(cases):
        for name in rivals:
            try:
                row = {"cost": f"us of {title}: {name}", "measured": _time(cases, rivals, name)}
            except Exception as error:  # PyTorch has some kernels only for some cards and shapes
                is_ours = name == "ours" or isinstance(error, AssertionError)
                cause = str(error).partition("\n")[0][:60]
                row = {"cost": f"{FAILED if is_ours else 'left out'}: {title}: {name}: {cause}"}
            print(*row.values(), file=sys.stderr)
            rows.append(row)
    if any(str(row["cost"]).startswith(FAILED) for row in rows):
        raise SystemExit(f"some kernels have {FAILED}; all figures are above")
    return rows


def _time(cases: "Cases", rivals: "Rivals", name: str) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of each kernel that does not suit
        ours, theirs = (rivals[each]().flatten().float() for each in ("ours", name))
        assert (ours - theirs).norm() <= LARGEST_ERROR * theirs.norm(), "the results differ"
        return cases.microseconds(rivals[name])


def tile_costs(who: Contestant, _: int) -> list[Figures]:
    """The card's row for `backends/gpu/tiles.py`. Each candidate's times go to standard error."""
    from triton.errors import TritonError

    from nanoserve.backends.gpu import tiles

    rows = []
    for name, (sizes, make_work) in CANDIDATES.items():
        cases = _open_cases(who, invariant=name.startswith("invariant"))
        gpu = cases.gpu
        current: Any = gpu.tiles(cases.dtype)
        launches = [rivals["ours"] for rivals in make_work(cases)]
        others = [tiles.Tile(*each) for each in itertools.product(*sizes)]
        means = {}  # geometric, so that every launch counts alike
        for tile in dict.fromkeys([getattr(current, name), *others[: 1 if who.dry_run else None]]):
            with mock.patch.dict(tiles.TILES, {gpu.capability: current._replace(**{name: tile})}):
                try:
                    times = [cases.microseconds(launch) for launch in launches]
                except (TritonError, RuntimeError) as error:  # it may not fit the card
                    print(name, tile, "left out:", type(error).__name__, file=sys.stderr)
                    continue
            print(name, tile, *(f"{each:.1f}" for each in times), file=sys.stderr)
            means[tile] = math.prod(times) ** (1 / len(times))
        best = min(means, key=means.__getitem__)
        rows.append({"cost": f"{name}=Tile{tuple(best)},", "measured": means[best]})
    return rows


def profile_costs(who: Contestant, _: int) -> list[Figures]:
    """The `sampling` workload's kernels. If they fill little of its time, the host is the limit."""
    from torch.profiler import profile

    _require_card(who)
    generate = start_nanoserve(who)

    def seconds() -> float:
        start = time.perf_counter()
        generate(work_of(who, "sampling"), TEMPERATURES["sampling"], **FILTERS["sampling"])
        return time.perf_counter() - start

    seconds()  # a warm-up
    total = seconds()
    with profile() as profiled:  # which slows the host, so the total comes from the run before
        seconds()
    device = "CPU" if who.dry_run else "CUDA"
    kernels = dict[str, float]()
    for event in profiled.profiler.kineto_results.events():  # quicker than `key_averages`
        if event.device_type().name == device:
            kernels[event.name()] = kernels.get(event.name(), 0) + event.duration_ns() / 1e9
    longest = sorted(kernels, key=kernels.__getitem__, reverse=True)[:PROFILED_KERNELS]
    return [
        {"cost": "seconds of the workload", "measured": total},
        {"cost": "share of them in all kernels", "measured": sum(kernels.values()) / total},
        *({"cost": f"share in {name[:70]}", "measured": kernels[name] / total} for name in longest),
    ]
