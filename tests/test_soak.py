"""What the soak benchmark times, counted instead: objects, calls and characters."""

import gc
import random
import sys
from collections import Counter

import numpy as np
import pytest

from benchmarks import soak
from nanoserve import SamplingParams
from nanoserve.text.codec import standalone_text
from nanoserve.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json
from tests.helpers import assert_idle, greedy, run, worker_of


@pytest.fixture
def build(make_engine, tmp_path):
    soak.save_model(tmp_path)
    return lambda **options: make_engine(tmp_path, load_format="dummy", block_size=16, **options)


def reachable(engine):
    """How many objects and entries the engine holds, outside its model."""
    seen, queue, entries = {id(worker_of(engine))}, [engine], 0
    while queue:
        held = queue.pop()
        own = type(held).__module__.startswith("nanoserve")
        if id(held) not in seen and (own or type(held).__module__ in ("builtins", "collections")):
            seen.add(id(held))
            if own or (hasattr(held, "__len__") and not isinstance(held, str | bytes | type)):
                entries += 1 if own else len(held)
                queue += gc.get_referents(held)
    return entries


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": True, "prefix_cache_eviction": "lfu"},
        {"speculative_model": "ngram", "num_speculative_tokens": 2, "kv_policy": "a_shape"},
    ],
    ids=["overlap", "drafts and a policy"],
)
def test_an_idle_engine_keeps_nothing_of_its_requests(build, options):
    engine, rng, held = build(num_blocks=12, **options), random.Random(0), []
    for token in range(engine.session.limits.vocab_size):  # each token's text is remembered, once
        standalone_text(engine.get_tokenizer(), token)
    for requests in (50, 200):
        soak.churn(engine, requests, rng)
        assert_idle(engine)
        engine.reset_prefix_cache()
        run(engine, [1] * 191, greedy(1))  # which leaves every block with the same content
        held.append(reachable(engine))
    assert engine.stats.preemptions > 0 and held[0] == held[1]


def lines_run(work):
    """Of the package. Unlike time, this is the same in every run."""
    counts = Counter()

    def count(frame, event, _):
        counts[event] += 1
        return count if "nanoserve" in frame.f_globals.get("__name__", "") else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return counts["line"]


def test_a_step_does_no_more_for_a_long_queue(build):
    def lines(waiting):
        engine = build(num_blocks=64, max_num_seqs=4)
        for i in range(waiting):
            engine.add_request([i % 200] * 20, greedy(2))
        return lines_run(lambda: [engine.step() for _ in range(4)] and engine.abort_request("15"))

    assert lines(20) == lines(2000) > 0


def test_a_late_token_with_stop_strings_costs_what_an_early_one_does(build, monkeypatch):
    decode = Tokenizer.decode
    decoded = []

    def counting(self, ids, *args, **keywords):
        decoded.append(np.size(ids))
        return decode(self, ids, *args, **keywords)

    monkeypatch.setattr(Tokenizer, "decode", counting)
    params = SamplingParams(max_tokens=None, stop=["aa!", "b!"], allowed_token_ids=[64], seed=0)
    stream = build(num_blocks=64).stream("a", params)

    def take(count):
        decoded.clear()
        return lines_run(lambda: [next(stream) for _ in range(count)]), sum(decoded)

    next(stream)
    early = take(32)
    assert len([next(stream) for _ in range(320)]) == 320
    assert take(32) == early


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    encode, lengths = Tokenizer.encode, []

    def counting(self, text, *args, **keywords):
        lengths.append(len(text))
        return encode(self, text, *args, **keywords)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return lengths


@pytest.mark.parametrize("form", ["text", "chunks", "many chunks", "chat"])
def test_megabytes_are_refused_after_tokenising_only_their_start(build, tokenised, form):
    engine, text = build(num_blocks=2048), "The sea. " * 400_000
    assert len(text) < 128 * engine.max_model_len  # its longest token would make it fit
    prompts = {"text": text, "chunks": {"chunks": ["a", text]}}
    prompts["many chunks"] = {"chunks": [text[:900]] * 4000}
    with pytest.raises(ValueError, match="too long"):
        if form == "chat":
            engine.chat([{"role": "user", "content": text}])
        else:
            engine.generate(prompts[form])
    assert 0 < sum(tokenised) < len(text) / 50


def test_a_text_of_long_tokens_that_just_fits_is_taken(make_engine, tmp_path):
    word = "=" * 127  # slices cut it, into more tokens than the whole text has
    added = {"257": {"content": word, "special": False}}
    edit_json(soak.save_model(tmp_path) / "tokenizer_config.json", added_tokens_decoder=added)
    edit_json(tmp_path / "config.json", vocab_size=258)
    engine = make_engine(tmp_path, load_format="dummy", max_model_len=2001)
    engine.abort_request(engine.add_request(word * 2000, greedy(1)))
    assert engine.step().finished[0].prompt_token_ids == [257] * 2000
