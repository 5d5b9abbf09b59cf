"""Each Triton kernel against the reference, with sentinels around everything that it writes."""

import math
from dataclasses import replace

import pytest
import torch

from nanoserve.backends.base import SamplingBatch
from nanoserve.backends.reference import ReferenceBackend
from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.model.ops import Norm
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk
from tests.gpu.cases import MIXED, check_attention, close, shuffled_chunks
from tests.gpu.device import ON_GPU, triton_device
from tests.quantized import forms

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MARGIN, SENTINEL = 4096, 77


@pytest.fixture
def backend():
    return select_backend(EngineConfig(backend="triton", device=triton_device()))


@pytest.fixture(autouse=True)
def outputs(monkeypatch):
    """The shapes of the tensors that kernels were given to write. Their margins must survive."""
    buffers, shapes, new_empty = [], [], torch.Tensor.new_empty

    def guarded(like, shape, dtype=None, **other):
        if other:  # the interpreter's own copies
            return new_empty(like, shape, **other)
        shapes.append((shape,) if isinstance(shape, int) else tuple(shape))
        buffers.append(like.new_full([math.prod(shapes[-1]) + 2 * MARGIN], SENTINEL, dtype=dtype))
        return buffers[-1][MARGIN:-MARGIN].view(shapes[-1])

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded)
    monkeypatch.setattr(torch, "empty_like", lambda like: guarded(like, like.shape))
    yield shapes
    assert buffers
    assert all((b[:MARGIN] == SENTINEL).all() and (b[-MARGIN:] == SENTINEL).all() for b in buffers)


@pytest.fixture
def merges(backend, monkeypatch):
    """How many parts each split tile had. Only the interpreter can tell."""
    from nanoserve.backends.gpu import attention

    counts, merge = [], attention._merge

    def counted(parts, log_sums, first, splits, *rest):
        counts.append(int(splits.handle.data.item()))
        return merge(parts, log_sums, first, splits, *rest)

    if not ON_GPU:
        monkeypatch.setattr(attention, "_merge", counted)
    return counts


def spec(heads, kv_heads, size, **switches):
    return AttentionSpec(heads, kv_heads, size, size**-0.5, **switches)


@pytest.mark.parametrize(
    ("shape", "dtype", "kv_dtype", "block_size"),
    [
        ((4, 2, 128), BF16, BF16, 16),
        ((9, 3, 64), F16, F16, 4),
        ((2, 2, 80), F32, F32, 256),
        ((7, 1, 96), F32, F16, 32),
        ((2, 1, 256), F16, F32, 8),
        ((20, 1, 8), F32, BF16, 16),
        ((10, 10, 16), F32, F32, 16),
        ((4, 2, 64), F32, torch.float8_e4m3fn, 16),
    ],
)
def test_a_mixed_batch(backend, shape, dtype, kv_dtype, block_size):
    check_attention(backend, spec(*shape), MIXED, dtype, kv_dtype, block_size, normed=shape[2] > 64)


@pytest.mark.parametrize("kv_dtype", [F16, BF16, torch.float8_e4m3fn])
def test_the_check_finds_a_store_that_rounds_towards_zero(backend, monkeypatch, kv_dtype):
    kind = type(backend.attention(spec(2, 1, 16), None))
    store, shrink = kind.rotate_and_store, 1 - torch.finfo(kv_dtype).eps / 4

    def store_smaller_values(attention, qkv, *rest):
        return store(attention, torch.cat([qkv[:, :-16], qkv[:, -16:] * shrink], 1), *rest)

    monkeypatch.setattr(kind, "rotate_and_store", store_smaller_values)
    with pytest.raises(AssertionError, match="wrongly rounded"):
        check_attention(backend, spec(2, 1, 16), [(0, 3)], F32, kv_dtype)


@pytest.mark.parametrize(("dtype", "error"), [(F16, 0.005), (BF16, 0.04)])
def test_the_check_finds_a_softmax_scale_that_is_slightly_off(backend, monkeypatch, dtype, error):
    build, wrong = backend.attention, 0.25 * (1 + error)
    monkeypatch.setattr(
        backend, "attention", lambda s, norms: build(replace(s, scale=wrong), norms)
    )
    with pytest.raises(AssertionError, match="times the allowed error"):
        check_attention(backend, spec(2, 1, 16), [(20, 3)], dtype)


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"window": 1},
        {"window": 270},
        {"soft_cap": 1.5},
        {"alibi_slopes": (0.5, 0.1, 0.02, 0.004)},
        {"window": 8, "soft_cap": 3.0, "alibi_slopes": (0.5, 0.1, 0.02, 0.004)},
    ],
)
@pytest.mark.parametrize(
    "sizes", [MIXED, [(700, 1), (2, 1)], [(510, 4)]], ids=["mixed", "decode", "drafts"]
)
def test_switches_and_splits(backend, merges, sizes, switches):
    check_attention(backend, spec(4, 2, 32, **switches), sizes, F32)
    assert bool(merges) == (sizes is not MIXED and switches.get("window", 999) > 256) or ON_GPU
    assert not backend.gpu.arrivals.any()


def test_a_long_request_is_split_in_a_batch_that_fills_the_gpu_by_itself(backend, merges):
    small = backend.gpu._replace(arrivals=backend.gpu.arrivals[:16])  # as if it had one core
    backend.gpu, sizes = small, [(3, 1)] * 20 + [(1100, 1), (2, 1), (300, 19)]
    check_attention(backend, spec(1, 1, 16), sizes, F16, normed=False)
    check_attention(backend, spec(1, 1, 16), sizes[:-1], F16, normed=False)
    assert merges == [2, 8] or ON_GPU


def test_more_chunks_than_one_search_step_holds(backend):
    check_attention(
        backend, spec(1, 1, 16), [(0, 1)] * 257 + [(3, 2)], F32, block_size=4, normed=False
    )


@pytest.mark.parametrize("rows", [1, 33, 1100])
@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_gated_product_of_any_height(backend, rows, batch_invariant):
    """Without the option, many rows go to cuBLAS, which rounds the gate and the value too."""
    backend.gpu = backend.gpu._replace(invariant=batch_invariant)
    torch.manual_seed(0)
    gate, value = (Affine((torch.randn(70, 24) / 5).half()) for _ in range(2))
    x = torch.randn(rows, 24).to(backend.device, F16)
    ours, theirs = (
        b.linear(value, gate=gate, activation="silu")
        for b in (backend, ReferenceBackend(backend.device, 1))
    )
    close(ours(x), theirs(x.float()), roundings=1 if batch_invariant or rows == 1 else 3)


def test_a_block_beyond_element_two_to_the_31(backend):
    shape = spec(1, 1, 256)
    attention, far = backend.attention(shape, None), 2**31 // (2 * 256 * 256) + 1
    cache = backend.empty((far + 1, *backend.block_shape(shape, 256)), F16)  # barely touched
    qkv, results = torch.randn(3, 768).to(cache), []
    for block in (0, far):
        cache[0] = torch.nan
        chunk = Chunk("", 0, 3, (0, 0, 0), ((block,),), (), None)
        batch = build_batch([chunk], 256, backend.device)
        cos_sin = backend.rotary(torch.ones(128), 1.0)(batch.positions)
        results.append(
            attention.attend(
                attention.rotate_and_store(qkv, cos_sin, cache, batch.slot_mapping[0]),
                cache,
                batch.context(0),
            )
        )
    assert results[0].equal(results[1]) and cache[0].isnan().all()


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("inputs", "width"), [(64, 1100), (100, 7)])
def test_norm_gate_and_residual(backend, dtype, inputs, width):
    torch.manual_seed(0)
    reference = ReferenceBackend(backend.device, 1)
    gate = Affine(
        (torch.randn(width, inputs) / inputs**0.5).to(dtype), torch.randn(width).to(dtype)
    )
    value, norm = replace(gate, weight=gate.weight.flip(0)), Norm(torch.rand(inputs), 0.1)
    x, residual = (torch.randn(3, n).to(backend.device, dtype) for n in (inputs, width))
    original = x.clone()
    expected = reference.linear(value, gate=gate, activation="silu")(norm(x.float()))
    gated = backend.linear(value, gate=gate, activation="silu")
    close(
        gated(backend.norm(norm)(x)), expected, roundings=4
    )  # the norm, the gate, the value and their product
    expected = reference.linear(gate)(x.float(), residual.float())
    close(backend.linear(gate)(x, residual), expected, roundings=2)
    assert x.equal(original)


@pytest.mark.parametrize("vocabulary", [5, 4097])
def test_rows_with_different_settings_draw_the_references_tokens(backend, vocabulary):
    torch.manual_seed(0)
    settings = [(0, 1, 0), (1, 1, 0), (0.6, 0.9, 0), (2, 0.01, 0), (1, 0.5, 0.01), (9, 1, 0.8)] * 3
    columns = torch.tensor(settings, device=backend.device).T.contiguous()
    keys = torch.randint(2**32, (18, 2)).to(backend.device)
    draws = SamplingBatch(*columns, keys.new_zeros(18), keys)
    logits = (torch.randn(18, vocabulary) * 2).bfloat16().float().to(backend.device)  # with ties
    assert backend.sample(logits, draws).equal(
        ReferenceBackend(backend.device, 1).sample(logits, draws)
    )


@pytest.mark.parametrize("logits_are", ["distinct", "tied", "mostly banned", "best in one lane"])
def test_top_k_keeps_exactly_the_logits_that_reach_the_kth(backend, logits_are):
    """At so high a temperature, a draw is any token that is kept."""
    torch.manual_seed(0)
    ks = torch.tensor([1, 2, 3, 20, 1000, 5000, 8299, 8300, 2**31, -1])
    logits = torch.randn(len(ks), 8300) * 2
    if logits_are == "tied":
        logits = logits.round()
    elif logits_are == "mostly banned":
        logits[:, 7:] = -torch.inf
    elif logits_are == "best in one lane":
        logits[:, 5::4096] += 20
    least = logits.sort(descending=True).values.gather(1, (ks.clamp(max=8300)[:, None] - 1) % 8300)
    least[-1] = -torch.inf
    cut = logits.masked_fill(logits < least, -torch.inf).to(backend.device)
    filters = torch.tensor([[50.0], [0.9], [0.0]]).repeat(1, len(ks))
    columns = *filters, ks, torch.randint(2**32, (len(ks), 2))
    draws = SamplingBatch(*(column.to(backend.device) for column in columns))
    expected = ReferenceBackend(backend.device, 1).sample(cut, draws)
    assert backend.sample(logits.to(backend.device), draws).equal(expected)


def test_a_merge_never_reads_the_parts_of_the_launch_before(backend):
    """On a card this is a test of its fences: the inputs alternate, so a stale part is wrong."""
    shape = spec(32, 8, 128) if ON_GPU else spec(2, 1, 16)
    sizes = [(8191, 1), (3000, 1), (900, 1)] if ON_GPU else [(300, 1)]
    chunks, blocks = shuffled_chunks(sizes, 16)
    context = build_batch(chunks, 16, backend.device).context(0)
    cache = torch.randn(blocks, *backend.block_shape(shape, 16)).to(backend.device, F16)
    queries = torch.randn(2, len(sizes), shape.heads, shape.head_size).to(cache)
    attend = backend.attention(shape, None).attend
    expected = [attend(each, cache, context).clone() for each in queries]
    for turn in range(500 if ON_GPU else 2):
        assert attend(queries[turn % 2], cache, context).equal(expected[turn % 2])


@pytest.mark.parametrize(
    "switches", [{}, {"soft_cap": 1.5, "alibi_slopes": (0.5, 0.1, 0.02, 0.004)}]
)
def test_a_prefill_of_several_tiles_with_whole_turns_and_splits(backend, merges, switches):
    check_attention(backend, spec(4, 1, 32, **switches), [(250, 70), (0, 130), (63, 33)], F16)
    assert merges or ON_GPU


def test_routing_gives_every_token_its_best_experts_even_with_ties_and_nan(backend):
    from nanoserve.families.experts.gpu import route

    scores = torch.randn(300, 6).round()
    scores[1] = torch.nan
    scores[2, 3] = torch.nan
    scores[3] = -torch.inf
    chosen, groups = route(scores.to(backend.device), 3)
    expected = scores.sort(descending=True, stable=True).indices[:, :3]
    assert chosen.tolist() == expected.tolist()
    for expert, count in enumerate(groups.counts.tolist()):
        pairs = (expected.flatten() == expert).nonzero()[:, 0]
        assert groups.pairs[expert, :count].tolist() == pairs.tolist()


@pytest.mark.parametrize("form", ["float", "zeros"])
@pytest.mark.parametrize("tokens", [2, 150])
def test_a_grouped_product_with_a_decodes_tile_and_with_a_prefills(backend, form, tokens):
    from nanoserve.backends.gpu import elementwise, grouped
    from nanoserve.families.experts.gpu import route

    matrix = torch.randn(3 * 20, 72).half() / 8 if form == "float" else forms.matrix(form, 60, 72)
    stack = Affine(matrix, torch.randn(60).half()).map(lambda x: x.to(backend.device))
    x, gates = (torch.randn(n).to(backend.device, F16) for n in [(tokens, 72), (2 * tokens, 20)])
    chosen, groups = route(torch.randn(tokens, 3).to(backend.device), 2)
    assert groups.are_few == (tokens == 2)
    product = stack.matrix.kernel_for("triton, grouped") or grouped.product
    ours = product(backend.gpu, x, stack, groups, gates, elementwise.form_of("silu"))
    every = (x.float() @ stack.matrix.dense().half().float().T + stack.bias).view(tokens, 3, 20)
    values = every.gather(1, chosen.long()[..., None].expand(-1, -1, 20)).flatten(0, 1)
    close(ours, torch.nn.functional.silu(gates.float()) * values)
