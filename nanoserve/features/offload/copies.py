"""Moves blocks between the pool and host memory.

On a GPU, blocks are first gathered on the device, which is quick. The slow copy across the bus runs
on a stream of its own, while the steps go on.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.runner.transfer import fence
from nanoserve.runner.worker import Worker

BYTES_AT_ONCE = 16 << 20


class HostCopy(NamedTuple):
    data: Tensor  # [bytes] uint8
    wait: Callable[[], None] = lambda: None  # the host may read `data` once this has returned


class Copier:
    def __init__(self, worker: Worker, block_bytes: int) -> None:
        self._worker = worker
        self._backend = worker.backend
        self._device = worker.backend.device
        self._stream = None if self._device.type == "cpu" else torch.cuda.Stream(self._device)
        self.blocks_at_once = max(BYTES_AT_ONCE // block_bytes, 1)

    def to_host(self, blocks: Sequence[int]) -> Iterator[HostCopy]:
        """Each block gets memory of its own, so that each can be freed by itself."""
        count = 1 if self._stream is None else self.blocks_at_once
        for first in range(0, len(blocks), count):
            with self._backend.running():
                rows = self._worker.read_blocks(blocks[first : first + count])
                copies = self._download(rows)
            yield from copies

    def to_pool(self, blocks: Sequence[int], copies: Sequence[HostCopy]) -> None:
        """Give it at most `blocks_at_once`."""
        with self._backend.running():
            self._worker.write_blocks(blocks, self._upload([copy.data for copy in copies]))

    def _download(self, rows: Tensor) -> list[HostCopy]:
        if self._stream is None:
            return [HostCopy(row) for row in rows]
        self._stream.wait_stream(torch.cuda.current_stream())
        rows.record_stream(self._stream)  # or a step could reuse this memory during the copy
        with torch.cuda.stream(self._stream):
            pinned = [row.to("cpu", non_blocking=True) for row in rows]
            wait = fence(self._device)
        return [HostCopy(data, wait) for data in pinned]

    def _upload(self, parts: list[Tensor]) -> Tensor:
        if self._stream is None:
            return torch.stack(parts)
        with torch.cuda.stream(self._stream):  # so each comes after its own download
            rows = torch.stack([x.pin_memory().to(self._device, non_blocking=True) for x in parts])
        torch.cuda.current_stream().wait_stream(self._stream)
        rows.record_stream(torch.cuda.current_stream())
        return rows
