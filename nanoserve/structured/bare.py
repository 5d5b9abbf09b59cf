"""Converts between JSON and Gemma 4's notation for arguments, such as `{city:<|"|>Oslo<|"|>,n:2}`.

Keys are bare, and a string stands between two `QUOTE` tokens with nothing escaped. The reader takes
JSON's own keys and strings too, as a grammar uses those for what it cannot state in this notation.
"""

import json
import re
from typing import Any

from nanoserve.structured.cursor import Cursor, Sink, Waiting

QUOTE = '<|"|>'
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else _to_json(value)


def read_object(cursor: Cursor, sink: Sink) -> Waiting[None]:
    """Read on from an opening brace. The sink gets valid JSON, or its start if the text is cut."""
    closers, separator = ["}"], ""
    sink("{")
    while closers and (yield from _has_more(cursor)):
        if (yield from cursor.peek()) in _CLOSERS.values():
            cursor.at += 1
            sink(closers.pop())
            separator = ", "
            continue
        if closers[-1] == "]":
            sink(separator)
        elif (key := (yield from _key(cursor))) is not None:
            sink(f"{separator}{_to_json(key)}: ")
        else:
            continue
        yield from cursor.skip_spaces()
        if (opener := (yield from cursor.peek())) in _CLOSERS:
            cursor.at += 1
            sink(opener)
            closers.append(_CLOSERS[opener])
            separator = ""
        else:
            yield from _scalar(cursor, sink)
            separator = ", "
    if closers and not (yield from cursor.is_cut_here()):  # the model forgot them
        sink("".join(reversed(closers)))


def _has_more(cursor: Cursor) -> Waiting[bool]:
    """Go to the next item or bracket. There is none at the end, or at a marker that is no quote."""
    yield from cursor.skip_spaces(" \t\r\n,")
    if (character := (yield from cursor.peek())) != "<":
        return bool(character)
    start = cursor.at
    is_string = yield from cursor.skip(QUOTE)
    cursor.at = start
    return is_string


def _key(cursor: Cursor) -> Waiting[str | None]:
    """None if no colon follows."""
    if (yield from cursor.skip(QUOTE)):
        key, _ = yield from cursor.text_until(QUOTE)
    elif (yield from cursor.peek()) == '"':
        key = yield from _json_string(cursor)
    else:
        key = yield from _word(cursor, ":}<")
    return key if (yield from cursor.skip_padded(":")) else None


def _scalar(cursor: Cursor, sink: Sink) -> Waiting[None]:
    if (yield from cursor.skip(QUOTE)):
        sink('"')
        closed = yield from cursor.until((QUOTE,), lambda text: sink(_to_json(text)[1:-1]))
        sink('"' if closed or not cursor.cut else "")
        return
    if (yield from cursor.peek()) == '"':
        spelt = _to_json((yield from _json_string(cursor)))
    else:
        word = yield from _word(cursor, ",]}<")
        word = PYTHON_WORDS.get(word, word or "null")
        spelt = word if _LITERAL.fullmatch(word) else _to_json(word)
    if not (yield from cursor.is_cut_here()):  # or else 12 might be the start of 125
        sink(spelt)


def _word(cursor: Cursor, ends: str) -> Waiting[str]:
    start = cursor.at
    while (character := (yield from cursor.peek())) and character not in ends:
        cursor.at += 1
    return cursor.text[start : cursor.at].strip()


def _json_string(cursor: Cursor) -> Waiting[str]:
    """One that is not valid is taken to the letter."""
    spelt = yield from cursor.json_value()
    try:
        text: str = json.loads(spelt, strict=False)
        text.encode()  # an escape may stand for half of a character
    except ValueError:
        return spelt.strip('"')
    return text
