"""Chooses the recurrence for a back end."""

from importlib import import_module

from nanoserve.backends.base import Backend
from nanoserve.cache.layout import Places
from nanoserve.families.recurrent.state import Heads
from nanoserve.model.config import AttentionSpec
from nanoserve.model.variants import Recurrence
from nanoserve.model.weights import RecurrentWeights

_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "gpu"}


def recurrence_for(
    backend: Backend, spec: AttentionSpec, w: RecurrentWeights, places: Places
) -> Recurrence:
    heads = Heads(*(tensor.to(backend.device) for tensor in Heads.of(spec, w, places)))
    module = import_module(f"nanoserve.families.recurrent.{_MODULES[backend.name]}")
    recurrence: Recurrence = module.recurrence(backend, spec, heads, w.head_norm.eps)
    return recurrence
