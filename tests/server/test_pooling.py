"""Embeddings and reranking, over HTTP, in batch files and from the command line."""

import base64
import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import openai
import pytest

from nanoserve import Engine, cli
from nanoserve.cli.server import _start_engine
from nanoserve.server import app, pooling
from nanoserve.server.limits import MAX_CHOICES, MAX_INPUTS
from nanoserve.server.template_defaults import TemplateDefaults
from tests.checkpoints import edit_json, spoil
from tests.lora import adapters
from tests.pooling import checkpoints
from tests.pooling.checkpoints import LENGTH, RERANKING_TEMPLATE, TEXTS
from tests.server.serving import (
    CHAT,
    HELLO,
    MODEL,
    OPTIONS,
    TEXT,
    held_up,
    refusal,
    serve,
    stepping_only_until,
    wait_for,
)

EMBED = "/v1/embeddings"
RERANK = "/v1/rerank"
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
QUESTION = {"query": "why", "documents": ["no", "because", "Hello!", "because"]}
DAMAGED = checkpoints.VOCABULARY.index("~")  # its embedding has a NaN
SPOILT = [0, DAMAGED, 2]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = checkpoints.save_encoder(tmp_path_factory.mktemp("embedder"))
    checkpoints.save_modules(folder, prompts={"query": "query: "})
    return spoil(folder, "embeddings.word_embeddings.weight", (DAMAGED, 0))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return checkpoints.save_encoder(tmp_path_factory.mktemp("reranker"), labels=1)


@pytest.fixture(scope="module")
def vectors(embedder):
    """What Python gives, from an engine apart from the server's."""
    with Engine(embedder, **OPTIONS) as engine:
        yield lambda *texts, **options: vectors_of(engine, *texts, **options)


@pytest.fixture(scope="module")
def ranking(reranker):
    with Engine(reranker, **OPTIONS) as engine:
        return ranking_of(engine)


@pytest.fixture(scope="module")
def embedding(embedder):
    with serve(Engine(embedder, **OPTIONS), max_queue=MAX_CHOICES + 1) as running:
        yield running


@pytest.fixture(scope="module")
def reranking(reranker):
    with serve(Engine(reranker, **OPTIONS)) as running:
        yield running


def vectors_of(engine, texts, **options):
    return [out.embedding.tolist() for out in engine.embed(texts, use_tqdm=False, **options)]


def ranking_of(engine, **options):
    outputs = engine.score(*QUESTION.values(), use_tqdm=False, **options)
    results = [{"index": i, "relevance_score": out.score} for i, out in enumerate(outputs)]
    return sorted(results, key=lambda result: result["relevance_score"], reverse=True)


def vectors_in(body):
    assert [item["index"] for item in body["data"]] == list(range(len(body["data"])))
    return [item["embedding"] for item in body["data"]]


@pytest.mark.parametrize("given", ["Hello", TEXTS, [0, 9, 2], [[0, 9, 2], [0, 2]]])
@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # the client asks for base64
def test_the_openai_client_gets_the_engines_bits(embedding, vectors, given, form):
    reply = embedding.client.embeddings.create(model=MODEL, input=given, user="me", **form)
    assert vectors_in(reply.model_dump()) == vectors(given)


def test_a_reply_has_openais_schema_and_is_counted_and_logged(embedding, caplog):
    caplog.set_level("INFO", "nanoserve")
    before = embedding.metric("request_seconds_count")
    body = embedding.answer(EMBED, {"input": ["ab", "cde"]})
    reply = openai.types.CreateEmbeddingResponse.model_validate(body, strict=True)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MODEL, 9, 9)
    assert embedding.metric("request_seconds_count") == before + 2
    wait_for(lambda: "prompt=9 cached=0 generated=0" in caplog.text)


def test_the_options_are_those_of_python(embedding, vectors):
    options = {"dimensions": 8, "prompt_name": "query", "truncate_prompt_tokens": 12}
    asked = {"input": "x" * 90, "encoding_format": "base64", "cache_salt": "s", **options}
    (text,) = vectors_in(embedding.answer(EMBED, asked))
    assert [np.frombuffer(base64.b64decode(text), "<f4").tolist()] == vectors("x" * 90, **options)


def test_a_text_that_is_too_long_is_named_with_the_way_to_truncate_it(embedding):
    with pytest.raises(openai.BadRequestError, match=r"text 1.*truncate_prompt_tokens") as caught:
        embedding.client.embeddings.create(model=MODEL, input=["a", "x" * LENGTH])
    assert caught.value.code == "context_length_exceeded"


def test_bad_embedding_requests_are_refused_by_their_cause(embedding):
    for body, cause in [
        ({"input": None}, "input is required"),
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "text 1: it is empty"),
        ({"input": ["a", {"prompt": "b"}]}, "input 1 must be text or token ids"),
        ({"input": 5}, "input 0 must be text or token ids"),
        ({"input": [0, 1.5]}, "token id must be an integer"),
        ({"input": [10**30]}, "the vocabulary is"),
        ({"input": "\ud800"}, "lone surrogate"),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, "from 1 to 2048"),
        ({"dimensions": 49}, "dimensions must be from 1 to 48"),
        ({"encoding_format": "int8"}, "float, base64"),
        ({"prompt_name": "passage"}, "one of query"),
        ({"cache_salt": "s" * 1025}, "over the limit"),
        ({"truncate": True}, "use truncate_prompt_tokens"),
        ({"add_special_tokens": False}, "'add_special_tokens' is not supported"),
    ]:
        status, message = refusal(embedding, EMBED, {"input": "a"} | body)
        assert status == 400 and cause in message
    assert refusal(embedding, EMBED, {"input": "a", "model": "other"})[0] == 404


@pytest.mark.parametrize("path", [EMBED, *pooling.RERANK])
def test_each_route_has_the_key_the_host_check_and_the_limit_on_bodies(embedding, path):
    assert refusal(embedding, path, {}, {})[0] == 401
    assert refusal(embedding, path, {}, {"Host": "example.org"})[0] == 403
    huge = {"x-api-key": embedding.settings["api_key"], "Content-Length": str(2**23)}
    assert refusal(embedding, path, b"", huge)[0] == 413


def test_a_vector_that_is_not_finite_fails_only_its_own_request(embedding, vectors):
    status, message = refusal(embedding, EMBED, {"input": [[0, 2]] * MAX_CHOICES + [SPOILT]})
    assert status == 500 and message.startswith(f"input {MAX_CHOICES}: the model gave non-finite")
    assert vectors_in(embedding.answer(EMBED, {"input": "a"})) == vectors("a")
    embedding.wait_until_idle()


def test_the_longest_list_is_answered_in_order(embedding, vectors):
    texts = list(map(str, range(MAX_INPUTS)))
    body = embedding.answer(EMBED, {"input": texts, "dimensions": 4})
    assert vectors_in(body) == vectors(texts, dimensions=4)
    embedding.wait_until_idle()


def test_a_long_list_leaves_room_in_the_queue_and_ends_when_its_client_leaves(embedding):
    embedding.wait_until_idle()
    before = embedding.metric("prompt_tokens_total")
    with (
        stepping_only_until(embedding.engine, 1),
        closing(embedding.send(EMBED, {"input": [[5]] * MAX_INPUTS})),
    ):
        wait_for(lambda: embedding.metric("prompt_tokens_total") > before)
        assert embedding.metric("open_choices") == MAX_CHOICES
        with closing(embedding.send(EMBED, {"input": [5]})):
            wait_for(lambda: embedding.metric("open_choices") == MAX_CHOICES + 1)
            assert refusal(embedding, EMBED, {"input": "a"})[0] == 429
    embedding.wait_until_idle()
    assert embedding.metric("prompt_tokens_total") - before <= MAX_CHOICES + 1


def test_each_model_says_what_it_can_do(served, embedding, reranking):
    chat = {"messages": HELLO, "max_tokens": 2}
    for server, path, body, ability in [
        (embedding, TEXT, {"prompt": "a"}, EMBED),
        (embedding, TEXT, {"prompt": [5], "stream": True}, EMBED),
        (embedding, CHAT, chat, EMBED),
        (embedding, "/v1/responses", {"input": "a"}, EMBED),
        (embedding, "/v1/messages", chat, EMBED),
        (embedding, "/v1/messages/count_tokens", {"messages": HELLO}, EMBED),
        (embedding, RERANK, QUESTION, EMBED),
        (reranking, EMBED, {"input": "a"}, RERANK),
        (reranking, CHAT, chat, RERANK),
        (served, EMBED, {"input": "a"}, CHAT),
    ]:
        status, text = server.ask(path, body)
        assert status == 400 and ability in json.loads(text)["error"]["message"]


def test_an_encoder_has_the_routes_that_compute_nothing(embedding):
    assert embedding.ask("/health")[0] == 200
    assert embedding.client.models.retrieve(MODEL).max_model_len == LENGTH
    assert embedding.answer("/tokenize", {"prompt": "a"})["tokens"] == [0, 4, 2]
    assert embedding.answer("/detokenize", {"tokens": [4]}) == {"prompt": "a"}


@pytest.mark.parametrize("path", pooling.RERANK)
def test_documents_come_back_by_score_and_ties_by_index(reranking, ranking, path):
    body = reranking.answer(path, QUESTION | {"model": MODEL, "top_n": 9})
    texts = QUESTION["documents"]
    assert [result["index"] for result in ranking] != [0, 1, 2, 3]
    assert body["results"] == [r | {"document": {"text": texts[r["index"]]}} for r in ranking]
    assert body["usage"] == {"prompt_tokens": 46, "total_tokens": 46}


def test_documents_may_be_objects_and_the_reply_may_be_short(reranking, ranking):
    objects = [{"text": text} for text in QUESTION["documents"]]
    asked = QUESTION | {"documents": objects, "top_n": 2, "return_documents": False}
    assert reranking.answer(RERANK, asked)["results"] == ranking[:2]


def test_bad_reranking_requests_are_refused_by_their_cause(reranking):
    for body, cause in [
        ({"query": None}, "query is required"),
        ({"query": ""}, "query is empty"),
        ({"query": ["a"]}, "query must be a string"),
        ({"documents": []}, "from 1 to 2048"),
        ({"documents": "a"}, "documents must be a list"),
        ({"documents": ["a", [5]]}, "document 1 must be a string"),
        ({"documents": [{}]}, "the text of document 0"),
        ({"documents": [{"text": "a", "image": "b"}]}, "'image' in document 0"),
        ({"documents": ["a", "x" * LENGTH]}, "document 1: with its query, it is too long"),
        ({"top_n": -1}, "top_n must be at least 0"),
        ({"top_k": 1}, "use top_n"),
        ({"query": " " * 3000, "documents": ["a"] * 2000}, "have 6,002,000 bytes"),
    ]:
        status, message = refusal(reranking, RERANK, QUESTION | body)
        assert status == 400 and cause in message


def test_small_bodies_with_much_to_tokenise_take_turns_and_hold_up_nobody(reranking):
    heavy = {"query": "a" + " " * 2**16, "documents": ["a"] * 5}
    with held_up(app, "parse_pooling", lambda *args: args[2]["query"] != "why") as waiting:
        connections = [reranking.send(RERANK, heavy) for _ in range(9)]
        wait_for(lambda: waiting)
        assert len(reranking.answer(RERANK, QUESTION)["results"]) == 4
        assert len(waiting) == 1
        for connection in connections:
            connection.close()


def test_a_model_with_several_labels_cannot_rank(tmp_path):
    with serve(Engine(checkpoints.save_encoder(tmp_path, labels=3), **OPTIONS)) as running:
        status, message = refusal(running, RERANK, QUESTION)
    assert status == 400 and "gives 3 labels" in message


def test_a_decoder_embeds_with_the_adapter_that_was_read_at_the_start(tmp_path):
    folder = checkpoints.save_embedding_decoder(tmp_path / "model")
    adapter = adapters.random_for(folder, 0)
    copy = shutil.copytree(adapter.lora_path, tmp_path / "copy")
    engine = Engine(folder, **OPTIONS, enable_lora=True)
    expected = {
        "sql": vectors_of(engine, "abc", lora_request=adapter),
        MODEL: vectors_of(engine, "abc"),
    }
    assert expected["sql"] != expected[MODEL]
    with serve(engine, adapters=[replace(adapter, lora_name="sql", lora_path=copy)]) as running:
        shutil.rmtree(copy)
        for name, vector in expected.items():
            body = running.answer(EMBED, {"model": name, "input": "abc"})
            assert (body["model"], vectors_in(body)) == (name, vector)


def test_a_decoder_reranks_with_the_template_of_the_flag(tmp_path, embedding):
    folder = checkpoints.save_decoder(tmp_path)
    (folder / "modules.json").write_text(
        json.dumps(
            [
                {"type": "sentence_transformers.models.Transformer"},
                {"type": "sentence_transformers.models.LogitScore", "path": "1"},
            ]
        )
    )
    (folder / "1").mkdir()
    edit_json(folder / "1" / "config.json", true_token_id=5, false_token_id=6)
    engine = Engine(folder, **OPTIONS)
    expected = ranking_of(engine, chat_template=RERANKING_TEMPLATE)
    template = TemplateDefaults(RERANKING_TEMPLATE)
    with serve(engine, template=template) as running:
        assert running.answer(RERANK, QUESTION | {"return_documents": False})["results"] == expected
    with pytest.raises(ValueError, match=r"--chat-template: .* It is an embedding model"):
        template.check(embedding.engine)


def test_the_servers_budget_has_room_for_an_encoders_longest_text(tmp_path):
    checkpoints.save_encoder(tmp_path, max_position_embeddings=300)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=300)
    with _start_engine(str(tmp_path), OPTIONS) as engine:
        assert len(vectors_of(engine, [5] * 300)) == 1


@pytest.mark.parametrize("command", [["generate", "a"], ["chat"]])
def test_commands_that_generate_say_what_an_encoder_can_do(embedder, command, capsys):
    assert cli.main([*command, "-m", str(embedder), *FLAGS]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.splitlines()[-1].startswith(f"nanoserve: error: {embedder} cannot generate.")


@pytest.fixture
def batch(tmp_path):
    """Runs the command, and gives its status and each line's body or error."""

    def run(model, *lines):
        source = tmp_path / "in.jsonl"
        target = tmp_path / "out.jsonl"
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        status = cli.main(["batch", str(source), "-o", str(target), "-m", str(model), *FLAGS])
        records = [json.loads(line) for line in target.read_text().splitlines()]
        records.sort(key=lambda record: record["custom_id"])
        return status, [record["error"] or record["response"]["body"] for record in records]

    return run


def test_a_batch_embeds_and_resumes(batch, embedder, vectors, tmp_path):
    many = list(map(str, range(MAX_CHOICES + 1)))
    lines = [
        {"method": "POST", "url": EMBED, "body": {"input": many}},
        {"input": "a", "dimensions": 8.0},  # as a data frame writes it
        {"input": SPOILT},
        {"input": "x" * LENGTH},
        {"prompt": "a"},
    ]
    _, (long, short, *errors) = batch(embedder, *lines)
    assert (vectors_in(long), vectors_in(short)) == (vectors(many), vectors("a", dimensions=8))
    codes = ["server_error", "context_length_exceeded", "invalid_request"]
    assert [error["code"] for error in errors] == codes
    assert "cannot generate" in errors[-1]["message"]

    target = tmp_path / "out.jsonl"
    target.write_bytes(target.read_bytes()[:-9])
    status, resumed = batch(embedder, *lines)
    assert status == 0 and resumed[2:] == errors
    assert list(map(vectors_in, resumed[:2])) == [vectors_in(long), vectors_in(short)]


def test_a_batch_reranks(batch, reranker, ranking):
    asked = QUESTION | {"return_documents": False}
    status, bodies = batch(reranker, {"url": RERANK, "body": asked}, asked)
    assert status == 0 and [body["results"] for body in bodies] == [ranking, ranking]


def test_a_batch_is_not_resumed_with_another_pooling(batch, embedder, tmp_path, capsys):
    folder = shutil.copytree(embedder, tmp_path / "model")
    lines = [{"input": "a"}, {"input": "b"}]
    batch(folder, *lines)
    target = tmp_path / "out.jsonl"
    target.write_text(target.read_text().splitlines(keepends=True)[0])
    checkpoints.save_modules(folder, ["cls_token"], prompts={"query": "query: "})
    assert batch(folder, *lines)[0] == 1
    assert "has changed, in pooling/1_Pooling/config.json" in capsys.readouterr().err

    note = tmp_path / "out.jsonl.resume"  # as an older version wrote it
    files = json.loads(note.read_text())["model_files"]
    edit_json(note, model_files={k: v for k, v in files.items() if not k.startswith("pooling/")})
    status, bodies = batch(folder, *lines)
    assert (status, len(bodies)) == (0, 2)
