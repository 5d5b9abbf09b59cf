"""Where Triton's kernels run: on a GPU if there is one, else in Triton's interpreter."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

ON_GPU = torch.cuda.is_available()
stands_in_for_gpu = pytest.mark.skipif(ON_GPU, reason="the real GPU is tested instead")


def triton_device():
    pytest.importorskip("triton")
    if not ON_GPU:
        _mend_interpreter()
    return "cuda" if ON_GPU else "cpu"


@functools.cache
def _mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # It keeps bfloat16 as integers, and would multiply them as such.
    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        floats = np.left_shift(handle.data, 16, dtype=np.uint32).view(np.float32)
        return interpreter.TensorHandle(floats, tl.float32)

    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)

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
        rounded = torch.tensor(widened(source).data).to(torch.float8_e4m3fn)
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

    # It patches the whole language again at each call within a kernel: a third of its time.
    call = interpreter.InterpretedFunction.__call__

    def call_as_patched(self, *args, **keywords):
        if self.fn.__module__.startswith("nanoserve"):
            return self.rewrite()(*args, **keywords)
        return call(self, *args, **keywords)

    interpreter.InterpretedFunction.__call__ = call_as_patched

    # It works out whether each integer sum overflows, and outside debug mode ignores the result.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
