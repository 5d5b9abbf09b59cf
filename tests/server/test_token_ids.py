"""Token ids over HTTP: as prompts, in replies, and from /tokenize and /detokenize."""

import json

import pytest

from nanoserve import SamplingParams
from nanoserve.server.limits import MAX_BODY, MAX_DETOKENIZED
from tests.helpers import run
from tests.server.serving import CHAT, HELLO, KEY, TEXT, events, refusal

SAMPLING = {"seed": 3, "max_tokens": 7, "n": 2, "ignore_eos": True}
WITH_IDS = SAMPLING | {"return_token_ids": True}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def streamed(served, path, body):
    """The chunks, and the parts of each choice."""
    chunks, parts = events(served.ask(path, body | {"stream": True})[1]), {}
    for chunk in chunks:
        for part in chunk["choices"]:
            parts.setdefault(part["index"], []).append(part)
    return chunks, [parts[index] for index in sorted(parts)]


def joined(parts):
    return [token for part in parts for token in part["token_ids"]]


@pytest.mark.parametrize("extra", [{}, {"echo": True}, {"echo": True, "logprobs": 1}])
@pytest.mark.parametrize("prompts", [["é", "abc"], [[5, 258, 0], [70]]])
def test_a_completion_returns_the_ids_that_the_model_read_and_wrote(served, oracle, prompts, extra):
    outputs = run(oracle, prompts, SamplingParams(**SAMPLING))
    expected = [(o.prompt_token_ids, c.token_ids) for o in outputs for c in o.outputs]
    body = WITH_IDS | extra | {"prompt": prompts}
    whole = served.answer(TEXT, body)["choices"]
    assert [(choice["prompt_token_ids"], choice["token_ids"]) for choice in whole] == expected
    _, choices = streamed(served, TEXT, body)
    assert [(parts[0]["prompt_token_ids"], joined(parts)) for parts in choices] == expected
    assert not any("prompt_token_ids" in part for parts in choices for part in parts[1:])


def test_a_chat_returns_its_prompts_ids_once(served, oracle):
    (output,) = oracle.chat(HELLO, SamplingParams(**SAMPLING), use_tqdm=False)
    expected, body = [c.token_ids for c in output.outputs], WITH_IDS | {"messages": HELLO}
    whole = served.answer(CHAT, body)
    (first, *later), choices = streamed(served, CHAT, body)
    assert whole["prompt_token_ids"] == first["prompt_token_ids"] == output.prompt_token_ids
    assert [c["token_ids"] for c in whole["choices"]] == list(map(joined, choices)) == expected
    assert later and not any("prompt_token_ids" in chunk for chunk in later)


def test_ids_are_sent_only_on_request(served):
    for path, body in [(TEXT, {"prompt": "a"}), (CHAT, {"messages": HELLO})]:
        status, text = served.ask(path, SAMPLING | body)
        assert status == 200 and "token_ids" not in text
        assert "return_token_ids" in refusal(served, path, body | {"return_token_ids": "yes"})[1]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "é<end>"},
        {"prompt": "ab", "add_special_tokens": False},
        {"prompt": "abcdef", "truncate_prompt_tokens": 3},
        {"messages": HELLO},
        {"messages": HELLO, "add_generation_prompt": False},
        {"messages": HELLO, "truncate_prompt_tokens": 4},
        {"messages": HELLO, "tools": [TOOL], "tool_choice": "none"},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}, *HELLO]},
        {
            "messages": [*HELLO, {"role": "assistant", "content": "W"}],
            "continue_final_message": True,
        },
    ],
)
def test_tokenize_gives_the_ids_that_generating_uses(served, body):
    body = body | {"max_tokens": 1, "return_token_ids": True}
    reply = served.answer(TEXT if "prompt" in body else CHAT, body)
    ids = (reply["choices"][0] if "prompt" in body else reply)["prompt_token_ids"]
    expected = {"count": len(ids), "max_model_len": 1024, "tokens": ids, "token_strs": None}
    assert served.answer("/tokenize", body) == expected


@pytest.mark.parametrize("text", ["", "é<end>\n", "long " * 20_000], ids=len)
def test_text_of_any_length_survives_the_way_there_and_back(served, text):
    found = served.answer("/tokenize", {"prompt": text, "return_token_strs": True})
    tokenizer = served.engine.get_tokenizer()
    assert found["token_strs"] == tokenizer.tokenize(text, add_special_tokens=True)
    assert served.answer("/detokenize", {"tokens": found["tokens"]}) == {"prompt": f"<s>{text}"}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "either prompt or messages"),
        ("/tokenize", {"prompt": ["a"]}, "prompt must be a string"),
        ("/tokenize", {"prompt": "\ud800"}, "surrogate"),
        ("/tokenize", {"prompt": "a", "add_special_token": False}, "add_special_token"),
        ("/tokenize", {"prompt": "a", "return_token_strs": 1}, "return_token_strs"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": HELLO * 2049}, "limit is 2048"),
        ("/detokenize", {}, "tokens is required"),
        ("/detokenize", {"tokens": "ab"}, "tokens must be a list"),
        ("/detokenize", {"tokens": [1, 259]}, "from 0 to 258, not 259"),
        ("/detokenize", {"tokens": [-1]}, "from 0 to 258, not -1"),
        ("/detokenize", {"tokens": [True]}, "must be an integer, not True"),
        ("/detokenize", {"tokens": [[1]]}, "must be an integer, not [1]"),
        ("/detokenize", {"tokens": [1], "prompt": "a"}, "'prompt' is not supported"),
        ("/detokenize", {"tokens": [1] * (MAX_DETOKENIZED + 1)}, f"limit is {MAX_DETOKENIZED}"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(served, path, body, cause):
    status, message = refusal(served, path, body)
    assert status == 400 and cause in message


@pytest.mark.parametrize(
    ("path", "body"), [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]
)
def test_both_routes_have_the_key_the_model_and_the_size_limit(served, path, body):
    assert refusal(served, path, body, {})[0] == 401
    assert refusal(served, path, body | {"model": "other"})[0] == 404
    too_large = {"x-api-key": KEY, "Content-Length": str(MAX_BODY + 1)}
    assert refusal(served, path, json.dumps(body), too_large)[0] == 413


def test_tokenize_includes_the_schema_that_a_chat_with_tools_is_shown(served):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    body = {"messages": HELLO, "tools": [tool], "max_tokens": 1, "return_token_ids": True}
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}}}
    read = served.answer(CHAT, body | form)["prompt_token_ids"]
    assert served.answer("/tokenize", body | form)["tokens"] == read
    assert served.answer("/tokenize", body)["count"] < len(read)
