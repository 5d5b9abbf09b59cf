"""One alternative of a schema: parts that must all hold, with no choice left among them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nanoserve.features.structured.schemas.document import TYPES, Keywords, Schema
from nanoserve.features.structured.schemas.scalars import matches

# Keywords of our own, which no JSON can spell.
EXCEPT = object()  # values that are not allowed
UNLIKE = object()  # a pattern that a string must not match
DERIVED = object()  # the part comes from a negation, so the author has not listed its properties


def types_of(part: Keywords) -> set[str]:
    """Here "number" stands for the numbers that are not integers."""
    given = part.get("type", TYPES)
    types = {given} if isinstance(given, str) else set(given)
    return types | {"integer"} if "number" in types else types


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def values_of(part: Keywords) -> list[Any] | None:
    if "const" not in part:
        return part.get("enum")
    return [part["const"]] if part["const"] in part.get("enum", [part["const"]]) else []


def has_containers(part: Keywords) -> bool:
    """Such an `enum` or `const` is stated again by other parts."""
    return any(isinstance(value, list | dict) for value in values_of(part) or ())


def identity(scalar: Any) -> tuple[bool, Any]:
    """In JSON 1 equals 1.0, but not true."""
    return isinstance(scalar, bool), scalar


def item_schemas(part: Keywords) -> tuple[list[Schema], Schema]:
    """For the first items of an array, and for the rest."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def property_schemas(part: Keywords, key: str) -> list[Schema]:
    found = [part["properties"][key]] if key in part.get("properties", ()) else []
    for pattern, schema in part.get("patternProperties", {}).items():
        if matches(key, pattern):
            found.append(schema)
    return found or [part.get("additionalProperties", True)]


@dataclass(frozen=True, eq=False)
class Branch:
    parts: tuple[Keywords, ...] = ()  # their `anyOf`, `$ref` and the like are dealt with already
    unwanted: tuple[Schema, ...] = ()  # schemas that must not match, and are not dealt with yet

    def given(self, keyword: Any) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, what: str) -> tuple[int, int | None]:
        """The least and the most "Items" or "Properties"."""
        most = min(self.given(f"max{what}"), default=None)
        return int(max(self.given(f"min{what}"), default=0)), None if most is None else int(most)

    def property_schemas(self, key: str) -> list[Schema]:
        return [schema for part in self.parts for schema in property_schemas(part, key)]

    @cached_property
    def types(self) -> set[str]:
        return set(TYPES).intersection(*map(types_of, self.parts))

    @cached_property
    def values(self) -> list[Any] | None:
        """The scalars that it is limited to, if it is."""
        lists = [values_of(part) for part in self.parts if not has_containers(part)]
        stated = [values for values in lists if values is not None]
        if not stated:
            return None
        allowed = set.intersection(*(set(map(identity, values)) for values in stated))
        allowed -= set(map(identity, self.excepted))
        found = {identity(value): value for value in stated[0] if type_of(value) in self.types}
        return [value for key, value in found.items() if key in allowed]

    @cached_property
    def excepted(self) -> list[Any]:
        return [value for values in self.given(EXCEPT) for value in values]

    @cached_property
    def required(self) -> dict[str, None]:
        return {key: None for keys in self.given("required") for key in keys}

    @cached_property
    def listed(self) -> dict[str, None]:
        """The keys that the author has named, in their order."""
        stated = [part for part in self.parts if DERIVED not in part]
        keywords = ("properties", "required")
        return {key: None for name in keywords for part in stated for key in part.get(name, ())}

    @cached_property
    def lists_properties(self) -> bool:
        stated = (part for part in self.parts if DERIVED not in part)
        return any(part.get("properties") or part.get("patternProperties") for part in stated)

    @cached_property
    def is_closed(self) -> bool:
        """Whether it lists properties and does not mention others."""
        mentions = self.given("additionalProperties") or self.given("propertyNames")
        needs_others = self.counts("Properties")[0] > len(self.listed)
        return self.lists_properties and not mentions and not needs_others
