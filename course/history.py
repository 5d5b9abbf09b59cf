"""What a grader is made of: cases that play a history, and the facts that they observe.

A case never says what is right. It is played on our engine and on the learner's, and every fact
must agree. So a fact holds only what the exercise's page fixes, and nothing that a correct solution
is free to choose, such as a blank block's id or the bytes of a hash.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple


class Action(NamedTuple):
    """The next step of a history. A case yields it before it carries the step out."""

    text: str


@dataclass(frozen=True)
class Fact:
    """Something that is observed after a step. Its value must not change later."""

    name: str
    value: Any
    hint: str = ""  # the rule that a difference most likely breaks
    echo: bool = False  # whether a report shows it beside its step, if both engines agree on it

    def contrast(self, yours: "Fact") -> list[str]:
        """Lines that show how the learner's fact differs from this one. Empty if they agree."""
        return [] if yours.value == self.value else side_by_side(yours.value, self.value)


def side_by_side(yours: object, ours: object) -> list[str]:
    return [f"yours: {show(yours)}", f"ours:  {show(ours)}"]


def show(value: object) -> str:
    if isinstance(value, list):
        return "; ".join(map(str, value)) or "none"
    return str(value)


Play = Iterator[Action | Fact]


class Case(ABC):
    """One history. Subclasses are frozen dataclasses, and `shrinks_to` marks what can shrink."""

    @abstractmethod
    def setting(self) -> str:
        """What the history starts from, in words."""

    @abstractmethod
    def play(self) -> Play:
        """Carry out the history from scratch, on whichever engine is in place."""

    def is_valid(self) -> bool:
        """Whether the engine could meet it. Shrinking passes over the cases that it could not."""
        return True


def shrinks_to(least: Any) -> Any:
    """A field whose simplest value, and default, is this. A tuple keeps at least one item."""
    return field(default=least, metadata={"least": least})


def simpler(record: Any) -> Iterator[Any]:
    """Copies of a dataclass that are each simpler in one place, the boldest first."""
    for each in fields(record):
        if "least" in each.metadata:
            for value in _simpler_values(getattr(record, each.name), each.metadata["least"]):
                yield replace(record, **{each.name: value})


def _simpler_values(value: Any, least: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        if len(value) > 3:
            yield value[: len(value) // 2]
            yield value[len(value) // 2 :]
        for index in range(len(value) if len(value) > 1 else 0):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            for smaller in simpler(item) if is_dataclass(item) else ():
                yield (*value[:index], smaller, *value[index + 1 :])
    elif value != least:
        yield least
        if type(value) is int and type(least) is int:
            # Some limits are simplest when they are too high to matter, and next when they are low.
            lowest = least if least < value else 1
            lower = dict.fromkeys([(lowest + value) // 2, value - 1])
            yield from (number for number in lower if lowest <= number < value)
