"""The official client gets what the engine gives, whole or streamed."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from nanoserve import Engine, SamplingParams
from tests import checkpoints
from tests.checkpoints import CURSED, spoil
from tests.helpers import greedy, run
from tests.server.serving import HELLO, MODEL, OPTIONS, TEXT, events, refusal, serve


def joined(chunks, index, read):
    return [item for c in chunks for own in c.choices if own.index == index for item in read(own)]


@pytest.mark.parametrize("prompt", ["Héllo", [5, 6, 7], ["one", "two"], [[1, 2], [3]]])
def test_completions_equal_the_engines_whole_and_streamed(client, oracle, prompt):
    settings = {"n": 2, "seed": 7, "max_tokens": 24, "top_p": 0.9, "presence_penalty": 0.5}
    outputs = run(oracle, prompt, SamplingParams(**settings, top_k=50, logit_bias={64: 3}))
    expected = [part for output in outputs for part in output.outputs]
    settings |= {"logit_bias": {"64": 3}, "extra_body": {"top_k": 50}}
    whole = client.completions.create(model=MODEL, prompt=prompt, **settings)
    chunks = list(client.completions.create(model=MODEL, prompt=prompt, stream=True, **settings))
    Completion.model_validate(whole.to_dict())
    assert len({part.text for part in expected}) == len(whole.choices) < len(chunks)
    for i, (part, choice) in enumerate(zip(expected, whole.choices, strict=True)):
        assert (choice.index, choice.text, choice.finish_reason) == (
            i,
            part.text,
            part.finish_reason,
        )
        assert "".join(joined(chunks, i, lambda c: c.text)) == part.text
        *going, last = joined(chunks, i, lambda c: [c.finish_reason])
        assert last == part.finish_reason and not any(going)
    read = sum(len(output.prompt_token_ids) for output in outputs)
    written = sum(len(part.token_ids) for part in expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (read, written)
    assert whole.usage.total_tokens == read + written


def test_chats_equal_the_engines_whole_and_streamed(client, oracle):
    params = SamplingParams(n=2, seed=3, max_tokens=16, logprobs=3)
    (output,) = oracle.chat([{"role": "system", "content": "a\nb"}, *HELLO], params, use_tqdm=False)
    parts = [{"type": "text", "text": text} for text in "ab"]
    request = {"model": MODEL, "messages": [{"role": "developer", "content": parts}, *HELLO]}
    request |= {"n": 2, "seed": 3, "max_completion_tokens": 16, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    with client.chat.completions.stream(**request) as stream:  # the client adds up the chunks
        gathered = stream.until_done().current_completion_snapshot.choices
    ChatCompletion.model_validate(whole.to_dict())
    assert len({ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    assert whole.usage.prompt_tokens == len(output.prompt_token_ids)
    for part, choice in zip(output.outputs, whole.choices, strict=True):
        assert choice.message.content == part.text
        assert "".join(joined(chunks, part.index, lambda c: c.delta.content)) == part.text
        first, *later = joined(chunks, part.index, lambda c: [c.delta.role])
        assert first == "assistant" and not any(later)
        assert gathered[part.index].logprobs.content == choice.logprobs.content
        rows = zip(part.token_ids, part.logprobs, choice.logprobs.content, strict=True)
        for token, row, entry in rows:
            assert (entry.token, entry.logprob) == (row[token].decoded_token, row[token].logprob)
            best = sorted((e.logprob for e in row.values()), reverse=True)[:3]
            assert [top.logprob for top in entry.top_logprobs] == best
            assert bytes(entry.bytes).decode(errors="replace") == entry.token


def test_a_stream_never_shows_its_stop_string(client, oracle):
    request = {"model": MODEL, "prompt": "a", "seed": 1, "max_tokens": 30}
    request["extra_body"] = {"allowed_token_ids": list(range(64, 90))}
    text = client.completions.create(**request).choices[0].text
    stop = text[10:13]
    whole = client.completions.create(**request, stop=["never", stop]).choices[0]
    chunks = client.completions.create(**request, stop=stop, stream=True)
    assert whole.text == "".join(joined(chunks, 0, lambda c: c.text)) == text[: text.index(stop)]
    assert whole.finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_echo_scores_the_prompt(client, oracle, max_tokens):
    letters = list(range(64, 90))
    params = greedy(max_tokens, logprobs=2, prompt_logprobs=2, allowed_token_ids=letters)
    (output,) = run(oracle, "né a", params)
    request = {"model": MODEL, "prompt": "né a", "max_tokens": max_tokens, "temperature": 0}
    request |= {"echo": True, "logprobs": 2, "extra_body": {"allowed_token_ids": letters}}
    (choice,) = client.completions.create(**request).choices
    (chunk,) = client.completions.create(**request, stream=True)
    assert chunk.choices == [choice] and choice.text == "né a" + output.text
    ids, scores = output.prompt_token_ids + output.token_ids, choice.logprobs
    rows = output.prompt_logprobs[1:] + output.logprobs
    actual = [row[token].logprob for token, row in zip(ids[1:], rows, strict=True)]
    assert scores.token_logprobs == [None, *actual] and scores.top_logprobs[0] is None
    best = [max(entry.logprob for entry in row.values()) for row in rows]
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == best
    assert scores.tokens == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", " ", "a", *output.text]
    assert scores.text_offset == [0, 0, 1, 1, 2, 3, *range(4, 4 + max_tokens)]


def test_streamed_echoes_and_scores_add_up_to_the_whole(client, oracle):
    request = {"model": MODEL, "prompt": oracle.get_tokenizer().encode("ab"), "seed": 2}
    for extra, read in [
        ({"echo": True}, lambda c: c.text),
        ({"logprobs": 1}, lambda c: zip(*c.logprobs.to_dict().values(), strict=True)),
    ]:
        (choice,) = client.completions.create(**request, **extra, max_tokens=12).choices
        chunks = client.completions.create(**request, **extra, max_tokens=12, stream=True)
        assert joined(chunks, 0, read) == list(read(choice))
        assert choice.text.startswith("ab") == ("echo" in extra)


def test_usage_is_streamed_only_on_request_in_a_last_chunk_without_choices(served):
    def ask(**fields):
        body = {"messages": HELLO, "max_tokens": 3, "seed": 0, **fields}
        status, text = served.ask("/v1/chat/completions", body)
        assert status == 200
        return text

    absent, false = json.loads(ask()), json.loads(ask(stream=False))
    assert absent["choices"] == false["choices"]
    for options in (None, {}, {"include_usage": False}):
        chunks = events(ask(stream=True, stream_options=options))
        assert chunks and all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    *chunks, last = events(ask(stream=True, stream_options={"include_usage": True}))
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], false["usage"])


def test_usage_counts_cached_tokens_within_one_salt(client):
    def cached(salt):
        request = {"prompt": [9] * 10, "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        return client.completions.create(model=MODEL, **request).usage.prompt_tokens_details

    assert [cached(salt).cached_tokens for salt in "aab"] == [0, 8, 0]


def test_defaults_are_the_models_and_chat_has_no_token_limit(tiny_copy):
    checkpoints.edit_json(tiny_copy / "generation_config.json", top_k=1, max_new_tokens=5)
    template = "{{ greeting }}" + checkpoints.TEMPLATE
    checkpoints.edit_json(tiny_copy / "tokenizer_config.json", chat_template=template)
    engine, variables = Engine(tiny_copy, **OPTIONS, max_model_len=60), {"greeting": "Hi. "}
    (text,) = run(engine, "a", greedy(5))
    (chat,) = engine.chat(HELLO, greedy(None), use_tqdm=False, chat_template_kwargs=variables)
    with serve(engine) as served:
        extra = {"ignore_eos": True}
        answer = served.client.completions.create(model=MODEL, prompt="a", extra_body=extra)
        assert (answer.choices[0].text, answer.usage.completion_tokens) == (text.text, 5)
        extra["chat_template_kwargs"] = variables
        answer = served.client.chat.completions.create(
            model=MODEL, messages=HELLO, extra_body=extra
        )
        assert (answer.choices[0].message.content, answer.usage.total_tokens) == (chat.text, 60)


def test_models_health_and_metrics(served, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id]
    assert served.ask("/health", None, {})[0] == 200
    names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    before = [served.metric(name) for name in names]
    served.ask("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True})
    assert [served.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 1]


def test_logits_that_are_not_finite_fail_only_their_request(tiny_copy):
    spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0))
    body = {"prompt": [1, CURSED], "max_tokens": 3, "logit_bias": {CURSED: -100}}
    with serve(Engine(tiny_copy, **OPTIONS)) as served:
        status, message = refusal(served, TEXT, body)
        assert status == 500 and "non-finite" in message
        (event,) = events(served.ask(TEXT, body | {"stream": True})[1])
        assert event["error"]["message"] == message
        assert served.answer(TEXT, body | {"prompt": [1, 2]})["usage"]["completion_tokens"] == 3
        assert served.ask("/health")[0] == 200
