"""Bad requests get OpenAI's error with the cause in it, and harm nothing."""

import json

import openai
import pytest

from nanoserve.server.limits import MAX_BODY
from tests.server.serving import CHAT, HELLO, KEY, MODEL, TEXT, refusal

GOOD = {TEXT: {"prompt": "a", "max_tokens": 2}, CHAT: {"messages": HELLO, "max_tokens": 2}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD = [
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": []}, "empty"),
    (TEXT, {"prompt": None}, "prompt is required"),
    (TEXT, {"prompt": [259]}, "259"),
    (TEXT, {"prompt": [-1], "echo": True}, "-1"),
    (TEXT, {"prompt": [[1], [2], [259]], "max_tokens": 1000}, "prompt 2"),
    (TEXT, {"prompt": [1, "a"]}, "text or token ids"),
    (TEXT, {"prompt": {"prompt": "a"}}, "text or token ids"),
    (TEXT, {"prompt": "\ud800"}, "surrogate"),
    (TEXT, {"prompt": "a" * 1023}, "prompt 0 has 1024 tokens"),
    (TEXT, {"prompt": ["a", "a" * 100_000]}, "prompt 1 has 100000 characters"),
    (TEXT, {"logit_bias": {"259": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"x": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "limit is 1024"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"max_tokens": "5"}, "max_tokens"),
    (TEXT, {"max_tokens": 2.5}, "not 2.5"),
    (TEXT, {"n": 257}, "limit of 256"),
    (TEXT, {"n": 100, "prompt": ["a"] * 3}, "limit of 256"),
    (TEXT, {"stop": ["a"] * 17}, "limit is 16"),
    (TEXT, {"stop": "a" * 257}, "limit of 256"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"cache_salt": 1}, "cache_salt"),
    (TEXT, {"cache_salt": "a" * 1025}, "limit of 1024"),
    (TEXT, {"use_beam_search": True}, "use_beam_search"),
    (TEXT, {"priority": 1}, "priority"),
    (TEXT, {"add_special_tokens": "no"}, "add_special_tokens"),
    (TEXT, {"continue_final_message": True}, "continue_final_message"),
    (TEXT, {"stream_options": []}, "stream_options"),
    (TEXT, {"suffix": "z"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"temprature": 0}, "temprature"),
    (TEXT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "use tools in a chat"),
    (CHAT, {"tools": [{}], "tool_choice": "auto"}, "the name in each of tools"),
    (CHAT, {"guided_json": {}}, "use structured_outputs"),
    (CHAT, {"functions": [{}], "tool_choice": "none"}, "set function_call to 'none'"),
    (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "exclude each other"),
    (CHAT, {"add_generation_prompt": "yes"}, "add_generation_prompt"),
    (CHAT, {"reasoning_effort": 3}, "reasoning_effort"),
    (CHAT, {"add_special_tokens": True}, "'add_special_tokens'"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "'chat_template' is"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, {"messages": IMAGE}, "image_url"),
    (CHAT, {"messages": []}, "empty"),
    (CHAT, {"messages": "hi"}, "messages"),
    (CHAT, {"messages": [HELLO]}, "message"),
    (CHAT, {"messages": [{"role": "user"}]}, "content"),
    (CHAT, {"messages": HELLO * 2049}, "limit is 2048"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
    (CHAT, {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_calls"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template' in chat_"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "'messages' in chat_template_kwargs"),
]


@pytest.mark.parametrize(("path", "fields", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_request_gets_400_and_the_next_succeeds(served, path, fields, cause):
    generated = served.metric("generated_tokens_total")
    for stream in (False, True):
        status, message = refusal(served, path, GOOD[path] | fields | {"stream": stream})
        assert status == 400 and cause in message
    assert served.metric("generated_tokens_total") == generated
    assert served.ask(path, GOOD[path])[0] == 200


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_gets_400(served, body):
    status, message = refusal(served, TEXT, body)
    assert status == 400 and "JSON" in message


@pytest.mark.parametrize("length", [1023, 100_000])
def test_a_long_prompt_gets_the_words_that_langchain_and_litellm_look_for(served, length):
    text = "a" * length
    chat = {"messages": [{"role": "user", "content": text}]}
    for path, body in [(TEXT, {"prompt": text}), (TEXT, {"prompt": [1] * 1024}), (CHAT, chat)]:
        status, answer = served.ask(path, body)
        error = json.loads(answer)["error"]
        assert (status, error["code"]) == (400, "context_length_exceeded")
        words = "prompt is too long: this model's maximum context length is 1024 tokens"
        assert error["message"].startswith(words)


def test_harmless_fields_change_nothing(served):
    plain = GOOD[CHAT] | {"seed": 0, "max_tokens": 8}
    harmless = {"user": "u", "tools": [], "tool_choice": "auto", "store": False, "metadata": {}}
    harmless |= {"response_format": {"type": "text"}, "stop": None, "n": None, "audio": None}
    answers = [json.loads(served.ask(CHAT, body)[1]) for body in (plain, plain | harmless)]
    assert answers[0]["choices"] == answers[1]["choices"]


def test_other_spellings_of_a_greedy_request_are_taken(served):
    plain = {"prompt": "a", "max_tokens": 12, "n": 2}
    spellings = {"temperature": 0}, {"top_p": 0}, {"top_k": 1, "best_of": 2, "logprobs": False}
    first, *others = (json.loads(served.ask(TEXT, plain | own)[1])["choices"] for own in spellings)
    assert others == [first, first]


def test_extreme_values_that_are_legal_are_answered(served):
    for name in ("top_k", "max_tokens", "seed"):
        value = 2**64 - 1 if name == "seed" else 10**30
        assert served.ask(TEXT, GOOD[TEXT] | {"prompt": [1] * 1020, name: value})[0] == 200


def test_a_large_body_gets_413_declared_or_not(served):
    declared = {"Authorization": f"Bearer {KEY}", "Content-Length": str(MAX_BODY + 1)}
    assert refusal(served, TEXT, b"", declared)[0] == 413  # without waiting for it
    assert refusal(served, TEXT, iter([b" " * MAX_BODY, b" "]))[0] == 413
    assert served.ask(TEXT, json.dumps(GOOD[TEXT]).ljust(MAX_BODY))[0] == 200


def test_the_key_guards_every_v1_route(served):
    routes = [(TEXT, GOOD[TEXT]), (CHAT, GOOD[CHAT]), ("/v1/models", None)]
    for path, body in [*routes, (f"/v1/models/{MODEL}", None)]:
        for wrong in ("", "Bearer ", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            assert refusal(served, path, body, {"Authorization": wrong} if wrong else {})[0] == 401
        assert served.ask(path, body)[0] == 200


def test_unknown_models_and_routes_get_openais_errors(served, client):
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        client.completions.create(model="other", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert refusal(served, "/v1/models/other")[0] == refusal(served, "/v1/files", {})[0] == 404
    assert refusal(served, TEXT)[0] == 405
