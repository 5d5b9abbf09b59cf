"""The form that one request's text must have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from nanoserve.support import checks

MAX_FORM = 256_000  # characters of a schema, a regex, a grammar or all choices
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form of the text. Give one of the first five. See docs/structured-output.md."""

    json: Any = None  # a JSON Schema, as a dict, as text or as a Pydantic class. It is kept as text
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None
    whitespace_pattern: str | None = None  # a regex for what may stand between the parts of JSON
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        given = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"structured outputs need one of {', '.join(_KINDS)}; not {found}")
        if self.json is not None:
            object.__setattr__(self, "json", schema_text("the schema", self.json))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                _check_size(name, checks.text(name, getattr(self, name)))
        if self.choice is not None:
            choice = [checks.text("each choice", c) for c in checks.listed("choice", self.choice)]
            if not choice:
                raise ValueError("choice is empty; give at least one text")
            _check_size("choice", " ".join(choice))
            object.__setattr__(self, "choice", tuple(choice))

    @classmethod
    def of(cls, given: Any) -> "StructuredOutputsParams":
        """From an instance, or a dict of its fields."""
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            found = checks.brief(given)
            raise TypeError(f"structured_outputs must be StructuredOutputsParams, not {found}")
        checks.known_names("key of structured_outputs", given, [f.name for f in fields(cls)])
        return cls(**given)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value)
        return f"StructuredOutputsParams({', '.join(given)})"


def schema_text(name: str, schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, str):
            schema = json.loads(_check_size(name, schema).removeprefix("\ufeff"))
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    except (TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise TypeError(f"{name} must be a JSON object, not {checks.brief(schema)}")
    return _check_size(name, checks.text(name, text))


def _check_size(name: str, text: str) -> str:
    if len(text) > MAX_FORM:
        raise ValueError(f"{name} has {len(text):,} characters; the limit is {MAX_FORM:,}")
    return text
