"""A text's result has the same bits however it is batched, and disturbs no other request."""

import asyncio
import random
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nanoserve import AsyncEngine
from nanoserve.support.host import usable_cores
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of
from tests.pooling import checkpoints
from tests.pooling.checkpoints import LENGTH
from tests.pooling.helpers import assert_near, scores, vectors

rng = random.Random(0)
TEXTS = ["".join(rng.choices("abc d", k=rng.randint(1, 50))) + "e" for _ in range(40)]
SETTINGS = [
    {"num_threads": usable_cores(), "block_size": 16},
    {"max_num_batched_tokens": LENGTH, "max_model_len": LENGTH, "async_scheduling": True},
    {"num_blocks": LENGTH // 4 + 1, "max_model_len": LENGTH, "scheduling_policy": "priority"},
]


@pytest.mark.parametrize(
    "lossy", [{}, {"kv_cache_dtype": "auto"}, {"quantization": "int8"}], ids=str
)
@pytest.mark.parametrize("name", ["embedder", "embedding_decoder", "cross_encoder"])
def test_alone_and_in_any_batch(make_engine, request, name, lossy):
    def results(engine, texts):
        return scores(engine, "q", texts) if name == "cross_encoder" else vectors(engine, texts)

    model = request.getfixturevalue(name)
    engine = make_engine(model, enable_prefix_caching=False, **lossy)
    alone = np.concatenate([results(engine, [text]) for text in TEXTS])
    assert_near(alone, results(make_engine(model), TEXTS), 0.05)
    for options in SETTINGS:
        engine = make_engine(model, **lossy, **options)
        assert (results(engine, TEXTS) == alone).all()
        assert (results(engine, TEXTS[::-1]) == alone[::-1]).all()
        assert_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_beside_requests_that_generate_and_preempt(make_engine, overlap):
    ids, params = random_ids(30), greedy(30, logprobs=1, prompt_logprobs=1)
    roomy = make_engine()
    (expected,) = run(roomy, ids[:17], params)
    engine = make_engine(num_blocks=13, max_num_batched_tokens=3, async_scheduling=overlap)
    engine.add_request(ids[:17], params)
    assert engine.hidden_states(ids).equal(roomy.hidden_states(ids))
    assert engine.stats.preemptions
    while not (finished := engine.step().finished):
        pass
    assert list(map(answer, finished)) == [answer(expected)]


def test_a_failed_step_loses_no_rows(make_engine):
    engine, ids = make_engine(max_num_batched_tokens=8), random_ids(30)
    expected = engine.hidden_states(ids)
    worker = worker_of(engine)
    forward, calls = worker.forward, iter(range(100))

    def interrupted(batch):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return forward(batch)

    worker.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        engine.hidden_states(ids)
    assert_idle(engine)
    assert engine.hidden_states(ids).equal(expected)


def test_threads_share_an_engine(make_engine, embedder):
    engine, found = make_engine(embedder), {}
    work = [lambda i=i: found.update({i: vectors(engine, TEXTS[i::4])}) for i in range(4)]
    threads = [threading.Thread(target=each) for each in work]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((found[i] == vectors(engine, TEXTS)[i::4]).all() for i in range(4))


def test_the_async_engine_gives_the_same(make_engine, embedder, cross_encoder, tiny):
    async def ask(model, name, *arguments):
        async with AsyncEngine(model, kv_cache_dtype="float32") as engine:
            return await getattr(engine, name)(*arguments)

    embedded = [out.outputs.embedding for out in asyncio.run(ask(embedder, "embed", TEXTS))]
    assert (embedded == vectors(make_engine(embedder), TEXTS)).all()
    scored = [out.outputs.score for out in asyncio.run(ask(cross_encoder, "score", "q", TEXTS))]
    assert (scored == scores(make_engine(cross_encoder), "q", TEXTS)).all()
    engine = make_engine()
    (choice,) = asyncio.run(ask(tiny, "choose", "q", ["a", "b"]))
    assert choice.probabilities == engine.choose("q", ["a", "b"])[0].probabilities
    assert asyncio.run(ask(tiny, "hidden_states", "abc")).equal(engine.hidden_states("abc"))


def test_new_weights_reach_the_classifier(make_engine, tmp_path):
    model = checkpoints.save_encoder(tmp_path, labels=2)
    engine = make_engine(model)
    before = scores(engine, "q", TEXTS[:3])
    engine.sleep()
    engine.wake_up()
    bias = load_file(model / "model.safetensors")["classifier.bias"]
    engine.update_weights({"classifier.bias": bias + torch.tensor([1.0, 0.0])})
    assert_near(scores(engine, "q", TEXTS[:3]) - before, [[1, 0]] * 3)
