"""The object that `AsyncEngine.stream` returns: a generator that knows when its loop was left.

An async generator is not told of a `break`. It stays open for as long as a variable holds it, and
the engine would seem to be busy with it. But `async for` does drop the iterator that it got from
`__aiter__`. So each loop gets an iterator of its own here, which notes when it is dropped.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Reader:
    has_left: bool = False  # it may come back for more


class TextStream(AsyncGenerator[str, None]):
    def __init__(self, pieces: AsyncGenerator[str, None], reader: Reader) -> None:
        self._pieces = pieces
        self._reader = reader

    def __aiter__(self) -> "TextStream":
        return TextStream(self._pieces, self._reader)

    def __del__(self) -> None:
        self._reader.has_left = True

    async def asend(self, value: None) -> str:
        self._reader.has_left = False
        return await self._pieces.asend(value)

    async def athrow(self, *error: Any) -> str:
        return await self._pieces.athrow(*error)

    async def aclose(self) -> None:
        await self._pieces.aclose()
