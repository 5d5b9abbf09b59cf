"""The `cpu` back end's integer arithmetic: its accuracy, its bounds, and non-finite numbers."""

import math
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.pytorch_utils import Conv1D

from nanoserve import Engine
from nanoserve.features.quantized.rounding import round_to_int8
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk
from tests import checkpoints
from tests.backends.test_contract import SWITCHES, PagedAttention, affine, apply, normed
from tests.helpers import answer, greedy, random_ids, run, worker_of

pytestmark = pytest.mark.kernels


def error(actual, expected):
    """Relative to the size of the results. Rounding them to bfloat16 would give 1.6e-3."""
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (5, 7, 3), (29, 1100, 77), (200, 33, 250)]
)
def test_linear_layers_with_norm_bias_gate_and_residual(integers, rows, inputs, outputs, int8):
    given = exact = [affine(outputs, inputs, torch.bfloat16) for _ in range(2)]
    if int8:
        given = [Affine(round_to_int8(x.weight, integers.device), x.bias) for x in given]
        exact = [Affine(x.matrix.dense(), x.bias) for x in given]
    norm = Norm(torch.randn(inputs), 1e-2)
    x, residual = torch.randn(rows, inputs) * 3, torch.randn(rows, outputs)
    plain = integers.linear(given[0])
    assert error(plain(x, residual), apply(exact[0], x) + residual) < 5e-4
    gated = integers.linear(given[0], gate=given[1], activation="silu")
    gated = gated.after_norm(integers.norm(norm))
    expected = F.silu(apply(exact[1], normed(x, norm))) * apply(exact[0], normed(x, norm))
    assert error(gated(x), expected) < 5e-4
    assert gated(x[-1:]).equal(gated(x)[-1:])
    ids = torch.randint(outputs, (rows,), dtype=torch.int32)
    assert error(plain.rows(ids), exact[0].weight[ids].float()) < 2e-4


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("change", [3e-6, 1e-5, 3e-5])
def test_a_change_of_16_bit_weights_by_less_than_a_step_is_not_rounded_away(
    integers, stored, change
):
    """As in a step of training. Here the weights are rounded in steps of 1.2e-4."""
    before = (torch.randn(2048, 1024) * 0.2).to(stored).float()
    x = torch.randn(1, 1024).sign()
    outputs = [integers.linear(Affine(weight))(x) for weight in (before, before + change * x)]
    assert float((outputs[1] - outputs[0]).mean()) == pytest.approx(1024 * change, rel=0.1)


@pytest.mark.parametrize("inputs", [1, 2, 4, 1024, 30_000])
def test_no_sum_overflows_when_the_input_points_the_same_way_as_the_weights(integers, inputs):
    """That is where a dot product reaches the product of the lengths."""
    weight = torch.stack([torch.ones(inputs), -torch.ones(inputs), torch.randn(inputs).sign()])
    x = torch.cat([weight, weight * 1e12, weight * 1e-9])
    for ours, exact in zip(integers.linear(Affine(weight))(x), x @ weight.T, strict=True):
        assert error(ours.double(), exact.double()) < 3e-3


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_input_or_weight_gives_non_finite_outputs(integers, bad):
    layer, x = affine(40, 50, torch.float32), torch.randn(3, 50)
    x[1, 49] = bad
    assert integers.linear(layer)(x).isfinite().sum(1).tolist() == [40, 0, 40]
    layer.weight[7, 3] = bad
    finite = integers.linear(layer)(x)[[0, 2]].isfinite()
    assert not finite[:, 7].any() and finite.sum(1).tolist() == [39, 39]


def attend(integers, qkv):
    """One request, through one head of 16 channels."""
    spec, blocks = AttentionSpec(1, 1, 16, 0.25), -(-len(qkv) // 16)
    attention = integers.attention(spec, None)
    cache = integers.empty((blocks, *integers.block_shape(spec, 16, torch.int16)), torch.int16)
    chunk = Chunk("", 0, len(qkv), (0,) * len(qkv), (tuple(range(blocks)),), (), None)
    batch, no_rope = build_batch([chunk], 16, integers.device), torch.empty(len(qkv), 2, 0)
    queries = attention.rotate_and_store(qkv, no_rope, cache, batch.slot_mapping[0])
    return attention.attend(queries, cache, batch.context(0))


def test_no_sum_overflows_when_all_keys_and_values_are_one_large_channel(integers):
    qkv = torch.zeros(600, 48)
    qkv[:, ::16] = -1000
    assert error(attend(integers, qkv), qkv[:, 32:]) < 1e-3


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("channel", [20, 40], ids=["key", "value"])
def test_a_non_finite_key_or_value_reaches_just_the_later_tokens(integers, bad, channel):
    qkv = torch.randn(300, 48)
    qkv[101, channel] = bad
    assert attend(integers, qkv).isfinite().all(1).tolist() == [True] * 101 + [False] * 199


@pytest.mark.parametrize(
    ("shape", "switches"),
    [
        *(
            (shape, {})
            for shape in [(9, 3, 64, 16), (2, 2, 8, 4), (7, 1, 100, 8), (64, 1, 16, 256)]
        ),
        *(((6, 2, 24, 4), switches) for switches in SWITCHES),
    ],
)
def test_attention_over_shuffled_blocks(integers, shape, switches):
    case = PagedAttention(integers, *shape, torch.int16, **switches)
    assert error(case.run(chunk_size=171), case.expected()) < 6e-4


def errors(model, ids):
    """The mean error of log-probabilities from float32: ours, and that of bfloat16 activations.

    Only the inputs of linear layers are rounded to bfloat16, which flatters it.
    """
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def scores():
        with torch.inference_mode():
            logprobs = oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return logprobs.gather(1, torch.tensor(ids[1:])[:, None])[:, 0]

    exact = scores()
    for layer in oracle.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    (out,) = run(Engine(model, backend="cpu"), ids, greedy(0, prompt_logprobs=0))
    ours = [row[token].logprob for row, token in zip(out.prompt_logprobs[1:], ids[1:], strict=True)]
    return [float((found - exact).abs().mean()) for found in (torch.tensor(ours), scores())]


@pytest.mark.hub
@pytest.mark.parametrize("model", [checkpoints.REAL, "openai-community/gpt2"])
def test_real_models_are_nearer_to_float32_than_with_bfloat16_activations(model):
    ids = transformers.AutoTokenizer.from_pretrained(model)(topics["class"][:3000]).input_ids[:300]
    ours, bfloat16 = errors(model, ids)
    print(f"{model}: {ours:.2e} against {bfloat16:.2e}")
    assert 0 < ours < bfloat16


def plant_outliers(layer, factor=300):
    """Make a few channels large, and the weights that read them small: the answer stays."""
    attention, mlp = layer.self_attn, layer.mlp
    size = attention.head_dim
    for norm, readers in [
        (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
        (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
    ]:
        norm.weight[[3, 17]] *= factor
        for reader in readers:
            reader.weight[:, [3, 17]] /= factor
    mlp.up_proj.weight[[5, 40]] *= factor
    mlp.down_proj.weight[:, [5, 40]] /= factor
    attention.v_proj.weight[7::size] *= factor
    attention.o_proj.weight[:, 7::size] /= factor
    for channel in (2, 2 + size // 2):  # a pair that RoPE rotates together
        if hasattr(attention, "k_norm"):
            attention.k_norm.weight[channel] *= factor
            attention.q_norm.weight[channel] /= factor
        else:
            attention.k_proj.weight[channel::size] *= factor
            attention.q_proj.weight[channel::size] /= factor


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_so_are_models_with_outlier_channels_in_every_input_key_and_value(tmp_path, family):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoints.save(tmp_path / "plain", family, **sizes)
    )
    with torch.no_grad():
        for layer in model.model.layers:
            plant_outliers(layer)
        model.model.norm.weight[9] *= 300
        model.lm_head.weight[:, 9] /= 300
    model.save_pretrained(tmp_path / "outliers")
    ours, bfloat16 = errors(tmp_path / "outliers", random_ids(300))
    print(f"{family}: {ours:.2e} against {bfloat16:.2e}")
    assert 0 < ours < bfloat16


def test_so_is_a_model_with_a_value_that_comes_from_a_norms_bias_alone(tmp_path):
    shape = {"vocab_size": 101, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoints.save(tmp_path / "plain", "gpt2", shape=shape)
    )
    with torch.no_grad():
        block = model.transformer.h[0]
        block.ln_1.weight[:8] = block.attn.c_attn.weight[8:, 128] = block.attn.c_attn.bias[128] = 0
    model.save_pretrained(tmp_path / "odd")
    ours, bfloat16 = errors(tmp_path / "odd", random_ids(300))
    assert 0 < ours < bfloat16


def test_any_option_that_says_float32_gets_float32_arithmetic(make_engine):
    def result(**options):
        engine = make_engine(**{"kv_cache_dtype": "auto"} | options)
        return worker_of(engine).caches[0].dtype, answer(run(engine, [1, 2], greedy(logprobs=1))[0])

    cache, exact = result(compute_dtype="float32")
    assert cache == torch.float16 and result(dtype="float32") == (cache, exact)
    assert result()[0] == torch.int16 and result(kv_policy="snapkv")[0] == torch.float16
    assert result(kv_cache_dtype="float16")[1] != exact
    assert result(kv_cache_dtype="float32") == result(
        kv_cache_dtype="float32", compute_dtype="float32"
    )
    with pytest.raises(ValueError, match="compute_dtype must be one of auto, float32"):
        result(compute_dtype="bfloat16")
