"""Lays a plan's chunks end to end as flat tensors."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch

from nanoserve.backends.base import Batch
from nanoserve.runner.transfer import upload
from nanoserve.step import NULL_BLOCK, Chunk


def build_batch(
    chunks: Sequence[Chunk],
    block_size: int,
    device: torch.device,
    first_slots: Sequence[Sequence[int]] | None = None,
) -> Batch:
    """`first_slots` is [chunks, layer groups]. By default, a chunk's is its first position."""
    sizes = [chunk.size for chunk in chunks]
    starts = np.array([0, *accumulate(sizes)])
    owners = np.repeat(np.arange(len(chunks)), sizes)  # [tokens]: which chunk each is from
    offsets = np.arange(starts[-1]) - starts[owners]  # [tokens]: how far into its chunk

    # `struct` turns many short tuples into an array much faster than NumPy does.
    all_tables = list(chain.from_iterable(zip(*(chunk.tables for chunk in chunks), strict=True)))
    width = max(map(len, all_tables))
    padded = (struct.pack(f"{len(t)}i", *t).ljust(4 * width, b"\0") for t in all_tables)
    tables = np.frombuffer(b"".join(padded), np.int32).reshape(-1, len(chunks), width)

    positions = np.array([chunk.start for chunk in chunks])
    slots = np.tile(positions, (len(tables), 1)) if first_slots is None else np.array(first_slots).T
    depths, within = np.divmod(slots[:, owners] + offsets, block_size)  # [layer groups, tokens]
    blocks = tables[np.arange(len(tables))[:, None], owners, depths]
    token_ids = np.zeros(starts[-1], np.int32)  # a token in flight is filled in on the device
    known = offsets < np.array([len(chunk.token_ids) for chunk in chunks])[owners]
    token_ids[known] = list(chain.from_iterable(chunk.token_ids for chunk in chunks))
    arrays = {
        "token_ids": token_ids,
        "positions": positions[owners] + offsets,
        "slot_mapping": blocks * block_size + within,
        "starts": starts,
        "lengths": slots + sizes,
        "tables": np.where(tables == NULL_BLOCK, 0, tables),  # kernels load masked blocks too
    }
    tensors = dict(zip(arrays, upload(device, np.int32, *arrays.values()), strict=True))
    return Batch(**tensors, longest_chunk=max(sizes), longest_context=int(arrays["lengths"].max()))
