"""Takes one model from its files to a runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.families.registry import family_for
from nanoserve.loading.checkpoint import Checkpoint, DummyWeights
from nanoserve.loading.decoder import load_decoder
from nanoserve.loading.parts import Parts, QuantizeInt8, WeightTransform
from nanoserve.loading.resolve import dtype_named, resolve
from nanoserve.loading.resolved import Requirements, Resolved
from nanoserve.loading.updates import UpdatedWeights
from nanoserve.models.decoder import Decoder
from nanoserve.models.weights import Weights
from nanoserve.runner.hook import ForwardHook
from nanoserve.runner.memory import readable
from nanoserve.runner.runner import Runner
from nanoserve.seams.adapters import AdapterSlots
from nanoserve.seams.layers import LayerKinds
from nanoserve.support.log import logger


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
        self.name, self.kinds, self.plugins = checkpoint.name, kinds, plugins
        self.family = family_for(checkpoint.name, checkpoint.config)
        device, stated, needs = backend.device, self.family.config, [p.needs for p in plugins]
        needs.append(Requirements(bytes_per_weight=checkpoint.bytes_per_weight))
        gpu = None if device.type == "cpu" else torch.cuda.get_device_capability(device)
        # First with the type that config.json states, so that a refusal comes before a download.
        expected, _ = resolve(config, stated, dtype_named(stated.dtype), backend, gpu, needs)
        if expected.weight_bytes > free_memory:
            raise MemoryError(
                f"{self.name} needs {readable(expected.weight_bytes)} for its weights, and "
                f"{readable(free_memory)} is free on {device}; use a smaller model or dtype"
            )
        self.weights = (
            DummyWeights(expected.stored_dtype, device)
            if config.load_format == "dummy"
            else checkpoint.open_weights(self.family.rename)
        )
        stored = self.weights.stored_dtype
        self.resolved, notices = resolve(config, stated, stored, backend, gpu, needs)
        for notice in notices:
            logger.log(notice.level, notice.message)
        self.slots: AdapterSlots | None = None

    def load(self, updated: UpdatedWeights | None = None) -> None:
        r = self.resolved
        # A CPU reads weights of any type. A GPU needs them all in one.
        if r.gpu or r.config.dtype != "auto":
            self.weights.dtype = r.dtype
        transforms = [p.make_transform(r) for p in self.plugins if p.make_transform]
        transforms += [QuantizeInt8(r.backend.device)] if r.config.quantization == "int8" else []
        weights = updated or self.weights
        for plugin in self.plugins:
            weights = plugin.wrap_weights(weights) if plugin.wrap_weights else weights
            if plugin.make_slots and not self.slots:  # adapters outlast an update of the weights
                self.slots = plugin.make_slots(r, self.family)
        parts = Parts(r, transforms, self.kinds, self.slots.attach if self.slots else None)
        self.decoder = load_decoder(self.family, weights, parts)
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
