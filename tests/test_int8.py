"""int8 weights: near the exact answer, half the size, and the same bits however they are served."""

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.contestants import bytes_in
from tests import checkpoints
from tests.gpu.cases import PARAMS, PROMPTS, assert_same_as_reference
from tests.helpers import answer, greedy, random_ids, run, worker_of


def test_the_answer_is_near_the_exact_one_and_the_back_ends_agree(make_engine):
    int8, params = make_engine(quantization="int8"), greedy(0, prompt_logprobs=0)
    rows = (run(e, random_ids(60), params)[0].prompt_logprobs[1:] for e in (int8, make_engine()))
    errors = [
        abs(a[token].logprob - b[token].logprob) for a, b in zip(*rows, strict=True) for token in a
    ]
    assert 1e-3 < sum(errors) / len(errors) < 0.05
    assert_same_as_reference(int8, make_engine(quantization="int8", backend="reference"))


def test_the_bits_do_not_depend_on_the_batch(make_engine):
    together = run(make_engine(quantization="int8"), PROMPTS, PARAMS)
    singly = run(make_engine(quantization="int8", max_num_batched_tokens=1), PROMPTS, PARAMS)
    assert list(map(answer, together)) == list(map(answer, singly))


def test_rows_that_are_full_of_outliers_do_not_spill_into_each_other(make_engine, tmp_path):
    """The norms leave a quarter of the inputs, which is as many outliers as a row has room for."""
    model = checkpoints.save(tmp_path, hidden_size=1024, head_dim=16)
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[256:] = 0
    save_file(tensors, model / "model.safetensors")
    prompt = random_ids(20)
    params = greedy(2, prompt_logprobs=0)
    together = make_engine(model, quantization="int8", kv_cache_dtype="auto")
    singly = make_engine(
        model, quantization="int8", kv_cache_dtype="auto", max_num_batched_tokens=1
    )
    assert answer(run(together, prompt, params)[0]) == answer(run(singly, prompt, params)[0])


def test_weights_take_little_over_half_of_bfloat16(make_engine, tmp_path):
    model = checkpoints.save(tmp_path, hidden_size=256, intermediate_size=512, vocab_size=512)
    int8, plain = (
        bytes_in(
            worker_of(
                make_engine(model, backend="reference", dtype="bfloat16", quantization=q)
            ).model
        )
        for q in ("int8", None)
    )
    assert 0.5 < int8 / plain < 0.56


def test_another_method_is_refused(make_engine):
    with pytest.raises(ValueError, match=r"quantization must be one of int8, .*; not 'nf4'"):
        make_engine(quantization="nf4")
