"""Says where in a written schema its sets stand, so that `distinct.py` can find them in a text.

An array is known by the end of its path: the last key that leads to it, or the last few keys if one
does not tell it from another kind of array. Where several paths match a text, the longest holds.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from nanoserve.features.structured.schemas.document import Keywords, Schema

Path = tuple[str, ...]  # each step is a key as JSON, or one of the next two
ITEM = "["
FREE_KEY = "*"
MAX_STEPS = 6
MAX_KEYS = 3
_AROUND_A_SCHEMA = {ITEM, FREE_KEY, '"arguments"', '"parameters"'}  # may match a call's steps


def name_of(path: Path) -> str:
    """Its last key. The schemas of one request must agree about the arrays that have this name."""
    return next((step for step in reversed(path) if step not in (ITEM, FREE_KEY)), "")


def leads_to(path: Path, steps: Path) -> bool:
    """Whether an array that these steps of a text lead to may be the one with this path."""
    if set(path) <= {ITEM} and set(steps) - {ITEM}:
        return False
    return len(path) <= len(steps) and _ends_alike(path, steps)


def _ends_alike(one: Path, other: Path) -> bool:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return all(a == b or (FREE_KEY in (a, b) and ITEM not in (a, b)) for a, b in pairs)


def may_be_confused(one: Path, other: Path, keys: int) -> bool:
    """A path with fewer than `keys` keys is whole, so only a call's steps can come before it."""
    short, long = sorted((one, other), key=len)
    if set(short) <= {ITEM}:
        return short == long
    is_whole = sum(step not in (ITEM, FREE_KEY) for step in short) < keys
    start = long[: len(long) - len(short)]
    is_told_apart = is_whole and FREE_KEY not in short and set(start) - _AROUND_A_SCHEMA
    return _ends_alike(short, long) and not is_told_apart


class Graph:
    """A schema as the writer states it: each part is a reference to one of the definitions."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions

    def definition(self, written: Schema) -> Keywords:
        """It is empty for a schema that allows anything or nothing, or is still being written."""
        found = self._definitions.get(_name(written))
        return found if isinstance(found, dict) else {}

    def options(self, written: Schema) -> list[Keywords]:
        found = self.definition(written)
        return list(found.get("anyOf", [found])) if found else []

    def arrays(
        self, top: Schema, keys: int, only_required: bool = False
    ) -> Iterator[tuple[Path, Keywords]]:
        """Each array with each of its paths, of which only the last `keys` keys are kept."""
        seen = set()
        waiting: list[tuple[Schema, Path]] = [(top, ())]
        while waiting:
            written, path = waiting.pop()
            if (_name(written), path) in seen:
                continue
            seen.add((_name(written), path))
            for option in self.options(written):
                if option.get("type") == "array":
                    yield path, option
                for step, inner in _parts(option, only_required):
                    waiting.append((inner, _last_keys((*path, step), keys)))

    def with_one_spelling(self, item: Schema) -> Keywords | None:
        """The schema with its definitions, if its values are equal only when their texts are."""
        needed: dict[str, Keywords] = {}
        orders = []
        has_rivals = False
        waiting = [item]
        while waiting:
            written = waiting.pop()
            if written is False or _name(written) in needed:
                continue
            options = self.options(written)
            if not options or not all(map(_is_spelt_once, options)):
                return None
            needed[_name(written)] = self.definition(written)
            orders += [list(option["properties"]) for option in options if "properties" in option]
            has_rivals |= sum("properties" in each or "items" in each for each in options) > 1
            waiting += [inner for option in options for _, inner in _parts(option, False)]
        if has_rivals and not all(_in_same_order(*pair) for pair in combinations(orders, 2)):
            return None
        return self.definition(item) | ({"$defs": needed} if len(needed) > 1 else {})


def rules_by_name(places: list[tuple[Path, str | None]]) -> dict[str, str | None]:
    """For each name, its paths and their items' schemas as JSON. None if it has no set."""
    by_name: dict[str, dict[Path, str | None]] = defaultdict(dict)
    for path, items in places:
        by_name[name_of(path)][path] = items
    return {
        name: json.dumps(sorted(paths.items())) if any(paths.values()) else None
        for name, paths in by_name.items()
    }


def _name(written: Schema) -> str:
    return str(written["$ref"]).rpartition("/")[2] if isinstance(written, dict) else ""


def _parts(option: Keywords, only_required: bool) -> Iterator[tuple[str, Schema]]:
    if option.get("type") == "array":
        yield from ((ITEM, inner) for inner in (*option["prefixItems"], option["items"]))
    if option.get("type") == "object":
        for key, inner in option["properties"].items():
            if not only_required or key in option["required"]:
                yield json.dumps(key, ensure_ascii=False), inner
        yield from ((FREE_KEY, inner) for inner in _free_values(option))


def _free_values(option: Keywords) -> list[Schema]:
    patterns = option.get("patternProperties", {})
    return [*patterns.values(), option.get("additionalProperties", False)]


def _last_keys(path: Path, keys: int) -> Path:
    starts = [at for at, step in enumerate(path) if step not in (ITEM, FREE_KEY)]
    kept = path[starts[-keys] :] if len(starts) >= keys else path
    return kept[-MAX_STEPS:]


def _is_spelt_once(option: Keywords) -> bool:
    """A float has many spellings, and free keys come in any order."""
    if "enum" in option:
        return not any(isinstance(value, float) for value in option["enum"])
    kind = option.get("allOf", [option])[0].get("type")
    return kind in ("string", "integer", "array", "object") and not any(_free_values(option))


def _in_same_order(one: list[Any], other: list[Any]) -> bool:
    return [key for key in one if key in other] == [key for key in other if key in one]
