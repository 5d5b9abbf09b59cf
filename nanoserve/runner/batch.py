"""Lays a plan's chunks end to end as flat tensors."""

from collections.abc import Sequence

import numpy as np
import torch

from nanoserve.model.ops import Batch
from nanoserve.runner.tables import DeviceTables
from nanoserve.runner.transfer import padded_rows, upload
from nanoserve.step import Chunk


def build_batch(
    chunks: Sequence[Chunk],
    block_size: int,
    device: torch.device,
    first_slots: Sequence[Sequence[int]] | None = None,
    kept: DeviceTables | None = None,
) -> Batch:
    """`first_slots` is [layer groups, chunks]. By default, a chunk's is its first position."""
    token_ids = list[int]()
    positions = list[int]()
    starts = [0]
    for chunk in chunks:
        token_ids += chunk.token_ids
        if len(chunk.token_ids) < chunk.size:
            token_ids.append(0)  # the runner fills in a token that is in flight
        positions += range(chunk.start, chunk.start + chunk.size)
        starts.append(len(positions))

    slot_mapping = []
    lengths = []
    for layer_group in range(len(chunks[0].tables)):
        own_tables = [chunk.tables[layer_group] for chunk in chunks]
        firsts = first_slots[layer_group] if first_slots else [chunk.start for chunk in chunks]
        ends = [first + chunk.size for first, chunk in zip(firsts, chunks, strict=True)]
        slot_mapping.append(
            [
                table[slot // block_size] * block_size + slot % block_size
                for table, first, end in zip(own_tables, firsts, ends, strict=True)
                for slot in range(first, end)
            ]
        )
        lengths.append(ends)

    lists = token_ids, positions, slot_mapping, starts, lengths, [c.drafts for c in chunks]
    sent = upload(device, np.int32, *lists)
    longest = max([chunk.size for chunk in chunks])
    return Batch(
        token_ids=sent[0],
        positions=sent[1],
        slot_mapping=sent[2],
        starts=sent[3],
        lengths=sent[4],
        drafts=sent[5],
        tables=kept.select(chunks) if kept else _all_tables(chunks, device),
        longest_chunk=longest,
        longest_context=max(map(max, lengths)),
        outputs=tuple(map(_rows_read, chunks)) if longest > 1 else (),
        host_starts=starts,
        host_lengths=lengths,
    )


def _all_tables(chunks: Sequence[Chunk], device: torch.device) -> torch.Tensor:
    groups = range(len(chunks[0].tables))
    blocks = padded_rows([chunk.tables[group] for group in groups for chunk in chunks])
    blocks = np.maximum(blocks, 0)  # a kernel may load NULL_BLOCK before it masks it
    return upload(device, np.int32, blocks.reshape(len(groups), len(chunks), -1))[0]


def _rows_read(chunk: Chunk) -> int:
    return chunk.start + chunk.size - chunk.scoring.start if chunk.scoring else len(chunk.samples)
