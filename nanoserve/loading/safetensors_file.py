"""Reads a safetensors file one tensor at a time, without mapping it into memory.

The safetensors library maps the file, at least for its header. If someone copies over a mapped
file, the operating system ends our process. A plain read just comes up short, and we can say why.

The format is the header's length in eight bytes, the header as JSON, and then the tensors' bytes.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoserve.loading.files import Unchanged
from nanoserve.support import checks
from nanoserve.support.host import in_shares, usable_cores

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
THREAD_BYTES = 4 << 20  # the least that is worth a thread of its own
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, slots=True)
class Entry:
    """What the header says of one tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # its first byte in the file

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


class SafetensorsFile:
    """Every tensor that it returns is from the version of the file that it opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cores = usable_cores()
        self._unchanged = Unchanged([path])
        try:
            self.tensors = _read_header(path)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            self._unchanged.check(path)
            raise ValueError(f"{path} is truncated or damaged ({error}); fetch it again") from None

    def read(self, name: str) -> Tensor:
        entry = self.tensors[name]
        memory = np.empty(entry.bytes, np.uint8)  # NumPy asks for huge pages, which fill sooner
        bytes_read = {}

        def read_share(share: range) -> None:
            with self.path.open("rb") as file:
                file.seek(entry.start + share.start)
                bytes_read[share] = file.readinto(memory[share.start : share.stop].data)

        self._unchanged.check(self.path)
        in_shares(read_share, entry.bytes, min(entry.bytes // THREAD_BYTES, self._cores))
        self._unchanged.check(self.path)
        if sum(bytes_read.values()) != entry.bytes:
            raise ValueError(f"{self.path} was cut short while it was being read")
        if not entry.bytes:  # PyTorch cannot change the type of an empty array
            return torch.empty(entry.shape, dtype=entry.dtype)
        return torch.from_numpy(memory).view(entry.dtype).view(entry.shape)


def _read_header(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError("it does not start with a safetensors header")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    data_start = 8 + length
    entries = {name: _entry(name, stated, data_start) for name, stated in header.items()}
    end = data_start
    for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.bytes)):
        if entry.start != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end += entry.bytes
    size = path.stat().st_size
    if size != end:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
    return entries


def _entry(name: str, stated: dict[str, Any], data_start: int) -> Entry:
    name = checks.brief(name)
    dtype = DTYPES[checks.one_of(f"the type of {name}", stated["dtype"], DTYPES)]
    shape = tuple(checks.integer(f"each size of {name}", size, 0) for size in stated["shape"])
    first, end = (checks.integer(f"each offset of {name}", at, 0) for at in stated["data_offsets"])
    entry = Entry(dtype, shape, data_start + first)
    if entry.bytes != end - first:
        raise ValueError(f"the shape of {name} does not fit its bytes")
    return entry
