"""How kernels are compiled, cached and launched.

A `kernel` is called from Python and cached on disk. A `helper` is called from kernels and compiled
into them.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from nanoserve.backends import noise
from nanoserve.backends.cpu.linking import linked
from nanoserve.support.log import BACKGROUND_THREAD, logger
from nanoserve.support.threads import claim_threads

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_THREADS: int = numba.config.NUMBA_NUM_THREADS

# Numba's options for `parallel=`: it may spread `prange` loops over threads, and nothing else.
PRANGE_ONLY = {
    "prange": True,
    "comprehension": False,
    "reduction": False,
    "inplace_binop": False,
    "setitem": False,
    "numpy": False,
    "stencil": False,
    "fusion": False,
}

# Where OpenMP is missing, Numba aborts the process if two threads launch at once.
_LAUNCH = threading.Lock()


@cache
def _version(folder: Path) -> str:
    """Numba's cache misses a change in an imported module, so kernels are filed under this hash."""
    sources = {*folder.glob("*.py"), *Path(__file__).parent.glob("*.py"), Path(noise.__file__)}
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(sources)))


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a full or failing disk must not stop an engine."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except (OSError, EOFError, pickle.UnpicklingError):
            with suppress(OSError):
                self.flush()  # the index may be damaged, or name a file that was not written


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. Only `prange` and `team.together` use threads."""
    function.__qualname__ += f"_{_version(Path(function.__code__.co_filename).parent)}"
    uses_prange = "prange" in function.__code__.co_names
    parallel = dict(PRANGE_ONLY) if uses_prange else False
    compiled = numba.njit(nogil=True, parallel=parallel, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable: compile in every process
        compiled._cache = _OptionalCache(function)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that kernels call. It cannot allocate, so its array views cost nothing."""
    return cast(Function, linked(function, allocates=False))


def inlined(function: Function) -> Function:
    """A helper with large records as arguments, which a call would copy word by word."""
    return cast(Function, linked(function, allocates=False, inline=True))


def shared(function: Function) -> Function:
    """Let kernels call a function that stays plain Python for other callers."""
    return cast(Function, register_jitable(_nrt=False)(function))


def allocating(function: Function) -> Function:
    """Compile a function that kernels call before their threads start. It may allocate."""
    return cast(Function, linked(function, allocates=True))


class _CompileNotice(event.Listener):
    """Tells the user, once, that the wait is for kernels to compile."""

    given = False

    def on_start(self, started: event.Event) -> None:
        if threading.current_thread().name == BACKGROUND_THREAD:
            return
        if not self.given and started.data["dispatcher"].__module__.startswith("nanoserve."):
            self.given = True
            logger.info("Compiling CPU kernels for this machine. Later runs load them from disk.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())


@contextmanager
def launching(threads: int) -> Iterator[None]:
    """Hold the right to launch kernels, on this many threads."""
    claim_threads()
    with _LAUNCH:
        before = numba.get_num_threads()
        outer_hook = sys.unraisablehook
        interrupted = False

        # Ctrl-C during a compile may land in a callback of LLVM's, which cannot raise it.
        def note_interrupt(unraisable: Any) -> None:
            nonlocal interrupted
            if unraisable.exc_type is KeyboardInterrupt:
                interrupted = True
            else:
                outer_hook(unraisable)

        if threads != before:
            numba.set_num_threads(threads)
        sys.unraisablehook = note_interrupt
        try:
            yield
        finally:
            sys.unraisablehook = outer_hook
            if threads != before:
                numba.set_num_threads(before)
            if interrupted:
                raise KeyboardInterrupt
