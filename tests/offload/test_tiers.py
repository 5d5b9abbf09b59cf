"""Blocks come back from host memory and from disk, and change no bit of any answer."""

import gc
import random
import weakref

import pytest

from nanoserve.families.registry import FAMILIES
from nanoserve.trace import Recorder
from tests import checkpoints
from tests.helpers import answer, assert_idle, evict_all, greedy, random_ids, run, worker_of
from tests.trace.helpers import page_data, reports

PROMPT, OTHER, PARAMS = random_ids(41), random_ids(60, 1), greedy(3, logprobs=3)
SMALL = {"num_blocks": 16}


@pytest.fixture(params=["host", "disk"])
def tier(request, tmp_path):
    """Its options, and a function that gives an engine's hits in it."""
    options = {"host": {"kv_offloading_size": 0.01}, "disk": {"kv_cache_dir": tmp_path / "kv"}}
    return options[request.param], lambda e: getattr(e.stats, f"{request.param}_hit_tokens")


def test_an_evicted_prefix_comes_back(make_engine, tier):
    options, hits = tier
    engine, without = make_engine(**SMALL, **options), make_engine(**SMALL)
    first, _, again = (run(engine, prompt, PARAMS)[0] for prompt in (PROMPT, OTHER, PROMPT))
    assert [run(without, p, PARAMS)[0].num_cached_tokens for p in (PROMPT, OTHER, PROMPT)] == [
        0
    ] * 3
    assert again.num_cached_tokens == hits(engine) == 40 and answer(again) == answer(first)
    assert_idle(engine)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("gemma3_text", {}),
        ("bloom", {}),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.kernels),
        ("llama", {"kv_cache_dtype": "auto"}),
        ("llama", {"speculative_model": "ngram", "num_speculative_tokens": 2}),
    ],
    ids=str,
)
def test_a_restored_prefix_has_the_bits_of_a_computed_one(
    make_engine, tmp_path, tier, family, settings
):
    options, hits = tier
    model = checkpoints.save_family(tmp_path, next(f for f in FAMILIES if f.model_type == family))
    engine = make_engine(model, **SMALL, **options, **settings)
    run(engine, PROMPT, PARAMS)
    evict_all(engine)
    run(engine, OTHER, PARAMS)
    for prompt, cached in ((PROMPT[:30], 28), ([*PROMPT, 5, 6], 40)):
        (restored,) = run(engine, prompt, PARAMS)
        assert answer(restored) == answer(run(make_engine(model, **settings), prompt, PARAMS)[0])
        assert restored.num_cached_tokens == cached
    assert hits(engine) == 40


def test_random_traffic_in_a_small_pool_with_both_tiers_small(make_engine, tmp_path):
    rng, documents = random.Random(0), [random_ids(30, seed) for seed in range(6)]
    prompts = [rng.choice(documents)[: rng.randint(5, 30)] + random_ids(3, i) for i in range(80)]
    params = [greedy(rng.randint(1, 12), logprobs=1) for _ in prompts]
    block = make_engine().session.limits.block_bytes
    sizes = {"kv_offloading_size": 12 * block / 2**30, "kv_cache_dir_size": 40 * 4096 / 2**30}
    engine = make_engine(**SMALL, **sizes, kv_cache_dir=tmp_path, async_scheduling=True)
    expected = run(make_engine(enable_prefix_caching=False), prompts, params)
    assert list(map(answer, run(engine, prompts, params))) == list(map(answer, expected))
    stats = engine.stats
    assert stats.preemptions and stats.host_hit_tokens and stats.disk_hit_tokens
    assert 0 < stats.host_bytes_used <= 12 * block
    assert_idle(engine)


def test_a_full_host_tier_keeps_the_start_of_a_prefix(make_engine):
    size = 4 * make_engine().session.limits.block_bytes / 2**30
    engine = make_engine(**SMALL, kv_offloading_size=size)
    run(engine, PROMPT, PARAMS)
    evict_all(engine)
    assert run(engine, PROMPT, PARAMS)[0].num_cached_tokens == 16


def test_a_salt_keeps_users_apart_in_every_tier(make_engine, tier):
    engine = make_engine(**SMALL, **tier[0])

    def cached(salt):
        evict_all(engine)
        prompt = {"prompt_token_ids": PROMPT, "cache_salt": salt}
        return run(engine, prompt, PARAMS)[0].num_cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 40]


def test_documents_to_blend_come_back_too(make_engine, tmp_path, tier):
    model, chunks = checkpoints.save(tmp_path, num_hidden_layers=3), [PROMPT[:21], OTHER[:13], [1]]
    engine = make_engine(model, kv_policy="blend", num_blocks=64, **tier[0])
    (first,) = run(engine, {"chunks": chunks}, PARAMS)
    evict_all(engine)
    assert answer(run(engine, {"chunks": chunks}, PARAMS)[0]) == answer(first)
    assert tier[1](engine) == 20 + 12


def test_a_reset_empties_the_host_tier_and_leaves_the_folder(make_engine, tmp_path):
    engine = make_engine(**SMALL, kv_offloading_size=0.01, kv_cache_dir=tmp_path)
    run(engine, [PROMPT, OTHER], PARAMS)
    assert engine.stats.host_bytes_used
    engine.reset_prefix_cache()
    assert not engine.stats.host_bytes_used
    run(engine, PROMPT, PARAMS)
    assert (engine.stats.host_hit_tokens, engine.stats.disk_hit_tokens) == (0, 40)


def test_reports_and_the_trace_page_show_each_tiers_hits(make_engine, tmp_path):
    options = SMALL | {"kv_offloading_size": 0.01, "kv_cache_dir": tmp_path}
    with make_engine(**options) as engine:
        run(engine, PROMPT, PARAMS)
    engine = make_engine(**options)
    run(engine, PROMPT[:9], greedy(1))
    evict_all(engine)
    engine.add_request(PROMPT, PARAMS)
    with Recorder(engine) as trace:
        said = str(reports(engine)[0])
    assert "host_hit: 8 tokens come back from host memory" in said
    assert "disk_hit: 32 tokens come back from disk" in said
    leads = [lead for lead, *_ in page_data(trace._page())["findings"]]
    assert {"2 blocks came back from host memory.", "8 blocks came back from disk."} < set(leads)


@pytest.mark.parametrize("closed", [False, True])
def test_the_pools_memory_goes_with_the_engine(make_engine, tier, closed):
    engine = make_engine(**SMALL, **tier[0])
    run(engine, [PROMPT, OTHER], PARAMS)
    tiers, runner = (
        weakref.ref(engine.session.scheduler.blocks.pool.hooks[0]),
        weakref.ref(worker_of(engine)),
    )
    gc.disable()
    try:
        if closed:
            engine.close()
        else:
            del engine
        assert tiers() is runner() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kv_offloading_size": -1}, ValueError, "at least 0"),
        ({"kv_offloading_size": "4GB"}, TypeError, "must be a number"),
        ({"kv_offloading_size": 1e-9}, ValueError, "less than one block"),
        ({"kv_offloading_size": 1e9}, MemoryError, "GiB free"),
        ({"kv_offloading_backend": "lmcache"}, ValueError, "not supported"),
        ({"kv_cache_dir_size": 1}, ValueError, "needs a kv_cache_dir"),
        ({"kv_cache_dir": ""}, ValueError, "is empty"),
        ({"kv_cache_dir": "kv", "kv_cache_dir_size": 0}, ValueError, "less than one block"),
        ({"kv_cache_dir": __file__}, OSError, "it is not a folder"),
    ],
)
def test_a_bad_option_is_named(make_engine, monkeypatch, tmp_path, options, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        make_engine(**options)
