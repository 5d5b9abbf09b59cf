"""Grades sampling, by many draws from a few logits.

No threshold lies near a token's probability, and two draws may differ. So rounding fails nobody.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, isfinite, nan
from random import Random

import torch

from course.graders.tensors import numbers
from course.history import Action, Case, Fact, Play, shrinks_to, side_by_side
from nanoserve.backends.base import SamplingBatch
from nanoserve.backends.reference import ReferenceBackend
from nanoserve.step import NO_TOKEN

DRAWS = 1000
CLOSE_CALLS = 2  # draws that may differ
MARGIN = 1e-3


@dataclass(frozen=True)
class Draws(Fact):
    def contrast(self, yours: Fact) -> list[str]:
        differing = len([a for a, b in zip(yours.value, self.value, strict=True) if a != b])
        if differing <= CLOSE_CALLS:
            return []
        shares = side_by_side(_shares(yours.value), _shares(self.value))
        return [f"{differing} of {DRAWS} draws differ. Each token's share:", *shares]


def _shares(tokens: list[int]) -> list[str]:
    return [f"{token}: {tokens.count(token) / DRAWS:.0%}" for token in sorted(set(tokens))]


@dataclass(frozen=True)
class Settings:
    temperature: float = shrinks_to(1.0)
    top_p: float = shrinks_to(1.0)
    min_p: float = shrinks_to(0.0)

    def is_clear_for(self, logits: tuple[float, ...]) -> bool:
        """Whether both thresholds lie well between the tokens."""
        if self.temperature == 0 or not torch.tensor(logits).max().isfinite():
            return True
        probabilities = (torch.tensor(logits) / self.temperature).softmax(0)
        ratios = probabilities / probabilities.max()
        kept = probabilities[ratios >= self.min_p].sort(descending=True).values
        masses = kept.cumsum(0) / kept.sum()
        near_min_p = self.min_p > 0 and (ratios - self.min_p).abs().min() < MARGIN
        near_top_p = self.top_p < 1 and (masses - self.top_p).abs().min() < MARGIN
        return not (near_min_p or near_top_p)

    def hint(self, logits: tuple[float, ...]) -> str:
        if not torch.tensor(logits).max().isfinite():
            return f"A row whose largest logit is not finite gives NO_TOKEN, which is {NO_TOKEN}."
        if self.temperature == 0:
            return "Temperature 0 takes the largest logit, with no noise."
        if self.top_p < 1 and self.min_p > 0:
            return "min-p comes first, and top-p sees the probabilities of the tokens that remain."
        if self.top_p < 1:
            return (
                "top-p keeps a token if the likelier ones add up to less than top_p, at this "
                "temperature. So it keeps the token that crosses the line, and any tied with it."
            )
        if self.min_p > 0:
            return "min-p is a share of the largest probability, at this temperature."
        return "Divide the logits by the temperature, then add the row's noise, then take argmax."


@dataclass(frozen=True)
class Sampling(Case):
    logits: tuple[float, ...] = shrinks_to(())
    rows: tuple[Settings, ...] = shrinks_to(())

    def is_valid(self) -> bool:
        return all(row.is_clear_for(self.logits) for row in self.rows)

    def setting(self) -> str:
        words = f"The logits are {list(self.logits)}."
        if all(map(isfinite, self.logits)):
            probabilities = torch.tensor(self.logits).double().softmax(0).round(decimals=3)
            words += f" Their softmax is {probabilities.tolist()}."
        return words + (" Each further setting adds 3 to them." if len(self.rows) > 1 else "")

    def play(self) -> Play:
        def column(values: list[float]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.float32).repeat_interleave(DRAWS)

        size = DRAWS * len(self.rows)
        shifts = column([3.0 * index for index in range(len(self.rows))])
        logits = torch.tensor(self.logits) + shifts[:, None]
        settings = SamplingBatch(
            temperature=column([row.temperature for row in self.rows]),
            top_p=column([row.top_p for row in self.rows]),
            min_p=column([row.min_p for row in self.rows]),
            top_k=torch.zeros(size, dtype=torch.int64),
            keys=torch.randint(2**32, (size, 2), generator=torch.Generator().manual_seed(0)),
        )
        yield Action(f"sample() for {DRAWS} rows with {' and '.join(map(str, self.rows))}")
        tokens = ReferenceBackend(torch.device("cpu"), 1).sample(logits, settings)
        is_tensor = isinstance(tokens, torch.Tensor)
        kind = f"{tokens.dtype}, of shape {list(tokens.shape)}" if is_tensor else repr(type(tokens))
        yield Fact("the result's type", kind, "Return a token id for each row.")
        for row, drawn in zip(self.rows, tokens.reshape(-1, DRAWS).tolist(), strict=True):
            hint = row.hint(self.logits)
            yield Fact(f"the tokens that are ever drawn with {row}", sorted(set(drawn)), hint)
            yield Draws(f"the draws with {row}", drawn, hint)
        hint = "Leave the logits as they are: log-probabilities are read from them afterwards."
        yield numbers("the logits after sampling", logits, "row, token", hint)


def cases() -> Iterator[Case]:
    logits = (1.0, 2.0, 0.0, 1.5)
    alone = [Settings(), Settings(0.0), Settings(2.0), Settings(top_p=0.6), Settings(min_p=0.3)]
    yield from (Sampling(logits, (settings,)) for settings in alone)
    yield Sampling((1.0, 2.0, 0.0, 1.0), (Settings(top_p=0.6),))  # a tie at the line
    for unusual in [(1.0, -inf, 0.5), (1000.0, 999.0), (1.0, nan), (1.0, inf), (-inf, -inf)]:
        yield Sampling(unusual, (Settings(), Settings(0.0), Settings(0.7, 0.9, 0.1)))
    random = Random(0)
    for _ in range(20):
        rows = tuple(
            Settings(
                temperature=random.choice((0.0, 0.7, 1.0, 2.0)),
                top_p=random.choice((0.1, 0.6, 0.8, 1.0)),
                min_p=random.choice((0.0, 0.2, 0.5)),
            )
            for _ in range(3)
        )
        case = Sampling(tuple(quarters / 4 for quarters in random.sample(range(9), 5)), rows)
        if case.is_valid():
            yield case
