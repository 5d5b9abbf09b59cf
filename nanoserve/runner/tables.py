"""Block tables that stay on a GPU, so that a step sends only the entries that have changed.

Each request has a row, and the host remembers what it last wrote there. A request's id only says
where to look, so nothing needs to be told when a request ends or is preempted.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanoserve.cache.layout import Limits
from nanoserve.loading.resolved import Resolved
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, Tables


def zero_tables(resolved: Resolved, limits: Limits) -> Tensor:
    """The largest that a batch can have, [layer groups, chunks, blocks]."""
    layout = limits.layout
    shape = (len(layout.windows), resolved.max_chunks, layout.blocks_for(limits.max_model_len))
    return torch.zeros(shape, dtype=torch.int32, device=resolved.backend.device)


class DeviceTables:
    def __init__(self, tables: Tensor) -> None:
        """`tables` comes from `zero_tables`."""
        self._tables = tables
        groups, rows, _ = tables.shape
        self._written: list[Tables] = [((),) * groups] * rows
        # From the least recently used on. The first owners are numbers, which no request has as id.
        self._rows: OrderedDict[object, int] = OrderedDict((row, row) for row in range(rows))
        self._last_batch: tuple[list[str], list[int]] = ([], [])  # its requests, and their rows

    def select(self, chunks: Sequence[Chunk]) -> Tensor:
        """[layer groups, chunks, blocks]. The chunks must be of different requests."""
        rows = self._rows_of(chunks)
        (groups, count, width) = self._tables.shape
        changed = [
            (row, c.tables)
            for row, c in zip(rows, chunks, strict=True)
            if c.tables is not self._written[row]
        ]
        places = []
        blocks = []
        for row, tables in changed:
            for group, (old, new) in enumerate(zip(self._written[row], tables, strict=True)):
                first = len(old) if new[: len(old)] == old else 0  # most tables only grow
                for i, block in enumerate(new[first:], first):
                    if i >= len(old) or block != old[i]:
                        places.append((group * count + row) * width + i)
                        blocks.append(max(block, 0))  # a kernel may load NULL_BLOCK, and mask it
            self._written[row] = ((),) * groups  # unknown, should the copy fail
        row_ids, targets, values = upload(self._tables.device, np.int32, rows, places, blocks)
        if places:
            self._tables.view(-1)[targets] = values
        for row, tables in changed:
            self._written[row] = tables
        longest = max([len(table) for chunk in chunks for table in chunk.tables])
        return self._tables[:, :, :longest].index_select(1, row_ids)

    def _rows_of(self, chunks: Sequence[Chunk]) -> list[int]:
        ids = [chunk.request_id for chunk in chunks]
        last_ids, last_rows = self._last_batch
        if ids == last_ids:
            return last_rows
        self._last_batch = ([], [])  # should this be interrupted
        rows = self._rows
        for request_id in ids:
            if request_id in rows:
                rows.move_to_end(request_id)
        for request_id in ids:
            if request_id not in rows:
                rows[request_id] = rows.popitem(last=False)[1]
        chosen = [rows[request_id] for request_id in ids]
        self._last_batch = (ids, chosen)
        return chosen
