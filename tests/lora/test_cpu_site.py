"""One layer's slots on the `cpu` back end."""

import numpy as np
import torch

from nanoserve.backends.cpu.backend import CpuBackend
from nanoserve.backends.cpu.products import MAX_PANELS
from nanoserve.features.lora.cpu import CpuSite
from nanoserve.features.lora.files import Factors
from nanoserve.model.formats import Affine
from tests.quantized import forms


def test_an_adapter_outlasts_new_weights_that_are_packed_in_other_units():
    """As when floats replace the weights of a quantised checkpoint."""
    torch.manual_seed(0)
    backend = CpuBackend(torch.device("cpu"), threads=1)
    matrix = forms.matrix("Q8_0", 80, 64)
    layers = [backend.linear(Affine(weight)) for weight in (matrix, matrix.dense().float())]
    panels = [layer.packed.weights.bias.shape[1] for layer in layers]
    assert panels == [MAX_PANELS, 2]  # these differ with AVX-512
    site = CpuSite(1, torch.zeros(3, dtype=torch.int64), np.zeros((3, 32), np.float32), 4, False)
    site.attach(layers[0])
    factors = Factors(torch.randn(4, 64), torch.randn(80, 4))
    site.load(0, factors)
    x = torch.randn(3, 64)
    with backend.running():
        for layer in layers:
            added = site.attach(layer)(x) - layer(x)
            torch.testing.assert_close(added, x @ factors.a.T @ factors.b.T, atol=1e-3, rtol=0)
