"""What every back end must do. The oracles are written out here in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from nanoserve.backends.base import SamplingBatch
from nanoserve.backends.reference import ReferenceBackend
from nanoserve.backends.select import BACKENDS, select_backend
from nanoserve.config import EngineConfig
from nanoserve.features.quantized.rounding import round_to_int8
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.policies.kernels.select import pages_for
from nanoserve.runner.batch import build_batch
from nanoserve.step import NO_TOKEN, Chunk
from tests.gpu.device import skip_unless_the_card_has, triton_device
from tests.rounding import assert_rounded

pytestmark = pytest.mark.kernels

JUNK = {torch.int16: -1}  # two of these are a float32 NaN
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=[name for name in BACKENDS if "flash" not in name])  # those lack float32
def backend(request):
    torch.manual_seed(0)
    device = triton_device() if request.param == "triton" else "cpu"
    backend = select_backend(
        EngineConfig(backend=request.param, device=device, compute_dtype="float32")
    )
    with backend.running(), backend.device:
        yield backend


def interpreted(backend):
    """Triton's interpreter is slow, so it gets smaller cases."""
    return backend.name == "triton" and backend.device.type == "cpu"


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def normed(x, norm):
    return (
        F.rms_norm(x.double(), x.shape[-1:], norm.weight.double(), norm.eps) if norm else x.double()
    )


def affine(outputs, inputs, dtype):
    return Affine(
        (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
    )


def apply(layer, x):
    return F.linear(x.double(), layer.weight.double(), layer.bias.double())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (5, 7, 3), (13, 50, 77), (200, 33, 250)]
)
def test_linear_layers_with_norm_bias_gate_and_residual(backend, dtype, rows, inputs, outputs):
    if backend.name == "triton" and dtype != torch.float32:
        pytest.skip("it computes in the weights' type; tests/gpu has those cases")
    gate, value = affine(outputs, inputs, dtype), affine(outputs, inputs, dtype)
    norm = Norm(torch.randn(inputs).to(dtype), 1e-2)
    x, residual = torch.randn(rows, inputs) * 3, torch.randn(rows, outputs)
    original = x.clone()
    close(backend.linear(value)(x, residual.clone()), apply(value, x) + residual)
    expected = F.silu(apply(gate, normed(x, norm))) * apply(value, normed(x, norm))
    close(backend.linear(value, gate=gate, activation="silu")(backend.norm(norm)(x)), expected)
    assert x.equal(original)
    ids = torch.randint(outputs, (rows,), dtype=torch.int32)
    assert backend.linear(value).rows(ids).equal(value.weight[ids].float())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 32), (5, 7, 3), (70, 300, 77)])
def test_int8_layers_compute_with_weights_rounded_to_their_groups_step(
    backend, rows, inputs, outputs
):
    layers = [affine(outputs, inputs, torch.float32) for _ in range(2)]
    layers[0].weight[0], layers[0].weight[1, 0] = 0, 50  # a group of zeros, and an outlier
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    int8 = [Affine(round_to_int8(x.weight, backend.device), x.bias) for x in layers]
    ids = torch.arange(outputs, dtype=torch.int32)
    value, gate = (Affine(backend.linear(layer).rows(ids), layer.bias) for layer in int8)
    for exact, rounded in zip(
        layers[0].weight.split(32, 1), value.weight.split(32, 1), strict=True
    ):
        assert ((exact - rounded).abs() <= exact.abs().amax(1, keepdim=True) / 253).all()
    assert not value.weight.equal(layers[0].weight)
    close(backend.linear(int8[0])(x, residual.clone()), apply(value, x) + residual)
    gated = backend.linear(int8[0], gate=int8[1], activation="silu")
    close(gated(x), F.silu(apply(gate, x)) * apply(value, x))


@pytest.mark.parametrize("size", [5, 70])
def test_layer_norm_gelu_and_soft_cap(backend, size):
    x, residual = torch.randn(7, size) * 3 + 5, torch.randn(7, size)
    norm, layer = Norm(torch.randn(size), 1e-2, torch.randn(size)), affine(19, size, torch.float32)
    centred = F.layer_norm(x, [size], norm.weight, norm.bias, norm.eps)
    close(backend.norm(norm)(x, residual.clone()), centred + residual)
    close(backend.norm(Norm(norm.weight, 0.1))(x), normed(x, Norm(norm.weight, 0.1)))
    gelu = F.gelu(apply(layer, centred), approximate="tanh")
    close(backend.linear(layer, activation="gelu_tanh")(backend.norm(norm)(x)), gelu)
    close(backend.soft_cap(residual * 200, 30.0), 30 * torch.tanh(residual * 200 / 30))


def test_the_gate_stays_finite_at_extremes(backend):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    one = Affine(torch.ones(1, 1))
    close(backend.linear(one, gate=one, activation="silu")(x), F.silu(x) * x, 1e-6)


def rotated(x, frequencies):
    angles = (torch.arange(len(x))[:, None] * frequencies).double()[:, None]
    x, rest = x[..., : 2 * len(frequencies)], x[..., 2 * len(frequencies) :]
    turned = torch.complex(*x.tensor_split(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, rest], -1)


class PagedAttention:
    """Three requests in shuffled blocks of a pool that is otherwise NaN."""

    def __init__(self, backend, heads, kv_heads, size, block_size, dtype, pairs=None, **switches):
        torch.manual_seed(0)
        self.lengths = (20 if interpreted(backend) else 600, 1, 37)
        self.spec = AttentionSpec(heads, kv_heads, size, size**-0.5, **switches)
        self.block_size, self.pages = block_size, pages_for(backend, self.spec)
        self.norms = Norm(torch.rand(size) + 1, 1e-6), Norm(torch.rand(size) + 1, 1e-6)
        self.frequencies = 100 ** -torch.linspace(0, 1, size // 2 if pairs is None else pairs)
        self.qkv = [torch.randn(n, (heads + 2 * kv_heads) * size) for n in self.lengths]
        self.attention = backend.attention(self.spec, self.norms)
        self.rotary = backend.rotary(self.frequencies, 1.0)
        counts = [math.ceil(n / block_size) for n in self.lengths]
        self.tables = [tuple(t.tolist()) for t in (torch.randperm(sum(counts)) + 1).split(counts)]
        shape = sum(counts) + 2, *backend.block_shape(self.spec, block_size, dtype)
        self.cache = backend.empty(shape, dtype).fill_(JUNK.get(dtype, torch.nan))
        self.untouched = self.cache[[0, -1]].view(torch.uint8)

    def run(self, chunk_size):
        outputs = [[] for _ in self.lengths]
        for start in range(0, max(self.lengths), chunk_size):
            parts = {
                i: qkv[start : start + chunk_size]
                for i, qkv in enumerate(self.qkv)
                if start < len(qkv)
            }
            chunks = [
                Chunk("", start, len(part), (0,) * len(part), (self.tables[i],), (), None)
                for i, part in parts.items()
            ]
            behind = max(0, start - (self.spec.window or start + 1) + 1) // self.block_size
            for table in self.tables:
                released = list(table[:behind])
                self.cache[released] = JUNK.get(self.cache.dtype, torch.nan)
            batch = build_batch(chunks, self.block_size, self.cache.device)
            qkv, cos_sin = torch.cat(list(parts.values())), self.rotary(batch.positions)
            queries = self.attention.rotate_and_store(
                qkv, cos_sin, self.cache, batch.slot_mapping[0]
            )
            attention_output = self.attention.attend(queries, self.cache, batch.context(0))
            for i, rows in zip(
                parts, attention_output.split([c.size for c in chunks]), strict=True
            ):
                outputs[i].append(rows)
        assert self.cache[[0, -1]].view(torch.uint8).equal(self.untouched)
        return torch.cat([rows for request in outputs for rows in request])

    def stored(self, table, part, exact):
        """The keys or values that a narrow cache holds, which must be the exact ones, rounded."""
        blocks = torch.tensor(table, device=self.cache.device)
        stored = self.pages.read(self.cache, blocks, part)[: len(exact)].to(exact)
        assert_rounded(stored.to(self.cache.dtype), exact)
        return stored

    def expected(self):
        spec, outputs = self.spec, []
        for qkv, table in zip(self.qkv, self.tables, strict=True):
            heads = qkv.double().unflatten(1, (-1, spec.head_size))
            q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            q, k = (
                rotated(normed(x, n), self.frequencies)
                for x, n in zip((q, k), self.norms, strict=True)
            )
            if self.cache.dtype not in (torch.float32, torch.int16):
                k, v = self.stored(table, 0, k), self.stored(table, 1, v)
            k, v = (x.repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
            back = torch.arange(len(q))[:, None] - torch.arange(len(q))
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap) if spec.soft_cap else scores
            scores -= torch.tensor(spec.alibi_slopes or [0])[:, None, None] * back
            scores[:, (back < 0) & spec.causal | (back >= (spec.window or len(q)))] = -torch.inf
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        return torch.cat(outputs)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "dtype"),
    [
        (9, 3, 64, 16, torch.float32),
        (2, 2, 8, 4, torch.float32),
        (7, 1, 100, 8, torch.float32),
        (64, 1, 16, 256, torch.float32),
        (4, 2, 128, 32, torch.float16),
        (4, 2, 80, 16, torch.bfloat16),
    ],
)
def test_attention_over_shuffled_blocks(backend, heads, kv_heads, size, block_size, dtype):
    case = PagedAttention(backend, heads, kv_heads, size, block_size, dtype)
    close(case.run(chunk_size=171), case.expected())


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 32), (4, 2, 20)])
def test_attention_in_both_directions(backend, heads, kv_heads, size):
    case = PagedAttention(backend, heads, kv_heads, size, 16, torch.float32, causal=False)
    close(case.run(chunk_size=600), case.expected())


def test_the_exact_gelu(backend):
    x = torch.cat([torch.linspace(-9, 9, 501), torch.tensor([-1e9, -40, 40, 1e9])])[:, None]
    close(backend.linear(Affine(torch.ones(1, 1)), activation="gelu")(x), F.gelu(x.double()), 5e-6)


def test_the_attention_check_finds_a_small_error_with_a_narrow_cache():
    case = PagedAttention(ReferenceBackend(torch.device("cpu"), 1), 2, 1, 16, 16, torch.bfloat16)
    attention_output, expected = case.run(chunk_size=171), case.expected()
    close(attention_output, expected)
    with pytest.raises(AssertionError, match="not close"):
        close(attention_output * 1.001, expected)
    case.cache.view(torch.int16)[case.tables[0][0], 1, 0, 0, 0] += 1  # the next bfloat16 value
    with pytest.raises(AssertionError, match="wrongly rounded"):
        case.expected()


SWITCHES = [
    {"window": 1},
    {"window": 11, "pairs": 3},
    {"window": 300, "soft_cap": 2.0},
    {"alibi_slopes": (0.5, 0.2, 0.1, 0.05, 0.01, 0.001), "pairs": 0},
]


@pytest.mark.parametrize("switches", SWITCHES)
def test_windows_caps_alibi_and_partial_rotation(backend, switches):
    case = PagedAttention(backend, 6, 2, 24, 4, torch.float32, **switches)
    close(case.run(chunk_size=23), case.expected())


@pytest.mark.parametrize("dtype", [torch.float16, torch.int16])
@pytest.mark.parametrize("switches", [{}, *SWITCHES])
def test_cpu_attention_has_the_same_bits_for_any_chunks_blocks_and_threads(switches, dtype):
    def bits(chunk_size, block_size, threads):
        backend = select_backend(EngineConfig(backend="cpu", num_threads=threads))
        with backend.running():
            return PagedAttention(backend, 6, 2, 32, block_size, dtype, **switches).run(chunk_size)

    whole = bits(600, 16, None)
    for setting in [(1, 16, None), (1, 16, 1), (7, 4, None), (255, 8, 1), (100, 256, None)]:
        assert bits(*setting).equal(whole), setting


@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.float16, math.nan), (torch.float8_e4m3fn, -448)]
)
def test_float16_overflows_to_nan_and_fp8_saturates(backend, dtype, stored):
    if backend.device.type == "cuda":
        skip_unless_the_card_has(dtype)
    spec = AttentionSpec(1, 1, 16, 0.25)
    attention = backend.attention(spec, None)
    cache = backend.empty((1, *backend.block_shape(spec, 4)), dtype)
    batch = build_batch([Chunk("", 0, 1, (0,), ((0,),), (), None)], 4, backend.device)
    cos_sin = backend.rotary(torch.ones(8), 1.0)(batch.positions)
    queries = attention.rotate_and_store(
        torch.full((1, 48), -1e6), cos_sin, cache, batch.slot_mapping[0]
    )
    (attended,) = attention.attend(queries, cache, batch.context(0)).tolist()
    assert attended == pytest.approx([stored] * 16, rel=0, abs=0, nan_ok=True)


def draws(rows, temperature, top_p=1.0, min_p=0.0):
    keys = torch.randint(2**32, (rows, 2), generator=torch.Generator().manual_seed(1), device="cpu")
    return SamplingBatch(
        *(torch.full((rows,), float(x)) for x in (temperature, top_p, min_p)),
        torch.zeros(rows, dtype=torch.int64),
        keys.to(torch.get_default_device()),
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1,), [8, 4, 4, 2, 1, 1, 0]),
        ((0.5,), [64, 16, 16, 4, 1, 1, 0]),
        ((1, 0.5), [8, 4, 4, 0, 0, 0, 0]),  # the tie at the nucleus's edge stays
        ((1, 0.85), [8, 4, 4, 2, 0, 0, 0]),
        ((1, 1, 0.2), [8, 4, 4, 2, 0, 0, 0]),
        ((1, 0.45, 0.3), [1, 0, 0, 0, 0, 0, 0]),  # top_p measures what min_p left
        ((1, 1, 1), [1, 0, 0, 0, 0, 0, 0]),
        ((1e-30,), [1, 0, 0, 0, 0, 0, 0]),
        ((0,), [1, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(backend, settings, weights):
    rows = 150 if interpreted(backend) else 40_000
    logits = torch.tensor([8.0, 4, 4, 2, 1, 1, 0]).log()
    counts = backend.sample(logits.repeat(rows, 1), draws(rows, *settings)).bincount(minlength=7)
    expected = torch.tensor(weights) / sum(weights) * rows
    assert not counts[expected == 0].any() and counts[expected > 10].all()
    chi_square = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_square < 25.7  # five degrees of freedom exceed this once in 10,000


@pytest.mark.parametrize(
    "settings", [(0,), (1,), (5,), (0.7, 0.9), (1.3, 0.3, 0.001), (1, 1, 0.05)]
)
def test_back_ends_draw_the_same_tokens_from_a_large_vocabulary(backend, settings):
    rows, reference = 4 if interpreted(backend) else 64, ReferenceBackend(backend.device, 1)
    logits = torch.randn(rows, 20_011) * 3
    logits[:, 100:400] = -torch.inf
    tokens = backend.sample(logits, draws(rows, *settings))
    assert tokens.equal(reference.sample(logits, draws(rows, *settings)))
    assert logits.gather(1, tokens[:, None]).isfinite().all()


def test_only_rows_with_broken_logits_get_no_token(backend):
    logits = torch.zeros(6, 300)
    logits[:, 270] = 100
    logits[0], logits[1], logits[2, 3], logits[3, 299] = torch.nan, -torch.inf, torch.inf, torch.nan
    logits[4, 5] = -torch.inf
    for settings in [(0,), (1, 0.5, 0.1)]:
        assert backend.sample(logits, draws(6, *settings)).tolist() == [NO_TOKEN] * 4 + [270] * 2


def test_log_softmax(backend):
    logits = torch.randn(3, 50_257) * 10
    close(backend.log_softmax(logits), logits.double().log_softmax(-1), 1e-5)
