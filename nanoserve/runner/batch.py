"""Lays a plan's chunks end to end as flat tensors."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch

from nanoserve.backends.base import Batch
from nanoserve.cache.layout import NULL_BLOCK
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk


def build_batch(chunks: Sequence[Chunk], block_size: int, device: torch.device) -> Batch:
    counts = [chunk.size for chunk in chunks]
    starts = np.array([0, *accumulate(counts)])
    owners = np.repeat(np.arange(len(chunks)), counts)  # [tokens]: which chunk each is from
    offsets = np.arange(starts[-1]) - starts[owners]  # [tokens]: how far into its chunk

    rows = list(chain.from_iterable(zip(*(chunk.tables for chunk in chunks), strict=True)))
    width = max(map(len, rows))
    padded = (struct.pack(f"{len(row)}i", *row).ljust(4 * width, b"\0") for row in rows)
    tables = np.frombuffer(b"".join(padded), np.int32).reshape(-1, len(chunks), width)

    first_positions = np.array([chunk.start for chunk in chunks])
    first_slots = np.tile(first_positions, (len(tables), 1))  # [groups, chunks]
    for i, chunk in enumerate(chunks):
        if chunk.dropped:  # a KV policy has compacted its cache, so slots lag behind positions
            first_slots[:, i] -= chunk.dropped
    depths, within = np.divmod(first_slots[:, owners] + offsets, block_size)
    token_ids = np.zeros(starts[-1], np.int32)  # a token in flight is filled in on the device
    known = offsets < np.array([len(chunk.token_ids) for chunk in chunks])[owners]
    token_ids[known] = list(chain.from_iterable(chunk.token_ids for chunk in chunks))
    arrays = {
        "token_ids": token_ids,
        "positions": first_positions[owners] + offsets,
        "slots": tables[np.arange(len(tables))[:, None], owners, depths] * block_size + within,
        "starts": starts,
        "lengths": first_slots + counts,
        "tables": np.where(
            tables == NULL_BLOCK, 0, tables
        ),  # flash-attn may load what it then masks
    }
    tensors = dict(zip(arrays, upload(device, np.int32, *arrays.values()), strict=True))
    return Batch(**tensors, longest_chunk=max(counts), longest_context=int(arrays["lengths"].max()))
