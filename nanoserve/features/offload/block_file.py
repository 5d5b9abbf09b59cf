"""The name and the bytes of one block's file. docs/kv-tiers.md specifies them."""

import hashlib
import re
import struct
from functools import cache

import numpy as np
import safetensors.numpy
import torch
import xxhash
from torch import Tensor

from nanoserve.features.offload.host import Content

FORMAT = "nanoserve-kv-1"
NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
_CHECKSUM_BYTES = 16


def name_of(namespace: bytes, content: Content) -> str:
    (block_hash, layer_group), tokens = content
    numbers = struct.pack(f"<{1 + len(tokens)}q", layer_group, *tokens)
    return f"{hashlib.sha256(namespace + block_hash + numbers).hexdigest()}.safetensors"


@cache
def _header(block_bytes: int) -> bytes:
    """safetensors stores tensors of one type in the order of their names: the checksum is last."""
    tensors = {"kv": np.zeros(block_bytes, np.uint8), "xxh3": np.zeros(_CHECKSUM_BYTES, np.uint8)}
    return safetensors.numpy.save(tensors, {"format": FORMAT})[: -block_bytes - _CHECKSUM_BYTES]


def encode(name: str, data: Tensor) -> tuple[bytes, memoryview, bytes]:
    """The file in three parts, so that the block is not copied."""
    header = _header(len(data))
    block = data.numpy().data
    return header, block, _checksum(name, header, block)


def decode(name: str, file: bytes) -> Tensor | None:
    """The block's bytes, or None if the file is not exactly what was written under this name."""
    if _checksum(name, memoryview(file)[:-_CHECKSUM_BYTES]) != file[-_CHECKSUM_BYTES:]:
        return None
    return torch.from_numpy(safetensors.numpy.load(file)["kv"])


def _checksum(name: str, *parts: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for part in parts:
        checksum.update(part)
    return checksum.digest()
