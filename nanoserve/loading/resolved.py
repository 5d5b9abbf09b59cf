"""What `resolve` takes from features, and what it returns."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nanoserve.backends.base import Backend
from nanoserve.cache.layout import CacheLayout, Limits
from nanoserve.config import EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.geometry import Geometry
from nanoserve.model.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """Everything that the options left open, decided."""

    config: EngineConfig
    checkpoint: Checkpoint
    family: Llama
    needs: Sequence["Requirements"]  # of the features
    backend: Backend
    gpu: tuple[int, int] | None  # its compute capability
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
    def checkpoint_model(self) -> ModelConfig:
        """As config.json describes it."""
        return self.family.config

    @property
    def layout(self) -> CacheLayout:
        return self.geometry.layout

    @property
    def uses_graphs(self) -> bool:
        """Whether steps replay CUDA graphs, if they run on a GPU."""
        return self.backend.traits.graphs and not self.config.enforce_eager

    @property
    def overlaps_steps(self) -> bool:
        """Whether a step is planned and launched before the last one is committed."""
        asked = self.config.async_scheduling
        return bool(self.gpu) if asked is None else asked

    @property
    def max_chunks(self) -> int:
        return min(self.config.max_num_seqs, self.token_budget)

    @property
    def samples_per_chunk(self) -> int:
        """In a large batch. Adaptive drafts occur only in small ones."""
        return 1 + (self.config.num_speculative_tokens or 0)

    @property
    def layer_bytes(self) -> int:
        """Of one layer's KV in one block."""
        return math.prod(self.geometry.shape) * self.kv_dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.layout.layers_per_block * (self.layer_bytes + self.extra_bytes)

    def limits(self, num_blocks: int) -> Limits:
        """For a pool that holds `num_blocks` times `block_size` tokens."""
        num_blocks *= len(self.layout.windows)  # each layer group has blocks of its own
        return Limits(
            vocab_size=self.local_model.vocab_size,
            layout=self.layout,
            num_blocks=num_blocks,
            block_bytes=self.block_bytes,
            # No request may outgrow the pool, so one that runs alone is never stuck.
            max_model_len=self.layout.longest_request(num_blocks, self.local_model.max_length),
            token_budget=self.token_budget,
        )

    def allocate_kv(self, num_blocks: int) -> torch.Tensor:
        num_blocks += sum(needs.scratch_blocks(self) for needs in self.needs)
        shape = (self.layout.layers_per_block, num_blocks, *self.geometry.shape)
        return self.backend.empty(shape, self.kv_dtype)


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
    uses_host_memory: bool = False  # so `kv_offloading_size` means something with no prefix cache
    changes_kv: str = ""  # describes any change to the KV that it lets the prefix cache keep
    adapt_model: Callable[[ModelConfig], ModelConfig] = lambda model: model
    extra_bytes: Callable[[Resolved], int] = lambda _: 0
    most_blocks: Callable[[Resolved], int] = lambda _: sys.maxsize  # that a default pool can use
    scratch_blocks: Callable[[Resolved], int] = lambda _: 0  # in the KV memory, after the pool's
