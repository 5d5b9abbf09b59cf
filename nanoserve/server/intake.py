"""Reads request bodies within their limits, and has them checked on worker threads."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from nanoserve.server.errors import ApiError
from nanoserve.server.limits import MAX_BODY, MAX_OPEN_BODIES
from nanoserve.server.workers import Workers

T = TypeVar("T")

_LARGE = 2**18  # bytes


class Intake:
    """Large bodies take turns on one thread, so that they never keep a small one waiting.

    Chats have threads of their own, since a chat template may take seconds.
    """

    def __init__(self, check_room: Callable[[], None]) -> None:
        self._check_room = check_room
        self._small = {chat: Workers(8) for chat in (False, True)}
        self._large = {chat: Workers(1) for chat in (False, True)}
        self.workers = *self._small.values(), *self._large.values()
        self._open_bytes = 0

    async def take(
        self,
        request: Request,
        parse: Callable[[bytes], T],
        *,
        chat: bool,
        weigh: Callable[[bytes], int] | None = None,
    ) -> T:
        """`weigh` counts the bytes to tokenise, where a small body may ask for many."""
        _check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async for piece in request.stream():
                data += piece
                self._open_bytes += len(piece)
                _check_size(len(data))
                if len(data) > _LARGE and self._open_bytes > MAX_OPEN_BODIES:
                    message = "too many large requests are being read; try again later"
                    raise ApiError(429, message, code="rate_limit_exceeded")
            self._check_room()  # before the cost of tokenising
            size = len(data)
            if weigh and size <= _LARGE:
                size = await _while_connected(
                    request, self._small[chat], lambda: weigh(bytes(data))
                )
            workers = self._large if size > _LARGE else self._small
            return await _while_connected(request, workers[chat], lambda: parse(bytes(data)))
        finally:
            self._open_bytes -= len(data)


async def _while_connected(request: Request, workers: Workers, job: Callable[[], T]) -> T:
    """If the client leaves, a job that waits is dropped, and so is the result of one that runs."""
    leaving = asyncio.create_task(until_gone(request))
    try:
        result = await workers.run(job, unwanted=leaving)
        if leaving.done():
            raise ClientDisconnect
        return result
    finally:
        leaving.cancel()


async def until_gone(request: Request) -> None:
    """ASGI also reports a disconnect once the whole response has been sent."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY:,} bytes")
