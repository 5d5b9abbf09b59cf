"""Sliding windows really free memory, and fp8 halves it."""

import logging

import pytest
import torch

from nanoserve.backends.paged_attention import PagedAttention
from nanoserve.loading.geometry import group_layers
from nanoserve.policies.kernels.select import pages_for
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of
from tests.policies import oracle


@pytest.fixture
def windowed(tmp_path):
    def save(window, **settings):
        settings = {"sliding_window": window, "max_position_embeddings": 8192, **settings}
        return checkpoints.save(tmp_path, **{"family": "mistral", **settings})

    return save


def test_layers_group_evenly_and_the_last_group_is_padded():
    layout = group_layers([8, 8, None] * 2 + [8] * 5, 4)
    assert (layout.windows, layout.layers_per_block) == ((8, 8, 8, 8, 8, None), 2)
    assert layout.places[:7] == ((0, 0), (0, 1), (5, 0), (1, 0), (1, 1), (5, 1), (2, 0))
    assert group_layers([None] * 3, 4).windows == (None,)


@pytest.mark.parametrize(
    ("sliding", "full", "size"), [(13, 15, 15), (22, 4, 4), (29, 5, 5), (52, 10, 5)]
)
def test_groups_are_as_large_as_little_padding_allows(sliding, full, size):
    assert group_layers([8] * sliding + [None] * full, 4).layers_per_block == size


@pytest.mark.parametrize(("prompt_length", "budget"), [(6, 512), (20, 3)])
def test_a_token_sees_itself_and_the_seven_before_it(make_engine, windowed, prompt_length, budget):
    engine = make_engine(windowed(8, num_hidden_layers=1), max_num_batched_tokens=budget)
    prompt = random_ids(prompt_length)
    (out,) = run(engine, prompt, greedy(6, logprobs=0))
    context, last = prompt + out.token_ids[:-1], out.token_ids[-1]

    def logprob_with_other_token(back):
        changed = [*context[:-back], context[-back] ^ 1, *context[1 - back :], last]
        return (
            run(engine, changed, greedy(0, prompt_logprobs=0))[0].prompt_logprobs[-1][last].logprob
        )

    assert (
        logprob_with_other_token(9) == out.logprobs[-1][last].logprob != logprob_with_other_token(8)
    )


def test_a_prompt_far_longer_than_the_pool(make_engine, windowed):
    model, prompt, params = windowed(64), random_ids(4000), greedy(1000, logprobs=0)
    engine = make_engine(model, block_size=16, num_blocks=16)
    (out,) = run(engine, prompt, params)
    assert len(out.token_ids) == 1000 and engine.max_model_len == 8192
    assert answer(out) == answer(
        run(make_engine(model, max_num_batched_tokens=4096), prompt, params)[0]
    )
    assert_idle(engine)


def test_a_five_to_one_model_holds_a_fraction_of_full_attention(make_engine, windowed):
    def kv_bytes(window):
        model = windowed(window, family="gemma3_text", num_hidden_layers=12, head_dim=16)
        engine = make_engine(model, block_size=16, max_num_batched_tokens=window)
        return run(engine, random_ids(16 * 512 - 4), greedy(4))[0].metrics

    full = 16 * 512 * 12 * 256  # tokens, layers, bytes
    metrics = kv_bytes(512)
    assert full / 6 < metrics.kv_bytes_final <= metrics.kv_bytes_peak <= 0.3 * full


def test_a_hit_must_hold_in_every_group_at_one_length(make_engine, windowed):
    model = windowed(8, family="gemma2", head_dim=16)
    engine, prompt = make_engine(model, num_blocks=9, max_num_batched_tokens=4), random_ids(41)
    run(engine, prompt, greedy(1))  # the pool is so small that early window blocks are reused
    reference = make_engine(model, enable_prefix_caching=False)
    for length, hit in [(41, 40), (13, 0)]:  # at 12, the full group has it and the window does not
        (out,) = run(engine, prompt[:length], greedy(1, logprobs=1))
        assert out.num_cached_tokens == hit
        assert answer(out) == answer(run(reference, prompt[:length], greedy(1, logprobs=1))[0])


def test_the_pool_limits_the_length_only_by_what_windows_keep(make_engine, windowed):
    assert make_engine(windowed(8, family="gemma2", head_dim=16), num_blocks=10).max_model_len == 64
    assert make_engine(windowed(64), num_blocks=10).max_model_len == 40


def test_disabling_the_window_caps_the_length_and_changes_no_answer(make_engine, windowed, caplog):
    model = windowed(16, family="gemma3_text", num_hidden_layers=6, head_dim=16)
    with caplog.at_level(logging.INFO):
        engine = make_engine(model, disable_sliding_window=True)
    assert engine.max_model_len == 16 and "and max_model_len is 16" in caplog.text
    assert engine.session.limits.layout.windows == (None,)
    ours, theirs = (
        run(e, [1, 2, 3], greedy(13, logprobs=1))[0] for e in (engine, make_engine(model))
    )
    assert answer(ours) == answer(theirs)
    with pytest.raises(ValueError, match=r"max_model_len=17 .* window of 16"):
        make_engine(model, disable_sliding_window=True, max_model_len=17)
    assert make_engine(windowed(None), disable_sliding_window=True).max_model_len == 8192


@pytest.mark.kernels
def test_fp8_halves_the_bytes_and_stays_near_the_answer(make_engine):
    def score(dtype):
        return run(make_engine(kv_cache_dtype=dtype), random_ids(40), greedy(0, prompt_logprobs=0))[
            0
        ]

    def logprobs(out):
        return [entry.logprob for row in out.prompt_logprobs[1:] for entry in row.values()]

    narrow, wide = score("fp8"), score("float16")
    assert narrow.metrics.kv_bytes_peak * 2 == wide.metrics.kv_bytes_peak
    assert logprobs(narrow) != logprobs(wide)
    assert sum(logprobs(narrow)) == pytest.approx(sum(logprobs(wide)), rel=0.02)


def check_fp8(make_engine, model, backend):
    """Compare with transformers, which reads the keys and values that the engine stored."""
    options = {"kv_cache_dtype": "fp8", "compute_dtype": "float32", "block_size": 64}
    engine = make_engine(model, backend=backend, num_blocks=1, **options)
    ids, runner = random_ids(40), worker_of(engine)
    (out,) = run(engine, ids, greedy(1, prompt_logprobs=0))
    pages, block = pages_for(runner.backend, runner.model.config.layers[0]), torch.tensor([0])
    stored = [
        torch.stack([pages.read(cache, block, part)[:40] for part in (0, 1)]).to(
            torch.float8_e4m3fn
        )
        for cache in runner.caches
    ]
    expected = oracle.logprobs_with_cache(model, ids, stored)[range(39), ids[1:]]
    ours = [row[t].logprob for row, t in zip(out.prompt_logprobs[1:], ids[1:], strict=True)]
    apart = (torch.tensor(ours) - expected).abs().max()
    assert apart < 2e-5, f"the answers differ by {apart}"


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_fp8_changes_nothing_but_the_rounding_of_keys_and_values(make_engine, tiny, backend):
    check_fp8(make_engine, tiny, backend)


def test_the_fp8_check_finds_a_cache_that_is_read_slightly_wrong(make_engine, tiny, monkeypatch):
    attend = PagedAttention.attend

    def read_too_large(attention, queries, cache, context):
        return attend(attention, queries, cache.float() * 1.0001, context)

    monkeypatch.setattr(PagedAttention, "attend", read_too_large)
    with pytest.raises(AssertionError, match=r"the answers differ|wrongly rounded"):
        check_fp8(make_engine, tiny, "reference")
