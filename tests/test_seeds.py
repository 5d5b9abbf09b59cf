"""Engines that are given no seed draw different samples, and say how to draw them again."""

import logging
import random

from nanoserve import SamplingParams
from tests.helpers import run

FREE = SamplingParams(max_tokens=30, ignore_eos=True, temperature=5)


def samples(engine, params=FREE):
    return [output.token_ids for output in run(engine, [[1], [1]], params)]


def test_each_engine_has_a_new_seed_that_repeats_its_samples(make_engine, caplog, monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.SystemRandom().getrandbits)  # as outside tests
    with caplog.at_level(logging.INFO):
        first, second = (make_engine(backend="reference", seed=None) for _ in range(2))
    drawn = samples(first)
    assert drawn != samples(second) and drawn[0] != drawn[1]
    assert f"the seed is {first.seed}." in caplog.text
    assert samples(make_engine(backend="reference", seed=first.seed)) == drawn


def test_a_requests_seed_outranks_the_engines(make_engine):
    first, second = (make_engine(backend="reference", seed=None) for _ in range(2))
    seeded = SamplingParams(max_tokens=30, ignore_eos=True, seed=7)
    assert samples(first, seeded) == samples(second, seeded)
