"""Reads the input of `nanoserve batch`, which has one JSON request on each line.

A fault of one line raises `ApiError`, and becomes that line's result. A fault of the whole file
raises `ValueError` in `survey`, before any work is done.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, present, read_object
from nanoserve.server.limits import MAX_BODY
from nanoserve.server.pooling import EMBEDDINGS, RERANK
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

MAX_ID_WARNINGS = 10
# The first bytes of gzip, zstd, zip and Parquet files.
_OTHER_FORMATS = (
    b"\x1f\x8b",
    b"\x28\xb5\x2f\xfd",
    b"PK\x03\x04",
    b"PAR1",
)
TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
# A line that states no URL has that of the first of these fields in its body.
_URLS = {"messages": CHAT, "prompt": TEXT, "input": EMBEDDINGS, "query": RERANK[0]}


def survey(source: Path) -> bytearray:
    """Check the file as a whole. Returns a flag for each line: is there anything on it?"""
    with source.open("rb") as raw:
        if raw.read(4).startswith(_OTHER_FORMATS):
            raise ValueError(f"{source} is compressed or binary; give a plain JSON Lines file")
    filled = bytearray()
    first = ""
    last = ""
    for _, text in numbered_lines(source):
        filled.append(bool(text))
        first = first or text
        last = text or last
    _check_json_lines(source, first, last, sum(filled))
    _warn_of_repeated_ids(source)
    return filled


def numbered_lines(source: Path) -> Iterator[tuple[int, str]]:
    try:
        yield from enumerate(_lines(source), 1)
    except UnicodeError as error:
        raise ValueError(f"{source}: {error}") from None


def read_line(number: int, text: str) -> tuple[str, Json]:
    """The line's `custom_id`, and its other fields."""
    if len(text) > MAX_BODY:
        raise ApiError(413, f"the line is over the limit of {MAX_BODY:,} characters")
    try:
        line = read_object(text.encode(), "the line")
    except UnicodeEncodeError as error:
        raise ApiError(400, f"the line is not UTF-8 text, at character {error.start}") from None
    custom_id = line.pop("custom_id", number)
    if type(custom_id) not in (str, int):
        raise ApiError(400, f"custom_id must be a string, not {brief(custom_id)}")
    return str(custom_id), line


def read_body(line: Json) -> tuple[Json, str]:
    """The line's request body, and its URL."""
    body = present(line["body"], "body") if "body" in line else line
    if "body" in line and (extra := line.keys() - {"method", "url", "body"}):
        raise ApiError(400, f"the field {brief(min(extra))} does not belong beside body")
    implied = next((url for name, url in _URLS.items() if name in body), TEXT)
    url = line.get("url", implied)
    if url not in (*_URLS.values(), *RERANK) or line.get("method", "POST") != "POST":
        raise ApiError(400, f"method must be POST, and url one of {', '.join(_URLS.values())}")
    return body, url


def _lines(source: Path) -> Iterator[str]:
    """The file's lines, stripped, and cut just past the limit so that none can fill the memory."""
    with source.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))  # UTF-8, or as Windows tools save it
    with source.open(encoding=encoding, errors="surrogateescape") as file:
        while line := (rest := file.readline(MAX_BODY + 1)):
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BODY)
            too_long = len(line.removesuffix("\n")) > MAX_BODY
            yield line if too_long else line.removeprefix("\ufeff").strip()


def _check_json_lines(source: Path, first: str, last: str, count: int) -> None:
    """Refuse ordinary JSON. The first and last lines tell, so a large file need not be parsed."""
    needed = "JSON Lines is needed, with one whole request on each line"
    closed = last.endswith("]") or len(last) > MAX_BODY  # the end of a long line is cut off
    # An array that ends on the first of several lines is only one bad line.
    spans_file = count == 1 or not _is_json(first)
    if first == "[" or (first.lstrip().startswith("[") and closed and spans_file):
        raise ValueError(f"{source} is a JSON array. {needed}; `jq -c '.[]'` converts it")
    if (first, last) == ("{", "}"):
        raise ValueError(f"{source} is indented JSON. {needed}; `jq -c .` converts it")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _warn_of_repeated_ids(source: Path) -> None:
    first_lines: dict[int, int] = {}  # by the id's hash, since an id may be as long as a line
    repeats = 0
    for number, text in numbered_lines(source):
        if not text:
            continue
        custom_id = str(number)
        with suppress(ApiError):  # the line's result will say what is wrong with it
            custom_id, _ = read_line(number, text)
        key = xxhash.xxh3_128_intdigest(custom_id.encode(errors="surrogatepass"))
        earlier = first_lines.setdefault(key, number)
        if earlier != number and (repeats := repeats + 1) <= MAX_ID_WARNINGS:
            logger.warning(
                f"Lines {earlier} and {number} have the same custom_id, {brief(custom_id)}. "
                "Each gets a result, whose id ends in its line number."
            )
    if repeats > MAX_ID_WARNINGS:
        logger.warning(f"In all, {repeats} lines repeat the custom_id of an earlier line.")
