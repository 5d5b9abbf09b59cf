"""A 4-bit copy of the model, which guesses the model's next tokens at a third of the cost.

The copy has only linear layers of its own. It reads the model's KV, so it needs no pool and no
prefill. Its own KV goes to scratch blocks beyond the pool, so the model never reads it.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanoserve.backends import noise
from nanoserve.backends.select import select_backend
from nanoserve.feature import CopyLinear
from nanoserve.hooks import RunnerHook
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder, Mlp, SelfAttention
from nanoserve.request import Request
from nanoserve.runner.batch import build_batch
from nanoserve.runner.logit_edits import edit_logits
from nanoserve.runner.sampler import needs_edits, sampling_batch
from nanoserve.step import NO_TOKEN, Chunk, SampleSpec, Tables
from nanoserve.support.log import BACKGROUND_THREAD, logger

MOST_REQUESTS = 4  # that it drafts for in one step
MOST_TOKENS = 16  # of one request that it computes in one step of the model
LAYER_BITS = 4
HEAD_BITS = 6  # the head's errors reach the logits undiluted
_NO_COPY = "The model's 4-bit copy could not be made ({!r}), so only lookup makes drafts."


class Guess(NamedTuple):
    token: int
    lead: float  # by how much its logit would have to fall for another token to win


def copy_bytes(resolved: Resolved) -> int:
    model = resolved.local_model
    head = model.vocab_size * model.hidden_size
    layers = model.num_parameters - head * (1 if model.tied_head else 2)
    scale_bits = 0.625  # for each weight
    return int(layers * (LAYER_BITS + scale_bits) + head * (HEAD_BITS + scale_bits)) // 8


def scratch_blocks(resolved: Resolved) -> int:
    return MOST_REQUESTS * len(resolved.layout.windows) * _blocks_for_one_table(resolved)


def _blocks_for_one_table(resolved: Resolved) -> int:
    return 1 + resolved.layout.blocks_for(MOST_TOKENS)


class ModelCopy(RunnerHook):
    """It is a hook only so that the worker drops it along with the weights and the pool."""

    def __init__(
        self, resolved: Resolved, model: Decoder, kv: Tensor, copy_linear: CopyLinear
    ) -> None:
        self.decoder: Decoder | None = None  # until it has been made
        self._resolved = resolved
        self._model = model
        self._kv = kv
        self._caches = resolved.geometry.caches(kv, resolved.backend)
        self._copy_linear = copy_linear

    def make_now(self) -> None:
        self.decoder = _copy_of(self._resolved, self._model, self._copy_linear, lambda: True)

    def make_in_background(self) -> threading.Thread | None:
        """The thread gives up if this object is dropped, or if the program ends."""
        owner = weakref.ref(self)
        caller = threading.main_thread()
        if not caller.is_alive():  # the program goes on in other threads
            caller = threading.current_thread()
        arguments = (self._resolved, self._model, self._copy_linear)

        def is_wanted() -> bool:
            return owner() is not None and caller.is_alive()

        def make() -> None:
            try:
                decoder = _copy_of(*arguments, is_wanted)
            except Exception as error:  # the engine does without
                logger.warning(_NO_COPY.format(error))
                return
            if copy := owner():
                copy.decoder = decoder

        thread = threading.Thread(target=make, name=BACKGROUND_THREAD)
        try:
            thread.start()
        except RuntimeError as error:
            logger.warning(_NO_COPY.format(error))
            return None
        return thread

    @torch.inference_mode()
    def scratch_tables(self, request: Request, number: int) -> Tables:
        """The request's tables, with scratch blocks from its newest token on.

        `number` says which of the MOST_REQUESTS sets of scratch blocks to use.
        """
        layout = self._resolved.layout
        depth, offset = divmod(len(request.tokens) - 1, layout.block_size)
        count = _blocks_for_one_table(self._resolved)
        first = self._kv.shape[1] - (number + 1) * len(request.tables) * count
        memory = self._kv.view(torch.uint8).numpy()
        tables = []
        for table in request.tables:
            if offset:  # the block has KV of earlier tokens
                memory[:, first] = memory[:, table[depth]]
            tables.append((*table[:depth], *range(first, first + count)))
            first += count
        return tuple(tables)

    @torch.inference_mode()
    def guess(self, chunks: Sequence[Chunk]) -> list[Guess]:
        """A guess for each of the chunks' `sample_specs`, with the noise that the model uses."""
        assert self.decoder
        backend = self._resolved.backend
        specs = [spec for chunk in chunks for spec in chunk.sample_specs]
        with backend.running():
            batch = build_batch(chunks, self._resolved.layout.block_size, backend.device)
            logits = self.decoder.logits(self.decoder.forward(batch, self._caches))
            settings = sampling_batch(specs, backend.device)
            if needs_edits(specs):
                edit_logits(logits, specs, batch.token_ids, settings, backend)
            rows = logits.numpy()
            winners = backend.sample(logits, settings).tolist()
            best = [float(row[token]) for row, token in zip(rows, winners, strict=True)]
            rows[range(len(rows)), winners] = -math.inf
            runners_up = backend.sample(logits, settings).tolist()

        guesses = []
        for spec, row, winner, logit, second in zip(
            specs, rows, winners, best, runners_up, strict=True
        ):
            lead = math.inf
            if NO_TOKEN not in (winner, second):
                lead = logit + _noise(spec, winner) - float(row[second]) - _noise(spec, second)
            guesses.append(Guess(winner, lead))
        return guesses


def _noise(spec: SampleSpec, token: int) -> float:
    """What sampling adds to this token's logit, in effect."""
    if spec.params.temperature == 0:
        return 0
    uniform = (noise.bits(token, *divmod(spec.noise_key, 2**32)) + 0.5) / 2**32
    return -spec.params.temperature * math.log(-math.log1p(-uniform))


def _copy_of(
    resolved: Resolved, model: Decoder, copy_linear: CopyLinear, is_wanted: Callable[[], bool]
) -> Decoder | None:
    backend = select_backend(resolved.config)  # the engine's own serves only one thread at a time

    def copied(operation: Any, bits: int = LAYER_BITS) -> Any:
        return copy_linear(operation, bits, backend.empty)

    layers = []
    for layer in model.layers:
        if not is_wanted():
            return None
        attention = layer.attention
        mlp = layer.mlp
        assert isinstance(attention, SelfAttention) and isinstance(mlp, Mlp)
        attention = replace(attention, qkv=copied(attention.qkv), out=copied(attention.out))
        mlp = replace(mlp, gate_up=copied(mlp.gate_up), down=copied(mlp.down))
        layers.append(replace(layer, attention=attention, mlp=mlp))
    fused = backend.fuse(layers) if model.fused else None
    return replace(model, layers=layers, head=copied(model.head, HEAD_BITS), fused=fused)
