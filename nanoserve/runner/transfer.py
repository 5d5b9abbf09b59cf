"""Copies between the host and a GPU that make neither wait for the other."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(device: torch.device, dtype: Any, *values: Any) -> list[Tensor]:
    """Lists or arrays as tensors of a NumPy `dtype`, in one copy.

    The staging buffer is pinned and new. PyTorch reuses pinned memory only after the copies from it
    have finished, so it is never rewritten in flight.
    """
    arrays = [np.ascontiguousarray(value, dtype) for value in values]
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    # Align each tensor to 16 bytes, because Triton compiles a kernel anew for other alignments.
    padded_sizes = [(array.size + 3) // 4 * 4 for array in arrays]
    starts = np.cumsum([0, *padded_sizes]).tolist()
    staged = np.empty(starts.pop(), dtype)
    for array, start in zip(arrays, starts, strict=True):
        staged[start : start + array.size] = array.ravel()
    sent = torch.from_numpy(staged).pin_memory().to(device, non_blocking=True)
    return [
        sent[start : start + array.size].view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read once a later `fence` has been waited for."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work queued so far, and not for any queued later."""
    if device.type == "cpu":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize
