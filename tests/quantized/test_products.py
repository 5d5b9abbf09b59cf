"""Each back end's product with quantised weights, against their floats in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.features.quantized.codes import from_groups
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.model.formats import Affine
from tests.gpu.device import triton_device
from tests.quantized import forms

pytestmark = pytest.mark.kernels

ALL = [*forms.GGUF, *forms.OTHERS]
KINDS = {
    "cpu": {"backend": "cpu"},
    "cpu in float32": {"backend": "cpu", "compute_dtype": "float32"},
    "reference": {"backend": "reference"},
    "triton": {"backend": "triton"},
}


def open_backend(kind, threads=1):
    device = triton_device() if kind == "triton" else "cpu"
    return select_backend(EngineConfig(**KINDS[kind], device=device, num_threads=threads))


def product(kind, layer, x, threads=1, **fused):
    backend = open_backend(kind, threads)
    with backend.running():
        return backend.linear(layer, **fused)(x.to(backend.device)).cpu()


def assert_near(kind, actual, exact, factors=1):
    """An int8 input is off by about 0.5% of a typical one. The errors of factors add up."""
    error = (actual - exact).norm(dim=1) / exact.norm(dim=1)
    assert error.max() < (0.015 * factors if kind == "cpu" else 1e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ALL)
def test_a_product_and_an_embedding(kind, name):
    inputs = 512 if name.endswith(("_K", "_XS")) else 288 if name != "zeros" else 300
    matrix, bias = forms.matrix(name, 70, inputs), torch.randn(70) / 10
    for rows in (1, 7, 67) if kind != "triton" or name == "Q4_K" else (3,):
        x = torch.randn(rows, inputs)
        exact = x.double() @ matrix.dense().double().T + bias
        assert_near(kind, product(kind, Affine(matrix, bias), x), exact)
    backend, ids = open_backend(kind), torch.tensor([69, 0, 17, 17], dtype=torch.int32)
    with backend.running():
        rows = backend.linear(Affine(matrix)).rows(ids.to(backend.device)).cpu()
    torch.testing.assert_close(rows, matrix.dense()[ids], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_an_outlier_costs_the_other_inputs_no_precision(name):
    """The error is measured against what those other inputs add."""
    inputs = 512 if name.endswith(("_K", "_XS")) else 288 if name != "zeros" else 300
    matrix = forms.matrix(name, 70, inputs)
    x, large = torch.randn(7, inputs), torch.zeros(7, inputs)
    large[:6, [3, 150, inputs - 1]] = torch.tensor([3000.0, -500, 800])
    weight, ours = matrix.dense().double(), product("cpu", Affine(matrix), x + large)
    assert_near("cpu", ours - large.double() @ weight.T, x.double() @ weight.T)
    assert product("cpu", Affine(matrix), (x + large)[:2]).equal(ours[:2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), (48, 16, 21)),
        (("IQ4_XS", "Q5_K", "Q8_0"), (16, 16, 16)),
        (("Q2_K", "MXFP4", "Q3_K"), (16, 32, 16)),
        (("Q4_0", "Q6_K", "Q4_0"), (10, 10, 10)),  # the types change within a panel
        (("Q4_0", "shuffled", "Q4_0"), (16, 16, 16)),
    ],
)
def test_layers_of_different_types_stack_and_gate_each_other(kind, names, sizes):
    parts = [forms.matrix(name, size, 256, size) for name, size in zip(names, sizes, strict=True)]
    stacked, x = parts[0].stack(*parts[1:]), torch.randn(5, 256)
    exact = x.double() @ stacked.dense().double().T
    assert_near(kind, product(kind, Affine(stacked), x), exact)
    gate = forms.matrix(names[1], sum(sizes), 256)
    gated = product(kind, Affine(stacked), x, gate=Affine(gate), activation="silu")
    assert_near(kind, gated, F.silu(x.double() @ gate.dense().double().T) * exact, factors=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["Q6_K", "Q8_0", "shuffled"])
@pytest.mark.parametrize("span", [slice(0, 44), slice(200, 399)])
def test_a_shard_that_cuts_through_groups(kind, name, span):
    matrix = forms.matrix(name, 20, 512).take_inputs(span)
    x = torch.randn(3, matrix.inputs)
    assert_near(kind, product(kind, Affine(matrix), x), x.double() @ matrix.dense().double().T)


@pytest.mark.parametrize("kind", ["cpu", "cpu in float32"])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_rows_bits_depend_on_neither_the_other_rows_nor_the_threads(kind, name):
    layer, x = Affine(forms.matrix(name, 200, 512)), torch.randn(111, 512)
    together = product(kind, layer, x, threads=2)
    for rows in (slice(0, 1), slice(3, 5), slice(50, 63)):
        assert product(kind, layer, x[rows]).equal(together[rows])


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_levels_times_the_largest_inputs_do_not_overflow(bits, sign):
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).expand(2, 256)
    matrix = QuantizedMatrix((from_groups(codes, bits, torch.ones(2, 1), 256),), 256, torch.float32)
    x = torch.full((1, 256), float(sign))
    assert_near("cpu", product("cpu", Affine(matrix), x), x.double() @ matrix.dense().double().T)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row(name, bad):
    x = torch.randn(3, 64)
    x[1, 40], x[2] = bad, 0
    y = product("cpu", Affine(forms.matrix(name, 20, 64)), x)
    assert y[0].isfinite().all() and not y[1].isfinite().any() and y[2].eq(0).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "int8", "zeros"])
def test_packing_in_threads_into_dirty_memory_changes_no_bit(monkeypatch, name):
    inputs = 512 if name == "Q4_K" else 288
    gate, layer = (Affine(forms.matrix(name, 70, inputs, seed)) for seed in (0, 1))
    x = torch.randn(13, inputs)
    monkeypatch.setattr("nanoserve.features.quantized.cpu.layout.WORTH_THREADS", 0)
    results = []
    for threads, byte in [(1, 0), (2, 255)]:
        backend = open_backend("cpu", threads)
        backend._slab = np.full(1 << 20, byte, np.uint8)
        with backend.running():
            product = backend.linear(layer, gate=gate, activation="silu")
            results.append(torch.cat([product(x), product(x[:1])]))
    assert results[0].equal(results[1])
