"""Lays a plan's chunks end to end as flat tensors, with no padding.

chunks          a decode | a prefill chunk
token_ids          17    |  5   9   2
positions          40    |  0   1   2
slot_mapping      120    | 48  49  50      block * block size + offset: where to store the KV
starts              0    |  1          | 4
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.model.ops import Batch
from nanoserve.runner.tables import DeviceTables
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan


class _Layout(NamedTuple):
    token_ids: list[int]
    positions: list[int]
    starts: list[int]
    slot_mapping: list[list[int]]  # [layer groups, tokens]
    lengths: list[list[int]]  # [layer groups, chunks]


def build_batch(
    chunks: Sequence[Chunk],
    block_size: int,
    device: torch.device,
    device_tables: DeviceTables | None = None,  # which a GPU keeps from step to step
) -> Batch:
    longest_chunk = max([chunk.size for chunk in chunks])
    if longest_chunk == 1 and not any(chunk.first_slots for chunk in chunks):
        token_ids, positions, starts, slot_mapping, lengths = _lay_out_decodes(chunks, block_size)
    else:
        token_ids, positions, starts, slot_mapping, lengths = _lay_out(chunks, block_size)
    drafts = [chunk.num_drafts for chunk in chunks]
    num_rows_needed = list(map(_num_rows_needed, chunks))
    tensors = upload(device, np.int32, token_ids, positions, slot_mapping, starts, lengths, drafts)
    token_tensor, position_tensor, slot_tensor, start_tensor, length_tensor, draft_tensor = tensors
    return Batch(
        token_ids=token_tensor,
        positions=position_tensor,
        slot_mapping=slot_tensor,
        starts=start_tensor,
        lengths=length_tensor,
        drafts=draft_tensor,
        tables=device_tables.select(chunks) if device_tables else _padded_tables(chunks, device),
        longest_chunk=longest_chunk,
        longest_context=max(map(max, lengths)),
        num_rows_needed=num_rows_needed,
        needed_rows=last_rows(starts[1:], num_rows_needed, device),
        host_starts=starts,
        host_lengths=lengths,
    )


def _lay_out(chunks: Sequence[Chunk], block_size: int) -> _Layout:
    token_ids: list[int] = []
    positions: list[int] = []
    starts = [0]
    for chunk in chunks:
        token_ids += chunk.token_ids
        if len(chunk.token_ids) < chunk.size:
            token_ids.append(0)  # a token that is in flight, which `carry_tokens` fills in
        positions += range(chunk.start, chunk.start + chunk.size)
        starts.append(len(positions))

    slot_mapping = []
    lengths = []
    for group in range(len(chunks[0].tables)):
        pool_addresses = []
        group_lengths = []
        for chunk in chunks:
            table = chunk.tables[group]
            # A token's slot is its index in the request's blocks, which is normally its position.
            first_slot = chunk.first_slots[group] if chunk.first_slots else chunk.start
            for slot in range(first_slot, first_slot + chunk.size):
                block_id = table[slot // block_size]
                pool_addresses.append(block_id * block_size + slot % block_size)
            group_lengths.append(first_slot + chunk.size)
        slot_mapping.append(pool_addresses)
        lengths.append(group_lengths)
    return _Layout(token_ids, positions, starts, slot_mapping, lengths)


def _lay_out_decodes(chunks: Sequence[Chunk], block_size: int) -> _Layout:
    """The same in a third of the time, if each chunk is one token whose slot is its position."""
    token_ids = [chunk.token_ids[0] if chunk.token_ids else 0 for chunk in chunks]
    positions = [chunk.start for chunk in chunks]
    groups = range(len(chunks[0].tables))
    slot_mapping = [
        [c.tables[group][c.start // block_size] * block_size + c.start % block_size for c in chunks]
        for group in groups
    ]
    lengths = [[position + 1 for position in positions] for _ in groups]
    return _Layout(token_ids, positions, list(range(len(chunks) + 1)), slot_mapping, lengths)


def _padded_tables(chunks: Sequence[Chunk], device: torch.device) -> Tensor:
    """[layer groups, chunks, blocks]. `struct` joins many short tuples faster than NumPy does."""
    groups = len(chunks[0].tables)
    tables = [chunk.tables[group] for group in range(groups) for chunk in chunks]
    width = max(map(len, tables))
    rows = [struct.pack(f"{len(table)}i", *table).ljust(4 * width, b"\0") for table in tables]
    blocks = np.frombuffer(b"".join(rows), np.int32).reshape(groups, len(chunks), width)
    blocks = np.maximum(blocks, 0)  # a kernel may load NULL_BLOCK before it masks it
    return upload(device, np.int32, blocks)[0]


def _num_rows_needed(chunk: Chunk) -> int:
    """How many of the chunk's last hidden states are turned into logits."""
    if chunk.scoring:
        return chunk.start + chunk.size - chunk.scoring.start
    return len(chunk.sample_specs)


def last_rows(ends: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor | None:
    """The indices of so many rows before each of these ends, or None if that is every row."""
    if sum(counts) == ends[-1]:
        return None
    rows: list[int] = []
    for end, count in zip(ends, counts, strict=True):
        rows += range(end - count, end)
    return upload(device, np.int64, rows)[0]


def carry_tokens(
    previous: StepPlan, sampled: Tensor, chunks: Sequence[Chunk], batch: Batch
) -> None:
    """Copy the tokens that the previous step samples into this batch, without leaving the device.

    So this step can start before the host has seen them.
    """
    request_ids = [chunk.request_id for chunk in previous.chunks for _ in chunk.sample_specs]
    sampled_row = {request_id: row for row, request_id in enumerate(request_ids)}
    sources = []
    targets = []
    for chunk, end in zip(chunks, batch.host_starts[1:], strict=True):
        if len(chunk.token_ids) < chunk.size:
            sources.append(sampled_row[chunk.request_id])
            targets.append(end - 1)
    if sources:
        source_rows, target_rows = upload(sampled.device, np.int64, sources, targets)
        batch.token_ids[target_rows] = sampled[source_rows].clamp(min=0).int()  # NO_TOKEN is -1
