"""Bad input gets an error that names the cause, queues nothing, and leaves the engine usable."""

import math

import pytest

from nanoserve import Engine, SamplingParams
from tests.checkpoints import EOS
from tests.helpers import assert_idle, greedy, run


@pytest.fixture
def engine(make_engine):
    engine = make_engine(max_model_len=32)
    yield engine
    assert_idle(engine)
    assert engine.stats.steps == 0
    assert run(engine, "fine", greedy(1))[0].request_id == "0"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1] * 32, "too long: 32 tokens, and max_model_len is 32"),
        ("x" * 10**7, "too long: 10000000 characters"),
        ([1, 259], "id 259; the vocabulary is ids 0 to 258"),
        ([-1], "id -1"),
        ([1.0], "must be an integer"),
        ([True], "must be an integer"),
        (None, "must be a list"),
        (b"bytes", "must be a list"),
        ("\ud800", "lone surrogate"),
        ({}, "needs either"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "needs either"),
        ({"prompt": "a", "cache_sal": "x"}, "did you mean 'cache_salt'"),
        ({"prompt": "a", "cache_salt": 3}, "cache_salt must be a string"),
        ({"role": "user", "content": "hi"}, r"chat\(\)"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_prompts(engine, prompt, message):
    with pytest.raises((ValueError, TypeError), match=f"prompt 1: .*{message}"):
        run(engine, ["good", prompt], None)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, math.nan, math.inf, "hot", None, 10**400]),
        ("top_p", [0, 1.1, math.nan]),
        ("top_k", [-2, 1.5]),
        ("min_p", [-0.1, 2, math.nan]),
        ("repetition_penalty", [0, math.nan]),
        ("presence_penalty", [3, math.nan]),
        ("frequency_penalty", [-3, math.nan]),
        ("logit_bias", [{1: math.nan}, {-1: 1}, {"a": 1}, [1], {259: 1}]),
        ("allowed_token_ids", [[], [-1], 3, [259]]),
        ("stop_token_ids", [["a"], [259]]),
        ("seed", [1.5, 2**64]),
        ("n", [0, 10**9, True]),
        ("max_tokens", [-1, 2.5]),
        ("min_tokens", [-1, 257]),
        ("stop", ["", ["a", ""], [1], 5]),
        ("ignore_eos", ["no"]),
        ("skip_special_tokens", [None]),
        ("logprobs", [-1, True, 260]),
        ("prompt_logprobs", [-1, 260]),
    ],
)
def test_sampling_parameters_given_or_set_later(engine, name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=name):
            engine.add_request("a", SamplingParams(**{name: value}))
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises((ValueError, TypeError), match=name):
            engine.add_request("a", params)


def test_arguments_that_do_not_fit_together(engine):
    with pytest.raises(TypeError, match="did you mean 'temperature'"):
        SamplingParams(temprature=1)
    with pytest.raises(ValueError, match="2 prompts and 1 SamplingParams"):
        run(engine, ["a", "b"], [greedy()])
    with pytest.raises(TypeError, match="must be SamplingParams"):
        run(engine, "a", {"temperature": 0})
    with pytest.raises(ValueError, match="min_tokens cannot be met"):
        run(engine, "a", SamplingParams(min_tokens=1, allowed_token_ids=[EOS]))
    with pytest.raises(ValueError, match="one completion"):
        engine.stream("a", greedy(n=2))
    with pytest.raises(ValueError, match="empty"):
        engine.stream("")
    with pytest.raises(TypeError, match="for conversations"):
        engine.stream("a", chat_template="x")


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "must be a list"),
        (["hello"], "message 0 must be a dict"),
        ([[]], "conversation is empty"),
        ([{"role": "user"}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
    ],
)
def test_messages(engine, messages, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine.chat(messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"max_tokens": 5}, "give it in SamplingParams"),
        ({"block_size": 12}, "power of two"),
        ({"num_blocks": 0}, "num_blocks must be at least 1"),
        ({"num_blocks": 4, "kv_cache_memory_bytes": 10**6}, "give one"),
        ({"kv_cache_memory_bytes": 10}, "less than one block"),
        ({"max_model_len": 1025}, "more than the 1024 tokens"),
        ({"max_num_batched_tokens": math.nan}, "must be an integer"),
        ({"max_num_seqs": "8"}, "must be an integer"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"backend": "tpu"}, "backend must be one of"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"device": "abacus"}, "device must be"),
        ({"enable_prefix_caching": "false"}, "True or False"),
        ({"prefix_cache_eviction": "random"}, "lru, fifo, lfu"),
        ({"load_format": "pt"}, "load_format"),
        ({"backend": "cpu", "num_threads": 10**4}, "num_threads"),
        ({"revision": "main"}, "revision is for hub models"),
    ],
)
def test_engine_options(tiny, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Engine(tiny, **options)
