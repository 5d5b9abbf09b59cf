"""The one thread that steps the engine, and the queues between it and the event loop.

Commands to add or abort a request go in through one queue, and run between steps. Updates come out
through one queue for each request. Those queues are unbounded, so the engine never waits for a slow
client.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from nanoserve.server.dispatcher import Dispatcher, Progress
from nanoserve.server.protocol import ApiError, Order
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine

News = Progress | ApiError

_FAILED = "the engine has failed; see the server's log, and restart it"


class Driver:
    def __init__(self, engine: "Engine", max_queue: int) -> None:
        self._engine, self._dispatcher = engine, Dispatcher(engine)
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failed, self._max_queue = False, max_queue
        # These belong to the event loop.
        self._mailboxes: dict[Order, asyncio.Queue[News]] = {}
        self._watchers: dict[Order, asyncio.Task[None]] = {}
        self.open_choices = 0

    # ---- On the event loop -----------------------------------------------------------------------

    def check_alive(self) -> None:
        if self.failed:
            raise ApiError(503, _FAILED)

    def check_room(self) -> None:
        self.check_alive()
        if self.open_choices >= self._max_queue:
            message = f"the queue is full, with {self.open_choices} choices open; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def submit(
        self, order: Order, client_gone: Callable[[], Awaitable[None]]
    ) -> asyncio.Queue[News]:
        """Start a request, which runs until it finishes or its client disconnects.

        Returns its queue of updates. The first update says whether the engine accepted it.
        """
        self._loop = asyncio.get_running_loop()
        self.check_room()
        self._mailboxes[order] = asyncio.Queue()
        self._watchers[order] = asyncio.create_task(self._withdraw(order, client_gone))
        self.open_choices += order.size
        self._chores.put(lambda: self._add(order))
        return self._mailboxes[order]

    async def _withdraw(self, order: Order, client_gone: Callable[[], Awaitable[None]]) -> None:
        await client_gone()
        self._chores.put(lambda: self._dispatcher.remove(order))
        self.open_choices -= order.size
        self._mailboxes.pop(order).put_nowait(ApiError(499, "the client has gone"))
        del self._watchers[order]

    def _deliver(self, news: dict[Order, News]) -> None:
        if self.failed:
            news = {order: ApiError(503, _FAILED) for order in self._mailboxes}
        for order in news.keys() & self._mailboxes.keys():
            self._mailboxes[order].put_nowait(news[order])

    # ---- On the engine's thread ------------------------------------------------------------------

    def run(self, serving: Callable[[], bool]) -> None:
        """Step the engine while the server is up. Returns early if the engine fails."""
        try:
            while serving():
                # Commands that arrive meanwhile wait until after the next step.
                for _ in range(self._chores.qsize()):
                    self._chores.get()()
                if self._engine.has_unfinished_requests():
                    self._post({**self._dispatcher.step()})
                else:
                    # The engine keeps aborted requests until a step reports them.
                    self._dispatcher.step()
                    with suppress(Empty):
                        self._chores.get(timeout=0.1)()
        except Exception:
            logger.exception("The engine failed. From now on, every request is refused.")
            self.failed = True
            self._post({})

    def _add(self, order: Order) -> None:
        try:
            self._dispatcher.add(order)
            self._post({order: Progress([], [])})
        except ApiError as error:
            self._post({order: error})

    def _post(self, news: dict[Order, News]) -> None:
        if self._loop and (news or self.failed):
            with suppress(RuntimeError):  # the loop has closed, as the server has stopped
                self._loop.call_soon_threadsafe(self._deliver, news)
