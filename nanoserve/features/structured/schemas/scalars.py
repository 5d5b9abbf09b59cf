"""States what a branch allows of strings and numbers, and asks llguidance if anything is left."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from nanoserve.features.structured.schemas.document import Keywords

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST = 9e18  # llguidance counts in 64 bits
_LONGEST = 1 << 30
_UNSATISFIABLE = "Unsatisfiable schema: "

_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}"
_BASE64 = "(X{4})*(X{2}==|X{3}=)?"
_URI_PART = f"([a-zA-Z0-9._~!$&'()*+,;=/-]|%{_HEX}{{2}})*"
_POINTER = "(/([^~/]|~[01])*)*"
# llguidance's own dates and times include 29 February of any year, and leap seconds at any hour.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64.replace("X", "[A-Za-z0-9+/]")),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
    **dict.fromkeys(
        ("uri-reference", "iri-reference"),
        rf"([a-zA-Z][a-zA-Z0-9+.-]*:)?{_URI_PART}(\?{_URI_PART})?(#{_URI_PART})?",
    ),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": r"(([\w .,:/@-]|\\[dws.]|\[\^?(a-z|A-Z|0-9|[_ .])+\])[*+?]?|[$^|])*",
}
# llguidance knows these. JSON Schema makes any other format a mere annotation.
_KNOWN_FORMATS = {name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")}
_KNOWN_FORMATS |= {"iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}


def string_limits(parts: Iterable[Keywords], has_values: bool) -> list[Keywords]:
    """With `has_values`, the author has listed the strings, and formats add nothing to that."""
    limits: list[Keywords] = []
    for part in parts:
        for keyword in ("minLength", "maxLength"):
            if keyword in part:
                limits.append({keyword: min(int(part[keyword]), _LONGEST)})
        if "pattern" in part:
            limits.append({"pattern": part["pattern"]})
        name = None if has_values else part.get("format")
        if name in _FORMAT_PATTERNS:
            limits.append({"pattern": f"^{_FORMAT_PATTERNS[name]}$"})
        elif name in _KNOWN_FORMATS:
            limits.append({"format": _KNOWN_FORMATS[name]})
    return limits


def number_limits(parts: Iterable[Keywords]) -> list[Keywords]:
    limits: list[Keywords] = []
    for part in parts:
        limit = {keyword: part[keyword] for keyword in (*_BOUNDS, "multipleOf") if keyword in part}
        for keyword in _BOUNDS:
            outwards = -1 if keyword.endswith("inimum") else 1
            if limit.get(keyword, 0) * outwards > _LARGEST:
                limit[keyword] = outwards * _LARGEST
        if limit:
            limits.append(limit)
    return limits


def combined(kind: str, limits: list[Keywords]) -> Keywords:
    if len(limits) > 1:
        return {"allOf": [{"type": kind, **limit} for limit in limits]}
    return {"type": kind, **(limits[0] if limits else {})}


def other_than(words: Iterable[str]) -> Keywords:
    """A limit that allows every string but these."""

    def differing(words: set[str]) -> str:
        letters = sorted({word[0] for word in words if word})
        spelt = [rf"\x{{{ord(letter):x}}}" for letter in letters]
        options = [rf"[^{''.join(spelt)}][\s\S]*" if letters else r"[\s\S]+"]
        for letter, spelling in zip(letters, spelt, strict=True):
            options.append(spelling + differing({w[1:] for w in words if w[:1] == letter}))
        return f"({'|'.join(options)})" + ("" if "" in words else "?")

    return {"pattern": f"^{differing(set(words))}$"}


def conflict(schema: Keywords) -> str | None:
    """Why no value fits a schema that has no references. None if some value does."""
    return _conflict(json.dumps(schema))


@lru_cache(4096)
def _conflict(schema: str) -> str | None:
    error = LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema}}}]}}')
    if error and _UNSATISFIABLE not in error:
        raise ValueError(re.sub(r"\s+", " ", error)[:500])
    return error.partition(_UNSATISFIABLE)[2][:300] if error else None


def matches(text: Any, pattern: str) -> bool:
    return not conflict({"const": text, "pattern": pattern})


def overlap(first: str, second: str) -> bool:
    return not conflict(combined("string", [{"pattern": first}, {"pattern": second}]))
