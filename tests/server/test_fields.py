"""The fields and headers that real clients send get an answer, and mean what they do in Python."""

import http.client
import json

import pytest

from nanoserve import Engine
from tests import checkpoints
from tests.helpers import greedy
from tests.server.serving import CHAT, HELLO, OPTIONS, SHORT, TEXT, post, serve

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
TOOL = {"name": "weather", "parameters": {"type": "object"}}
WITHOUT_EFFECT = [
    {"stop": ""},
    {"stop": ["", "never"]},
    {"stop": []},
    {"reasoning_effort": "low", "verbosity": "high"},
    {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "none"},
    {"functions": [TOOL], "function_call": "none"},
    {"use_beam_search": False, "length_penalty": 1.0, "early_stopping": False, "best_of": 1},
    {"spaces_between_special_tokens": False, "request_id": "r", "priority": 0},
    {"include_reasoning": True, "return_token_ids": False, "detokenize": True},
]


@pytest.mark.parametrize("fields", WITHOUT_EFFECT, ids=lambda fields: next(iter(fields)))
def test_a_field_without_effect_gets_the_ordinary_answer(served, fields):
    for path, plain in [(TEXT, GREEDY | {"prompt": "a"}), (CHAT, GREEDY | {"messages": HELLO})]:
        expected, found = (served.answer(path, body) for body in (plain, plain | fields))
        assert found["choices"] == expected["choices"]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "Well<end>assistant: "),
        ({"add_generation_prompt": False}, "Well<end>"),
        ({"continue_final_message": True}, "Well"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "Well"),
    ],
)
def test_a_chat_ends_as_it_does_in_python(served, oracle, options, ending):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    (output,) = oracle.chat(messages, greedy(8), use_tqdm=False, **options)
    answer = served.answer(CHAT, GREEDY | {"messages": messages} | options)
    assert output.prompt.endswith(ending)
    assert answer["usage"]["prompt_tokens"] == len(output.prompt_token_ids)
    assert answer["choices"][0]["message"]["content"] == output.text


def test_add_special_tokens_decides_whether_a_prompt_gets_bos(served):
    body = {"prompt": "ab", "max_tokens": 0, "echo": True, "logprobs": 0}
    for add, tokens in [(True, ["<s>", "a", "b"]), (False, ["a", "b"])]:
        (choice,) = served.answer(TEXT, body | {"add_special_tokens": add})["choices"]
        assert choice["logprobs"]["tokens"] == tokens
        assert choice["logprobs"]["text_offset"][-2:] == [0, 1]


def test_the_template_sees_effort_documents_and_earlier_calls_but_no_forbidden_tool(tiny_copy):
    template = """{{ raise_exception([
        reasoning_effort | default(none), enable_thinking | default(none), documents, tools,
        messages[-1].tool_calls[0].function.arguments if messages[-1].tool_calls else none,
    ] | tojson) }}"""
    checkpoints.edit_json(tiny_copy / "tokenizer_config.json", chat_template=template)
    with serve(Engine(tiny_copy, **OPTIONS)) as served:

        def seen(**fields):
            message = json.loads(served.ask(CHAT, {"messages": HELLO} | fields)[1])["error"][
                "message"
            ]
            return json.loads(message[message.index("[") : message.rindex("]") + 1])

        assert seen(tools=[TOOL], tool_choice="none") == [None] * 5
        assert seen(reasoning_effort="high")[:2] == ["high", None]
        assert seen(reasoning_effort="none")[:2] == ["none", False]
        assert seen(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})[1]
        assert seen(documents=[{"text": "t"}])[2] == [{"text": "t"}]
        call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        history = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
        assert seen(messages=history)[4] == {"city": "Oslo"}
        call["function"]["arguments"] = '{"city": '  # as a model may write them
        assert seen(messages=history)[4] == '{"city": '


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_gets_the_ordinary_answer(tiny, monkeypatch, capfd, protocol):
    # Uvicorn takes these if httptools and websockets are installed. They must not be used.
    monkeypatch.setattr("uvicorn.protocols.http.auto.AutoHTTPProtocol", None)
    monkeypatch.setattr("uvicorn.protocols.websockets.auto.AutoWebSocketsProtocol", object)
    offer = f"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: {protocol}\r\nHTTP2-Settings: AAE\r\n"
    with serve(Engine(tiny, **OPTIONS)) as served, served.connect() as connection:
        expected = served.answer(TEXT, SHORT | GREEDY)["choices"]
        for _ in range(2):  # the connection stays usable
            connection.sendall(post(SHORT | GREEDY, headers=offer))
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert json.load(response)["choices"] == expected
    assert "WARNING" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "prompt", [{"prompt": "x" * 2000 + "abc"}, {"prompt": [70] * 2000}, {"messages": HELLO}]
)
def test_a_prompt_is_truncated_on_request(served, prompt):
    path = CHAT if "messages" in prompt else TEXT
    answer = served.answer(path, GREEDY | prompt | {"truncate_prompt_tokens": 3})
    assert answer["usage"]["prompt_tokens"] == 3


def test_an_echo_of_a_truncated_prompt_is_what_the_model_read(served):
    body = {"prompt": "xyzabc", "truncate_prompt_tokens": 3, "echo": True, "logprobs": 0}
    (choice,) = served.answer(TEXT, body | {"max_tokens": 0})["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("abc", [0, 1, 2])


def test_bad_words_and_a_kept_stop_string_work_over_http(served):
    a, b = served.engine.get_tokenizer().encode("ab", add_special_tokens=False)
    body = GREEDY | {"prompt": "a", "allowed_token_ids": [a, b, b + 1]}
    body["logit_bias"] = {a: 100, b: 50}

    def text(**fields):
        return served.answer(TEXT, body | fields)["choices"][0]["text"]

    assert (text(), text(bad_words=["aa"])) == ("a" * 8, "ab" * 4)
    assert text(stop="aaa", include_stop_str_in_output=True) == "aaa"
