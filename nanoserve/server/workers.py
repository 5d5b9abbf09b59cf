"""Threads for work that would hold up the event loop: checking requests, and writing replies."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect

T = TypeVar("T")

BLOCK = 2**16  # characters of a reply that are made and sent at a time


class Workers:
    """A few threads, which can tell whether they are stuck. Use them from the event loop."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._count = count
        self._jobs = 0
        self._last_progress = 0.0

    async def run(self, job: Callable[[], T], unwanted: "asyncio.Task[None] | None" = None) -> T:
        """If `unwanted` ends before a thread takes the job, this raises `ClientDisconnect`."""
        if self._jobs < self._count:
            self._last_progress = time.monotonic()
        self._jobs += 1
        holder = [job]  # the pool keeps a cancelled job in its queue, and a job may hold megabytes
        future = self._pool.submit(lambda: holder[0]())
        result = asyncio.wrap_future(future)
        try:
            if unwanted:
                either: list[asyncio.Future[Any]] = [result, unwanted]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if future.cancel():
                    holder.clear()
                    raise ClientDisconnect
            return await result
        finally:
            self._jobs -= 1
            if not future.cancelled():
                self._last_progress = time.monotonic()

    async def blocks(self, pieces: Iterable[str]) -> AsyncIterator[str]:
        """The same text in blocks, each made on request. Only the last one is short, or empty."""
        blocks = in_blocks(pieces)
        block = None
        while block is None or len(block) == BLOCK:
            yield (block := await self.run(lambda: next(blocks)))

    @property
    def stalled_for(self) -> float:
        """For how many seconds every thread has been busy with the same job."""
        return time.monotonic() - self._last_progress if self._jobs >= self._count else 0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def in_blocks(pieces: Iterable[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text += piece
        if end := len(text) // BLOCK * BLOCK:
            yield from (text[start : start + BLOCK] for start in range(0, end, BLOCK))
            text = text[end:]
    yield text
