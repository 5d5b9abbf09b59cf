"""Shares a device's memory between the weights, a step's activations and the KV pool."""

from collections.abc import Callable

import torch

from nanoserve.config import EngineConfig
from nanoserve.support.host import available_memory, readable

CPU_POOL_SHARE = 0.25  # of the memory that the weights leave
GPU_SHARE = 0.9  # of the GPU's memory, unless `gpu_memory_utilization` says otherwise
GPU_RESERVE = 512 << 20  # kept free for CUDA graphs and for kernels that are loaded later


def return_memory() -> None:
    """PyTorch keeps freed GPU memory for itself, where the driver counts it as used."""
    torch.cuda.empty_cache()


class MemoryBudget:
    """Make it before the weights load. `sharing` counts the processes that share the host."""

    def __init__(self, device: torch.device, config: EngineConfig, sharing: int = 1) -> None:
        self.device = device
        self.config = config
        self.free = available_memory() // sharing if device.type == "cpu" else self._free_on_gpu()

    def count_blocks(
        self, block_bytes: int, weight_bytes: int, largest_step: Callable[[], None], graphs: bool
    ) -> int:
        """The pool's size. On a GPU, `largest_step` is run to see what activations take."""
        config = self.config
        if self.device.type == "cpu":
            left = self.free - weight_bytes
            share = int(left * CPU_POOL_SHARE)
            advice = "free some memory"
        else:
            used = self._profile(largest_step, graphs)
            total = torch.cuda.mem_get_info(self.device)[1]
            left = self.free - used - GPU_RESERVE
            share = min(left, int(total * (config.gpu_memory_utilization or GPU_SHARE)) - used)
            advice = "raise gpu_memory_utilization, or lower max_num_batched_tokens or max_num_seqs"
        blocks = config.num_blocks or (config.kv_cache_memory_bytes or share) // block_bytes
        if blocks < 1:
            raise MemoryError(f"the model leaves no memory for a KV pool; {advice}")
        if blocks * block_bytes > left:
            raise MemoryError(
                f"the KV pool needs {readable(blocks * block_bytes)}, and {readable(max(left, 0))} "
                f"is left; lower {'num_blocks' if config.num_blocks else 'kv_cache_memory_bytes'}"
            )
        return blocks

    def _profile(self, step: Callable[[], None], graphs: bool) -> int:
        """Bytes that the engine needs beside its pool: all that it holds, and a step's peak."""
        torch.cuda.reset_peak_memory_stats(self.device)
        step()
        held = torch.cuda.memory_allocated(self.device)
        activations = torch.cuda.max_memory_allocated(self.device) - held
        return self.free - self._free_on_gpu() + activations * (1 + graphs)  # graphs keep a copy

    def _free_on_gpu(self) -> int:
        return_memory()
        return torch.cuda.mem_get_info(self.device)[0]
