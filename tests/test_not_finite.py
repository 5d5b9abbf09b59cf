"""Logits that are not finite end their own request with an error, and no other."""

import pytest
import torch

from tests.checkpoints import CURSED, spoil
from tests.gpu.device import triton_device
from tests.helpers import answer, assert_idle, greedy, run

SETUPS = {
    "float32": {},
    "integers": {"kv_cache_dtype": "auto"},
    "int8": {"kv_cache_dtype": "auto", "quantization": "int8"},
    "reference": {"backend": "reference"},
    "overlap": {"async_scheduling": True, "max_num_batched_tokens": 5},
    "drafts": {"speculative_model": "ngram", "num_speculative_tokens": 2},
}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("setup", SETUPS)
def test_one_bad_weight_is_an_error(make_engine, tiny_copy, setup, value):
    spoil(tiny_copy, "model.layers.1.mlp.down_proj.weight", (3, 5), value)
    engine = make_engine(tiny_copy, **SETUPS[setup])
    for params in (greedy(), greedy(temperature=1, top_k=5, logprobs=1, n=2)):
        with pytest.raises(RuntimeError, match="non-finite"):
            run(engine, ["Hello", "Hi"], params)
    with pytest.raises(RuntimeError, match="non-finite"):
        run(engine, "Hello", greedy(0, prompt_logprobs=0))
    with pytest.raises(RuntimeError, match="non-finite"):
        list(engine.stream("Hello"))
    assert engine.stats.generated_tokens == 0 and engine.stats.failed_requests == 6
    assert_idle(engine)


@pytest.mark.parametrize("setup", SETUPS)
def test_only_the_affected_request_fails(make_engine, tiny_copy, setup, caplog):
    spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0))
    engine = make_engine(tiny_copy, **SETUPS[setup])
    # PyTorch's products, which the reference uses, round differently in another batch.
    fine = greedy(logit_bias={CURSED: -100}, logprobs=None if setup == "reference" else 1)
    prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, CURSED, 6], [1, 2, 3, 4, 5]]
    (alone,) = run(engine, prompts[0], fine)
    good, bad, late = run(engine, prompts, [fine, greedy(n=3), greedy(allowed_token_ids=[CURSED])])
    assert answer(good) == answer(alone)
    assert [(c.finish_reason, c.token_ids) for c in bad.outputs] == [("error", [])] * 3
    assert (late.finish_reason, late.token_ids) == ("error", [CURSED])
    assert "non-finite" in bad.outputs[2].stop_reason and "non-finite" in caplog.text
    assert answer(run(engine, prompts[0], fine)[0]) == answer(alone)
    assert_idle(engine)


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(
    "options",
    [
        {"compute_dtype": "float32"},
        {"backend": "reference"},
        {"kv_policy": "snapkv"},
        {
            "kv_policy": "kivi:group=16,residual=16",
            "kv_cache_dtype": "float32",
            "backend": "reference",
        },
    ],
    ids=str,
)
@pytest.mark.kernels
def test_kv_beyond_the_range_of_float16_is_an_error(make_engine, tiny_copy, options, part):
    spoil(tiny_copy, f"model.layers.1.self_attn.{part}_proj.weight", (3, 5), -1e7)
    prompt = list(range(100))
    engine = make_engine(tiny_copy, **{"kv_cache_dtype": "auto", "block_size": None} | options)
    with pytest.raises(RuntimeError, match="kv_cache_dtype='float32'"):
        run(engine, prompt, greedy(2))
    assert len(run(make_engine(tiny_copy), prompt, greedy(2))[0].token_ids) == 2


@pytest.mark.gpu_sim
def test_tritons_cache_keeps_an_earlier_tokens_nan(make_engine, tiny_copy):
    spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0))
    options = {"device": triton_device(), "kv_cache_dtype": "float16", "num_blocks": 8}
    engine = make_engine(tiny_copy, backend="triton", **options)
    with pytest.raises(RuntimeError, match="non-finite"):
        run(engine, [1, CURSED, 2, 3], greedy(1))


def test_a_broken_draft_model_changes_no_answer(make_engine, tiny_copy):
    spoil(tiny_copy, "model.norm.weight", 0)
    engine = make_engine(speculative_model=tiny_copy, num_speculative_tokens=2)
    assert answer(run(engine, "Hi", greedy())[0]) == answer(run(make_engine(), "Hi", greedy())[0])
    assert engine.stats.draft_tokens == 0


@pytest.mark.parametrize(
    "mask", [{"allowed_token_ids": [5]}, {"min_tokens": 2, "stop_token_ids": [CURSED]}]
)
def test_a_mask_does_not_hide_a_bad_logit(make_engine, tiny_copy, mask):
    engine = make_engine(spoil(tiny_copy, "lm_head.weight", (CURSED, 0)))
    with pytest.raises(RuntimeError, match="non-finite"):
        run(engine, "Hi", greedy(2, logprobs=0, **mask))
