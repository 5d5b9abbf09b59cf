"""Reads and writes whole blocks as bytes, whatever layout the back end gives them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from nanoserve.runner.runner import Runner


class BlockBytes(Protocol):
    """Call both between launches. They are ordered with the steps, and do not wait for a GPU."""

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A copy on the device, [blocks, bytes]. A row has the parts of all ranks."""

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None: ...


class LocalBlockBytes:
    """Those of one runner."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner  # not its pool, which it may drop and make again
        self.block_bytes = self._memory()[0].numel()

    def _memory(self) -> Tensor:
        """[blocks, layers, bytes]"""
        return self._runner.kv.flatten(2).view(torch.uint8).transpose(0, 1)

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        memory = self._memory()
        return torch.stack([memory[block] for block in blocks]).flatten(1)

    def write_blocks(self, blocks: Sequence[int], rows: Tensor) -> None:
        memory = self._memory()
        for block, row in zip(blocks, rows, strict=True):
            memory[block].copy_(row.view(memory.shape[1:]))
