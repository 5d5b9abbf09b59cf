"""Lets users load the records that they pickled with an earlier version."""

from dataclasses import MISSING, fields
from typing import Any


def set_state(record: Any, state: tuple[None, dict[str, Any]]) -> None:
    """`__setstate__` for a dataclass with slots. Fields that are newer get their defaults."""
    for field in fields(record):
        setattr(record, field.name, state[1].get(field.name, field.default))


def set_frozen_state(record: Any, values: list[Any]) -> None:
    """The same for a frozen one, which is pickled as a list. Its newer fields must come last."""
    for i, field in enumerate(fields(record)):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        object.__setattr__(record, field.name, values[i] if i < len(values) else default)
