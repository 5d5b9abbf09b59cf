"""Lets users load the records that they pickled with an earlier version."""

from dataclasses import fields
from typing import Any


def set_state(record: Any, state: tuple[None, dict[str, Any]]) -> None:
    """`__setstate__` for a dataclass with slots. Fields that are newer get their defaults."""
    for field in fields(record):
        setattr(record, field.name, state[1].get(field.name, field.default))
