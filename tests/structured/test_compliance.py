"""Replies fit the three protocols: their published schemas, and the types of their own clients.

llm-comply brings the schemas and a suite of requests. It talks only to the server that it is given.
"""

import json
from dataclasses import replace
from functools import cache
from importlib.resources import files

import anthropic
import openai
import pytest
from llm_comply import ComplianceConfig, SpecLoader, runner
from llm_comply.http import close_client
from llm_comply.tests import get_tests
from pydantic import TypeAdapter

from nanoserve import Engine
from nanoserve.server import app
from tests.server.serving import CHAT, KEY, MODEL, OPTIONS, serve
from tests.structured.models import ASK, LAMP, saying, tools

pytestmark = pytest.mark.filterwarnings("ignore:jsonschema.RefResolver:DeprecationWarning")

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
SPEC_FILES = {
    "open-responses": "openresponses.json",
    "openai-chat": "openai_chat.json",
    "anthropic": "anthropic.json",
}
# Images are refused, and a request without a model gets the one that is served.
KNOWN_FAILURES = {
    "open-responses": {"image-input", "error-handling"},
    "openai-chat": {"chat-image-input", "chat-error-handling"},
    "anthropic": {"anth-image-input"},
}
LAMP_TOOL = {"type": "function", "name": "lamp", "parameters": LAMP}
BODIES = {
    CHAT: {"messages": ASK, "tools": tools("lamp"), "logprobs": True, "top_logprobs": 1},
    RESPONSES: {"input": "Hi", "tools": [LAMP_TOOL], "reasoning": {"effort": "high"}},
    MESSAGES: {"messages": ASK, "tools": [{"name": "lamp", "input_schema": LAMP}]},
}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def served(marked):
    with serve(Engine(marked, **OPTIONS, backend="reference", num_blocks=1200)) as running:
        yield running


@cache
def spec(protocol):
    return SpecLoader(str(files("llm_comply") / "specs" / SPEC_FILES[protocol]))


@cache
def adapter(kind):
    return TypeAdapter(kind)


def assert_is(kind, value):
    """By themselves, the clients build their objects without checking them."""
    adapter(kind).validate_python(value, strict=True)


def data_of(stream):
    lines = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def assert_chat_fits(whole, events):
    assert_is(openai.types.chat.ChatCompletion, whole)
    assert spec("openai-chat").validate(whole, "CreateChatCompletionResponse") == []
    for event in events:
        assert_is(openai.types.chat.ChatCompletionChunk, event)
        # llm-comply's reader lets a field be null, but not a field that also has an enum.
        for choice in event["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        assert spec("openai-chat").validate(event, "CreateChatCompletionStreamResponse") == []


def assert_responses_fit(whole, events):
    assert_is(openai.types.responses.Response, whole)
    assert spec("open-responses").validate(whole, "ResponseResource") == []
    for event in events:
        assert_is(openai.types.responses.ResponseStreamEvent, event)
        # OpenAI says `reasoning_text` where Open Responses says `reasoning`.
        event["type"] = event["type"].replace("reasoning_text", "reasoning")
        assert spec("open-responses").validate_sse_event(event["type"], event) == []


def assert_messages_fit(whole, events):
    assert_is(anthropic.types.Message, whole)
    assert spec("anthropic").validate(whole, "Message") == []
    for event in events:
        if event != {"type": "ping"}:  # neither has a type for it
            assert_is(anthropic.types.RawMessageStreamEvent, event)
            assert spec("anthropic").validate(event, "MessageStreamEvent") == []


@pytest.mark.parametrize("protocol", SPEC_FILES)
def test_llm_comply_fails_only_on_images_and_a_missing_model(served, protocol):
    config = ComplianceConfig(f"http://127.0.0.1:{served.port}/v1", KEY, MODEL)
    suite = runner.TestRunner(config, [], spec(protocol))
    failures = {}
    for case in get_tests(protocol):
        script = call("get_weather", location="X") if "tool" in case.id else "Hi"
        if case.skip_reason:  # it would skip the cases on reasoning, for the model's name
            script = "<think>Hm</think>Hi"
        with saying(served.engine, script):
            result = suite.run_one(replace(case, skip_reason=None))
        if result.errors:
            failures[case.id] = result.errors
        assert not result.warnings or case.id == "compact-response"  # a route that we lack
    close_client()
    assert failures.keys() == KNOWN_FAILURES[protocol], failures


@pytest.mark.parametrize("limit", [99, 40], ids=["finished", "cut in the call"])
@pytest.mark.parametrize(
    ("path", "assert_fits"),
    [(CHAT, assert_chat_fits), (RESPONSES, assert_responses_fit), (MESSAGES, assert_messages_fit)],
)
def test_reasoning_text_and_calls_fit_the_protocol(served, path, assert_fits, limit):
    body = BODIES[path] | {"max_output_tokens" if path == RESPONSES else "max_tokens": limit}
    with saying(served.engine, "<think>Hm</think>Ok" + call("lamp", on=True)):
        whole = served.answer(path, body)
        _, stream = served.ask(path, body | {"stream": True})
    assert "Hm" in str(whole) and "Ok" in str(whole)
    assert_fits(whole, data_of(stream))


def test_every_form_of_call_and_keep_alive_fits_openais_types(served, monkeypatch):
    monkeypatch.setattr(app, "MAX_SILENCE", 0)
    offered = [
        {"type": "namespace", "name": "a", "description": "A", "tools": [LAMP_TOOL]},
        {"type": "custom", "name": "b"},
        {"type": "tool_search", "execution": "client"},
    ]
    script = "Ok" + call("a__lamp", on=True) + call("b", input="x") + call("tool_search", q="y")
    with saying(served.engine, script):
        _, stream = served.ask(RESPONSES, {"input": "Hi", "tools": offered, "stream": True})
    events = data_of(stream)
    kinds = [item["type"] for item in events[-1]["response"]["output"]]
    assert kinds == ["message", "function_call", "custom_tool_call", "tool_search_call"]
    distinct = {json.dumps(event | {"sequence_number": 0}): event for event in events}
    for event in distinct.values():
        assert_is(openai.types.responses.ResponseStreamEvent, event)


def test_errors_fit_the_protocol(served):
    for path in (CHAT, RESPONSES):
        refusal = json.loads(served.ask(path, {})[1])
        assert spec("openai-chat").validate(refusal, "ErrorResponse") == []
        assert_is(openai.types.ErrorObject, refusal["error"])
    form = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "boolean"}}}
    with saying(served.engine, "tree"):  # after "tr", the form leaves no token
        _, responses = served.ask(RESPONSES, {"input": "Hi", "text": form, "stream": True})
        body = {"messages": ASK, "max_tokens": 9, "output_config": form, "stream": True}
        _, messages = served.ask(MESSAGES, body)
    assert_is(openai.types.responses.ResponseFailedEvent, data_of(responses)[-1])
    refusals = [served.ask(MESSAGES, {}), served.ask(MESSAGES, {}, {})]
    assert [status for status, _ in refusals] == [400, 401]
    for error in [data_of(messages)[-1], *(json.loads(text) for _, text in refusals)]:
        assert spec("anthropic").validate(error, "ErrorResponse") == []
        assert_is(anthropic.types.ErrorResponse, error)
