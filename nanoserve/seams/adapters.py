"""The seam for a feature that adds to linear layers, with other weights for each request."""

from typing import Protocol

from nanoserve.backends.base import Linear
from nanoserve.step import StepPlan

Site = tuple[int, int]  # a decoder layer's index, and which of its linear layers


class AdapterSlots(Protocol):
    """Room for the adapters of one step, beside one runner's weights."""

    def attach(self, linear: Linear, site: Site) -> Linear:
        """The same layer, but it adds each token's adapter to its product."""

    def select(self, plan: StepPlan) -> None:
        """Is called before each step, to note which adapter each of its tokens has."""
