"""Sums up all that a block's bytes depend on, other than its prefix.

Files of another namespace have other names, so they are misses. It errs on that side: a needless
miss costs one prefill, and a wrong hit changes an answer.
"""

import hashlib
import inspect
import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from nanoserve.config import ROUNDINGS
from nanoserve.features.offload.block_file import FORMAT
from nanoserve.loading.linears import WeightTransform
from nanoserve.loading.resolved import Resolved
from nanoserve.model.formats import Matrix
from nanoserve.model.weights import Weights

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = (
    "torch",
    "numpy",
    "numba",
    "llvmlite",
    "triton",
    "flash-attn",
    "flash-attn-3",
    "flashinfer-python",
)


class HashingWeights(WeightTransform):
    """Keeps the checksum of the weights that were loaded last."""

    def read_from(self, weights: Weights) -> Weights:
        self.hashed = HashedWeights(weights)
        return self.hashed


class HashedWeights(Weights):
    """Hashes each tensor as it loads. A file's name, size or date would prove nothing."""

    def __init__(self, inner: Weights) -> None:
        self._inner = inner
        self.checksum = xxhash.xxh3_128()
        self.stored_dtype = inner.stored_dtype
        self.dtype = inner.dtype

    def __contains__(self, name: str) -> bool:
        return name in self._inner

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._inner.tensor(name, *shape)
        self.checksum.update(f"{name} {_digest(tensor)}".encode())
        return tensor

    def packed(self, name: str, outputs: int, inputs: int) -> Matrix | None:
        if matrix := self._inner.packed(name, outputs, inputs):
            self.checksum.update(f"{name} {matrix.map(_digest)}".encode())
        return matrix


def _digest(tensor: Tensor) -> str:
    data = tensor.cpu().contiguous().view(torch.uint8).numpy().data
    return f"{tensor.shape} {tensor.dtype} {xxhash.xxh3_128_hexdigest(data)}"


def namespace(resolved: Resolved, weights: HashingWeights) -> bytes:
    config = resolved.config
    rounding = config.quantization if config.quantization in ROUNDINGS else None
    facts = [
        FORMAT,
        weights.hashed.checksum.hexdigest(),
        # A prefix's KV is the same at any limit of length.
        replace(resolved.local_model, ropes=(), max_length=0),
        [
            (rope.frequencies.tolist(), rope.scale, rope.query_span, _listed(rope.query_scales))
            for rope in resolved.local_model.ropes
        ],
        (resolved.dtype, resolved.kv_dtype, resolved.layout, rounding, config.tensor_parallel_size),
        config.batch_invariant and resolved.backend.name != "cpu",
        (resolved.backend.name, resolved.backend.traits, _processor(resolved)),
        [needs.changes_kv for needs in resolved.needs if needs.changes_kv],
        _code(type(resolved.family)),
    ]
    return hashlib.sha256(repr(facts).encode()).digest()


def _listed(tensor: Tensor | None) -> object:
    return None if tensor is None else tensor.tolist()


def _processor(resolved: Resolved) -> object:
    if resolved.gpu:
        return torch.cuda.get_device_name(resolved.backend.device), torch.version.cuda
    from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
    from numba import config

    host = platform.machine(), get_host_cpu_name(), get_host_cpu_features().flatten()
    chosen = config.CPU_NAME, config.CPU_FEATURES, config.ENABLE_AVX
    return host, chosen, torch.backends.cpu.get_cpu_capability()


def _code(family: type) -> object:
    """All of the package's source, and the versions of the libraries that it calls."""
    source = xxhash.xxh3_128()
    versions = {}
    for path in sorted(_PACKAGE.rglob("*.py")):
        source.update(path.read_bytes())
    for kind in family.__mro__:  # a user's own family is outside the package
        source.update(kind.__qualname__.encode())
        with suppress(OSError, TypeError):  # it has no file
            source.update(Path(inspect.getfile(kind)).read_bytes())
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return source.hexdigest(), versions
