"""Selects the kernels that suit a back end's cache layout."""

from nanoserve.backends.base import Backend
from nanoserve.model.config import AttentionSpec
from nanoserve.policies.kernels.reference import Pages


def pages_for(backend: Backend, spec: AttentionSpec) -> Pages:
    """Kernels are imported on demand, so that one back end's libraries cost the others nothing."""
    if backend.name == "cpu":
        from nanoserve.policies.kernels.cpu import CpuPages

        return CpuPages(backend, spec)
    if backend.name in ("triton", "flash", "flashinfer"):
        from nanoserve.policies.kernels.gpu import TritonPages

        return TritonPages(backend, spec)
    return Pages(backend, spec)
