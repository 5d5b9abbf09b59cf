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
from nanoserve.model.weights import Weights
from nanoserve.runner.memory import explaining_out_of_memory, return_memory
from nanoserve.runner.runner import Runner
from nanoserve.support import checks
from nanoserve.support.log import logger

# vLLM's stages of waking. Our weights never leave, and the pools return with the last stage.
SLEEP_TAGS = ("weights", "kv_cache")


class LocalModels:
    """Those of this process: the engine's own model, and then any draft model."""

    def __init__(self, loaders: Sequence[Loader], runners: Sequence[tuple[Runner, Limits]]) -> None:
        self._loaders = loaders
        self._runners = runners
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
        loader = self._loaders[0]
        updated = self.check(tensors)
        loader.load(updated)
        self._weights = updated
        self._runners[0][0].model = loader.decoder


OnAllRanks = Callable[..., None]  # calls a method of each rank's `LocalModels`, given its name


class Models:
    def __init__(
        self,
        checkpoint: Checkpoint,
        local: LocalModels,
        on_all_ranks: OnAllRanks | None,
        on_update: Callable[[], None],
    ) -> None:
        self._local = local
        self._on_all_ranks = on_all_ranks
        self._on_update = on_update
        self._adapter = checkpoint.adapter
        self._quantised_name = checkpoint.name if checkpoint.bytes_per_weight else None
        self._sleeping_tags: set[str] = set()

    @property
    def asleep(self) -> bool:
        return bool(self._sleeping_tags)

    def sleep(self) -> None:
        self._sleeping_tags = set(SLEEP_TAGS)
        self._call("free_pools")

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """As in vLLM, no tags means all, and the engine sleeps until every tag has been woken."""
        given = [] if tags is None else checks.listed("tags", tags)
        woken = {checks.one_of("each tag", tag, SLEEP_TAGS) for tag in given} or set(SLEEP_TAGS)
        still_sleeping = self._sleeping_tags - woken
        if self.asleep and not still_sleeping:
            self._make_pools()
        self._sleeping_tags = still_sleeping

    def update(self, tensors: dict[str, Tensor], forget_prefixes: Callable[[], None]) -> None:
        self._check_that_no_adapter_is_merged(tensors)
        self._local.check(tensors)
        if tensors and self._quantised_name:
            logger.warning(
                f"{self._quantised_name} is quantised, but new weights stay floats and take more "
                "memory."
            )
            self._quantised_name = None
        forget_prefixes()
        sleeping_before = self._sleeping_tags
        self.sleep()
        try:
            self._call("load", tensors)
            self._on_update()
        finally:
            if not sleeping_before:
                self._make_pools()
            self._sleeping_tags = sleeping_before

    def _check_that_no_adapter_is_merged(self, tensors: dict[str, Tensor]) -> None:
        """A matrix does not show whether the adapter is in it. If it is, it would count twice."""
        matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1]
        if self._adapter and matrices:
            raise ValueError(
                f"this engine's model is the adapter {self._adapter.name}, and update_weights "
                f"cannot tell whether {matrices[0]} has that adapter merged in. Give Engine the "
                "base model. Then update it with merged weights, or with the base's weights and "
                "pass the adapter as a lora_request"
            )

    def _make_pools(self) -> None:
        try:
            self._call("make_pools")
        except BaseException:
            with suppress(RuntimeError):  # the ranks have ended
                self._call("free_pools")
            raise

    def _call(self, method: str, *arguments: Any) -> None:
        with explaining_out_of_memory():
            if self._on_all_ranks:
                self._on_all_ranks(self._local, method, *arguments)
            else:
                getattr(self._local, method)(*arguments)
