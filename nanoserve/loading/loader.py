"""Takes one model from its files to a runner, by steps that features may replace."""

import math
from dataclasses import replace
from typing import Any

import torch

from nanoserve.backends.base import Backend
from nanoserve.backends.int8 import Int8Backend
from nanoserve.cache.layout import CacheLayout
from nanoserve.config import EngineConfig
from nanoserve.families.registry import open_weights, read_family, stated_dtype, weight_bytes
from nanoserve.loading.compatibility import adapt_model, settle
from nanoserve.loading.files import ModelFiles
from nanoserve.models.config import ModelConfig
from nanoserve.models.decoder import Decoder
from nanoserve.runner.memory import readable
from nanoserve.runner.runner import Runner


class Loader:
    """One model on its way to a runner. Making it checks all that can be checked unloaded."""

    usual_block_size, least_budget = 16, 1

    def __init__(
        self, files: ModelFiles, config: EngineConfig, backend: Backend, free: int
    ) -> None:
        self.name, self.config, self.backend = files.name, config, backend
        self.family = read_family(files)
        whole = adapt_model(config, self.family.config)
        shape, self.weight_bytes = self.own_part(whole), weight_bytes(whole, config)
        if self.weight_bytes > free:
            raise MemoryError(
                f"{files.name} needs {readable(self.weight_bytes)} for its weights, and "
                f"{readable(free)} is free on {backend.device}; use a smaller model or dtype"
            )
        self._settle(shape, stated_dtype(shape.dtype))  # before a download
        self.weights = open_weights(files, self.family, config, backend.device)
        if self.weights.stored_dtype != stated_dtype(shape.dtype):
            self._settle(shape, self.weights.stored_dtype)
        self.block_bytes = self.layout.layers_per_block * self.layer_bytes
        # Users count blocks of all layers. The pool has one for each group in each of those.
        self.groups = len(self.layout.windows)

    @property
    def decode_sizes(self) -> set[int]:
        """The lengths of chunk that CUDA graphs are recorded for."""
        return {1, 1 + self.config.most_drafts // 2, 1 + self.config.most_drafts}

    def own_part(self, whole: ModelConfig) -> ModelConfig:
        """This, `build` and `agree_on` are the seam of tensor parallelism."""
        return whole

    def build(self, shape: ModelConfig, backend: Backend) -> Decoder:
        return Decoder(self.family, shape, self.weights, backend)

    def agree_on(self, blocks: int) -> int:
        return blocks

    def _settle(self, shape: ModelConfig, stored: torch.dtype) -> None:
        self.shape = shape
        self.formats = settle(self.config, shape, self.backend, stored, self.usual_block_size)
        self.page = self.backend.block_shape(shape.layers[0], self.formats.block_size)
        self.layer_bytes = math.prod(self.page) * self.formats.kv_dtype.itemsize
        self.arrange()

    def arrange(self) -> None:
        self.layout = CacheLayout.of([s.window for s in self.shape.layers], self.formats.block_size)

    def load(self) -> None:
        # A CPU computes in float32 whatever the weights' types. A GPU needs them all in one.
        if self.backend.device.type != "cpu" or self.config.dtype != "auto":
            self.weights.dtype = self.formats.dtype
        places = zip(self.shape.layers, self.layout.places, strict=True)
        shape = replace(self.shape, layers=tuple(replace(s, group=g) for s, (g, _) in places))
        backend: Any = Int8Backend(self.backend) if self.config.quantization else self.backend
        self.decoder = self.build(shape, backend)
        self.weights.warn_of_unread()

    def pool(self, blocks: int) -> torch.Tensor:
        shape = self.layout.layers_per_block, blocks, *self.page
        return self.backend.empty(shape, self.formats.kv_dtype)

    def runner(self, blocks: int) -> Runner:
        return Runner(self.decoder, self.backend, self.pool(blocks), self.layout)
