"""Policies against their slow, unpaged versions, and against dense attention."""

from functools import cache

import pytest
import torch

from nanoserve import SamplingParams
from nanoserve.policies.kernels.reference import Packing
from tests import checkpoints
from tests.helpers import answer, assert_idle, run
from tests.policies import cases, oracle
from tests.policies.cases import CHUNKS, IDS, POLICIES, options, short
from tests.rounding import SharedRows

VOCABULARY = 101
PARAMS = SamplingParams(seed=1, max_tokens=20, logprobs=VOCABULARY, ignore_eos=True)


@cache
def expected(model, policy, ids, boundary, **sharing):
    documents = [len(chunk) for chunk in CHUNKS[:-1]] if "blend" in policy else []
    return oracle.logprobs(model, policy, list(ids), boundary, documents, **sharing)[
        len(IDS) - 1 : -1
    ]


def check(engine, model, policy, boundary=70, params=PARAMS):
    # With kivi, the oracle quantises the same bits as the engine, so both choose the same codes.
    shared, pack = SharedRows(), Packing.pack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Packing, "pack", lambda packing, kv: pack(packing, shared(kv)))
        (out,) = run(engine, {"chunks": CHUNKS, "kv_boundary": boundary}, params)
    ours = torch.tensor([[row[t].logprob for t in range(VOCABULARY)] for row in out.logprobs])
    ids, sharing = (*IDS, *out.token_ids), {"shared": shared} if "kivi" in policy else {}
    theirs = expected(model, policy, ids, boundary, **sharing)
    assert (theirs - expected(model, "", ids, 1)).abs().max() > 0.05, "the policy changed nothing"
    apart = (ours - theirs).abs().max()
    assert apart < 1e-4, f"the answers differ by {apart}"
    assert_idle(engine)


def test_the_check_finds_unpacked_numbers_that_are_slightly_off(make_engine, deep, monkeypatch):
    unpack = Packing.unpack
    monkeypatch.setattr(Packing, "unpack", lambda *args: unpack(*args) * 1.0005)
    with pytest.raises(AssertionError, match="the answers differ"):
        check(make_engine(deep, backend="reference", **options(cases.KIVI)), deep, cases.KIVI)


@pytest.mark.parametrize("policy", POLICIES, ids=short)
def test_a_policy_equals_its_masked_version(make_engine, deep, policy):
    for backend in ("cpu", "reference"):
        check(make_engine(deep, backend=backend, **options(policy)), deep, policy)


@pytest.mark.parametrize(
    "policy", [cases.ROLLING, cases.H2O, cases.SHADOW, *POLICIES[-3:-1]], ids=short
)
def test_with_window_layers_and_a_boundary_inside_the_prompt(make_engine, mixed, policy):
    check(make_engine(mixed, **options(policy)), mixed, policy, boundary=50)


@pytest.mark.parametrize(
    "policy",
    [
        "a_shape:sinks=45,window=25",
        "tri_shape:sinks=0,window=1,last=70",
        "minference:vertical=70,slash=1,span=32,tile=4",
        "streamingllm:sinks=30,window=60",
        "streamingllm:sinks=30,window=40,rolling=false",
        "snapkv:budget=70",
        "pyramidkv:budget=70",
        "kivi:group=16,residual=90",
        "quest:budget=96,page=4,dense_layers=0",
        "retr_attn:top_k=88,sinks=1,window=1",
        "blend:ratio=1",
        "h2o:budget=90",
        "inf_llm:sinks=10,window=50,unit=16",
    ],
    ids=short,
)
def test_a_budget_that_covers_everything_is_dense_attention(make_engine, deep, policy):
    (ours,) = run(make_engine(deep, **options(policy)), {"chunks": CHUNKS}, PARAMS)
    assert answer(ours) == answer(run(make_engine(deep), IDS, PARAMS)[0])


def test_blending_runs_the_ends_of_gemma_4s_layers(make_engine, tmp_path):
    sizes = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 101}
    shape = {"head_dim": 16, "global_head_dim": 16, "num_hidden_layers": 4}
    model = checkpoints.save(tmp_path, "gemma4_text", **sizes, **shape)
    plain = {"backend": "reference", "disable_sliding_window": True}
    engine = make_engine(model, kv_policy="blend:ratio=0.99", **plain)
    (ours,) = run(engine, {"chunks": CHUNKS}, PARAMS)
    (dense,) = run(make_engine(model, **plain), IDS, PARAMS)
    expected = pytest.approx(dense.outputs[0].cumulative_logprob, abs=1e-3)
    assert ours.outputs[0].cumulative_logprob == expected


@pytest.mark.parametrize(
    "policy",
    ["retr_attn:index=true,top_k=70,sinks=1,window=3", "shadowkv:rank=99,outliers=1,window=3"],
    ids=short,
)
def test_recalling_everything_from_the_host_is_dense_attention(make_engine, deep, policy):
    engine = make_engine(deep, kv_policy=policy)
    (ours,), (dense,) = run(engine, IDS, PARAMS), run(make_engine(deep), IDS, PARAMS)
    assert ours.metrics.kv_bytes_peak != dense.metrics.kv_bytes_peak, "nothing was moved"
    for a, b in zip(ours.logprobs, dense.logprobs, strict=True):
        assert max(abs(a[t].logprob - b[t].logprob) for t in a) < 1e-4


def test_h2o_starts_to_evict_when_a_short_prompt_outgrows_its_budget(make_engine, deep):
    policy = "h2o:budget=75,recent=6,interval=3"
    check(make_engine(deep, kv_policy=policy), deep, policy)
