"""Reads the header of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package makes several NumPy views for each token of the vocabulary, which takes seconds.
No count in a header is trusted: each is checked against the file's size and a limit before use.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nanoserve.features.quantized.gguf.blocks import OTHER_TYPES, TYPES, TensorType
from nanoserve.support.checks import brief

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ITEMS = 1 << 22  # of all arrays together

_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as `struct` names them
_STRING = 8
_ARRAY = 9


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    shape: tuple[int, ...]  # in torch's order
    type: TensorType

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.block_bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if (start := file.read(24))[:4] != b"GGUF":
            pointer = start.startswith(b"version https://git-lfs")
            advice = ", but a Git LFS pointer; run `git lfs pull`" if pointer else ""
            raise ValueError(f"{path} is not a GGUF file{advice}")
        file.seek(4)
        return _Reader(path, file).header()


class _Reader:
    """The file is not mapped, because copying over a mapped file would end our process."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.file = file
        self.size = path.stat().st_size
        self.at = file.tell()
        self.items_left = MAX_ITEMS

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is truncated or damaged ({cause}); fetch it again")

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > self.size:
            raise self.damaged("its header goes past the end of the file")
        if self.at > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is larger than {MAX_HEADER_BYTES >> 20} MB")
        data = self.file.read(size)
        if len(data) < size:
            raise self.damaged("it was cut short while it was being read")
        return data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def count(self, what: str, most: int, size: int = 8) -> int:
        if (count := int.from_bytes(self.take(size), "little")) > most:
            raise self.damaged(f"it claims {count} {what}, and the limit is {most}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damaged(f"a value has the unsupported type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        (kind,) = self.numbers("I")
        count = self.count("items in an array", self.items_left)
        self.items_left -= count
        return self.values(kind, count)

    def header(self) -> Header:
        (version,) = self.numbers("I")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise ValueError(
                f"{self.path} is {kind}; only little-endian GGUF 2 and 3 are supported"
            )
        tensors = self.count("tensors", MAX_ENTRIES)
        keys = self.count("keys", MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self.string()) in metadata:
                raise self.damaged(f"it has two keys named {brief(key)}")
            metadata[key] = self.value()
        entries = [self.tensor_entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise self.damaged(f"its alignment is {brief(alignment)}")
        base = self.at + -self.at % alignment
        found = dict[str, StoredTensor]()
        for name, shape, tensor_type, offset in entries:
            if name in found:
                raise self.damaged(f"it has two tensors named {brief(name)}")
            tensor = StoredTensor(self.path, base + offset, shape, tensor_type)
            found[name] = tensor
            if tensor.start + tensor.bytes > self.size:
                raise self.damaged(f"the tensor {brief(name)} goes past the end of the file")
        return Header(metadata, found)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name = self.string()
        shape = self.numbers("Q", self.count("dimensions", 4, 4))[::-1]
        (number,) = self.numbers("I")
        (offset,) = self.numbers("Q")
        if number not in TYPES:
            raise ValueError(
                f"{self.path} stores {brief(name)} in the type {OTHER_TYPES.get(number, number)}, "
                f"which is not supported. Choose a file with only these types, such as Q4_K_M: "
                f"{', '.join(kind.name for kind in TYPES.values())}"
            )
        if not shape or 0 in shape or shape[-1] % TYPES[number].block:
            raise self.damaged(f"the tensor {brief(name)} has the shape {list(shape)}")
        return name, shape, TYPES[number], offset
