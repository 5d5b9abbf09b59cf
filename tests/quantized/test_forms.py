"""Every format decodes without loss, and slices and stacks as its plain floats do."""

import pytest
import torch

from nanoserve.features.quantized.gguf.blocks import TYPES
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.quantized.rounding import round_to
from nanoserve.model.formats import FloatMatrix
from tests.quantized import forms

ALL = [*forms.GGUF, *forms.OTHERS]


def size_of(matrix):
    return sum(x.nbytes for part in matrix.parts for x in part.by_row().values())


def test_every_gguf_type_is_tested():
    assert {kind.name for kind in TYPES.values() if kind.decoder} == set(forms.GGUF)


@pytest.mark.parametrize("name", forms.GGUF)
def test_a_gguf_type_gives_the_gguf_packages_weights_in_about_its_own_size(name):
    data, matrix = forms.blocks(name, 20, 512), forms.matrix(name, 20, 512)
    assert matrix.dense().equal(forms.dequantized(name, data))
    assert size_of(matrix) <= data.nbytes * (1.2 if name == "Q2_K" else 1.06)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("span", [slice(0, 256), slice(256, 512), slice(0, 44), slice(200, 399)])
def test_any_span_of_inputs_is_taken_exactly_and_the_rest_is_dropped(name, span):
    whole = forms.matrix(name, 5, 512)
    part = whole.take_inputs(span)
    assert part.dense().equal(whole.dense()[:, span])
    assert part.depth <= (384 if name == "shuffled" else span.stop - span.start + 62)


def test_different_types_stack_and_stay_packed():
    parts = [forms.matrix(name, 16, 256, i) for i, name in enumerate(["Q4_K", "Q4_K", "Q6_K"])]
    whole, floats = parts[0].stack(*parts[1:]), torch.cat([part.dense() for part in parts])
    assert size_of(whole) == sum(map(size_of, parts)) and len(whole.parts) == 2
    for rows in (slice(None), slice(30, 40), slice(40, 48), slice(0)):
        assert whole.take_outputs(rows).dense().equal(floats[rows])
    assert whole.take_inputs(slice(100, 200)).dense().equal(floats[:, 100:200])


def test_what_cannot_share_an_input_is_stacked_as_floats():
    plain, shuffled = forms.matrix("Q4_0", 4, 64), forms.matrix("shuffled", 4, 64)
    for other in (shuffled, FloatMatrix(torch.ones(4, 64))):
        assert plain.stack(other).values.equal(torch.cat([plain.dense(), other.dense()]))


@pytest.mark.parametrize("bits", [4, 6])
def test_rounding_errs_by_about_half_a_step_and_keeps_a_nan(bits):
    weight = torch.randn(8, 300, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, :32], weight[2, 5] = 0, 3, torch.nan
    rounded = QuantizedMatrix((round_to(weight, bits),), 300, torch.float32).dense()
    assert rounded[0].eq(0).all() and (rounded[1, :32] - 3).abs().max() < 0.03
    assert rounded.isnan().any(1).tolist() == [i == 2 for i in range(8)]
    for exact, near in zip(weight[3:].split(32, 1), rounded[3:].split(32, 1), strict=True):
        step = (exact.amax(1) - exact.amin(1)) / (2**bits - 1)
        assert ((exact - near).abs().amax(1) <= 0.55 * step + 0.03).all()
