"""Takes one model from its checkpoint to a decoder. All that can be checked is checked first."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.families.registry import family_for
from nanoserve.loading.checkpoint import Checkpoint, DummyWeights
from nanoserve.loading.decoder import DecoderBuilder
from nanoserve.loading.linears import Transforms, WeightTransform
from nanoserve.loading.resolve import dtype_named, resolve
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.model.decoder import Decoder
from nanoserve.model.weights import Weights
from nanoserve.support.host import readable
from nanoserve.support.log import logger
from nanoserve.support.threads import torch_threads

_TO_SAVE_MEMORY = "use quantization='int8' or 'int4', a quantised checkpoint, or a smaller model"

WeightsChange = Callable[[Weights, Llama], Weights]  # it is pickled if there are other ranks


@dataclass(frozen=True)
class Loader:
    """A model that has passed its checks. No weight is in memory until `load` is called."""

    resolved: Resolved
    weights: Weights
    transforms: Sequence[WeightTransform] = ()

    def load(self, *, show_progress: bool = True) -> Decoder:
        weights = self.weights
        for transform in self.transforms:
            weights = transform.read_from(weights)
        builder = DecoderBuilder(self.resolved, Transforms(self.transforms))
        threads = self.resolved.backend.threads
        with torch_threads(threads), _progress_bar(self.resolved, show_progress) as bar:
            decoder = builder.build(weights, after_layer=bar.update)
        self.weights.check_all_read()
        return decoder

    def changed(self, change: WeightsChange) -> "Loader":
        return replace(self, weights=change(self.weights, self.resolved.family))


def open_model(
    checkpoint: Checkpoint,
    config: EngineConfig,
    backend: Backend,
    needs: Sequence[Requirements] = (),  # of the features
    free_memory: int = sys.maxsize,
) -> Loader:
    family = family_for(checkpoint.name, checkpoint.config)
    device = backend.device
    gpu = None if device.type == "cpu" else torch.cuda.get_device_capability(device)

    def resolve_for(dtype: torch.dtype, width: float | None) -> tuple[Resolved, list[Rule]]:
        all_needs = [*needs, Requirements(bytes_per_weight=width)]
        resolved, notices = resolve(config, checkpoint, family, dtype, backend, gpu, all_needs)
        if resolved.weight_bytes > free_memory:
            raise MemoryError(
                f"{checkpoint.name} needs {readable(resolved.weight_bytes)} for its weights, and "
                f"{readable(free_memory)} is free on {device}; "
                + ("use a smaller model or file" if width else _TO_SAVE_MEMORY)
            )
        return resolved, notices

    # First with what config.json states, so that a refusal comes before a download.
    width = checkpoint.bytes_per_weight
    expected, _ = resolve_for(dtype_named(family.config.dtype), width)
    weights: Weights
    if config.load_format == "dummy":
        weights = DummyWeights(expected.stored_dtype, device)
    else:
        weights = checkpoint.open_weights(family.rename)

    # Quantised checkpoints keep some tensors as floats, which only their headers show.
    if width and weights.stored_bytes:
        width = weights.stored_bytes / family.config.num_parameters
    resolved, notices = resolve_for(weights.stored_dtype, width)
    for notice in notices:
        logger.log(notice.level, notice.message)
    if gpu or config.dtype != "auto":  # a CPU reads weights of any type, but a GPU needs one type
        weights.dtype = resolved.dtype
    return Loader(resolved, weights)


def _progress_bar(resolved: Resolved, wanted: bool) -> "tqdm[Any]":
    """A terminal gets the bar at once, and a log only if loading is slow."""
    shown = wanted and resolved.config.use_tqdm_on_load and logger.isEnabledFor(logging.INFO)
    on_terminal = shown and sys.stderr.isatty()
    return tqdm(
        total=len(resolved.model.layers),
        desc="Loading",
        unit="layer",
        disable=not shown,
        leave=not on_terminal,
        delay=0 if on_terminal else 1,
    )
