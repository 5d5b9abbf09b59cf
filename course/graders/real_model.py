"""Grades the prediction of a model's speed. `course/real_model.py` then measures that speed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import isclose

from course import prediction
from course.history import Action, Case, Fact, Play, shrinks_to, side_by_side


@dataclass(frozen=True)
class Rate(Fact):
    def contrast(self, yours: Fact) -> list[str]:
        is_number = isinstance(yours.value, int | float)
        if is_number and isclose(yours.value, self.value, rel_tol=1e-3):
            return []
        return side_by_side(yours.value, self.value)


@dataclass(frozen=True)
class Prediction(Case):
    bandwidth: int = shrinks_to(1000)
    parameters: int = shrinks_to(100)
    bytes_per_number: int = shrinks_to(1)
    layers: int = shrinks_to(1)
    kv_heads: int = shrinks_to(1)
    head_size: int = shrinks_to(1)
    requests: int = shrinks_to(1)
    context: int = shrinks_to(0)

    def setting(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items())

    def play(self) -> Play:
        yield Action("tokens_per_second()")
        hint = "A step reads every weight once, however many requests share it. Each gains a token."
        if self.context:
            hint = "Each request reads a key and a value for each token, layer and KV head."
        yield Rate("the tokens in a second", prediction.tokens_per_second(**asdict(self)), hint)


def cases() -> Iterator[Case]:
    for requests, context in [(1, 0), (8, 0), (1, 2000), (8, 2000)]:
        yield Prediction(20 * 10**9, 135 * 10**6, 4, 30, 3, 64, requests, context)
