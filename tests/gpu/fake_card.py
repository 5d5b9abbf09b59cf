"""A pretend GPU, on which the engine takes every branch that it takes on a real one.

Tensors live on the `meta` device, so they have shapes and no values. Mixing them with CPU tensors,
a blocking copy in a step, and a read before its wait are all errors.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nanoserve.backends import select
from nanoserve.loading.checkpoint import DummyWeights
from nanoserve.runner.worker import Worker

META = torch.device("meta")
GB = 10**9


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class FakeGpu(TorchFunctionMode):
    def __init__(self, capability=(9, 0), total=80 * GB, free=79 * GB, held=2 * GB, peak=GB):
        super().__init__()
        self.capability = capability
        self.total = total
        self.free = free
        self.held = held
        self.peak = peak
        self.kernels = 0  # of Triton
        self.log, self.downloads, self.in_step, self.profiled = [], [], False, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if function is torch.Tensor.pin_memory:
            args[0].pinned = True
            return args[0]
        if function is torch.Tensor.to and self.in_step and isinstance(args[1], str | torch.device):
            return self._copy(args[0], torch.device(args[1]), **kwargs)
        if function is torch.Tensor.tolist:
            assert not any(args[0] is x for x in self.downloads), "read before its wait"
        if self.in_step and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            assert not isinstance(args[1], list), "a list as an index is a blocking copy"
        if self.in_step and function in (torch.tensor, torch.Tensor.new_tensor):
            raise AssertionError("making a tensor from Python data is a blocking copy")
        assert len({x.device for x in tensors if x.ndim}) <= 1, f"{function} mixes devices"
        return function(*args, **kwargs)

    def _copy(self, tensor, device, non_blocking=False):
        assert non_blocking, "a blocking copy in a step"
        if device == META:
            assert getattr(tensor, "pinned", False), "a copy from memory that is not pinned"
            return torch.empty_like(tensor, device=META)
        self.downloads.append(torch.zeros(tensor.shape, dtype=tensor.dtype))
        return self.downloads[-1]

    def _event(self):
        covered = []

        def synchronize():
            self.log.append("wait")
            self.downloads = [x for x in self.downloads if not any(x is y for y in covered)]

        return SimpleNamespace(
            record=lambda: covered.extend(self.downloads), synchronize=synchronize
        )

    def _launch_kernel(self, *args, grid, warmup, **options):
        assert all(x.device == META for x in args if isinstance(x, torch.Tensor))
        self.kernels += 1
        assert min(grid) > 0 and max(grid[1:], default=1) <= 65535

    @contextmanager
    def installed(self, kernel_class, run_kernel=None):
        """`run_kernel` replaces `kernel_class.run`; by default kernels are only checked."""
        launch = Worker.launch

        def launch_step(*args):
            self.log.append("launch")
            self.in_step = True
            try:
                return launch(*args)
            finally:
                self.in_step = False

        def weight(weights, name, *shape):
            return torch.empty(shape, dtype=weights.dtype, device=META)

        cuda = {
            "device": nullcontext,
            "get_device_capability": lambda _: self.capability,
            "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=132),
            "mem_get_info": lambda _: (self.free - self.held * self.profiled, self.total),
            "reset_peak_memory_stats": lambda _: setattr(self, "profiled", True),
            "memory_allocated": lambda _: self.held,
            "max_memory_allocated": lambda _: self.held + self.peak,
            "Event": self._event,
            "Stream": _Stream,
            "current_stream": _Stream,
            "stream": nullcontext,
            "graph_pool_handle": object,
            "graph": lambda *_, **__: nullcontext(),
            "CUDAGraph": lambda: SimpleNamespace(
                replay=lambda: self.log.append("replay"), reset=lambda: None
            ),
        }
        with ExitStack() as stack:
            for patch in (
                mock.patch.multiple(torch.cuda, **cuda),
                mock.patch.object(torch.Tensor, "record_stream"),
                mock.patch.object(select, "select_device", lambda *_, **__: META),
                mock.patch.object(DummyWeights, "tensor", weight),
                mock.patch.object(Worker, "launch", launch_step),
                mock.patch.object(kernel_class, "run", run_kernel or self._launch_kernel),
                self,
            ):
                stack.enter_context(patch)
            yield self
