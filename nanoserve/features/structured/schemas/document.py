"""A schema as it was given: whether its keywords are well formed, and where references lead."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Keywords = dict[Any, Any]
Schema = Keywords | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_COUNTS = "minLength maxLength minItems maxItems minProperties maxProperties minContains"
_SCHEMAS = "not if then else contains propertyNames additionalItems additionalProperties"
_SCHEMA_MAPS = "properties patternProperties dependentSchemas"
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "maxContains", "unevaluatedItems")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_map(value: Any, *kinds: Any) -> bool:
    return isinstance(value, dict) and all(any(f(v) for f in kinds) for v in value.values())


# The keywords that restrict a value, and the test that a keyword's own value must pass.
_TESTS: dict[str, Callable[[Any], bool]] = {
    _COUNTS: lambda v: type(v) in (int, float) and v >= 0 and v == int(v),
    _SCHEMAS + " unevaluatedProperties": _is_schema,
    _SCHEMA_MAPS: lambda v: _is_map(v, _is_schema),
    "allOf anyOf oneOf prefixItems": _is_schemas,
    "items": lambda v: _is_schema(v) or _is_schemas(v),
    "dependencies dependentRequired": lambda v: _is_map(v, _is_schema, _is_names),
    "required": _is_names,
    "type": lambda v: all(name in TYPES for name in (v if isinstance(v, list) else [v])),
    "enum": lambda v: isinstance(v, list),
    "const": lambda _: True,
    "$ref pattern format": lambda v: isinstance(v, str),
    "minimum maximum multipleOf": lambda v: type(v) in (int, float),
    "exclusiveMinimum exclusiveMaximum": lambda v: isinstance(v, int | float),
    "uniqueItems": lambda v: isinstance(v, bool),
}
_IS_WELL_FORMED = {name: test for names, test in _TESTS.items() for name in names.split()}
KEYWORDS = frozenset((*_IS_WELL_FORMED, *_UNSUPPORTED))


def check_keywords(schema: Keywords) -> None:
    for keyword, value in schema.items():
        if keyword in _UNSUPPORTED:
            raise ValueError(f"the keyword {keyword} cannot be enforced")
        if keyword in _IS_WELL_FORMED and not _IS_WELL_FORMED[keyword](value):
            raise ValueError(f"{keyword} cannot be {value!r:.100}")


def restate_required(schema: Keywords) -> None:
    """In draft 3, a property says `"required": true` of itself. That moves to its object's list."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    listed = schema.get("properties")
    for key, inner in listed.items() if isinstance(listed, dict) else ():
        is_required = isinstance(inner, dict) and inner.get("required") is True
        if is_required and isinstance(schema.setdefault("required", []), list):
            schema["required"].append(key)
    for inner in inner_schemas(schema):
        restate_required(inner)


class Document:
    def __init__(self, root: Keywords) -> None:
        draft = re.search(r"draft-0(\d)", str(root.get("$schema")))
        self.draft = int(draft[1]) if draft else 2020
        self._addresses: dict[int, str] = {}  # of the resource that each schema belongs to
        self._named: dict[str, Keywords] = {}
        self._index(root, "https://schema.invalid/")  # only a base for names: nothing is fetched
        self._named[self._addresses[id(root)]] = root

    def target(self, schema: Keywords) -> Schema:
        """What the schema's `$ref` refers to."""
        reference = schema["$ref"]
        address, fragment = _resolve(self._addresses.get(id(schema), ""), reference)
        is_pointer = fragment[:1] in ("", "/")
        found: Any = self._named.get(address if is_pointer else f"{address}#{fragment}")
        for step in unquote(fragment).split("/")[1:] if is_pointer else ():
            if isinstance(found, list):
                found = {str(number): item for number, item in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, dict | bool):
            raise ValueError(f"the $ref {reference[:200]} is not a part of the schema")
        return found

    def _index(self, schema: Keywords, address: str) -> None:
        name = schema.get("$id", schema.get("id") if self.draft <= 4 else None)
        if isinstance(name, str) and not (self.draft <= 7 and "$ref" in schema):
            address, fragment = _resolve(address, name)
            self._named.setdefault(f"{address}#{fragment}" if fragment else address, schema)
        if isinstance(anchor := schema.get("$anchor"), str):
            self._named.setdefault(f"{address}#{anchor}", schema)
        self._addresses[id(schema)] = address
        for inner in inner_schemas(schema):
            self._index(inner, address)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    address, fragment = urldefrag(reference)
    return (urljoin(base, address) if address else base), fragment


def inner_schemas(schema: Keywords) -> Iterator[Keywords]:
    """Unknown keywords are included, since a reference may lead into one."""
    for keyword, value in schema.items():
        if keyword in ("const", "enum", "default", "examples"):
            continue
        if isinstance(value, dict) and keyword in (*_SCHEMA_MAPS.split(), "$defs", "definitions"):
            value = list(value.values())
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict):
                yield inner
