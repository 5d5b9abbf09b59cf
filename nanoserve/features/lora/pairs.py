"""Adapters for experts on the `reference` back end, in plain PyTorch."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from nanoserve.features.lora.files import Factors
from nanoserve.model.ops import Linear


class PairSite:
    """The same linear layer of every expert. Each expert of each adapter has a slot here."""

    def __init__(self, slot_of_pair: Tensor, outputs: int) -> None:
        self._slot_of_pair = slot_of_pair
        self._outputs = outputs
        self._factors: dict[int, Factors] = {}

    def attach(self, linear: Any) -> Linear:
        adapted: Linear = replace(linear, addend=self._add)
        return adapted

    def load(self, slot: int, factors: Factors) -> None:
        self._factors[slot] = Factors(*(x.to(self._slot_of_pair.device) for x in factors))

    def _add(self, x: Tensor, pair_numbers: Tensor) -> Tensor:
        slots = self._slot_of_pair[pair_numbers]
        added = x.new_zeros((len(x), self._outputs))
        for slot in slots[slots >= 0].unique().tolist():
            a, b = self._factors[slot]
            rows = slots == slot
            added[rows] = (x[rows].float() @ a.T @ b.T).to(x.dtype)
        return added
