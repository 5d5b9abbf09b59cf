"""Weight formats slice and stack as their plain floats do."""

import pytest
import torch

from nanoserve.model.formats import Affine, Int8Matrix

CPU = torch.device("cpu")


@pytest.fixture(params=["float", "int8"])
def layer(request):
    torch.manual_seed(0)
    weight, bias = torch.randn(6, 100), torch.randn(6)
    int8 = Int8Matrix.quantize(weight, CPU)
    return {
        "float": Affine(weight, bias),
        "int8": Affine(int8, bias),
    }[request.param]


def test_outputs_are_taken_and_stacked_with_their_bias(layer):
    swapped = layer.take_outputs(slice(4, 6)).stack(Affine(layer.matrix).take_outputs(slice(0, 2)))
    assert type(swapped.matrix) is type(layer.matrix)
    assert swapped.matrix.dense().equal(layer.matrix.dense()[[4, 5, 0, 1]])
    assert swapped.bias.tolist() == [*layer.bias[4:].tolist(), 0, 0]


@pytest.mark.parametrize("span", [slice(0, 50), slice(32, 100), slice(64, 96)])
def test_inputs_are_taken_exactly_from_the_start_of_a_group(layer, span):
    assert layer.matrix.take_inputs(span).dense().equal(layer.matrix.dense()[:, span])


def test_a_cut_through_a_group_rounds_again(layer):
    whole, part = layer.matrix.dense()[:, 50:], layer.matrix.take_inputs(slice(50, 100))
    assert type(part) is type(layer.matrix)
    assert (part.dense() - whole).abs().max() <= whole.abs().max() / 253
