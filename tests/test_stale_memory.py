"""No back end's answer depends on what a pool held before, or on where in it a block lies."""

from contextlib import nullcontext

import pytest
import torch

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.model.config import AttentionSpec
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk
from tests.combinations.cases import FLASH
from tests.combinations.check import distance, libraries, tokens
from tests.gpu.device import triton_device
from tests.helpers import greedy, random_ids, run, worker_of
from tests.rounding import float64_arithmetic

TOLERANCE = 5e-5  # of a log-probability


@pytest.fixture(params=["cpu", "reference", "triton", *FLASH])
def on(request, monkeypatch):
    """The options that choose a back end."""
    options = {"backend": request.param, "enforce_eager": True}
    if request.param in ("triton", *FLASH):
        options["device"] = triton_device()
    if request.param in FLASH:
        options |= {"backend": "flash", "dtype": "float16", "kv_cache_dtype": "float16"}
        # The fused kernel then takes batches of every size, so that all of them round alike.
        monkeypatch.setattr("nanoserve.backends.gpu.dense.FEW_ROWS", 2**20)
    if request.param == "flash2":
        options["block_size"] = 256
    with (
        libraries(request.param),
        float64_arithmetic() if request.param in FLASH else nullcontext(),
    ):
        yield options


@pytest.fixture
def fresh(make_engine, on):
    """An engine to compare with, on the `cpu` back end.

    `flash` computes in float16, so it gets one that does the same with the reference's attention.
    """
    if on["backend"] != "flash":
        return make_engine(enable_prefix_caching=False)
    engine = make_engine(enable_prefix_caching=False, num_blocks=8, **on)
    reference = select_backend(EngineConfig(backend="reference", device=on["device"]))
    for layer in worker_of(engine).model.layers:
        attention = reference.attention(layer.attention.paged_attention.spec, None)
        object.__setattr__(layer.attention, "paged_attention", attention)  # it is frozen
    return engine


def check_pool_of_nan(engine, fresh):
    with torch.inference_mode():
        for cache in worker_of(engine).caches:
            cache.fill_(torch.nan)
    ours, theirs = (run(e, random_ids(5), greedy(2, logprobs=259)) for e in (engine, fresh))
    assert distance(ours, theirs) < TOLERANCE, "the answers differ"
    assert tokens(ours) == tokens(theirs)


def test_a_pool_full_of_nan_changes_no_logit(make_engine, on, fresh):
    check_pool_of_nan(make_engine(num_blocks=8, **on), fresh)


@pytest.mark.parametrize("on", ["flash3"], indirect=True)
def test_the_check_finds_a_small_leak_from_an_unused_slot(make_engine, on, fresh, monkeypatch):
    engine = make_engine(num_blocks=8, **on)
    kind = type(worker_of(engine).model.layers[0].attention.paged_attention)
    attend = kind.attend

    def leaking(attention, queries, cache, context):
        return attend(attention, queries, cache, context) + 0.002 * cache.isnan().any()

    monkeypatch.setattr(kind, "attend", leaking)
    with pytest.raises(AssertionError, match="the answers differ"):
        check_pool_of_nan(engine, fresh)


@pytest.mark.parametrize("name", ["cpu", "reference"])  # tests/gpu has Triton's
def test_a_block_beyond_element_two_to_the_31(name):
    backend, spec = select_backend(EngineConfig(backend=name)), AttentionSpec(1, 1, 256, 0.1)
    attention, far = backend.attention(spec, None), 2**31 // (2 * 256 * 256) + 1
    cache = backend.empty((far + 1, *backend.block_shape(spec, 256)), torch.float16)  # untouched
    qkv, results = torch.randn(3, 768, generator=torch.Generator().manual_seed(0)), []
    for block in (0, far):
        cache[0] = torch.nan
        batch = build_batch([Chunk("", 0, 3, (0, 0, 0), ((block,),), (), None)], 256, cache.device)
        with backend.running():
            cos_sin = backend.rotary(torch.ones(128), 1.0)(batch.positions)
            queries = attention.rotate_and_store(qkv, cos_sin, cache, batch.slot_mapping[0])
            results.append(attention.attend(queries, cache, batch.context(0)))
    assert results[0].equal(results[1]) and cache[0].isnan().all()


@pytest.mark.sampled("cpu", "reference", "triton", "flash3")
def test_a_draft_models_logits_equal_a_fresh_runs(make_engine, tiny, monkeypatch, on, fresh):
    """Across block edges, after rejections and after a cache hit."""
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=2, num_blocks=16, **on)
    draft, drawn = engine.session.scheduler.drafters[-1].proposer, []
    compute, copy = draft._compute, draft._copy

    def with_logprobs(source):
        state = copy(source)
        state.params.logprobs = 259
        return state

    def recording(plan):
        ((chunk,), (result,)) = plan.chunks, compute(plan)
        state = draft._states[chunk.request_id]
        drawn.append((chunk.start, state.request.tokens + state.drafts, result.logprobs[0]))
        wrong = len(drawn) % 3 == 0  # so a first draft is rejected, and later a second
        return (result._replace(token_ids=(result.token_ids[0] ^ wrong,)),)

    monkeypatch.setattr(draft, "_copy", with_logprobs)
    monkeypatch.setattr(draft, "_compute", recording)
    size = on.get("block_size", 4)
    prompt = random_ids(2 * size - 3)
    run(engine, prompt, greedy(8))
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    cold = len(drawn)
    run(engine, prompt, greedy(3))
    assert (drawn[0][0], drawn[cold][0]) == (0, size)
    for _, context, row in drawn:
        (expected,) = run(fresh, context, greedy(1, logprobs=259))[0].logprobs
        assert all(abs(row[t].logprob - expected[t].logprob) < TOLERANCE for t in range(259))
