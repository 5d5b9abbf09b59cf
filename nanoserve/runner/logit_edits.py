"""Penalties, biases, masks and top-k: what a request may do to its logits before it samples.

Each changes single logits, so no row depends on another row.
They work on all rows at once through flat indices (row * vocabulary + token), and never make the
host wait for the device.
"""

from array import array
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Backend, SamplingBatch
from nanoserve.runner.transfer import upload
from nanoserve.step import History, SampleSpec, TokenMask


def edit_logits(
    logits: Tensor,
    samples: Sequence[SampleSpec],
    last_tokens: Tensor,
    settings: SamplingBatch,
    backend: Backend,
) -> None:
    """In place. `last_tokens` has the token that each row follows, even if that is in flight."""
    if any(sample.history for sample in samples):
        _penalize(logits, samples, last_tokens)
    if any(sample.params.logit_bias for sample in samples):
        biases = [sample.params.logit_bias or {} for sample in samples]
        amounts = [amount for bias in biases for amount in bias.values()]
        (added,) = upload(logits.device, np.float32, amounts)
        logits.view(-1).index_add_(0, _flat(logits, biases), added)
    if any(sample.mask for sample in samples):
        masks = [sample.mask or TokenMask((), ()) for sample in samples]
        _ban_unless_drawn(logits, samples, masks, settings, backend)
        _apply_masks(logits, masks)
    _keep_top(logits, samples)


def _ban_unless_drawn(
    logits: Tensor,
    samples: Sequence[SampleSpec],
    masks: Sequence[TokenMask],
    settings: SamplingBatch,
    backend: Backend,
) -> None:
    """The trial draw has the same noise as the real one, so a token that wins it wins again."""
    rows = [row for row, mask in enumerate(masks) if mask.only_if_drawn]
    if not rows:
        return
    (indices,) = upload(logits.device, np.int64, rows)
    free = logits[indices]  # [trials, vocabulary], a copy
    _apply_masks(free, [masks[row]._replace(bits=b"") for row in rows])
    _keep_top(free, [samples[row] for row in rows])
    vocabulary = logits.shape[1]
    drawn = indices.new_zeros(len(logits))
    drawn[indices] = backend.sample(free, settings.take(indices)).long()
    # A draft model's vocabulary may be smaller than the one that the mask was made for.
    listed = _flat(logits, [[t for t in mask.only_if_drawn if t < vocabulary] for mask in masks])
    is_drawn = listed % vocabulary == drawn[listed // vocabulary]
    logits.view(-1)[listed] -= torch.where(is_drawn, 0.0, torch.inf)


def _apply_masks(logits: Tensor, masks: Sequence[TokenMask]) -> None:
    """Infinity is subtracted and not written, so that a NaN stays and still fails the request."""
    flat = logits.view(-1)
    if limited := [row for row, mask in enumerate(masks) if mask.allowed]:
        allowed = _flat(logits, [mask.allowed for mask in masks])
        kept = flat[allowed]
        logits[upload(logits.device, np.int64, limited)[0]] -= torch.inf
        flat[allowed] = kept
    flat[_flat(logits, [mask.banned for mask in masks])] -= torch.inf
    if any(mask.bits for mask in masks):
        size = -(-logits.shape[1] // 8)  # a draft model's vocabulary may have another size
        rows = (
            mask.bits.ljust(size, b"\0")[:size] if mask.bits else b"\xff" * size for mask in masks
        )
        (octets,) = upload(logits.device, np.int32, np.frombuffer(b"".join(rows), np.uint8))
        biases = F.embedding(octets, _biases_of_bits(logits.device))
        logits += biases.view(len(masks), -1)[:, : logits.shape[1]]


@cache
def _biases_of_bits(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to the logits of its eight tokens."""
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return upload(device, np.float32, np.where(bits, 0, -np.inf))[0]


def _flat(logits: Tensor, tokens: Sequence[Collection[int]]) -> Tensor:
    """The flat indices of some tokens of each row."""
    return _flat_packed(logits, [array("i", row).tobytes() for row in tokens])


def _flat_packed(logits: Tensor, tokens: Sequence[bytes]) -> Tensor:
    offsets = np.repeat(np.arange(len(tokens)) * logits.shape[1], [len(row) // 4 for row in tokens])
    return upload(logits.device, np.int64, offsets + np.frombuffer(b"".join(tokens), np.int32))[0]


def _penalize(logits: Tensor, samples: Sequence[SampleSpec], last_tokens: Tensor) -> None:
    """Repetition counts the prompt too; presence and frequency count the output alone.

    An index may repeat, since every copy then writes the same value.
    """
    flat = logits.view(-1)
    vocabulary = logits.shape[1]
    histories = [sample.history or History(b"", b"", False) for sample in samples]
    repetition, presence, frequency = upload(
        flat.device,
        np.float32,
        [sample.params.repetition_penalty for sample in samples],
        [sample.params.presence_penalty for sample in samples],
        [sample.params.frequency_penalty for sample in samples],
    )
    awaiting_rows = [row for row, history in enumerate(histories) if history.last_in_flight]
    (awaiting,) = upload(flat.device, np.int64, awaiting_rows)
    in_flight = awaiting * vocabulary + last_tokens[awaiting]
    output = _flat_packed(logits, [history.output for history in histories])
    output = torch.cat([output, in_flight])

    seen = torch.cat([_flat_packed(logits, [history.prompt for history in histories]), output])
    values = flat[seen]
    penalty = repetition[seen // vocabulary]
    flat[seen] = torch.where(values > 0, values / penalty, values * penalty)

    counts = torch.zeros_like(flat).index_add_(0, output, flat.new_ones(len(output)))[output]
    rows = output // vocabulary
    flat[output] -= presence[rows] + frequency[rows] * counts


def _keep_top(logits: Tensor, samples: Sequence[SampleSpec]) -> None:
    """Apply top-k. It makes no difference to a greedy row."""
    k_of_row = {
        row: sample.params.top_k
        for row, sample in enumerate(samples)
        if sample.params.temperature and 0 < sample.params.top_k < logits.shape[1]
    }
    if not k_of_row:
        return
    last_kept = [[k - 1] for k in k_of_row.values()]
    rows, last = upload(logits.device, np.int64, list(k_of_row), last_kept)
    part = logits[rows]
    edges = part.topk(max(k_of_row.values())).values.gather(1, last)
    logits[rows] = part.masked_fill_(part < edges, -torch.inf)
