"""Enforces `uniqueItems`, which no grammar can, by banning the tokens that would repeat an item.

It follows the brackets and keys of the JSON, and knows a set by its path (`schemas/sets.py`). That
JSON is spaced in one way and has no `\\u`, so equal items have equal text. A token is banned as
soon as it leads only to items that are taken, so there is no dead end.
"""

import json
from bisect import bisect_left
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from nanoserve.features.structured.schemas.sets import ITEM, MAX_STEPS, Path, leads_to
from nanoserve.features.structured.walker import LIMITS, NO_FORCING, SPECIAL, Vocabulary

SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_COUNTED = 2000  # prefixes that are visited to count an item's values


@cache
def _bytes() -> LLTokenizer:
    """In this vocabulary, token n is the byte n."""
    return LLTokenizer("byte")


class Items:
    """The texts that an item may have."""

    def __init__(self, schema: dict[str, Any]) -> None:
        stated = json.dumps(schema | {"x-guidance": SHORT_ESCAPES | _SPACING})
        lark = f"{NO_FORCING}start: %json {stated}"
        self._compiled = LLMatcher(_bytes(), lark, log_level=0, limits=LIMITS)

    def count(self) -> int | None:
        """How many values there are. None if they are too many to count."""
        matcher = self._compiled.deep_copy()
        values = 0
        waiting = [b""]
        depth = 0
        for visited in range(_MAX_COUNTED):
            if not waiting:
                return values
            prefix = waiting.pop()
            if prefix:
                matcher.rollback(depth - len(prefix) + 1)
                matcher.consume_token(prefix[-1])
            depth = len(prefix)
            if matcher.is_accepting():
                values += 1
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


class Level(NamedTuple):
    """An array or an object that is open."""

    step: str  # what leads further in: ITEM, or the latest key
    items: Items | None = None  # if it is a set
    closed: frozenset[bytes] = frozenset()  # starts that lead only to items that are taken
    item: bytes = b""  # what follows the set's last comma, or its bracket


class Scan(NamedTuple):
    """Where a text stands."""

    levels: tuple[Level, ...] = ()
    string: bytes = b""  # the latest, with its quotes, as far as it could be a key of a path
    is_quoted: bool = False
    is_escaped: bool = False


class Distinct:
    def __init__(self, sets: dict[str, str], vocabulary: Vocabulary) -> None:
        """`sets` is what `rules_by_name` gives."""
        rules = [rule for text in sets.values() for rule in json.loads(text)]
        schemas = {schema for _, schema in rules if schema}
        compiled = {schema: Items(json.loads(schema)) for schema in schemas}
        self._paths: list[tuple[Path, Items | None]] = [
            (tuple(path), compiled.get(schema)) for path, schema in rules
        ]
        self._paths.sort(key=lambda rule: -len(rule[0]))
        lengths = (len(step.encode()) for path, _ in self._paths for step in path)
        self._longest_key = max(lengths, default=0)
        self._texts = vocabulary.texts
        self._in_order = vocabulary.in_order
        self._with_separator = vocabulary.with_separator
        self._never_in_json = vocabulary.starting_with[1]  # a control character

    def at(self, scan: Scan, allowed: int) -> Scan:
        """In free text, such as reasoning, brackets and quotes mean nothing."""
        return Scan() if allowed & self._never_in_json else scan

    def after(self, scan: Scan, token: int) -> Scan:
        if self._texts[token].startswith(SPECIAL):
            return Scan()
        for code in self._texts[token]:
            scan = self._after_byte(scan, bytes([code]))
        return scan

    def banned(self, scan: Scan) -> int:
        """A bit for each token. One that holds a separator could hide a whole item behind it."""
        banned = self._with_separator
        ordered = self._in_order
        for level in scan.levels:
            for start in level.closed:
                if (b" " + start).startswith(level.item):
                    rest = (b" " + start)[len(level.item) :]
                    at = bisect_left(ordered, (rest, 0))
                    while at < len(ordered) and ordered[at][0].startswith(rest):
                        banned |= 1 << ordered[at][1]
                        at += 1
        return banned

    def _after_byte(self, scan: Scan, byte: bytes) -> Scan:
        if byte == b"\n":  # it stands only between one JSON text and the next
            return Scan()
        levels = [
            level._replace(item=level.item + byte) if level.items else level
            for level in scan.levels
        ]
        if scan.is_quoted:
            return Scan(
                tuple(levels),
                (scan.string + byte)[: self._longest_key + 1],
                is_quoted=byte != b'"' or scan.is_escaped,
                is_escaped=byte == b"\\" and not scan.is_escaped,
            )
        if byte == b'"':
            return Scan(tuple(levels), byte, is_quoted=True)
        if byte == b"[":
            levels.append(Level(ITEM, self._items_at(levels)))
        elif byte == b"{":
            levels.append(Level(""))
        elif byte in b"]}":
            levels = levels[:-1]
        elif byte == b":" and not scan.string:  # Gemma 4's notation, within which JSON may start
            levels = []
        elif byte == b":" and levels:
            levels[-1] = Level(scan.string.decode(errors="replace"))
        elif byte == b"," and levels:
            levels[-1] = _after_item(levels[-1])
        return Scan(tuple(levels))

    def _items_at(self, levels: list[Level]) -> Items | None:
        steps = tuple(level.step for level in levels[-MAX_STEPS:])
        return next((items for path, items in self._paths if leads_to(path, steps)), None)


def _after_item(level: Level) -> Level:
    if level.items is None:
        return level
    closed = level.items.without(level.item[:-1].removeprefix(b" "), level.closed)
    # Without an item it only looked like the set, as a list of calls may.
    return Level(ITEM) if closed is None else Level(ITEM, level.items, closed)
