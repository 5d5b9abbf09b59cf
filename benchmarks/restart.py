"""What `kv_cache_dir` saves after a restart, and what storing costs while nothing hits."""

import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from bench import Contestant, Figures, make_work, race, run_workload, worker
from benchmarks.costs import cost, ratio


def _with_folder(who: Contestant, folder: str) -> Contestant:
    return replace(who, options=who.options | {"kv_cache_dir": folder})


def _first_token(who: Contestant, turn: int) -> float:
    """Seconds, for the prompt of `long`, in a new process."""
    ((prompt, _),) = make_work("long", turn)
    with worker(who) as call:
        call(run_workload, "warm-up", make_work("warm-up"))
        return float(call(run_workload, "long", [(prompt, 1)])["first_token_ms"]) / 1e3


def _drop_from_page_cache(folder: str) -> None:
    """As after a reboot. The files must reach the disk first."""
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart_costs(who: Contestant, repeats: int) -> list[Figures]:
    cold = list[float]()
    restored = list[float]()
    from_disk = list[float]()
    for turn in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            storing = _with_folder(who, folder)
            cold.append(_first_token(storing, turn))
            restored.append(_first_token(storing, turn))
            if hasattr(os, "posix_fadvise"):
                _drop_from_page_cache(folder)
                from_disk.append(_first_token(storing, turn))
    slow = statistics.median(cold)
    fast = statistics.median(restored)
    rows = [
        {"cost": "seconds to the first token of 4,096, cold", "measured": slow},
        {"cost": "the same after a restart", "measured": fast},
        ratio("times sooner", slow / fast, 10),
    ]
    if from_disk:
        sooner = slow / statistics.median(from_disk)
        rows.append(ratio("times sooner, with the files out of the page cache", sooner, 10))
    return rows


def storing_costs(who: Contestant, repeats: int) -> list[Figures]:
    with tempfile.TemporaryDirectory() as folder:
        works = [make_work("throughput", turn) for turn in range(repeats)]
        _, storing = race([who, _with_folder(who, folder)], "throughput", works)
    return [
        cost(
            "time of throughput with kv_cache_dir, over that without", storing["our_speedup"], 1.05
        )
    ]
