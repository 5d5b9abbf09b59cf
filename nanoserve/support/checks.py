"""Checks of values that users supply. Each returns the value, or says what is wrong with it."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

brief = reprlib.repr  # a repr that stays short, however large the value


def _bounds(low: float, high: float) -> str:
    return f"at least {low}" if high == math.inf else f"from {low} to {high}"


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {brief(value)}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be {_bounds(low, high)}, not {brief(value)}")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {brief(value)}")
    real: Any = value
    if not (low <= real <= high and abs(real) < 1e30):  # NaN fails every comparison
        raise ValueError(
            f"{name} must be a finite number, {_bounds(low, high)}, not {brief(value)}"
        )
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {brief(value)}")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
    return value


def listed(name: str, value: Any) -> list[Any]:
    """The items of a list, tuple, array or other collection that is not text or a mapping."""
    if hasattr(value, "columns"):  # a data frame would give their names
        raise TypeError(f"{name} must be a list, and not a table; pass one of its columns")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {brief(value)}")
    return list(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; not {brief(value)}")
    return value


def known_names(kind: str, given: Iterable[Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name)[:100], known, n=1, cutoff=0.8)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"known are {', '.join(known)}"
            raise TypeError(f"unknown {kind} {brief(name)}; {hint}")
