"""How many threads a small step gets. The times here are made up."""

import random
from collections import Counter

import pytest

from nanoserve.backends.cpu import decode_threads
from nanoserve.backends.cpu.decode_threads import DecodeThreads
from nanoserve.families.registry import FAMILIES
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, greedy, run, worker_of


def counts_used(tuner, seconds_on, steps=6000):
    rng = random.Random(0)
    used = Counter()
    for _ in range(steps):
        tokens = rng.choice([1, 1, 1, 5])
        count = tuner.count_for(tokens)
        tuner.observe(tokens, seconds_on(count) * tokens * rng.uniform(0.99, 1.01))
        used[count] += 1
    return used


def test_it_finds_where_memory_stops_a_gain_and_follows_when_that_moves():
    tuner = DecodeThreads(64)
    used = counts_used(tuner, lambda count: 1 / min(count, 14) + count / 1000)
    assert used[14] > 5400 and tuner.count_for(512) == 64
    assert counts_used(tuner, lambda count: 1 / count)[64] > 5000


def test_a_few_cores_are_all_used():
    assert set(counts_used(DecodeThreads(4), lambda count: count)) == {4}


@pytest.mark.kernels
@pytest.mark.skipif(usable_cores() < 2, reason="it needs two threads")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_trials_change_no_bit(make_engine, monkeypatch, tmp_path, model_type):
    (family,) = [each for each in FAMILIES if each.model_type == model_type]
    model = checkpoints.save_family(tmp_path, family, layers=2)
    params = greedy(20, logprobs=2)
    expected = answer(run(make_engine(model), [1, 2], params)[0])
    monkeypatch.setattr(decode_threads, "FEWEST", 1)
    engine = make_engine(model, num_threads=2)
    fused = worker_of(engine).model.fused
    counts = set()
    monkeypatch.setattr(fused, "_run", lambda *a, f=fused._run: counts.add(a[-1]) or f(*a))
    assert answer(run(engine, [1, 2], params)[0]) == expected
    assert counts == {1, 2}
