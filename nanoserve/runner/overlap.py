"""Lets a step start before the host has seen the tokens that the step before it sampled."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nanoserve.model.ops import Batch
from nanoserve.runner.transfer import upload
from nanoserve.step import Chunk, StepPlan


def carry_tokens(
    previous: StepPlan, sampled: Tensor, chunks: Sequence[Chunk], ends: list[int], batch: Batch
) -> None:
    """Copy the tokens that the previous step samples into this batch, on the device."""
    owners = (chunk.request_id for chunk in previous.chunks for _ in chunk.samples)
    row_of = {request_id: row for row, request_id in enumerate(owners)}
    moves = [
        (row_of[chunk.request_id], end - 1)
        for chunk, end in zip(chunks, ends, strict=True)
        if len(chunk.token_ids) < chunk.size
    ]
    if moves:
        sources, targets = upload(sampled.device, np.int64, *zip(*moves, strict=True))
        batch.token_ids[targets] = sampled[sources].clamp(min=0).int()  # it may hold NO_TOKEN
