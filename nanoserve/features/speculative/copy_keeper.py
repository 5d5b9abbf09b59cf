"""Decides whether the model gets a 4-bit copy, and when it is made."""

import threading
import weakref

from torch import Tensor

from nanoserve.feature import CopyLinear
from nanoserve.features.speculative.model_copy import ModelCopy, copy_bytes
from nanoserve.loading.resolved import Resolved
from nanoserve.model.decoder import Decoder
from nanoserve.support.host import available_memory

# Below this size a step's time goes mostly to Python, which a copy would not shorten.
LEAST_WEIGHTS = 100_000_000
# Making the copy takes about as long as it saves in this many steps. So a short job never pays for
# one, and a long one has lost at most as much by waiting.
STEPS_BEFORE_COPYING = 48


def obstacle_to_copy(resolved: Resolved) -> str | None:
    """What this engine has, that a copy cannot draft for."""
    config = resolved.config
    obstacles = {
        f"backend={resolved.backend.name!r}": resolved.backend.name != "cpu",
        "float32 arithmetic": not config.integer_arithmetic,
        "quantised weights": config.quantization or resolved.checkpoint.bytes_per_weight,
        "experts": resolved.model.experts,
        "recurrent layers": resolved.model.is_recurrent,
        "a kv_policy": config.kv_policy is not None,
        "tensor parallelism": config.tensor_parallel_size > 1,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


class CopyKeeper:
    def __init__(self, copy_linear: CopyLinear, *, is_required: bool) -> None:
        """If the user has asked for the copy, it is made whatever its size, and at once."""
        self._copy_linear = copy_linear
        self._is_required = is_required
        self._copy: weakref.ref[ModelCopy] | None = None  # the worker owns it
        self._bytes = 0
        self._steps = 0
        self.thread: threading.Thread | None = None

    def may_copy(self, resolved: Resolved) -> bool:
        is_large = resolved.model.num_parameters >= LEAST_WEIGHTS
        return obstacle_to_copy(resolved) is None and (self._is_required or is_large)

    def has_memory(self, resolved: Resolved, pool_bytes: int) -> bool:
        """Ask before the KV pool is used, as that takes its memory only while it fills."""
        return self._is_required or available_memory() > pool_bytes + 2 * copy_bytes(resolved)

    def hook_for(self, resolved: Resolved, model: Decoder, kv: Tensor) -> ModelCopy | None:
        """The worker has woken, so any earlier copy is gone."""
        if not (self.may_copy(resolved) and self.has_memory(resolved, kv.nbytes)):
            return None
        copy = ModelCopy(resolved, model, kv, self._copy_linear)
        self._copy = weakref.ref(copy)
        self._bytes = copy_bytes(resolved)
        self._steps = 0
        if self._is_required:
            copy.make_now()
        return copy

    def want(self) -> ModelCopy | None:
        """A step would be quicker with the copy. Returns it if it is ready, or may start it."""
        copy = self._copy() if self._copy else None
        if copy is None or copy.decoder:
            return copy
        self._steps += 1
        if self._steps == STEPS_BEFORE_COPYING:
            if available_memory() > 2 * self._bytes:  # others may have taken it since the start
                self.thread = copy.make_in_background()
            else:
                self._steps = 0
        return None
