"""Vectors and scores against sentence-transformers; options and states against transformers."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

from tests import checkpoints as decoders
from tests.checkpoints import edit_json
from tests.gpu.device import triton_device
from tests.helpers import greedy, random_ids
from tests.pooling import checkpoints
from tests.pooling.checkpoints import LENGTH, RERANKING_TEMPLATE, TEXTS
from tests.pooling.helpers import assert_near, scores, vectors

LONG = "some words " * LENGTH


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("sentence_transformers")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_an_encoders_vectors(make_engine, oracle, tmp_path, family, backend):
    model = checkpoints.save_embedder(tmp_path, family)
    ours = vectors(make_engine(model, backend=backend), [*TEXTS, LONG], truncate_prompt_tokens=-1)
    assert ours.dtype == np.float32
    assert_near(ours, oracle.SentenceTransformer(str(model)).encode([*TEXTS, LONG]))


@pytest.mark.gpu_sim
def test_triton_runs_encoders(make_engine, cross_encoder):
    engine = make_engine(cross_encoder, backend="triton", device=triton_device(), block_size=16)
    assert_near(scores(engine, "q", TEXTS[:2]), scores(make_engine(cross_encoder), "q", TEXTS[:2]))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        ["cls_token"],
        ["lasttoken"],
        ["weightedmean_tokens"],
        ["max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "cls_token"],
    ],
    ids="+".join,
)
def test_poolings_and_prompts(make_engine, oracle, embedder_copy, flags, include_prompt):
    prompts = {"query": "q: "}
    checkpoints.save_modules(embedder_copy, flags, False, prompts, include_prompt=include_prompt)
    edit_json(embedder_copy / "config_sentence_transformers.json", default_prompt_name="query")
    edit_json(embedder_copy / "sentence_bert_config.json", do_lower_case=True, max_seq_length=20)
    engine, theirs = make_engine(embedder_copy), oracle.SentenceTransformer(str(embedder_copy))
    for options in ({}, {"prompt": "Other "}):
        ours = vectors(engine, TEXTS, truncate_prompt_tokens=-1, **options)
        assert_near(ours, theirs.encode(TEXTS, **options))


def test_the_files_may_cut_vectors_and_texts(make_engine, oracle, embedder_copy):
    edit_json(embedder_copy / "config_sentence_transformers.json", truncate_dim=16)
    edit_json(embedder_copy / "sentence_bert_config.json", tokenizer_args={"model_max_length": 8})
    ours = vectors(make_engine(embedder_copy), TEXTS, truncate_prompt_tokens=-1)
    assert_near(ours, oracle.SentenceTransformer(str(embedder_copy)).encode(TEXTS))


def test_what_sentence_transformers_saves_today_loads(make_engine, oracle, embedder, tmp_path):
    oracle.SentenceTransformer(str(embedder)).save(str(tmp_path), create_model_card=False)
    assert (vectors(make_engine(tmp_path), TEXTS) == vectors(make_engine(embedder), TEXTS)).all()


def test_a_decoder_pools_its_last_token(make_engine, oracle, embedding_decoder):
    engine = make_engine(embedding_decoder, max_num_batched_tokens=7)
    theirs = oracle.SentenceTransformer(str(embedding_decoder))
    assert_near(vectors(engine, TEXTS), theirs.encode(TEXTS))
    queries = vectors(engine, TEXTS, prompt_name="query", dimensions=10)
    cut = {"truncate_dim": 10, "normalize_embeddings": True}
    assert_near(queries, theirs.encode(TEXTS, prompt_name="query", **cut))
    assert engine.stats.cached_tokens >= 4 * 24  # the prompt was computed once


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("bert", 3), ("xlm-roberta", 1)])
def test_a_cross_encoders_scores(make_engine, oracle, tmp_path, family, labels):
    model = checkpoints.save_encoder(tmp_path, family, labels)
    engine, theirs = make_engine(model), oracle.CrossEncoder(str(model))
    for query in ("which?", LONG):
        ours = scores(engine, query, [*TEXTS, LONG], truncate_prompt_tokens=-1)
        assert_near(ours, theirs.predict([(query, text) for text in [*TEXTS, LONG]]))


def test_a_decoder_that_answers_yes_or_no(make_engine, oracle, tmp_path):
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    base = checkpoints.save_decoder(tmp_path / "base")
    edit_json(base / "tokenizer_config.json", chat_template=RERANKING_TEMPLATE)
    first = Transformer(str(base), transformer_task="text-generation")
    theirs = oracle.CrossEncoder(modules=[first, LogitScore(true_token_id=5, false_token_id=9)])
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    engine, query = make_engine(tmp_path / "saved"), "a query that fills some blocks"
    assert_near(scores(engine, query, TEXTS), theirs.predict([(query, text) for text in TEXTS]))
    computed = engine.stats.prompt_tokens - engine.stats.cached_tokens
    assert computed < len(query) + sum(len(text) + 20 for text in TEXTS)  # the query only once


def oracle_probabilities(model, prompt, endings):
    totals = []
    for ending in endings:
        rows = decoders.oracle_logprobs(model, prompt + ending)[len(prompt) - 1 : -1]
        totals.append(rows[range(len(ending)), ending].sum())
    return torch.stack(totals).softmax(0)


@pytest.mark.parametrize("prompt", ["Is it so? " * 5, [{"role": "user", "content": "Is it so?"}]])
def test_the_probabilities_of_options(make_engine, tiny, prompt):
    engine, options = make_engine(), ["ab", "ac", "é", "abd"]
    (output,) = engine.choose(prompt, options, use_tqdm=False)
    ids = output.prompt_token_ids
    generate = make_engine().generate if isinstance(prompt, str) else make_engine().chat
    assert ids == generate(prompt, greedy(1), use_tqdm=False)[0].prompt_token_ids
    endings = [engine.get_tokenizer().encode(x, add_special_tokens=False) for x in options]
    assert list(output.probabilities) == options
    assert_near(list(output.probabilities.values()), oracle_probabilities(tiny, ids, endings))
    computed = engine.stats.prompt_tokens - engine.stats.cached_tokens
    assert computed <= len(ids) + sum(4 + len(ending) for ending in endings)  # one prefill
    (again,) = engine.choose(prompt, options, use_tqdm=False)
    assert again.probabilities == output.probabilities
    assert again.num_cached_tokens >= len(ids) - 4


@pytest.mark.parametrize("name", ["tiny", "embedder"])
def test_hidden_states(make_engine, request, name):
    model, ids = request.getfixturevalue(name), [token + 4 for token in random_ids(30)]
    engine = make_engine(model)
    theirs = transformers.AutoModel.from_pretrained(model)(torch.tensor([ids])).last_hidden_state
    for _ in range(2):  # the second time, a decoder has the KV in its cache
        assert_near(engine.hidden_states(ids), theirs[0].detach())


REAL_TEXTS = [text[: 30 * i**2] for i, text in enumerate(list(topics.values())[:9], 1)]
REAL_TEXTS += ["Grüße aus Köln, 你好 🙂", "  spaces  "]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embedding_models(make_engine, oracle, name):
    theirs = oracle.SentenceTransformer(name).encode(REAL_TEXTS)
    assert_near(vectors(make_engine(name), REAL_TEXTS, truncate_prompt_tokens=-1), theirs)
    by_default = make_engine(name, kv_cache_dtype="auto", block_size=None)
    ours = vectors(by_default, REAL_TEXTS, truncate_prompt_tokens=-1)
    assert (ours * theirs).sum(1).min() > 0.9999


@pytest.mark.hub
def test_a_real_cross_encoder(make_engine, oracle):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How do I use assert?"
    theirs = oracle.CrossEncoder(name).predict([(query, text) for text in REAL_TEXTS])
    assert_near(scores(make_engine(name), query, REAL_TEXTS, truncate_prompt_tokens=-1), theirs)
