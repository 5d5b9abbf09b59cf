"""The one thread that steps the engine, and the queues between it and the event loop.

Commands to add or abort a request go in through one queue, and run between steps. Updates come out
through one queue for each request. The engine never waits for a slow client: its updates pile up,
and if they pass a limit, its request is aborted.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from nanoserve.processing.request_group import RequestGroup
from nanoserve.server.errors import ApiError
from nanoserve.server.limits import MAX_BACKLOG
from nanoserve.server.protocol import ApiRequest
from nanoserve.server.tracker import Progress, RequestTracker
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine

Update = Progress | ApiError

_FAILED = "the engine has failed; see the server's log, and restart it"
_STOPPED = "the server is shutting down, and the request did not finish in time"


class Driver:
    def __init__(self, engine: "Engine", max_queue: int) -> None:
        self._engine, self._tracker = engine, RequestTracker(engine, fair=True)
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failed, self._max_queue = False, max_queue
        self._last_turn = time.monotonic()  # when the engine's thread last went round its loop
        # These belong to the event loop.
        self._stopped = False
        self._queues: dict[ApiRequest, asyncio.Queue[Update]] = {}
        self._watchers: dict[ApiRequest, asyncio.Task[None]] = {}
        self.open_choices = 0

    # ---- On the event loop -----------------------------------------------------------------------

    @property
    def stalled_for(self) -> float:
        """For how many seconds the engine's thread has been busy with one step."""
        return time.monotonic() - self._last_turn

    def check_alive(self) -> None:
        if self.failed or self._stopped:
            raise self._unavailable()

    def stop(self) -> None:
        """End the open requests with an error, and refuse all others."""
        self._stopped = True
        self._deliver({})

    def check_room(self) -> None:
        self.check_alive()
        if self.open_choices >= self._max_queue:
            message = f"the queue is full, with {self.open_choices} choices open; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def submit(
        self,
        request: ApiRequest,
        groups: list[RequestGroup],
        client_gone: Callable[[], Awaitable[None]],
    ) -> asyncio.Queue[Update]:
        """Start a request, and return its queue of updates. A disconnect aborts it."""
        self._loop = asyncio.get_running_loop()
        self.check_room()
        self._queues[request] = asyncio.Queue()
        self._watchers[request] = asyncio.create_task(
            self._abort_on_disconnect(request, client_gone)
        )
        self.open_choices += request.size
        self._commands.put(lambda: self._tracker.add(request, groups))
        return self._queues[request]

    async def _abort_on_disconnect(
        self, request: ApiRequest, client_gone: Callable[[], Awaitable[None]]
    ) -> None:
        await client_gone()
        self._commands.put(lambda: self._tracker.remove(request))
        self.open_choices -= request.size
        self._queues.pop(request).put_nowait(ApiError(499, "the client has gone"))
        del self._watchers[request]

    def _unavailable(self) -> ApiError:
        return ApiError(503, _FAILED if self.failed else _STOPPED)

    def _deliver(self, updates: dict[ApiRequest, Update]) -> None:
        if self.failed or self._stopped:
            updates = {request: self._unavailable() for request in self._queues}
        for request in updates.keys() & self._queues.keys():
            queue = self._queues[request]
            queue.put_nowait(updates[request])
            if queue.qsize() * request.size > MAX_BACKLOG:
                self._drop_backlog(request, queue)

    def _drop_backlog(self, request: ApiRequest, queue: asyncio.Queue[Update]) -> None:
        self._commands.put(lambda: self._tracker.remove(request))
        while not queue.empty():
            queue.get_nowait()
        message = f"the client fell behind the stream by more than {MAX_BACKLOG:,} tokens"
        queue.put_nowait(ApiError(408, message))

    # ---- On the engine's thread ------------------------------------------------------------------

    def run(self, serving: Callable[[], bool]) -> None:
        """Step the engine while the server is up. Returns early if the engine fails."""
        try:
            while serving():
                self._last_turn = time.monotonic()
                # Commands that arrive meanwhile wait until after the next step.
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if self._engine.has_unfinished_requests():
                    self._post({**self._tracker.step()})
                else:
                    # The engine keeps aborted requests until a step reports them.
                    self._tracker.step()
                    with suppress(Empty):
                        self._commands.get(timeout=0.1)()
        except Exception:
            logger.exception("The engine failed. From now on, every request is refused.")
            self.failed = True
            self._post({})

    def _post(self, updates: dict[ApiRequest, Update]) -> None:
        if self._loop and (updates or self.failed):
            with suppress(RuntimeError):  # the loop has closed, as the server has stopped
                self._loop.call_soon_threadsafe(self._deliver, updates)
