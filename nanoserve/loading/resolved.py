"""What `resolve` takes from features, and what it returns."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nanoserve.backends.base import Backend
from nanoserve.cache.layout import CacheLayout
from nanoserve.config import EngineConfig
from nanoserve.loading.geometry import Geometry
from nanoserve.model.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """Everything that the options left open, decided."""

    config: EngineConfig
    backend: Backend
    gpu: tuple[int, int] | None  # its compute capability
    checkpoint_model: ModelConfig  # as config.json describes it
    model: ModelConfig  # with its length, windows and ropes as the options choose them
    local_model: ModelConfig  # as this process runs it, after the features' changes
    stored_dtype: torch.dtype
    dtype: torch.dtype  # of the weights
    kv_dtype: torch.dtype
    geometry: Geometry
    weight_bytes: int  # estimated, so that a model that cannot fit is never downloaded
    token_budget: int
    extra_bytes: int = 0  # that features keep beside each layer of each block

    @property
    def layout(self) -> CacheLayout:
        return self.geometry.layout

    @property
    def uses_graphs(self) -> bool:
        """Whether steps replay CUDA graphs, if they run on a GPU."""
        return self.backend.traits.graphs and not self.config.enforce_eager

    @property
    def layer_bytes(self) -> int:
        """Of one layer's KV in one block."""
        return math.prod(self.geometry.shape) * self.kv_dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.layout.layers_per_block * (self.layer_bytes + self.extra_bytes)


class Rule(NamedTuple):
    """A row of the table of what combines. An ERROR refuses, and other levels are logged."""

    applies: object
    message: str
    level: int = logging.ERROR


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What a feature asks of `resolve`. Its functions must be pure."""

    rules: Callable[[Resolved], Iterable[Rule]] = lambda _: ()
    min_block_size: int = 0  # applies only if the user gives no block size
    min_token_budget: int = 1
    max_layers_per_block: int | None = None
    bytes_per_weight: float | None = None  # if it keeps the weights in a format of its own
    float_cache: bool = False  # it reads the cache itself, and so needs floats there
    changes_kv: str = ""  # describes any change to the KV that it lets the prefix cache keep
    adapt_model: Callable[[ModelConfig], ModelConfig] = lambda model: model
    extra_bytes: Callable[[Resolved], int] = lambda _: 0
