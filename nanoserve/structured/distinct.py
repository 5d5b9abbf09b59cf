"""Enforces `uniqueItems`, which no grammar can, by banning the tokens that would repeat an item.

It serves arrays of strings or integers that are the value of a property, and finds them in the text
by that property's key. Their JSON is spaced in one way and has no `\\u`, so equal items have equal
text. A token is banned as soon as it leads only to items that are taken, so there is no dead end.
"""

import json
from bisect import bisect_left
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from nanoserve.structured.walker import LIMITS, NO_FORCING, Vocabulary

SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_MAX_COUNTED = 2000  # prefixes that are visited to count an item's values


@cache
def _bytes() -> LLTokenizer:
    """In this vocabulary, token n is the byte n."""
    return LLTokenizer("byte")


class Items:
    """The texts that an item may have."""

    def __init__(self, schema: dict[str, Any]) -> None:
        stated = json.dumps(schema | {"x-guidance": SHORT_ESCAPES | {"whitespace_flexible": False}})
        lark = f"{NO_FORCING}start: %json {stated}"
        self._compiled = LLMatcher(_bytes(), lark, log_level=0, limits=LIMITS)

    def count(self) -> int | None:
        """How many values there are. None if they are too many to count."""
        matcher = self._compiled.deep_copy()
        values: set[Any] = set()
        waiting = [b""]
        depth = 0
        for visited in range(_MAX_COUNTED):
            if not waiting:
                return len(values)
            prefix = waiting.pop()
            if prefix:
                matcher.rollback(depth - len(prefix) + 1)
                matcher.consume_token(prefix[-1])
            depth = len(prefix)
            if matcher.is_accepting():
                values.add(json.loads(prefix))
            waiting += [prefix + byte for byte in _next_bytes(matcher)]
            if visited + len(waiting) > _MAX_COUNTED:
                break
        return None

    def without(self, item: bytes, closed: frozenset[bytes]) -> frozenset[bytes] | None:
        """The starts that no later item may have, once this one is taken. None if it is no item."""
        matcher = self._compiled.deep_copy()
        matcher.consume_tokens(list(item))
        if matcher.is_error() or not matcher.is_accepting():
            return None
        starts = {*closed, item + b",", item + b"]"}
        for length in range(len(item), 0, -1):
            prefix = item[:length]
            followers = _next_bytes(matcher)
            if matcher.is_accepting():
                followers.append(b",")
            if any(prefix + byte not in starts for byte in followers):
                break
            starts.add(prefix)
            matcher.rollback(1)
        return frozenset(starts)


def _next_bytes(matcher: LLMatcher) -> list[bytes]:
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    return [bytes([byte]) for byte in range(255) if bits >> byte & 1]


class Scan(NamedTuple):
    """Where a text stands."""

    tail: bytes = b""  # its end, in which a key may have begun
    items: Items | None = None  # of the array that it is in, if that has unique items
    closed: frozenset[bytes] = frozenset()  # starts that lead only to items that are taken
    item: bytes = b""  # what follows the array's last comma, or its bracket
    is_quoted: bool = False
    is_escaped: bool = False


class Distinct:
    def __init__(self, sets: dict[str, str], vocabulary: Vocabulary) -> None:
        """`sets` has the schema of the items, as JSON, for each key whose array is a set."""
        compiled = {schema: Items(json.loads(schema)) for schema in set(sets.values())}
        self._items = {key.encode(): compiled[schema] for key, schema in sets.items()}
        self._tail_length = max(map(len, self._items)) + len('"": [')
        self._texts = vocabulary.texts
        self._in_order = vocabulary.in_order
        self._with_separator = vocabulary.with_separator

    def after(self, scan: Scan, token: int) -> Scan:
        for code in self._texts[token]:
            byte = bytes([code])
            tail = (scan.tail + byte)[-self._tail_length :]
            key = tail.removesuffix(b'": [').rpartition(b'"')[2]
            if tail.endswith(b'": [') and tail.endswith(b'"%b": [' % key) and key in self._items:
                scan = Scan(tail, self._items[key])
            else:
                scan = _inside(scan, byte)._replace(tail=tail)
        return scan

    def banned(self, scan: Scan) -> int:
        """A bit for each token. One that holds a separator could hide a whole item behind it."""
        banned = self._with_separator
        ordered = self._in_order
        for start in scan.closed:
            if (b" " + start).startswith(scan.item):
                rest = (b" " + start)[len(scan.item) :]
                at = bisect_left(ordered, (rest, 0))
                while at < len(ordered) and ordered[at][0].startswith(rest):
                    banned |= 1 << ordered[at][1]
                    at += 1
        return banned


def _inside(scan: Scan, byte: bytes) -> Scan:
    if scan.items is None or (byte == b"]" and not scan.is_quoted):
        return Scan()
    if byte == b"," and not scan.is_quoted:
        item = scan.item.removeprefix(b" ")
        closed = scan.items.without(item, scan.closed)
        if closed is None:  # it only looked like an array, as in the model's reasoning
            return Scan()
        if item in (b"0", b"-0"):
            closed = scan.items.without(b"-0" if item == b"0" else b"0", closed) or closed
        return Scan(items=scan.items, closed=closed)
    return scan._replace(
        item=scan.item + byte,
        is_quoted=scan.is_quoted != (byte == b'"' and not scan.is_escaped),
        is_escaped=byte == b"\\" and not scan.is_escaped,
    )
