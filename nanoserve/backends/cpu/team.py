"""How threads share work inside a kernel, with no return to Python between one stage and the next.

A stage has some jobs, and counters. Each thread claims jobs until none is left, and then waits
until all are done. It waits for jobs and not for threads, so a thread that starts late, or never,
holds nobody up.
"""

import os
import platform
from typing import Any

import numba
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils

from nanoserve.backends.cpu.jit import PRANGE_ONLY, helper
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.simd import Emitter, operation

# A stage's `job_counters` are this many zeros. Two are used, on cache lines of their own: the jobs
# that are claimed, and those that are done.
COUNTER_WORDS = 32
_DONE = COUNTER_WORDS // 2
CLAIMS = 8  # about how often each thread goes to the counter in a stage of many small jobs
PATIENCE = 2000  # a waiting thread yields its core after this many spins: tens of microseconds


@operation(types.void)
def _call(e: Emitter, function: Any, arguments: Any, thread: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arguments.type, thread.type])
    e.builder.call(e.builder.inttoptr(function, kind.as_pointer()), [arguments, thread])


@numba.njit(parallel=dict(PRANGE_ONLY))
def _launch(function: int, arguments: int, threads: int) -> None:
    for thread in prange(threads):
        _call(function, arguments, thread)


def together(work: Any) -> Any:
    """Turns the helper `work(thread, *args)` into `f(threads, *args)`, which runs it on each.

    The threads get its address. Inside a `prange` loop it would be compiled three more times.
    """

    def emit(e: Emitter, threads: Any, *args: Any) -> None:
        b = e.builder
        word = cgutils.intp_t
        packed = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, args))
        kind = ir.FunctionType(ir.VoidType(), [word, word])
        entry = ir.Function(b.module, kind, b.module.get_unique_name("entry"))
        entry.linkage = "internal"
        inner = Emitter(e.context, ir.IRBuilder(entry.append_basic_block()), e.kinds)
        unpacked = inner.builder.load(inner.builder.inttoptr(entry.args[0], packed.type))
        values = cgutils.unpack_tuple(inner.builder, unpacked, len(args))
        inner.call_compiled(work.translate((types.intp, *e.kinds[1:])), entry.args[1], *values)
        inner.builder.ret_void()
        entry_address = b.ptrtoint(entry, word)
        packed_address = b.ptrtoint(packed, word)
        signature = (types.intp, types.intp, types.intp)
        _launch.compile(signature)
        e.call_compiled(_launch.overloads[signature], entry_address, packed_address, threads)

    return operation(types.void)(emit)


@operation(types.intp)
def _add(e: Emitter, job_counters: Any, index: Any, amount: Any) -> Any:
    at = e.address(e.kinds[0], job_counters, [index], amount.type)
    return e.builder.atomic_rmw("add", at, amount, "acq_rel")


@operation(types.intp)
def _watch(e: Emitter, job_counters: Any, index: Any) -> Any:
    if platform.machine().lower() in ("x86_64", "amd64"):  # leaves a shared core to its sibling
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    at = e.address(e.kinds[0], job_counters, [index], index.type)
    return e.builder.load_atomic(at, "acquire", 8)


@operation(types.void)
def _give_way(e: Emitter, _: Any) -> None:
    if os.name == "posix":
        e.call("sched_yield", ir.IntType(32))


@helper
def claim(job_counters: Array) -> int:
    """The number of a job that no other thread gets. It may be beyond the last."""
    return int(_add(job_counters, 0, 1))


@helper
def run_length(jobs: int, threads: int) -> int:
    """How many small jobs to claim at once. Many cores would otherwise queue at the counter."""
    return max(jobs // (CLAIMS * threads), 1)


@helper
def next_job(job_counters: Array, job: int, run: int) -> int:
    """The job after this one in the thread's run, or the first of a new run. Start from -1."""
    return job + 1 if (job + 1) % run else claim(job_counters) * run


@helper
def tapering_jobs(pieces: int, threads: int) -> int:
    """How many jobs `tapering_start` should make, if the work has this many smallest pieces.

    The jobs come in rounds of one for each thread. A round takes half of the work that is left, and
    the last takes the rest. So few jobs are claimed, and yet the threads finish together.
    """
    jobs = threads
    while threads > 1 and pieces >= 2 * threads:
        jobs += threads
        pieces //= 2
    return jobs


@helper
def tapering_start(job: int, jobs: int, threads: int, total: int) -> int:
    """Where this job starts in `total` items. The job after the last starts at the end."""
    if job == jobs:
        return total
    round_, turn = divmod(job, threads)
    left = total >> round_
    in_round = left if job + threads >= jobs else left - left // 2
    return total - left + in_round * turn // threads


@helper
def reset(counters: Array) -> None:
    """Zero these sets of counters for new stages. No other thread may be using them."""
    for stage in range(len(counters)):
        counters[stage, 0] = 0
        counters[stage, _DONE] = 0


@helper
def finish(job_counters: Array, done_here: int, jobs: int) -> None:
    """Report how many jobs this thread has done, and wait until all `jobs` are done."""
    done = _add(job_counters, _DONE, done_here) + done_here
    spins = 0
    while done < jobs:
        done = _watch(job_counters, _DONE)
        spins += 1
        if spins > PATIENCE:  # the job's thread may be waiting for this very core
            _give_way(0)
