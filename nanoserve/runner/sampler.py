"""From logits to tokens, as a pure function: there is no generator state to lose or to share.

Penalties, biases and masks each change single logits, so no row depends on another row.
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
from nanoserve.step import SampleRequest, TokenMask


def sampling_batch(samples: Sequence[SampleRequest], device: torch.device) -> SamplingBatch:
    params = [spec.params for spec in samples]
    settings = [p.temperature for p in params], [p.top_p for p in params], [p.min_p for p in params]
    temperature, top_p, min_p = upload(device, np.float32, *settings)
    (keys,) = upload(device, np.int64, [divmod(spec.noise_key, 2**32) for spec in samples])
    return SamplingBatch(temperature, top_p, min_p, keys)


def edit_logits(
    logits: Tensor, samples: Sequence[SampleRequest], last_tokens: Tensor, backend: Backend
) -> bool:
    """Apply penalties, biases, masks and top-k in place. Returns whether there were any."""
    params = [spec.params for spec in samples]
    if penalized := any(p.penalizes for p in params):
        _penalize(logits, samples, last_tokens)
    if biased := any(p.logit_bias for p in params):
        biases = [p.logit_bias or {} for p in params]
        (amounts,) = upload(
            logits.device, np.float32, [x for bias in biases for x in bias.values()]
        )
        logits.view(-1).index_add_(0, _flat(logits, biases), amounts)
    if masked := any(spec.mask for spec in samples):
        masks = [spec.mask or TokenMask((), ()) for spec in samples]
        _ban_unless_drawn(logits, samples, masks, backend)
        _apply_masks(logits, masks)
    has_top_k = _keep_top(logits, samples)
    return penalized or biased or masked or has_top_k


def _ban_unless_drawn(
    logits: Tensor, samples: Sequence[SampleRequest], masks: Sequence[TokenMask], backend: Backend
) -> None:
    """The trial draw has the same noise as the real one, so a token that wins it wins again."""
    rows = [row for row, mask in enumerate(masks) if mask.only_if_drawn]
    if not rows:
        return
    trials = [samples[row] for row in rows]
    (indices,) = upload(logits.device, np.int64, rows)
    free = logits[indices]  # [trials, vocabulary], a copy
    _apply_masks(free, [masks[row]._replace(bits=b"") for row in rows])
    _keep_top(free, trials)
    vocabulary = logits.shape[1]
    drawn = indices.new_zeros(len(logits))
    drawn[indices] = backend.sample(free, sampling_batch(trials, logits.device)).long()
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


def _penalize(logits: Tensor, samples: Sequence[SampleRequest], last_tokens: Tensor) -> None:
    """Repetition counts the prompt too; presence and frequency count the output alone.

    An index may repeat, since every copy then writes the same value.
    """
    flat = logits.view(-1)
    vocabulary = logits.shape[1]
    params = [spec.params for spec in samples]
    settings = ((p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params)
    repetition, presence, frequency = upload(flat.device, np.float32, *zip(*settings, strict=True))
    (awaiting,) = upload(
        flat.device, np.int64, [i for i, d in enumerate(samples) if d.last_in_flight]
    )
    in_flight = awaiting * vocabulary + last_tokens[awaiting]
    output = torch.cat([_flat_packed(logits, [spec.output for spec in samples]), in_flight])

    seen = torch.cat([_flat_packed(logits, [spec.prompt for spec in samples]), output])
    values = flat[seen]
    penalty = repetition[seen // vocabulary]
    flat[seen] = torch.where(values > 0, values / penalty, values * penalty)

    counts = torch.zeros_like(flat).index_add_(0, output, flat.new_ones(len(output)))[output]
    rows = output // vocabulary
    flat[output] -= presence[rows] + frequency[rows] * counts


def _keep_top(logits: Tensor, samples: Sequence[SampleRequest]) -> bool:
    """Apply top-k. Returns whether any row has it."""
    params = [spec.params for spec in samples]
    ks = {
        i: p.top_k for i, p in enumerate(params) if p.temperature and 0 < p.top_k < logits.shape[1]
    }
    if not ks:
        return False
    rows, last = upload(logits.device, np.int64, list(ks), [[k - 1] for k in ks.values()])
    part = logits[rows]
    edges = part.topk(max(ks.values())).values.gather(1, last)
    logits[rows] = part.masked_fill_(part < edges, -torch.inf)
    return True
