"""The three protocols, through OpenAI's and Anthropic's own clients."""

import json
from contextlib import closing
from itertools import pairwise

import anthropic
import openai
import pytest

from nanoserve import Engine
from nanoserve.cli import main
from nanoserve.features.structured import matcher
from tests.server.serving import CHAT, KEY, MODEL, OPTIONS, SHORT, TEXT, held_up, serve, wait_for
from tests.structured.models import ASK, LAMP, saying, tools
from tests.structured.test_outputs import Home
from tests.structured.test_tools import HERMES

TURNS = [f"<think>Dark.</think>One moment.{HERMES}\n{HERMES}", HERMES, "It is on."]
CALL_COUNTS, ON = [2, 1, 0], {"on": True}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def served(marked):
    with serve(Engine(marked, **OPTIONS, num_blocks=4000)) as running:
        yield running


@pytest.fixture
def claude(served):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{served.port}", api_key=KEY, max_retries=0
    ) as client:
        yield client


def assert_each_turn_reuses_the_last(usages):
    """Each has a prompt's length, and how much of it was cached."""
    for (before, _), (_, cached) in pairwise(usages):
        assert cached > before - OPTIONS["block_size"]


def test_parse_with_a_pydantic_class(served, claude):
    client, shared = served.client, {"model": MODEL, "extra_body": NO_THINKING | {"seed": 3}}
    chat = client.chat.completions.parse(messages=ASK, response_format=Home, **shared)
    response = client.responses.parse(input="Hi", text_format=Home, **shared)
    assert isinstance(response.output_parsed, Home)
    assert chat.choices[0].message.parsed == response.output_parsed
    form = {"format": {"type": "json_schema", "schema": Home.model_json_schema()}}
    message = claude.messages.create(messages=ASK, max_tokens=200, output_config=form, **shared)
    assert Home.model_validate_json(message.content[0].text) == response.output_parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(messages=ASK, response_format=Home, max_tokens=3, **shared)


def test_a_streamed_tool_loop_of_chat_completions(served):
    messages, usages, completions = list(ASK), [], served.client.chat.completions
    request = {"model": MODEL, "messages": messages, "tools": tools("lamp")}
    for text, count in zip(TURNS, CALL_COUNTS, strict=True):
        with saying(served.engine, text):
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                streamed = stream.get_final_completion()
            (whole,) = completions.create(**request).choices
        (choice,), usage = streamed.choices, streamed.usage
        assert choice.finish_reason == whole.finish_reason == ("tool_calls" if count else "stop")
        calls, same = (
            [(c.id, c.function.name, json.loads(c.function.arguments)) for c in m.tool_calls or ()]
            for m in (choice.message, whole.message)
        )
        assert calls == same and [call[1:] for call in calls] == [("lamp", ON)] * count
        assert choice.message.content == (whole.message.content or "")
        for name in ("reasoning", "reasoning_content"):
            thoughts = {getattr(m, name, None) for m in (choice.message, whole.message)}
            assert thoughts == {"Dark." if count == 2 else None}
        messages.append(choice.message)
        messages += [{"role": "tool", "tool_call_id": call[0], "content": "ok"} for call in calls]
        usages.append((usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens))
    assert_each_turn_reuses_the_last(usages)


def test_a_streamed_tool_loop_of_responses(served):
    items, usages, responses = (
        [{"role": "developer", "content": "Help."}, *ASK],
        [],
        served.client.responses,
    )
    offered = [{"type": "function", "name": "lamp", "parameters": LAMP}, {"type": "web_search"}]
    request = {"model": MODEL, "input": items, "tools": offered, "instructions": "Be brief."}
    request |= {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    kinds = [["reasoning", "message", *["function_call"] * 2], ["function_call"], ["message"]]
    for text, expected in zip(TURNS, kinds, strict=True):
        with saying(served.engine, text):
            with responses.stream(**request) as stream:
                events, response = list(stream), stream.get_final_response()
            whole = responses.create(**request)
        openai.types.responses.Response.model_validate(whole.to_dict())
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (
            [item.type for item in response.output]
            == [item.type for item in whole.output]
            == expected
        )
        deltas = (event.delta for event in events if event.type == "response.output_text.delta")
        assert "".join(deltas) == response.output_text == whole.output_text
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            assert json.loads(call.arguments) == ON
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": "ok"})
        usages.append(
            (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens)
        )
    assert_each_turn_reuses_the_last(usages)
    cut = responses.create(model=MODEL, input="Hi", max_output_tokens=1, temperature=0)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_streamed_tool_loop_of_messages(served, claude):
    messages, usages = list(ASK), []
    request = {
        "model": MODEL,
        "messages": messages,
        "tools": [{"name": "lamp", "input_schema": LAMP}],
    }
    kinds = [["thinking", "text", *["tool_use"] * 2], ["tool_use"], ["text"]]
    for turn, (text, expected) in enumerate(zip(TURNS, kinds, strict=True)):
        lines = f"x-anthropic-billing-header: cch={turn}", "Be brief."
        request["system"] = [{"type": "text", "text": line} for line in lines]
        with saying(served.engine, text):
            with claude.messages.stream(**request, max_tokens=10_000) as stream:
                message = stream.get_final_message()
            whole = claude.messages.create(**request, max_tokens=10_000)
        anthropic.types.Message.model_validate(whole.to_dict())
        assert [b.to_dict() for b in message.content] == [b.to_dict() for b in whole.content]
        assert [block.type for block in message.content] == expected
        calls, usage = (
            [block for block in message.content if block.type == "tool_use"],
            message.usage,
        )
        assert all(call.input == ON for call in calls)
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        length = claude.messages.count_tokens(**request).input_tokens
        assert length == usage.input_tokens + usage.cache_read_input_tokens
        usages.append((length, usage.cache_read_input_tokens))
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "image"}]}
            for call in calls
        ]
        messages += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
    assert_each_turn_reuses_the_last(usages)


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_finished(served):
    request = {"model": MODEL, "messages": ASK, "tools": tools("lamp"), "stop": ": t"}
    with saying(served.engine, HERMES):
        whole = served.client.chat.completions.create(**request)
        *_, last = served.client.chat.completions.create(**request, stream=True)
    assert whole.choices[0].finish_reason == last.choices[0].finish_reason == "stop"


def test_anthropics_other_options(served, claude):
    request = {"model": MODEL, "max_tokens": 99, "thinking": {"type": "disabled"}}
    choice = {
        "tools": [{"name": "lamp", "input_schema": LAMP}],
        "tool_choice": {"type": "tool", "name": "lamp"},
    }
    (call,) = claude.messages.create(messages=ASK, **request, **choice).content
    assert call.input.keys() == {"on"}
    begun = [*ASK, {"role": "assistant", "content": "One,"}]
    with saying(served.engine, " two, three"):
        message = claude.messages.create(messages=begun, stop_sequences=[","], **request)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " two",
        "stop_sequence",
        ",",
    )
    long = [{"role": "user", "content": "a" * 9000}]
    assert claude.messages.count_tokens(model=MODEL, messages=long).input_tokens > 9000


def test_errors_come_in_each_protocols_own_form(served, claude):
    request = {"model": MODEL, "max_tokens": 5, "messages": ASK}
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for client, changes, kind, cause in [
        (claude.with_options(api_key="wrong"), {}, "authentication_error", "API key"),
        (claude, {"model": "other"}, "not_found_error", "not served here"),
        (claude, {"messages": image}, "invalid_request_error", "'image' is not supported"),
        (
            claude,
            {"messages": [{"role": "user", "content": "a" * 9000}]},
            "invalid_request_error",
            "prompt is too long",
        ),
        (claude, {"container": "c", "stream": True}, "invalid_request_error", "container"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
            client.messages.create(**request | changes)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
    with pytest.raises(openai.BadRequestError, match="nothing is stored") as caught:
        served.client.responses.create(model=MODEL, input="Hi", previous_response_id="r")
    assert caught.value.param == "previous_response_id"
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").responses.create(model=MODEL, input="Hi")
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
    with pytest.raises(openai.BadRequestError, match="not supported"):
        served.client.chat.completions.create(model=MODEL, messages=ASK, response_format=form)


def test_a_failure_in_the_middle_of_a_stream(served, claude):
    form = {"type": "json_schema", "schema": {"type": "boolean"}}
    with saying(served.engine, "tree"):
        request = {"model": MODEL, "stream": True}
        *_, last = served.client.responses.create(input="Hi", text={"format": form}, **request)
        assert last.type == "response.failed" and last.response.error.message
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(
                claude.messages.create(
                    messages=ASK, max_tokens=9, output_config={"format": form}, **request
                )
            )


@pytest.mark.parametrize(
    "path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens", CHAT]
)
def test_values_of_the_wrong_type_are_never_a_fault_of_the_server(served, path):
    body = {"input": ASK} if "responses" in path else {"messages": ASK}
    body["max_output_tokens" if "responses" in path else "max_tokens"] = 1
    names = [
        *body,
        "tools",
        "tool_choice",
        "system",
        "instructions",
        "text",
        "thinking",
        "reasoning",
    ]
    names += ["output_config", "response_format", "structured_outputs", "stop_sequences"]
    item = {
        "role": "user",
        "type": "function",
        "name": [],
        "content": [{"type": "tool_use"}],
        "json": 1,
    }
    for name in names:
        for value in (5, "", [[]], [{}], {"type": []}, {"format": 1}, item, [item]):
            status, text = served.ask(path, body | {name: value})
            assert status in (200, 400), (name, value, text)


def test_others_are_answered_while_a_grammar_compiles(served):
    body = SHORT | {"structured_outputs": {"regex": "x|held"}, "max_tokens": 9}
    with held_up(matcher, "LLMatcher") as compiling:
        slow = served.send(TEXT, body)
        wait_for(lambda: compiling)
        assert served.answer(TEXT, SHORT)
    with closing(slow):
        assert json.load(slow.getresponse())["choices"][0]["text"] in ("x", "held")


def test_a_batch_file(marked, tmp_path):
    line = {"messages": ASK, "max_tokens": 99, **NO_THINKING}
    forms = [{"structured_outputs": {"choice": ["yes"]}}, {"structured_outputs": {"regex": "("}}]
    forms.append({"tools": tools("lamp"), "tool_choice": "required", "parallel_tool_calls": False})
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(line | form) + "\n" for form in forms))
    assert (
        main(["batch", str(source), "-o", str(target), "-m", str(marked), "--num-threads=1"]) == 0
    )
    chosen, bad, called = sorted(
        map(json.loads, target.read_text().splitlines()), key=lambda r: r["id"]
    )
    assert chosen["response"]["body"]["choices"][0]["message"]["content"] == "yes"
    assert "unclosed" in bad["error"]["message"]
    assert called["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"


def test_cors_is_off_unless_an_origin_is_named(served, marked):
    def allowed(server, origin):
        with closing(server.send("/v1/models", None, {"Origin": origin})) as connection:
            return connection.getresponse().getheader("access-control-allow-origin")

    assert allowed(served, "https://a.example") is None
    with serve(Engine(marked, **OPTIONS), origins=["https://a.example"]) as open_server:
        assert allowed(open_server, "https://a.example") == "https://a.example"
        assert allowed(open_server, "https://b.example") is None
