"""Mixtures of experts, as one operation on each back end. `reference.py` says what it computes."""

from collections.abc import Callable, Iterable
from typing import Literal

from nanoserve.model.ops import Linear, TokenOp
from nanoserve.model.weights import Expert, ExpertWeights

# Adapters change the same part of all a layer's experts at once. An expert gets only some of the
# step's tokens, so each of its rows comes with a *pair number*: token * experts + expert.
ExpertPart = Literal["router", "up", "down"]
AttachToExperts = Callable[[Linear, ExpertPart], Linear]
# Makes one layer's experts, with their router and its norms, from the transformed weights.
MakeExperts = Callable[[ExpertWeights, Iterable[Expert], AttachToExperts | None], TokenOp]
