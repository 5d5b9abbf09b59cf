"""The one thread that steps the engine, and the queues between it and event loops.

Commands to add or abort a job, or to change the engine, go in through one queue, and run between
steps. Updates come out through one queue for each job. The engine never waits for a slow reader:
its updates pile up, and if they pass a limit, its job is aborted.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from nanoserve.session.jobs import Job, Progress
from nanoserve.session.session import ASLEEP
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine


class JobEndedError(RuntimeError):
    """A job was ended, or refused, for a reason that is not in the job itself."""


class CancelledJobError(JobEndedError):
    pass


class BacklogError(JobEndedError):
    pass


class Updates:
    """One job's updates. Use them on the event loop that submitted it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.queue: asyncio.Queue[Progress | Exception] = asyncio.Queue()

    async def next(self) -> Progress:
        if not self.queue.empty():  # `get` would not wait, so other tasks would get no turn
            await asyncio.sleep(0)
        if isinstance(update := await self.queue.get(), Exception):
            raise update
        return update


class Driver:
    def __init__(self, engine: "Engine", max_backlog: float = math.inf) -> None:
        """`max_backlog` is how many tokens the reader of a stream may fall behind."""
        self._engine = engine
        self._session = engine.session
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._open: dict[Job, Updates] = {}
        self._refusal: str | None = None  # why it takes no more jobs
        self._max_backlog = max_backlog
        self.failed = False
        self.asleep = engine.is_sleeping()  # between commands: update_weights also sleeps a while
        self._last_turn = time.monotonic()  # when the engine's thread last went round its loop
        engine.session.inputs.warm_up()

    # ---- On other threads ------------------------------------------------------------------------

    @property
    def stalled_for(self) -> float:
        """For how many seconds the engine's thread has been busy with one step."""
        return time.monotonic() - self._last_turn

    @property
    def open_choices(self) -> int:
        return sum(job.size for job in list(self._open))

    def check_alive(self) -> None:
        if self._refusal:
            raise JobEndedError(self._refusal)

    def stop(self, reason: str) -> None:
        """End the open jobs with an error, and refuse all others."""
        self._refusal = self._refusal or reason
        self._post({job: JobEndedError(self._refusal) for job in list(self._open)})
        self._commands.put(lambda: None)  # which wakes the engine's thread

    def submit(self, job: Job) -> Updates:
        """Start a job. The caller must `release` it in the end."""
        return self._enqueue(job, self._start)

    async def change(self, action: Callable[[], None]) -> None:
        """Call one of the engine's methods on its own thread, and raise what that raises."""
        job = Job([])  # which lets `stop` end the wait, as it does for any other job
        updates = self._enqueue(job, partial(self._change, action))
        try:
            await updates.next()
        finally:
            self.release(job)

    def _enqueue(self, job: Job, command: Callable[[Job], None]) -> Updates:
        updates = Updates()
        self._open[job] = updates  # before the check, so that no `stop` can miss it
        if self._refusal:
            del self._open[job]
            self.check_alive()
        self._commands.put(lambda: command(job))
        return updates

    def release(self, job: Job, reason: str = "the request was cancelled") -> None:
        """Forget a job, and abort it if it is unfinished. A second call does nothing."""
        if updates := self._open.pop(job, None):
            self._commands.put(partial(self._session.cancel, job))
            updates.queue.put_nowait(CancelledJobError(reason))

    def _deliver(self, updates: Mapping[Job, Progress | Exception]) -> None:
        for job, update in updates.items():
            if job in self._open:
                queue = self._open[job].queue
                queue.put_nowait(update)
                if queue.qsize() * job.size > self._max_backlog:
                    self._commands.put(partial(self._session.cancel, job))
                    while not queue.empty():
                        queue.get_nowait()
                    behind = f"by more than {self._max_backlog:,} tokens"
                    queue.put_nowait(BacklogError(f"the client fell behind the stream {behind}"))

    # ---- On the engine's thread ------------------------------------------------------------------

    def run(self, serving: Callable[[], bool]) -> None:
        """Step the engine for as long as it is wanted. Returns early if the engine fails."""
        try:
            while serving():
                self._last_turn = time.monotonic()
                # Commands that arrive meanwhile wait until after the next step.
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                had_work = self._session.has_work()
                self._post(self._session.step_jobs(fair=True))
                if not had_work:
                    self._wait_for_command()
        except BaseException:  # even `sys.exit` in a plug-in must not leave callers waiting
            logger.exception("The engine failed. From now on, every request is refused.")
            self.failed = True
            self.stop("the engine has failed; see its log, and restart it")

    def _wait_for_command(self) -> None:
        try:
            command = self._commands.get(timeout=0.1)
        except Empty:
            self._session.check_health()  # or only the next request would find a lost rank
        else:
            command()

    def _start(self, job: Job) -> None:
        if self.asleep:
            self._post({job: JobEndedError(ASLEEP)})
        else:
            self._session.submit(job)

    def _change(self, action: Callable[[], None], job: Job) -> None:
        if job not in self._open:  # it was cancelled while it waited
            return
        outcome: Progress | Exception = Progress([], [])
        try:
            action()
        except Exception as error:
            outcome = error
        self.asleep = self._engine.is_sleeping()
        self._post({job: outcome})

    def _post(self, updates: Mapping[Job, Progress | Exception]) -> None:
        by_loop = defaultdict[asyncio.AbstractEventLoop, dict[Job, Progress | Exception]](dict)
        for job, update in updates.items():
            if reader := self._open.get(job):
                by_loop[reader.loop][job] = update
        for loop, loop_updates in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, loop_updates)
