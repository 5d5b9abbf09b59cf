"""What a recurrent layer computes, and how its state lies in the pool's blocks.

A token's q, k and v each pass a convolution over it and the three tokens before, and then SiLU.
q and k are scaled to length 1. Each head has a matrix S, [key size, value size]:

    S = decay * S;  S += k (strength * (v - k S));  output = norm(q S * scale) * silu(gate)

This is done one token at a time, so the bits do not depend on where chunks end.

To the block manager, such a layer has a window of two tokens. Each block holds the state after the
last of its tokens that was computed. So a full block is a snapshot, from which a prefix hit can go
on, and it is never written again.

S cannot go back, but drafts may be rejected. So a block has S only up to a *checkpoint*, before any
draft, and a *log* with the inputs of the tokens after it. The next step replays those that were
accepted. The log starts three tokens early, for the convolution. In floats, one head has:

    16 for the checkpoint's offset in the block | S | rows of the log: q, k, v, and 16 for two rates
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.cache.layout import Places
from nanoserve.model.config import AttentionSpec
from nanoserve.model.weights import RecurrentWeights

STATE_TAPS = 4  # the convolution's width
STATE_LOG = 8  # the most drafts that a state can go back over
STATE_WINDOW = 2  # a token reads the state that the one before it left
HEADER = 16
HISTORY = STATE_TAPS - 1
EPS = 1e-6


def state_floats(spec: AttentionSpec) -> int:
    """The size of one head's state."""
    log_row = 2 * spec.state_key_size + spec.head_size + 16
    return HEADER + spec.state_key_size * spec.head_size + (HISTORY + STATE_LOG) * log_row


class Heads(NamedTuple):
    """A layer's small weights, by head."""

    columns: Tensor  # [heads, 4] int32: where its q, k, v and gate start in the projection
    convolution: Tensor  # [heads, taps, its q, k and v]
    step_bias: Tensor  # [heads]
    decay_rate: Tensor  # [heads]: decay = exp(-decay_rate * softplus(step + step_bias))
    norm: Tensor  # [value size]
    homes: Tensor  # [heads, 3] int32: its state's layer group, place, and offset in that place

    @classmethod
    def of(cls, spec: AttentionSpec, w: RecurrentWeights, places: Places) -> "Heads":
        head = torch.arange(spec.heads)
        keys = spec.state_key_size
        size = spec.head_size
        q = head // (spec.heads // spec.kv_heads) * keys
        all_keys = spec.kv_heads * keys
        v = 2 * all_keys + head * size
        columns = torch.stack([q, q + all_keys, v, v + spec.heads * size], 1)
        per_place = -(-spec.heads // len(places))
        offsets = head % per_place * state_floats(spec)
        return cls(
            columns.int(),
            w.convolution.float()[channels(columns.to(w.convolution.device), spec)].mT.contiguous(),
            w.step_bias.float(),
            w.log_decay.double().exp().float(),  # in float32, its last bit depends on the processor
            w.head_norm.weight.float().clone(),
            torch.cat([torch.tensor(places)[head // per_place], offsets[:, None]], 1).int(),
        )


def channels(columns: Tensor, spec: AttentionSpec) -> Tensor:
    """[heads, channels]: the columns of each head's q, k and v."""
    sizes = spec.state_key_size, spec.state_key_size, spec.head_size
    spans = (
        columns[:, i, None] + torch.arange(size, device=columns.device)
        for i, size in enumerate(sizes)
    )
    return torch.cat(list(spans), 1)
