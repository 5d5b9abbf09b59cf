"""The cores and memory that this process may use, with container limits counted."""

import ctypes
import math
import os
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, under cgroup v1 or v2."""
    for line in _words(_MEMBERSHIP):
        _, _, entry = line.partition(":")  # a line is number:controllers:path
        controllers, _, path = entry.partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield _CGROUPS / (controller if controllers else "") / folder


def usable_cores() -> int:
    """Physical cores, within the affinity mask, the CPU quota and NUMBA_NUM_THREADS."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if os.environ.get("NUMBA_NUM_THREADS", "").isdecimal():
        limits.append(int(os.environ["NUMBA_NUM_THREADS"]))
    for group in _cgroups("cpu"):
        v1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota = _words(group / "cpu.max") or v1
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def in_shares(work: Callable[[range], None], count: int, threads: int) -> None:
    """Divide range(count) among threads. `work` must do no harm if it gets a share twice."""
    threads = min(threads, count)
    if threads <= 1:
        work(range(count))
        return
    shares = [range(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        try:
            results = pool.map(work, shares)
        except RuntimeError:  # no thread can start, as when the main thread has ended
            pool.shutdown(cancel_futures=True)
            results = map(work, shares)
        list(results)


def available_memory() -> int:
    """Bytes that can still be allocated. Cached files count as free: the kernel drops them."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            prefix = "total_" if "total_inactive_file" in stat else ""
            files = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            limits.append(int(limit[0]) - int(used[0]) + files)
    return max(0, min(limits))


def trim_heap() -> None:
    """glibc keeps the pages of freed tensors if any small object lies beyond them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def readable(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
