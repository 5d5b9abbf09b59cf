"""Takes one model from its files to a runner."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.families.registry import family_for
from nanoserve.loading.checkpoint import Checkpoint, DummyWeights
from nanoserve.loading.decoder import load_decoder
from nanoserve.loading.parts import Parts, WeightTransform
from nanoserve.loading.resolve import dtype_named, resolve
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.loading.updates import UpdatedWeights
from nanoserve.model.decoder import Decoder
from nanoserve.model.weights import Weights
from nanoserve.runner.hook import ForwardHook
from nanoserve.runner.runner import Runner
from nanoserve.seams.adapters import AdapterSlots
from nanoserve.seams.layers import LayerKinds
from nanoserve.support.host import readable
from nanoserve.support.log import logger

_TO_SAVE_MEMORY = "use quantization='int8' or 'int4', a quantised checkpoint, or a smaller model"


@dataclass(frozen=True)
class Plugin:
    """A feature's part in loading a model."""

    needs: Requirements = field(default_factory=Requirements)
    make_transform: Callable[[Resolved], WeightTransform] | None = None
    make_hook: Callable[[Resolved, Decoder, torch.Tensor], ForwardHook] | None = None
    wrap_weights: Callable[[Weights], Weights] | None = None  # to see each tensor that is read
    make_slots: Callable[[Resolved, Llama], AdapterSlots] | None = None


class Loader:
    """Making a loader checks all that can be checked before the weights are in memory."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        backend: Backend,
        free_memory: int,
        kinds: LayerKinds,
        plugins: Sequence[Plugin] = (),
    ) -> None:
        self.name = checkpoint.name
        self.kinds = kinds
        self.plugins = plugins
        self.family = family_for(checkpoint.name, checkpoint.config)
        stated = self.family.config
        device = backend.device
        gpu = None if device.type == "cpu" else torch.cuda.get_device_capability(device)

        def resolve_for(dtype: torch.dtype, width: float | None) -> tuple[Resolved, list[Rule]]:
            needs = [*(plugin.needs for plugin in plugins), Requirements(bytes_per_weight=width)]
            resolved, notices = resolve(config, stated, dtype, backend, gpu, needs)
            if resolved.weight_bytes > free_memory:
                raise MemoryError(
                    f"{self.name} needs {readable(resolved.weight_bytes)} for its weights, and "
                    f"{readable(free_memory)} is free on {device}; "
                    + ("use a smaller model or file" if width else _TO_SAVE_MEMORY)
                )
            return resolved, notices

        # First with what config.json states, so that a refusal comes before a download.
        width = checkpoint.bytes_per_weight
        expected, _ = resolve_for(dtype_named(stated.dtype), width)
        self.weights = (
            DummyWeights(expected.stored_dtype, device)
            if config.load_format == "dummy"
            else checkpoint.open_weights(self.family.rename)
        )
        # Quantised checkpoints keep some tensors as floats, which only their headers show.
        if width and self.weights.stored_bytes:
            width = self.weights.stored_bytes / stated.num_parameters
        self.resolved, notices = resolve_for(self.weights.stored_dtype, width)
        for notice in notices:
            logger.log(notice.level, notice.message)
        self.slots: AdapterSlots | None = None

    def load(self, updated: UpdatedWeights | None = None) -> None:
        r = self.resolved
        # A CPU reads weights of any type. A GPU needs them all in one.
        if r.gpu or r.config.dtype != "auto":
            self.weights.dtype = r.dtype
        transforms = [p.make_transform(r) for p in self.plugins if p.make_transform]
        weights = updated or self.weights
        for plugin in self.plugins:
            weights = plugin.wrap_weights(weights) if plugin.wrap_weights else weights
            if plugin.make_slots and not self.slots:  # adapters outlast an update of the weights
                self.slots = plugin.make_slots(r, self.family)
        parts = Parts(r, transforms, self.kinds, self.slots.attach if self.slots else None)
        with _progress(r, shown=updated is None) as bar:
            self.decoder = load_decoder(self.family, weights, parts, bar.update)
        (updated or self.weights).check_all_read()

    def runner(self, blocks: int) -> Runner:
        r = self.resolved
        runner = Runner(self.decoder, r.geometry, self.slots, r.config.logprobs_mode)
        self.give_pool(runner, blocks)
        return runner

    def give_pool(self, runner: Runner, blocks: int) -> None:
        r = self.resolved
        kv = r.backend.empty((r.layout.layers_per_block, blocks, *r.geometry.shape), r.kv_dtype)
        hooks = (p.make_hook(r, self.decoder, kv) for p in self.plugins if p.make_hook)
        runner.take_pool(kv, next(hooks, None))


def _progress(r: Resolved, shown: bool) -> "tqdm[Any]":
    """A terminal gets the bar at once, and a log only if loading is slow."""
    shown = shown and r.config.use_tqdm_on_load and logger.isEnabledFor(logging.INFO)
    on_terminal = shown and sys.stderr.isatty()
    return tqdm(
        total=len(r.model.layers),
        desc="Loading",
        unit="layer",
        disable=not shown,
        leave=not on_terminal,
        delay=0 if on_terminal else 1,
    )
