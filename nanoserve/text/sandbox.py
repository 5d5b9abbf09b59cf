"""Runs a chat template, which is a program that came with a checkpoint.

Jinja's sandbox keeps it from Python's internals, but not from looping for ever or filling the
memory. So it runs in a small worker process that has limits. That process runs this file, which
therefore imports nothing from nanoserve. Any script that calls `work` can be such a worker.
"""

import atexit
import faulthandler
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import psutil
from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 3
MAX_MEGABYTES = 512
MAX_CHARACTERS = 32_000_000
MAX_WORKERS = 4  # for each script; further jobs wait for their turn
TIMED_OUT = f"did not finish within its limit of {MAX_SECONDS} seconds"
CRASHED = f"overflowed the stack, or its limit of {MAX_MEGABYTES} MB of memory"

Answer = tuple[Any, str]  # a result, or else the problem
Worker = subprocess.Popen[bytes]
# How a process ends when its own work overflows the stack or fails to get memory.
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, 0xC00000FD, 0xC0000409)


class NotTakenError(ValueError):
    """A template does not take this conversation, but may take it in another form."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is transparent."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def _render(source: str, variables: dict[str, Any]) -> tuple[str | None, str]:
    """The text and an empty problem, or else a problem.

    With a problem, the text is None if the template itself failed, and empty if it passed a limit.
    """
    try:
        text = _compile(source).render(variables)
    except MemoryError:
        return "", f"needs more than its limit of {MAX_MEGABYTES} MB of memory"
    except Exception as error:  # a program can fail in any way
        return None, f"failed: {str(error)[:2000]}"
    if len(text) > MAX_CHARACTERS:
        return "", f"gives a prompt that is too long: its limit is {MAX_CHARACTERS:,} characters"
    return text, ""


class _PlainData(pickle.Pickler):
    def reducer_override(self, _: object) -> NoReturn:
        """It is called for every object that is not a plain number, string or container."""
        raise pickle.PicklingError


def render_within_limits(source: str, variables: dict[str, Any]) -> str:
    job = io.BytesIO()
    try:
        _PlainData(job).dump((source, variables))
    except pickle.PicklingError:  # a Python caller's own objects cannot leave this process
        text, problem = _render(source, variables)
    except RecursionError:
        text = ""
        problem = "was given data that is nested too deeply"
    else:
        text, problem = ask_worker(__file__, job.getvalue())
    if text is None:
        raise NotTakenError(f"the chat template {problem}")
    if problem:
        raise ValueError(f"the chat template {problem}")
    return text


class _Pool:
    """The workers that run one script."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._turns = threading.Semaphore(MAX_WORKERS)
        self._is_closed = False
        self.idle: list[Worker] = []

    def ask(self, job: bytes) -> Answer:
        with self._turns:
            # A worker that something else has killed says nothing about the job, so try once more.
            answer = self._try(job)
            if answer is None:
                answer = self._try(job)
        if answer is None:
            raise RuntimeError("a worker process was killed twice; the machine may lack memory")
        return answer

    def close(self) -> None:
        """Stop the idle workers. Those at work are stopped when they have answered."""
        self._is_closed = True
        with suppress(IndexError):
            while True:
                _stop(self.idle.pop())

    def _try(self, job: bytes) -> Answer | None:
        worker = self._take()
        assert worker.stdin and worker.stdout
        started = time.monotonic()
        try:
            worker.stdin.write(job)
            worker.stdin.flush()
            answer: Answer = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return _why_it_ended(worker, time.monotonic() - started)
        except BaseException:  # after Ctrl-C, its next answer would be for this job
            _stop(worker)
            raise
        self.idle.append(worker)
        if self._is_closed:
            self.close()
        return answer

    def _take(self) -> Worker:
        with suppress(IndexError):  # no worker is idle
            while True:
                worker = self.idle.pop()
                if worker.poll() is None:
                    return worker
                _stop(worker)  # it was killed while idle
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        pipe = subprocess.PIPE
        command = [sys.executable, self._script]  # in its own session, which Ctrl-C does not reach
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True)


def _why_it_ended(worker: Worker, seconds: float) -> Answer | None:
    """The problem of a job whose worker gave no answer. None if the job is not to blame."""
    with suppress(subprocess.TimeoutExpired):
        worker.wait(MAX_SECONDS)
    _stop(worker)
    # The timer in `work` exits with 1, or crashes as it reads the frames of the running job.
    if worker.returncode in (1, -signal.SIGSEGV) and seconds >= MAX_SECONDS:
        return "", TIMED_OUT
    if worker.returncode in _CRASHES:
        return "", CRASHED
    return None


def _stop(worker: Worker) -> None:
    with suppress(OSError), worker:
        worker.kill()
    worker.wait()


# The key is a script and a process id, because a forked process must start its own workers.
_pools: dict[tuple[str, int], _Pool] = {}


def ask_worker(script: str, job: bytes) -> Answer:
    """`job` is the pickled arguments."""
    pool = _pools.setdefault((script, os.getpid()), _Pool(script))
    return pool.ask(job)


@atexit.register
def _close_pools() -> None:
    for script, parent in list(_pools):
        if parent != os.getpid():
            continue
        pool = _pools.pop((script, parent), None)  # another thread may have taken it
        if pool:
            pool.close()


class Lease:
    """Each engine holds one. The workers end when the last is released."""

    _held: "weakref.WeakSet[Lease]" = weakref.WeakSet()  # an engine may be dropped unclosed

    def __init__(self) -> None:
        self._held.add(self)

    def release(self) -> None:
        self._held.discard(self)
        if not self._held:
            _close_pools()


def work(function: Callable[..., Answer]) -> None:
    """In a worker: answer jobs until the parent has no more."""
    _limit_memory(MAX_MEGABYTES << 20)
    with suppress(EOFError, BrokenPipeError):  # the parent has closed the pipes
        while True:
            job = pickle.load(sys.stdin.buffer)
            _start_timer()
            answer = function(*job)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


@contextmanager
def setting_up() -> Iterator[None]:
    """In a job: work that is the engine's and not the request's, which no limit counts."""
    faulthandler.cancel_dump_traceback_later()
    _limit_memory(sys.maxsize)
    yield
    _limit_memory(psutil.Process().memory_info().vms + (MAX_MEGABYTES << 20))
    _start_timer()


def _start_timer() -> None:
    """This timer works even inside one long operation, where a signal handler would wait."""
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True, file=_nowhere())


@lru_cache(1)
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":  # other systems do not enforce this limit
        import resource

        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


if __name__ == "__main__":
    work(_render)
