"""The seam for a feature that adds to linear layers, with other weights for each request."""

from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from nanoserve.model.ops import Linear, TokenOp
from nanoserve.model.weights import Expert, ExpertWeights
from nanoserve.step import StepPlan

# The same part of all a layer's experts is one site. An expert gets only some of the step's tokens,
# so each of its rows comes with a *pair number*: token * the number of experts + expert.
ExpertPart = Literal["router", "up", "down"]
AttachToExperts = Callable[[Linear, ExpertPart], Linear]
MakeAdaptedExperts = Callable[[ExpertWeights, Iterable[Expert], AttachToExperts], TokenOp]

# A decoder layer's index, or None for what is built outside them; and which of its linear layers.
Site = tuple[int | None, int | ExpertPart]


class AdapterSlots(Protocol):
    """Room for the adapters of one step, beside one runner's weights."""

    def attach(self, linear: Linear, site: Site) -> Linear:
        """The same layer, but it adds each token's adapter to its product."""

    def select(self, plan: StepPlan) -> None:
        """Is called before each step, to note which adapter each of its tokens has."""
