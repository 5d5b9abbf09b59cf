"""What a training loop does to an idle engine: free its pools, regain them, and update its weights.

Kernels, CUDA graphs and KV policies all hold the addresses of weights and pools. So nothing is
patched: the parts are built again by the code that built them at first, which gives the same bits.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from nanoserve.feature import Feature
from nanoserve.loading.updates import UpdatedWeights
from nanoserve.runner.worker import Worker, explaining_out_of_memory
from nanoserve.scheduler import Scheduler
from nanoserve.support import checks
from nanoserve.support.log import logger

# vLLM's stages of waking. Our weights never leave, and the pools return with the last stage.
SLEEP_TAGS = ("weights", "kv_cache")


class Training:
    def __init__(
        self, workers: Sequence[Worker], scheduler: Scheduler, features: Sequence[Feature]
    ) -> None:
        self._workers = workers
        self._scheduler = scheduler
        self._features = features
        self._checkpoint = workers[0].resolved.checkpoint
        self.sleeping_tags: set[str] = set()  # the engine is asleep while there are any
        self._has_warned = False  # that new weights are not quantised

    def sleep(self) -> None:
        self._scheduler.forget_prefixes()
        self.sleeping_tags = set(SLEEP_TAGS)
        self._free_pools()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """As in vLLM, no tags means all, and the engine sleeps until every tag has been woken."""
        given = [] if tags is None else checks.listed("tags", tags)
        woken = {checks.one_of("each tag", tag, SLEEP_TAGS) for tag in given} or set(SLEEP_TAGS)
        still_sleeping = self.sleeping_tags - woken
        if self.sleeping_tags and not still_sleeping:
            self._make_pools()
        self.sleeping_tags = still_sleeping

    def update(self, tensors: dict[str, Tensor]) -> None:
        worker = self._workers[0]
        change = partial(UpdatedWeights, given=tensors)
        self._check_that_no_adapter_is_merged(tensors)
        worker.loader.changed(change)  # this checks the tensors, before anything is given up
        if tensors and self._checkpoint.bytes_per_weight and not self._has_warned:
            logger.warning(
                f"{self._checkpoint.name} is quantised, but new weights stay floats and take more "
                "memory."
            )
            self._has_warned = True

        sleeping_before = self.sleeping_tags
        self.sleep()  # the old weights stay until the new ones are whole, so both need room
        try:
            with explaining_out_of_memory():
                worker.load(change)
            for feature in self._features:
                feature.on_new_weights()
        finally:
            if not sleeping_before:
                self._make_pools()
            self.sleeping_tags = sleeping_before

    def _check_that_no_adapter_is_merged(self, tensors: dict[str, Tensor]) -> None:
        """A matrix does not show whether the adapter is in it. If it is, it would count twice."""
        adapter = self._checkpoint.adapter
        matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1]
        if adapter and matrices:
            raise ValueError(
                f"this engine's model is the adapter {adapter.name}, and update_weights "
                f"cannot tell whether {matrices[0]} has that adapter merged in. Give Engine the "
                "base model. Then update it with merged weights, or with the base's weights and "
                "pass the adapter as a lora_request"
            )

    def _free_pools(self) -> None:
        for worker in self._workers:
            worker.sleep()

    def _make_pools(self) -> None:
        try:
            with explaining_out_of_memory():
                for worker in self._workers:
                    worker.wake()
        except BaseException:
            with suppress(RuntimeError):  # the ranks have ended
                self._free_pools()
            raise
