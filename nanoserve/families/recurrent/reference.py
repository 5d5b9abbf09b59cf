"""The recurrence in plain PyTorch, for all heads at once: the oracle of the kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.families.recurrent.state import (
    EPS,
    HEADER,
    HISTORY,
    STATE_LOG,
    Heads,
    channels,
    state_floats,
)
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Batch
from nanoserve.model.variants import Recurrence


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(1, keepdim=True) + EPS).rsqrt()


def recurrence(backend: Backend, spec: AttentionSpec, heads: Heads, eps: float) -> Recurrence:
    keys = spec.state_key_size
    size = spec.head_size
    block_size = spec.block_size
    head_channels = channels(heads.columns, spec)
    width = 2 * keys + size
    log_at = HEADER + keys * size
    group, place, offset = heads.homes.long().T
    floats = offset[:, None] + torch.arange(state_floats(spec), device=backend.device)

    def advance(state: Tensor, window: Tensor) -> Tensor:
        """Update `state` by one token, and return the token's output.

        `window` has the inputs of that token and of the three before it: [heads, 4, row].
        """
        convolved = (window[..., :width] * heads.convolution).sum(1)
        q, k, v = F.silu(convolved).split([keys, keys, size], 1)
        q = _unit_length(q)
        k = _unit_length(k)
        strength = window[:, -1, width].sigmoid()
        step = window[:, -1, width + 1]
        state *= (-heads.decay_rate * F.softplus(step + heads.step_bias)).exp()[:, None, None]
        change = (v - (state * k[..., None]).sum(1)) * strength[:, None]
        state += k[..., None] * change[:, None]
        return torch.sum(state * q[..., None], 1) * spec.scale

    def chunk(
        rows: Tensor, end: int, settled: int, tables: Tensor, memory: Tensor
    ) -> Iterator[Tensor]:
        """Yield the output of each of a chunk's tokens. Those from `settled` on are drafts."""

        def locate(position: int) -> tuple[Tensor, Tensor, Tensor]:
            """The index in `memory` of all heads' states, in the block of this position."""
            return place[:, None], tables[group, position // block_size, None].long(), floats

        start = end - rows.shape[1]
        first = start  # the first position that the stored state has not seen
        stored = memory[locate(start - 1)] if start else memory.new_zeros(floats.shape)
        if start:  # a warm-up step reads a block that was never written, so this is kept in range
            saved_slots = int(stored[0, 0].nan_to_num().clamp(0, block_size))
            saved = (start - 1) // block_size * block_size + saved_slots
            first = min(max(saved, start - STATE_LOG), start)
        state = stored[:, HEADER:log_at].reshape(-1, keys, size).clone()
        log = stored[:, log_at:].view(spec.heads, -1, width + 16)
        rows = torch.cat([log[:, : HISTORY + start - first], rows], 1)  # from first - HISTORY on
        position = first
        for base in range(start // block_size * block_size, end, block_size):
            stop = min(base + block_size, end)
            checkpoint = min(max(settled, base, position), stop)
            while position <= stop:
                if position == checkpoint:
                    kept = rows[:, checkpoint - first : HISTORY + stop - first]
                    stored[:, 0] = checkpoint - base
                    stored[:, HEADER:log_at] = state.flatten(1)
                    log[:, : kept.shape[1]] = kept
                    memory[locate(base)] = stored
                if position == stop:
                    break
                output = advance(state, rows[:, position - first :][:, : HISTORY + 1])
                if position >= start:  # earlier tokens are only replayed from the log
                    yield output
                position += 1

    def run(qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        pairs = F.pad(rates.float().view(-1, 2, spec.heads).mT, (0, 14))
        qkv = qkv_gate.float()[:, head_channels]
        rows = torch.cat([qkv, pairs], 2).transpose(0, 1)  # [heads, tokens, row]
        starts = batch.starts.tolist()
        ends = batch.lengths[0].tolist()
        drafts = batch.drafts.tolist()
        outputs: list[Tensor] = []
        for i, end in enumerate(ends):
            chunk_rows = rows[:, starts[i] : starts[i + 1]]
            outputs += chunk(chunk_rows, end, end - drafts[i], batch.tables[:, i], memory)
        normed = F.rms_norm(torch.stack(outputs), (size,), heads.norm, eps).flatten(1)
        return (normed * F.silu(qkv_gate[:, -spec.heads * size :].float())).to(qkv_gate.dtype)

    return run
