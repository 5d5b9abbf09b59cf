"""Reads and writes whole blocks as bytes, whatever layout the back end gives them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class BlockBytes(Protocol):
    """Call both between launches. They are ordered with the steps, and do not wait for a GPU."""

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A copy on the device, [blocks, bytes]. A row has the parts of all ranks."""

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None: ...


class LocalBlockBytes:
    """Those of one runner."""

    def __init__(self, kv: Tensor) -> None:
        self._memory = kv.flatten(2).view(torch.uint8).transpose(0, 1)  # [blocks, layers, bytes]
        self.block_bytes = self._memory[0].numel()

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        return torch.stack([self._memory[block] for block in blocks]).flatten(1)

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None:
        for block, row in zip(blocks, rows, strict=True):
            self._memory[block].copy_(row.view(self._memory.shape[1:]))
