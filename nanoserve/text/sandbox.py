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
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS, MAX_MEGABYTES, MAX_CHARACTERS = 3, 512, 32_000_000

Worker = subprocess.Popen[bytes]
# By their script and their parent, since a fork must start its own.
_idle: dict[tuple[str, int], list[Worker]] = defaultdict(list)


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


def _render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """The text, and what went wrong if there is none."""
    try:
        text = _compile(source).render(variables)
    except MemoryError:
        return "", f"needs more than its limit of {MAX_MEGABYTES} MB of memory"
    except Exception as error:  # a program can fail in any way
        return "", f"failed: {str(error)[:2000]}"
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
        text, problem = "", "was given data that is nested too deeply"
    else:
        text, problem = ask_worker(__file__, job.getvalue())
    if problem:
        raise ValueError(f"the chat template {problem}")
    return text


def ask_worker(script: str, job: bytes) -> tuple[str, str]:
    """A result and a problem, of which one is empty. `job` is the pickled arguments."""
    idle = _idle[script, os.getpid()]
    try:
        while (worker := idle.pop()).poll() is not None:  # something killed it while it was idle
            _stop(worker)
    except IndexError:
        worker = _start_worker(script)
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(job)
        worker.stdin.flush()
        answer: tuple[str, str] = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _stop(worker)
        return "", f"did not finish within its limit of {MAX_SECONDS} seconds"
    except BaseException:  # after Ctrl-C, its next answer would be for this job
        _stop(worker)
        raise
    idle.append(worker)
    return answer


def _start_worker(script: str) -> Worker:
    env, pipe = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}, subprocess.PIPE
    command = [sys.executable, script]  # in a session of its own, which Ctrl-C does not reach
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True)


def _stop(worker: Worker) -> None:
    with suppress(OSError), worker:
        worker.kill()


@atexit.register
def _stop_idle_workers() -> None:
    for key in [key for key in _idle if key[1] == os.getpid()]:
        for worker in _idle.pop(key):
            _stop(worker)


def work(function: Callable[..., tuple[str, str]]) -> None:
    if sys.platform == "linux":  # other systems do not enforce this limit
        import resource

        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEGABYTES << 20,) * 2)
    with open(os.devnull, "w") as nowhere, suppress(EOFError, BrokenPipeError):
        while job := pickle.load(sys.stdin.buffer):
            # This timer works even inside one long operation, where a signal handler would wait.
            faulthandler.dump_traceback_later(MAX_SECONDS, exit=True, file=nowhere)
            text, problem = function(*job)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump((text, problem), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    work(_render)
