"""Changes to an idle engine's models: freeing their pools, regaining them, and new weights.

Kernels, CUDA graphs and KV policies all hold the addresses of weights and pools. So nothing is
patched: the parts are built again by the code that built them at first, which gives the same bits.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from nanoserve.cache.layout import Limits
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.loader import Loader
from nanoserve.loading.runners import prepare_for_gpu
from nanoserve.loading.updates import UpdatedWeights
from nanoserve.models.weights import Weights
from nanoserve.runner.memory import explaining_out_of_memory, return_memory
from nanoserve.runner.runner import Runner
from nanoserve.support.log import logger


class LocalModels:
    """Those of this process: the engine's own model, and then any draft model."""

    def __init__(self, loaders: Sequence[Loader], runners: Sequence[tuple[Runner, Limits]]) -> None:
        self._loaders, self._runners = loaders, runners
        self._weights: Weights = loaders[0].weights

    def check(self, tensors: dict[str, Tensor]) -> UpdatedWeights:
        return UpdatedWeights(self._weights, self._loaders[0].family, tensors)

    def free_pools(self) -> None:
        for runner, _ in self._runners:
            runner.drop_pool()
        if self._loaders[0].resolved.config.kv_policy:
            gc.collect()  # a policy's parts refer to each other
        return_memory()

    def make_pools(self) -> None:
        for loader, (runner, limits) in zip(self._loaders, self._runners, strict=True):
            loader.give_pool(runner, limits.num_blocks)
            if loader.resolved.gpu:
                prepare_for_gpu(runner, loader.resolved, limits.max_model_len)

    def load(self, tensors: dict[str, Tensor]) -> None:
        """The old weights stay until the new ones are whole, so free the pools first."""
        loader, updated = self._loaders[0], self.check(tensors)
        loader.load(updated)
        self._weights, self._runners[0][0].model = updated, loader.decoder


OnAllRanks = Callable[..., None]  # calls a method of each rank's `LocalModels`, given its name


class Models:
    def __init__(
        self,
        checkpoint: Checkpoint,
        local: LocalModels,
        on_all_ranks: OnAllRanks | None,
        on_update: Callable[[], None],
    ) -> None:
        self._local, self._on_all_ranks, self._on_update = local, on_all_ranks, on_update
        self.asleep, self._caveats = False, list[str]()  # they are logged at the first update
        if checkpoint.bytes_per_weight:
            self._caveats.append(
                f"{checkpoint.name} is quantised, but new weights stay floats and take more memory."
            )
        if checkpoint.adapter:
            self._caveats.append(
                f"update_weights changes the base model, and {checkpoint.adapter.name} is still "
                "added to it. If the new weights have it merged in, it counts twice."
            )

    def sleep(self) -> None:
        self.asleep = True
        self._call("free_pools")

    def wake_up(self) -> None:
        if self.asleep:
            try:
                self._call("make_pools")
            except BaseException:
                with suppress(RuntimeError):  # the ranks have ended
                    self.sleep()
                raise
            self.asleep = False

    def update(self, tensors: dict[str, Tensor], forget_prefixes: Callable[[], None]) -> None:
        was_asleep = self.asleep
        self._local.check(tensors)
        while tensors and self._caveats:
            logger.warning(self._caveats.pop())
        forget_prefixes()
        self.sleep()
        try:
            self._call("load", tensors)
            self._on_update()
        finally:
            if not was_asleep:
                self.wake_up()

    def _call(self, method: str, *arguments: Any) -> None:
        with explaining_out_of_memory():
            if self._on_all_ranks:
                self._on_all_ranks(self._local, method, *arguments)
            else:
                getattr(self._local, method)(*arguments)
