"""The ways in which a value can fail to match a schema, each stated as a schema that it does match.

One way is enough, so a keyword that has no opposite is simply left out.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from nanoserve.features.structured.schemas.branch import (
    DERIVED,
    EXCEPT,
    UNLIKE,
    item_schemas,
    type_of,
    types_of,
    values_of,
)
from nanoserve.features.structured.schemas.document import TYPES, Document, Keywords, Schema

_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


class Way(NamedTuple):
    rule: Schema  # one of the schema's demands
    breach: Schema  # only values that break the rule match this


def ways_to_fail(schema: Keywords, document: Document) -> Iterator[Way]:
    if "$ref" in schema:
        yield _opposite(document.target(schema))
        if document.draft <= 7:  # these drafts ignore whatever stands beside a reference
            return
    if "type" in schema:
        others = set(TYPES) - types_of(schema)
        if "integer" not in others:
            others.discard("number")  # no schema allows numbers but no integers
        yield Way({"type": schema["type"]}, {"type": sorted(others)})
    if (values := values_of(schema)) is not None and (document.draft > 4 or "enum" in schema):
        yield Way({"enum": values}, _none_of(schema.get("enum", values)))
    for key in schema.get("required", ()):
        absent = {DERIVED: True, "type": "object", "properties": {key: False}}
        yield Way({DERIVED: True, "required": [key]}, absent)
    for key, inner in schema.get("properties", {}).items():
        yield wrong_property(key, inner)
    yield from map(_opposite, schema.get("allOf", ()))
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            none = {"allOf": [{"not": option} for option in schema[keyword]]}
            yield Way({"anyOf": schema[keyword]}, none)
    if "not" in schema:
        yield Way({"not": schema["not"]}, schema["not"])
    if "pattern" in schema:
        yield Way({"pattern": schema["pattern"]}, {"type": "string", UNLIKE: schema["pattern"]})
    yield from _out_of_bounds(schema)
    first, rest = item_schemas(schema)
    if (item := first[0] if first else rest) is not True:
        wrong = {"type": "array", "minItems": 1, "prefixItems": [{"not": item}]}
        yield Way({"prefixItems": [item]}, wrong)


def wrong_property(key: str, schema: Schema) -> Way:
    wrong = {"type": "object", "required": [key], "properties": {key: {"not": schema}}}
    return Way({DERIVED: True, "properties": {key: schema}}, {DERIVED: True, **wrong})


def _opposite(schema: Schema) -> Way:
    return Way(schema, {"not": schema})


def _none_of(values: list[Any]) -> Keywords:
    used = set(map(type_of, values))
    types = [name for name in TYPES if name not in used & {"array", "object"}]
    return {"type": types, EXCEPT: [v for v in values if not isinstance(v, list | dict)]}


def between(excepted: list[Any]) -> list[Keywords]:
    """Limits for the stretches that are left of the numbers, without those among these values."""
    numbers = sorted({value for value in excepted if type_of(value) in ("integer", "number")})
    stretches = []
    for low, high in pairwise([None, *numbers, None]):
        ends = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        stretches.append({keyword: end for keyword, end in ends.items() if end is not None})
    return stretches


def _out_of_bounds(schema: Keywords) -> Iterator[Way]:
    for what, kind in _COUNTED.items():
        least = f"min{what}"
        most = f"max{what}"
        if schema.get(least):
            yield Way({least: schema[least]}, {"type": kind, most: schema[least] - 1})
        if most in schema:
            yield Way({most: schema[most]}, {"type": kind, least: schema[most] + 1})
    opposites = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
    opposites |= {"exclusiveMinimum": "maximum", "exclusiveMaximum": "minimum"}
    for bound, opposite in opposites.items():
        if type(schema.get(bound)) in (int, float):  # in draft 4, some are flags
            yield Way({bound: schema[bound]}, {"type": "number", opposite: schema[bound]})
