"""Where Triton's kernels run: on a GPU if there is one, else in Triton's interpreter."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.gpu import races

_is_available = torch.cuda.is_available
ON_GPU = _is_available()
ENGINE_BYTES = 1 << 30
NEWER_TYPES = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}
stands_in_for_gpu = pytest.mark.skipif(ON_GPU, reason="the real GPU is tested instead")


def triton_device():
    pytest.importorskip("triton")
    if not ON_GPU:
        _mend_interpreter()
        return "cpu"
    # conftest.py hides the GPU from most tests. Triton and PyTorch's streams both ask for it.
    torch.cuda.is_available = _is_available
    _share_the_card()
    return "cuda"


@functools.cache
def _share_the_card():
    """Tests run in several processes. Each engine takes little, and counts only its own process."""
    from nanoserve.runner import memory

    total = torch.cuda.mem_get_info()[1]
    memory.GPU_SHARE = ENGINE_BYTES / total
    torch.cuda.mem_get_info = lambda device=None: (
        total - torch.cuda.memory_reserved(device),
        total,
    )


def skip_unless_the_card_has(dtype):
    if ON_GPU and dtype in NEWER_TYPES and torch.cuda.get_device_capability() < NEWER_TYPES[dtype]:
        pytest.skip(f"this GPU has no {dtype}")


def sum_dots_in_order(monkeypatch):
    """A card's `dot` treats all rows of a tile alike. NumPy's rounds by the row's place in it."""
    if ON_GPU:
        return
    from triton.runtime import interpreter

    def dot(builder, a, b, total, *_):
        sums = total.data.copy()
        left, right = (_widened(x).data.astype(np.float32) for x in (a, b))
        for k in range(len(right)):
            sums += left[:, k, None] * right[k]
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def _widened(handle):
    """The interpreter keeps bfloat16 as integers, and would multiply them as such."""
    import triton.language as tl
    from triton.runtime import interpreter

    if handle.dtype.scalar != tl.bfloat16:
        return handle
    floats = np.left_shift(handle.data, 16, dtype=np.uint32).view(np.float32)
    return interpreter.TensorHandle(floats, tl.float32)


@functools.cache
def _mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)

    # Triton 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index

    # It rounds to fp8 in its own way. A card rounds to the nearest, as PyTorch does.
    convert = builder.create_fp_to_fp

    def convert_as_a_card(self, source, kind, rounding):
        if kind.scalar != tl.float8e4nv:
            return convert(self, source, kind, rounding)
        rounded = torch.tensor(_widened(source).data).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), kind.scalar)

    builder.create_fp_to_fp = convert_as_a_card

    # It also cuts float32 down to bfloat16, where a GPU rounds to the nearest.
    cast = builder.cast_impl

    def cast_to_nearest(self, source, kind):
        if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, kind)
        rounded = torch.tensor(source.data).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), kind.scalar)

    builder.cast_impl = cast_to_nearest

    # It patches the whole language again at each call within a kernel, which takes most of its
    # time. A launch patches what our functions need, and each module of Triton's needs it once.
    launch = interpreter.GridExecutor.__call__
    call = interpreter.InterpretedFunction.__call__
    patched_modules = set()

    def launch_unpatched(self, *args, **keywords):
        patched_modules.clear()
        return launch(self, *args, **keywords)

    def call_as_patched(self, *args, **keywords):
        module = self.fn.__module__
        if module.startswith("nanoserve") or module in patched_modules:
            return self.rewrite()(*args, **keywords)
        patched_modules.add(module)
        return call(self, *args, **keywords)

    interpreter.GridExecutor.__call__ = launch_unpatched
    interpreter.InterpretedFunction.__call__ = call_as_patched

    # It works out whether each integer sum overflows, and outside debug mode ignores the result.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    races.install()
