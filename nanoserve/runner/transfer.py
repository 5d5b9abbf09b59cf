"""Copies between the host and a GPU that make neither wait for the other."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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
    starts = np.cumsum([0, *(-(-array.size // 4) * 4 for array in arrays)]).tolist()
    staged = np.empty(starts[-1], dtype)
    for array, start in zip(arrays, starts, strict=False):
        staged[start : start + array.size] = array.ravel()
    sent = torch.from_numpy(staged).pin_memory().to(device, non_blocking=True)
    return [sent[at : at + a.size].view(a.shape) for a, at in zip(arrays, starts, strict=False)]


def padded_rows(rows: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """With zeros. `struct` pads and joins many short tuples much faster than NumPy does."""
    width = max(map(len, rows))
    padded = b"".join([struct.pack(f"{len(row)}i", *row).ljust(4 * width, b"\0") for row in rows])
    return np.frombuffer(padded, np.int32).reshape(len(rows), width)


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
