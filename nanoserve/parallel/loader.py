"""Loads one rank's shard. Every rank makes the same calls in the same order."""

from dataclasses import replace
from typing import Any, cast

import torch

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.loading.loader import Loader
from nanoserve.models.config import ModelConfig
from nanoserve.models.decoder import Decoder
from nanoserve.parallel.ranks import Rank, Ranks
from nanoserve.parallel.shard import ShardedBackend, ShardedFamily, divides, shard_shape
from nanoserve.policies.runtime.rules import check_sharding
from nanoserve.policies.runtime.setup import PolicyLoader
from nanoserve.support.host import usable_cores


def seated(config: EngineConfig, rank_info: Rank, device: torch.device) -> EngineConfig:
    """The options with this rank's card, or its share of the cores. `device` is rank 0's."""
    if device.type == "cuda":
        if (cards := torch.cuda.device_count()) < device.index + rank_info.local_size:
            raise ValueError(
                f"tensor_parallel_size={rank_info.size} needs {rank_info.local_size} cards on this machine, "
                f"from {device} on, and PyTorch sees {cards}"
            )
        device = torch.device("cuda", device.index + rank_info.local_rank)
    threads = config.num_threads or max(usable_cores() // rank_info.local_size, 1)
    return replace(config, device=str(device), num_threads=threads)


class ShardLoader(Loader):
    ranks: Ranks  # set before `load`, once the checks have passed

    def __init__(self, rank_info: Rank, *plain: Any) -> None:
        self.rank_info = rank_info
        super().__init__(*plain)

    def own_part(self, whole: ModelConfig) -> ModelConfig:
        if not divides(whole, self.rank_info.size):
            spec = whole.layers[0]
            sizes = [str(size) for size in range(1, spec.heads + 1) if divides(whole, size)]
            raise ValueError(
                f"tensor_parallel_size={self.rank_info.size} does not divide the {spec.heads} heads, "
                f"{spec.kv_heads} KV heads and MLP width of {whole.mlp_size} of {self.name}; "
                f"use {' or '.join(sizes)}"
            )
        return shard_shape(whole, self.rank_info)

    def build(self, shape: ModelConfig, backend: Backend) -> Decoder:
        sharded = cast(Backend, ShardedBackend(backend, self.ranks, shape.vocab_size))
        return Decoder(ShardedFamily(self.family, self.rank_info), shape, self.weights, sharded)

    def load(self) -> None:
        super().load()
        self.ranks.connect(self.backend.device)

    def agree_on(self, blocks: int) -> int:
        self.ranks.meet("loaded")
        return self.ranks.least(blocks)


class PolicyShardLoader(ShardLoader, PolicyLoader):
    def own_part(self, whole: ModelConfig) -> ModelConfig:
        shape = super().own_part(whole)
        check_sharding(self.policies, copied=whole.layers[0].kv_heads < self.rank_info.size)
        return shape
