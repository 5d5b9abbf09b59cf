"""What the kernels need to know of the GPU."""

import os
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from nanoserve.backends.gpu.tiles import Tiles, tiles_for

PROGRAMS_PER_CORE = 16  # the most that attention adds by splitting


class Gpu(NamedTuple):
    capability: tuple[int, int]
    invariant: bool  # `batch_invariant`: no tile or order of summing may depend on the batch
    arrivals: Tensor  # counters of how many programs of a split attention tile have finished

    def tiles(self, dtype: torch.dtype) -> Tiles:
        return tiles_for(self.capability, dtype)


def open_gpu(device: torch.device, backend: str, invariant: bool) -> Gpu:
    # Under Triton's interpreter there is no GPU to ask, so these stand in.
    cores = 8
    capability = (9, 0)
    if device.type != "cpu":
        cores = torch.cuda.get_device_properties(device).multi_processor_count
        capability = torch.cuda.get_device_capability(device)
    elif os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"backend={backend!r} needs a CUDA device; use backend='auto', or set "
            "TRITON_INTERPRET=1 to step through its kernels slowly on a CPU"
        )
    if device.type == "cuda":
        _start_triton()
    arrivals = torch.zeros(cores * PROGRAMS_PER_CORE, dtype=torch.int32, device=device)
    return Gpu(capability, invariant, arrivals)


def _start_triton() -> None:
    """Triton builds its launchers with the machine's C compiler. Find out before weights load."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise OSError(
            f"Triton could not start ({error}). It needs gcc or clang, and Python's headers "
            "(python3-dev); install them, or use backend='reference'"
        ) from error
