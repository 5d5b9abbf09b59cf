"""On real weights, tokens and log-probabilities keep every bit, however they are computed."""

from dataclasses import replace

import pytest

from nanoserve import Engine, SamplingParams
from nanoserve.support.host import usable_cores
from tests.checkpoints import REAL
from tests.helpers import answer, assert_idle, greedy, random_ids, run

pytestmark = pytest.mark.hub

STORY = "The lighthouse keeper counted the ships each night, and wrote their names in a red book. "
PROMPTS = [STORY + "One night", STORY + "His daughter", "def fibonacci(n):", "Why is the sky blue?"]
SEEDED = SamplingParams(temperature=0.9, seed=7, max_tokens=20, ignore_eos=True, logprobs=3)
PARAMS = [
    greedy(20, logprobs=3),
    SEEDED,
    greedy(20, logprobs=3, prompt_logprobs=2),
    replace(SEEDED, top_p=0.9, top_k=40, min_p=0.01, repetition_penalty=1.2, frequency_penalty=0.3),
]


def answers(engine):
    result = [answer(out) for out in run(engine, PROMPTS, PARAMS)]
    assert_idle(engine)
    return result


@pytest.fixture(scope="module")
def alone():
    engine = Engine(REAL, backend="cpu", enable_prefix_caching=False)
    return [
        answer(run(engine, prompt, params)[0])
        for prompt, params in zip(PROMPTS, PARAMS, strict=True)
    ]


@pytest.mark.parametrize("budget", [1, 7, 2048])
def test_batched_under_any_budget(alone, budget):
    assert answers(Engine(REAL, backend="cpu", max_num_batched_tokens=budget)) == alone


def test_cold_and_warm(alone):
    engine = Engine(REAL, backend="cpu", block_size=4)
    assert answers(engine) == alone
    cold_hits = engine.stats.cached_tokens
    assert answers(engine) == alone
    assert engine.stats.cached_tokens > 2 * cold_hits > 0


@pytest.mark.parametrize("budget", [7, 2048])
def test_with_overlap(alone, budget):
    assert (
        answers(Engine(REAL, backend="cpu", async_scheduling=True, max_num_batched_tokens=budget))
        == alone
    )


@pytest.mark.parametrize(
    "options", [{}, {"enable_prefix_caching": False}, {"async_scheduling": True}]
)
def test_under_preemption(alone, options):
    engine = Engine(REAL, backend="cpu", block_size=8, num_blocks=9, **options)
    assert answers(engine) == alone
    assert engine.stats.preemptions > 0


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("threads", [1, 2])
def test_on_one_thread_or_two(alone, threads):
    assert answers(Engine(REAL, backend="cpu", num_threads=threads, block_size=64)) == alone


def test_with_a_context_of_several_attention_segments():
    prompt, params = random_ids(530, below=5000), replace(SEEDED, max_tokens=4)
    settings = [{"max_num_batched_tokens": 2048}, {"max_num_batched_tokens": 101, "block_size": 32}]
    first, second = (run(Engine(REAL, backend="cpu", **s), prompt, params)[0] for s in settings)
    assert answer(first) == answer(second)
