"""Huge activations that the weights do not predict cost the other activations no precision."""

import pytest
import torch
import transformers

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.features.quantized.rounding import round_to_int8
from nanoserve.model.formats import Affine
from tests import checkpoints
from tests.backends.test_contract import SWITCHES, PagedAttention
from tests.backends.test_integers import error, errors
from tests.helpers import random_ids

pytestmark = pytest.mark.kernels

BFLOAT16 = 1.6e-3  # the relative error of rounding to it


def with_cancelling_pairs(inputs, pairs, size):
    """Ordinary weights, and rows whose outliers add up to nothing. The last row has none."""
    weight = torch.randn(70, inputs).bfloat16()
    x = torch.randn(9, inputs)
    first, second = torch.randperm(inputs)[: 2 * pairs].view(2, pairs)
    weight[:, second] = -weight[:, first]
    x[:-1, first] = x[:-1, second] = size * (1 + torch.rand(8, pairs))
    return weight, x


@pytest.mark.parametrize("size", [30, 300, 10_000])
@pytest.mark.parametrize(("inputs", "pairs"), [(50, 1), (704, 1), (704, 8), (1000, 3)])
def test_a_linear_layer_is_as_accurate_as_with_bfloat16_inputs(integers, inputs, pairs, size):
    weight, x = with_cancelling_pairs(inputs, pairs, size)
    linear = integers.linear(Affine(weight))
    assert error(linear(x), x.double() @ weight.double().T) < BFLOAT16
    assert all(linear(x[i : i + 1]).equal(linear(x)[i : i + 1]) for i in (0, 8))


@pytest.mark.parametrize("size", [300, 10_000, 1e7])
@pytest.mark.parametrize("inputs", [51, 704, 4000])
def test_so_is_one_with_int8_weights_that_pass_over_the_outliers(integers, inputs, size):
    weight, x = torch.randn(70, inputs), torch.randn(9, inputs)
    places = [0, 7, inputs - 1]
    weight[::2, places] = 0
    x[:, places] = size * torch.tensor([1, -0.1, 3])
    matrix = round_to_int8(weight, integers.device)
    ours = integers.linear(Affine(matrix))(x)
    exact = x.double() @ matrix.dense().double().T
    assert error(ours[:, ::2], exact[:, ::2]) < BFLOAT16
    assert error(ours[:, 1::2], exact[:, 1::2]) < BFLOAT16


@pytest.mark.parametrize("inputs", [51, 2500])
def test_float32_weights_meet_an_outlier_with_all_their_bits(integers, inputs):
    """The outlier is a constant, whose products the bias takes away again."""
    weight, x = torch.randn(70, inputs), torch.randn(9, inputs)
    x[:, 5] = 4096
    bias = -4096 * weight[:, 5]
    ours = integers.linear(Affine(weight, bias))(x)
    assert error(ours, x.double() @ weight.double().T + bias) < BFLOAT16


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.6])
def test_a_row_that_is_mostly_zeros_is_still_right(integers, share):
    """Beside zeros, every number is an outlier, and there is room for only some."""
    weight = torch.randn(40, 600)
    x = torch.randn(5, 600) * (torch.rand(5, 600) < share)
    torch.testing.assert_close(integers.linear(Affine(weight))(x), x @ weight.T, atol=0.03, rtol=0)


def uneven_attention(backend, part, block_size=16, **switches):
    """Some tokens have an outlier in their queries, keys or values. Nothing reads that channel."""
    case = PagedAttention(backend, 6, 2, 32, block_size, torch.int16, **switches | {"pairs": 0})
    case.norms = None, None
    case.attention = backend.attention(case.spec, None)
    for qkv in case.qkv:
        heads = qkv.unflatten(1, (-1, 32))
        q, k, v = heads.split([6, 2, 2], 1)
        heads[..., 5] = 0
        {"query": q, "key": k, "value": v}[part][::3, :, 5] = 5000
    return case


@pytest.mark.parametrize("switches", [{}, *SWITCHES[1:]])
@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_attention_keeps_the_other_channels_of_an_uneven_row(integers, part, switches):
    case = uneven_attention(integers, part, **switches)
    ours, exact = (x.unflatten(1, (-1, 32)) for x in (case.run(chunk_size=171), case.expected()))
    assert error(ours, exact) < BFLOAT16
    assert error(ours[..., 6:], exact[..., 6:]) < BFLOAT16


@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_uneven_rows_have_the_same_bits_for_any_chunks_blocks_and_threads(part):
    def bits(chunk_size, block_size, threads):
        backend = select_backend(EngineConfig(backend="cpu", num_threads=threads))
        with backend.running():
            return uneven_attention(backend, part, block_size, window=300).run(chunk_size)

    whole = bits(600, 16, None)
    for setting in [(1, 16, None), (7, 4, 1), (100, 256, None)]:
        assert bits(*setting).equal(whole), setting


@pytest.mark.parametrize("inner", [704, 2816])
@pytest.mark.parametrize("size", [300, 10_000])
def test_a_model_with_such_rows_is_nearer_to_float32_than_with_bfloat16(tmp_path, size, inner):
    sizes = {"hidden_size": 256, "intermediate_size": inner, "head_dim": 64}
    plain = checkpoints.save(tmp_path / "plain", "llama", **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    with torch.no_grad():
        for layer in model.model.layers:
            mlp = layer.mlp
            mlp.gate_proj.weight[-40] = mlp.gate_proj.weight[5]
            mlp.up_proj.weight[[5, -40]] = mlp.up_proj.weight[5] * size
            mlp.down_proj.weight[:, -40] = -mlp.down_proj.weight[:, 5]
    model.save_pretrained(tmp_path / "planted")
    ours, bfloat16 = errors(tmp_path / "planted", random_ids(300))
    print(f"outliers of {size} times, among {inner}: {ours:.2e} against {bfloat16:.2e}")
    assert 0 < ours < bfloat16
