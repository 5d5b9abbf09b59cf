"""Reads and writes JSON without holding up other threads.

The json module keeps the GIL for the whole of a call, so one large call would stop the engine and
every stream. Here a text with too many parts is refused before it is parsed, and a large value is
written in pieces.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from nanoserve.server.errors import ApiError
from nanoserve.server.limits import MAX_JSON_PARTS
from nanoserve.support.checks import brief

Json = dict[str, Any]

_ROWS_AT_ONCE = 128
# Only calls of Python functions let other threads run during a long list of numbers.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=lambda text: float(text))
# The whole of a small value, whose `Rows` and iterators become lists. It is all ASCII.
to_json = json.JSONEncoder(default=list).encode


@dataclass(frozen=True, slots=True)
class Rows:
    """A long JSON list of small values, which are made only as they are written."""

    items: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def read_object(data: str | bytes, name: str) -> Json:
    """A JSON object without its nulls, which stand for fields left out."""
    return present(read_json(data, name), name)


def read_json(data: str | bytes, name: str) -> Any:
    try:
        if isinstance(data, bytes):
            data = data.decode(json.detect_encoding(data), "surrogatepass")
        check_parts(data, name)
        return _DECODER.decode(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"{name} is not valid JSON: {error}") from None


def present(value: Any, name: str) -> Json:
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} must be a JSON object, not {brief(value)}")
    return {key: item for key, item in value.items() if item is not None}


def check_parts(text: str, name: str) -> None:
    """Refuse a text with too many lists, objects and strings. Brackets in a string do not count."""
    if len(text) <= MAX_JSON_PARTS:
        return
    text = text.replace("\\\\", "").replace('\\"', "")  # each quote now opens or closes a string
    parts = text.count('"') // 2
    if parts <= MAX_JSON_PARTS:
        outside = "".join(text.split('"')[::2])
        parts += outside.count("[") + outside.count("{")
    if parts > MAX_JSON_PARTS:
        limit = f"the limit of {MAX_JSON_PARTS:,} lists, objects and strings"
        raise ApiError(400, f"{name} is over {limit}")


def event(content: Json, *, named: bool = False) -> str:
    """A server-sent event. It is all ASCII, so that no text can end its line."""
    return (f"event: {content['type']}\n" if named else "") + f"data: {to_json(content)}\n\n"


def json_pieces(value: Any) -> Iterator[str]:
    """The text of `to_json(value)`, with little of it in memory at any time."""
    if isinstance(value, dict):
        yield "{"
        for i, (key, item) in enumerate(value.items()):
            yield f"{', ' if i else ''}{to_json(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for i, item in enumerate(value):
            yield ", " if i else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, Rows):
        yield "["
        rows = iter(value)
        for i, some in enumerate(iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])):
            yield (", " if i else "") + to_json(some)[1:-1]
        yield "]"
    else:
        yield to_json(value)
