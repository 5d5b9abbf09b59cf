"""Chooses the experts' operation for a back end."""

from functools import partial

from nanoserve.backends.base import Backend
from nanoserve.families.experts import MakeExperts
from nanoserve.model.config import ExpertSpec
from nanoserve.model.ops import Activation


def experts_for(backend: Backend, spec: ExpertSpec, activation: Activation) -> MakeExperts:
    if backend.name == "cpu":
        from nanoserve.families.experts.cpu import CpuExperts, Workspace

        return partial(CpuExperts, Workspace(backend, spec, activation))
    if backend.name == "reference":
        from nanoserve.families.experts.reference import ReferenceExperts

        return partial(ReferenceExperts, backend, spec, activation)
    from nanoserve.backends.gpu.backend import TritonBackend
    from nanoserve.families.experts.gpu import TritonExperts

    assert isinstance(backend, TritonBackend)
    return partial(TritonExperts, backend, spec, activation)
