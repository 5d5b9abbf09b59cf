"""Turn the `device`, `backend` and `num_threads` options into a back end."""

import importlib
import importlib.util

import torch

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.support.checks import one_of
from nanoserve.support.host import usable_cores
from nanoserve.support.log import logger

# Imported on demand, so that one back end's libraries cost the others nothing.
BACKENDS = {
    "cpu": "nanoserve.backends.cpu.backend:CpuBackend",
    "reference": "nanoserve.backends.reference:ReferenceBackend",
    "triton": "nanoserve.backends.gpu.backend:TritonBackend",
    "flash": "nanoserve.backends.gpu.flash:FlashBackend",
    "flashinfer": "nanoserve.backends.gpu.flashinfer:FlashInferBackend",
}
_PACKAGES = {"flash": "--no-build-isolation flash-attn", "flashinfer": "flashinfer-python"}


def select_backend(config: EngineConfig) -> Backend:
    name = _backend_name(config)
    device = select_device(config)
    if name == "reference" and config.backend == "auto":
        logger.warning(f"Triton is not installed, so {device} gets the slow reference back end.")
    options = {}
    if name == "cpu":
        options["integers"] = config.integer_arithmetic
    elif name == "triton":
        options["invariant"] = config.batch_invariant
    module, _, attribute = BACKENDS[name].partition(":")
    try:
        make = getattr(importlib.import_module(module), attribute)
        backend: Backend = make(device, config.num_threads or usable_cores(), **options)
    except ImportError as error:
        package = _PACKAGES.get(name, error.name)
        raise ImportError(
            f"backend={name!r} cannot load its libraries ({error}). "
            f"Choose another, or install them: pip install {package}"
        ) from error
    return backend


def is_batch_invariant(config: EngineConfig) -> bool:
    """Whether a token's results have the same bits in any batch."""
    name = _backend_name(config)
    return name == "cpu" or (name == "triton" and config.batch_invariant)


def _backend_name(config: EngineConfig) -> str:
    name = one_of("backend", config.backend, ["auto", *BACKENDS])
    if name != "auto":
        return name
    if select_device(config).type == "cpu":
        return "cpu"
    return "triton" if importlib.util.find_spec("triton") else "reference"


def select_device(config: EngineConfig) -> torch.device:
    name = config.device
    if name == "auto":
        name = "cuda" if config.backend != "cpu" and torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={name!r}, but PyTorch sees {torch.cuda.device_count()} CUDA devices; "
            "use device='cpu', or check the driver and that PyTorch is a CUDA build"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
