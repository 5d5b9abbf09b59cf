"""A stand-in for CUDA graphs on a CPU: record the operations, and later run those and no Python.

As in a real graph, whatever Python computed while recording is frozen, tensors are held by address,
and reading a value back to the host is an error. The engine's own tests of graphs use it too.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostSync(AssertionError):
    pass


def _by_address(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class FakeGraph(TorchDispatchMode):
    replays = 0

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[tuple[Any, ...]] = []  # a function, its arguments and its result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        masks = any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1:2]))
        indexes = op.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_)
        if masks if indexes else _READS_VALUES & set(op.tags) or "lift_fresh" in op.name():
            raise HostSync(op)
        result = op(*args, **kwargs)
        if not op.is_view:
            self.steps.append((op, *_by_address((args, kwargs, result))))
        return result

    def replay(self) -> None:
        FakeGraph.replays += 1
        for function, args, kwargs, recorded in self.steps:
            fresh = function(*args, **kwargs)
            for target, source in zip(tree_leaves(recorded), tree_leaves(fresh), strict=False):
                if isinstance(target, torch.Tensor):
                    target.copy_(source)


@contextmanager
def _recording(
    graph: FakeGraph, pool: object, stream: object, capture_error_mode: str
) -> Iterator[None]:
    with ExitStack() as stack:
        if find_spec("triton"):
            stack.enter_context(_recording_launches(graph))
        for name in ("tolist", "numpy", "cpu"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=HostSync(name)))
        with graph:
            yield


def _recording_launches(graph: FakeGraph) -> AbstractContextManager[object]:
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def record_launch(kernel: object, *args: object, **kwargs: object) -> None:
        """Like a real capture, this does not run the kernel."""
        with _disable_current_modes():
            graph.steps.append((launch, (kernel, *_by_address(args)), kwargs, None))

    return mock.patch.object(InterpretedFunction, "run", record_launch)


def fake_cuda_graphs() -> AbstractContextManager[object]:
    return mock.patch.multiple(
        torch.cuda, CUDAGraph=FakeGraph, graph=_recording, Stream=object, graph_pool_handle=object
    )
