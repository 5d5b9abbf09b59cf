"""Tools that keep rounding out of a comparison, so that its bound can be tight.

Two correct runs differ in the last bits of a float32 sum, because the order of its terms depends on
the shape of the batch. That is harmless until a number lies halfway between two values of a narrow
type, or two keys tie for a policy's choice. The runs then go different ways, and a bound that is
wide enough to allow for it would also hide real faults.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F

# How far apart two correct float32 results may be: after one operation on the same input, and after
# a few layers. Triton's soft cap is the least precise operation, and moves Gemma 2's keys by 2e-5.
NOISE, MODEL_NOISE = 2e-5, 1e-4


def assert_rounded(actual, exact):
    """Each number is the value of its type that is nearest to the exact one, give or take NOISE.

    So a number may round either way only if it lies within NOISE of halfway.
    """
    lowest, highest = ((exact + shift).to(actual.dtype).float() for shift in (-NOISE, NOISE))
    actual = actual.float()
    right = ((lowest <= actual) & (actual <= highest)) | (actual.isnan() & exact.isnan())
    assert right.all(), f"wrongly rounded: {exact[~right][:4]} became {actual[~right][:4]}"


class SharedRows:
    """Replaces a row with the first one it has seen that is within MODEL_NOISE of it.

    Two runs that pass their rows through one of these go on with identical bits wherever they agree
    to within float32 noise. A row that is wrong by more than that matches nothing, and stays wrong.
    """

    def __init__(self):
        self.seen = {}  # for each width, [rows, width]

    def __call__(self, x):
        rows = x.float().cpu().numpy().reshape(-1, x.shape[-1]).copy()
        seen = self.seen.get(x.shape[-1], rows[:0])
        known = np.concatenate([seen, rows])
        # Comparing the first column alone rules out nearly all pairs at little cost.
        row, other = np.nonzero(abs(rows[:, :1] - known[:, 0]) < MODEL_NOISE)
        near = abs(rows[row] - known[other]).max(1) < MODEL_NOISE
        own = np.arange(len(seen), len(known))
        first = own.copy()
        np.minimum.at(first, row[near], other[near])
        self.seen[x.shape[-1]] = np.concatenate([seen, rows[first == own]])
        return torch.from_numpy(known[first]).view(x.shape).to(x)


# PyTorch computes the end of a tensor with other instructions than the rest, so even a function of
# one number, such as tanh, can depend on the shape.
_DEPEND_ON_SHAPE = {
    torch: ["einsum"],
    F: ["linear", "silu", "gelu"],
    torch.Tensor: ["softmax", "tanh"],
}


def _in_float64(function):
    def call(*args, **options):
        dtype = next(x.dtype for x in args if torch.is_tensor(x))
        return function(*(x.double() if torch.is_tensor(x) else x for x in args), **options).to(
            dtype
        )

    return call


class _Float64NumPy:
    """NumPy as Triton's interpreter sees it."""

    def __getattr__(self, name):
        return getattr(np, name)

    def matmul(self, a, b, dtype=None):
        return np.matmul(a, b, dtype=np.float64).astype(dtype or a.dtype)

    def sum(self, x, **options):
        if x.dtype.kind != "f":
            return np.sum(x, **options)
        return np.sum(x.astype(np.float64), **options).astype(x.dtype)


@contextmanager
def float64_arithmetic(*, interpreter=False):
    """Compute products and sums in float64 and round once, so that their order does not matter.

    This applies to PyTorch, and on request also to Triton's interpreter.
    """
    addmm = _in_float64(torch.addmm)
    with pytest.MonkeyPatch.context() as patch:
        for owner, names in _DEPEND_ON_SHAPE.items():
            for name in names:
                patch.setattr(owner, name, _in_float64(getattr(owner, name)))
        patch.setattr(torch.Tensor, "addmm_", lambda out, a, b: out.copy_(addmm(out, a, b)))
        if interpreter:
            patch.setattr("triton.runtime.interpreter.np", _Float64NumPy())
        yield
