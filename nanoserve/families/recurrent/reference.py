"""The recurrence in plain PyTorch, for all heads at once: the oracle of the kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend
from nanoserve.config import STATE_LOG
from nanoserve.families.recurrent.state import EPS, HEADER, HISTORY, Heads, channels
from nanoserve.loading.geometry import state_floats
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Batch
from nanoserve.seams.layers import Recurrence


def recurrence(backend: Backend, spec: AttentionSpec, heads: Heads, eps: float) -> Recurrence:
    keys = spec.state_key_size
    size = spec.head_size
    block_size = spec.block_size
    own = channels(heads.columns, spec)
    width = 2 * keys + size
    log_at = HEADER + keys * size
    group, place, offset = heads.homes.long().T
    floats = offset[:, None] + torch.arange(state_floats(spec), device=backend.device)

    def advance(state: Tensor, window: Tensor) -> Tensor:
        """`window` is the log's rows for a token and those before it. Returns its output."""
        q, k, v = F.silu((window[..., :width] * heads.convolution).sum(1)).split(
            [keys, keys, size], 1
        )
        q, k = (x * (x.square().sum(1, keepdim=True) + EPS).rsqrt() for x in (q, k))
        strength = window[:, -1, width].sigmoid()
        step = window[:, -1, width + 1]
        state *= (-heads.decay_rate * F.softplus(step + heads.step_bias)).exp()[:, None, None]
        change = (v - (state * k[..., None]).sum(1)) * strength[:, None]
        state += k[..., None] * change[:, None]
        return torch.sum(state * q[..., None], 1) * spec.scale

    def chunk(
        rows: Tensor, end: int, settled: int, tables: Tensor, memory: Tensor
    ) -> Iterator[Tensor]:
        def at(position: int) -> tuple[Tensor, Tensor, Tensor]:
            return place[:, None], tables[group, position // block_size, None].long(), floats

        start = first = end - rows.shape[1]  # `first` is where the stored state stands
        stored = memory[at(start - 1)] if start else memory.new_zeros(floats.shape)
        if start:  # a warm-up step reads a block that was never written, so this is kept in range
            saved = (start - 1) // block_size * block_size + int(
                stored[0, 0].nan_to_num().clamp(0, block_size)
            )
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
                    stored[:, 0], stored[:, HEADER:log_at] = checkpoint - base, state.flatten(1)
                    log[:, : kept.shape[1]] = kept
                    memory[at(base)] = stored
                if position == stop:
                    break
                output = advance(state, rows[:, position - first :][:, : HISTORY + 1])
                yield from [output] * (position >= start)
                position += 1

    def run(qkv_gate: Tensor, rates: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        pairs = F.pad(rates.float().view(-1, 2, spec.heads).mT, (0, 14))
        rows = torch.cat([qkv_gate.float()[:, own], pairs], 2).transpose(
            0, 1
        )  # [heads, tokens, row]
        starts = batch.starts.tolist()
        ends = batch.lengths[0].tolist()
        drafts = batch.drafts.tolist()
        outputs = [
            output
            for i, end in enumerate(ends)
            for output in chunk(
                rows[:, starts[i] : starts[i + 1]], end, end - drafts[i], batch.tables[:, i], memory
            )
        ]
        normed = F.rms_norm(torch.stack(outputs), (size,), heads.norm, eps).flatten(1)
        return (normed * F.silu(qkv_gate[:, -spec.heads * size :].float())).to(qkv_gate.dtype)

    return run
