"""Weight formats slice and stack as their plain floats do."""

import pytest
import torch

from nanoserve.features.quantized.rounding import round_to_int8
from nanoserve.model.formats import Affine

CPU = torch.device("cpu")


@pytest.fixture(params=["float", "int8"])
def layer(request):
    torch.manual_seed(0)
    weight, bias = torch.randn(6, 100), torch.randn(6)
    int8 = round_to_int8(weight, CPU)
    return {
        "float": Affine(weight, bias),
        "int8": Affine(int8, bias),
    }[request.param]


def test_outputs_are_taken_and_stacked_with_their_bias(layer):
    swapped = layer.take_outputs(slice(4, 6)).stack(Affine(layer.matrix).take_outputs(slice(0, 2)))
    assert type(swapped.matrix) is type(layer.matrix)
    assert swapped.matrix.dense().equal(layer.matrix.dense()[[4, 5, 0, 1]])
    assert swapped.bias.tolist() == [*layer.bias[4:].tolist(), 0, 0]


@pytest.mark.parametrize("span", [slice(0, 50), slice(32, 100), slice(64, 96), slice(50, 100)])
def test_inputs_are_taken_exactly(layer, span):
    part = layer.matrix.take_inputs(span)
    assert type(part) is type(layer.matrix)
    assert part.dense().equal(layer.matrix.dense()[:, span])
