"""Whatever a client sends, in any of the three protocols, is applied or refused."""

import json
from contextlib import closing

import anthropic
import pytest

from nanoserve import Engine
from nanoserve.server import app, messages, responses
from nanoserve.server.truncation import drop_oldest
from tests.server.serving import CHAT, KEY, MODEL, OPTIONS, serve, stepping_only_until, within
from tests.structured.models import ASK, LAMP, saying, tools
from tests.structured.test_compliance import LAMP_TOOL, MESSAGES, RESPONSES, call, data_of

CONTEXT = 1200
PLAIN = {
    CHAT: {"messages": ASK, "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": ASK, "max_tokens": 1},
}
HOME = {"type": "namespace", "name": "mcp__home", "description": "Indoors", "tools": [LAMP_TOOL]}
YARD = {"type": "namespace", "name": "mcp__yard__", "description": "", "tools": [LAMP_TOOL]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits", "format": GRAMMAR}
CLAUDE_LAMP = {"name": "lamp", "input_schema": LAMP}


@pytest.fixture(scope="module")
def served(marked):
    engine = Engine(marked, **OPTIONS, backend="reference", num_blocks=600, max_model_len=CONTEXT)
    with serve(engine) as running:
        yield running


@pytest.fixture
def claude(served):
    url = f"http://127.0.0.1:{served.port}"
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


def parsed(served, path, **fields):
    """The request that the engine was given."""
    requests = []
    prepare = app.prepare

    def note(engine, request):
        requests.append(request)
        return prepare(engine, request)

    with pytest.MonkeyPatch.context() as patch, saying(served.engine, ""):
        patch.setattr(app, "prepare", note)
        served.answer(path, PLAIN[path] | fields)
    return requests[0]


def prompt(served, path, **fields):
    ids = parsed(served, path, **fields).prompts[0]
    return served.engine.get_tokenizer().decode(ids, skip_special_tokens=False)


def refused(served, path, **fields):
    status, text = served.ask(path, PLAIN[path] | fields)
    assert status == 400, text
    return json.loads(text)["error"]["message"]


def output(served, script, **fields):
    """The items of a response, which must be the same when it is streamed."""
    body = {"input": "Hi"} | fields
    with saying(served.engine, script):
        whole = served.answer(RESPONSES, body)["output"]
        events = data_of(served.ask(RESPONSES, body | {"stream": True})[1])
    streamed = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item | {"id": 0} for item in streamed] == [item | {"id": 0} for item in whole]
    return whole


def result(kind, item, text):
    return {"type": kind, "call_id": item["call_id"], "output": text}


def test_calls_of_namespaces_and_custom_tools_come_back_in_their_form_and_go_in_again(served):
    offered = [HOME, YARD, PATCH]
    script = call("mcp__yard__lamp", on=True) + call("patch", input='+ "é"\n')
    lamp, patch = output(served, script, tools=offered)
    assert lamp.items() >= {"name": "lamp", "namespace": "mcp__yard__"}.items()
    assert (lamp["type"], json.loads(lamp["arguments"])) == ("function_call", {"on": True})
    assert (patch["type"], patch["input"]) == ("custom_tool_call", '+ "é"\n')
    assert "namespace" not in patch
    results = [
        result("function_call_output", lamp, "lit"),
        result("custom_tool_call_output", patch, "patched"),
    ]
    text = prompt(served, RESPONSES, tools=offered, input=[*ASK, lamp, patch, *results])
    shown = ["mcp__home__lamp", "Indoors", "Edits", "start: HUNK+", "lit", "patched"]
    shown += [call("mcp__yard__lamp", on=True), '{"input": "+ \\"é\\"\\n"}']
    assert [part for part in shown if part not in text] == []


def test_long_names_stay_apart_and_equal_ones_are_refused(served):
    members = [{"type": "function", "name": "b" * 99 + end} for end in "12"]
    body = {"input": "Hi", "tools": [HOME | {"name": "a" * 99, "tools": members}]}
    first, second = (tool["function"]["name"] for tool in responses.to_chat(body)["tools"])
    assert first != second and len(first) == 128
    twin = LAMP_TOOL | {"name": "mcp__home__lamp"}
    assert "two tools are named" in refused(served, RESPONSES, tools=[HOME, twin])


def test_a_custom_tool_never_gets_another_input_than_the_model_wrote(served):
    (item,) = output(served, call("patch", text="x"), tools=[PATCH])
    assert item["input"] == "x"
    (item,) = output(served, call("patch", a="x", b="y"), tools=[PATCH])
    assert '"a": "x", "b": "y"' in item["content"][0]["text"]
    cut = output(served, call("patch", input="x" * 20), tools=[PATCH], max_output_tokens=50)
    assert [item["type"] for item in cut] == ["message"]


def test_a_custom_tools_regex_is_enforced(served):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[ab]{3}|c"}}
    body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}}
    body |= {"seed": 0, "reasoning": {"effort": "none"}, "max_output_tokens": 99}
    text = served.answer(RESPONSES, body)["output"][-1]["input"]
    assert text == "c" or (len(text) == 3 and set(text) <= set("ab"))


def test_tools_that_arrive_in_the_conversation_can_be_called(served):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools"}
    (item,) = output(served, call("tool_search", query="light"), tools=[search])
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "light"})
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [HOME]}
    more = {"type": "additional_tools", "role": "developer", "tools": [HOME, YARD]}
    history = {"tools": [search], "input": [*ASK, item, found, more]}
    text = prompt(served, RESPONSES, **history)
    assert "Tools found: mcp__home__lamp" in text and "mcp__yard__lamp" in text
    (item,) = output(served, call("mcp__home__lamp", on=True), **history)
    assert item["namespace"] == "mcp__home"


@pytest.mark.parametrize(
    "entry",
    [
        {"type": "function", "name": "lamp", "namespace": "mcp__home"},
        {"type": "function", "name": "lamp"},
        {"type": "namespace", "name": "mcp__home"},
    ],
)
def test_only_allowed_tools_are_called(served, entry):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [entry]}
    body = {"input": "Hi", "tools": [PATCH, HOME], "tool_choice": choice, "seed": 0}
    body |= {"reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    assert served.answer(RESPONSES, body)["output"][-1]["namespace"] == "mcp__home"
    assert "not among the tools" in refused(served, RESPONSES, tools=[PATCH], tool_choice=choice)


def test_a_chat_calls_only_allowed_tools(served):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "lamp"}}]}
    body = {"messages": ASK, "tools": tools("note", "lamp"), "reasoning_effort": "none", "seed": 0}
    body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    (choice,) = served.answer(CHAT, body | {"parallel_tool_calls": False})["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["lamp"]


def test_a_choice_that_fits_two_tools_is_refused(served):
    choice = {"type": "function", "name": "lamp"}
    assert "several" in refused(served, RESPONSES, tools=[HOME, YARD], tool_choice=choice)


@pytest.mark.parametrize(
    ("path", "own", "search", "other"),
    [
        (RESPONSES, LAMP_TOOL, "web_search", "code_interpreter"),
        (MESSAGES, CLAUDE_LAMP, "web_search_20250305", "bash_20250124"),
    ],
)
def test_a_providers_tool_is_refused_unless_agents_always_add_it(served, path, own, search, other):
    assert "cannot run web_search" in prompt(served, path, tools=[own, {"type": search}])
    assert search in refused(served, path, tools=[{"type": search}])
    assert other in refused(served, path, tools=[own, {"type": other}])


@pytest.mark.parametrize("content", ["No such file", [{"type": "text", "text": "No such file"}]])
def test_the_model_sees_that_a_tool_failed(served, content):
    use = {"type": "tool_use", "id": "1", "name": "lamp", "input": {}}
    for is_error in (True, False):
        block = {"type": "tool_result", "tool_use_id": "1", "content": content}
        talk = [*ASK, {"role": "assistant", "content": [use]}]
        talk.append({"role": "user", "content": [block | {"is_error": is_error}]})
        text = prompt(served, MESSAGES, messages=talk)
        assert "No such file" in text and ("failed.\nNo such file" in text) == is_error


def test_text_in_every_kind_of_part_reaches_the_model(served):
    blocks = [
        {"type": "document", "title": "P1", "source": {"type": "text", "data": "P2"}},
        {"type": "search_result", "title": "P3", "source": "P4", "content": "P5"},
        {"type": "tool_reference", "tool_name": "P6"},
    ]
    use = {"type": "tool_use", "id": "1", "name": "lamp", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    talk = [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    lamp = CLAUDE_LAMP | {"input_examples": [{"on": "P7"}]}
    text = prompt(served, MESSAGES, messages=talk, tools=[lamp])
    declined = {"role": "assistant", "content": [{"type": "refusal", "refusal": "P8"}]}
    text += prompt(served, RESPONSES, input=[*ASK, declined, *ASK])
    text += prompt(served, CHAT, messages=[*ASK, {"role": "assistant", "refusal": "P9"}, *ASK])
    assert [number for number in range(1, 10) if f"P{number}" not in text] == []
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    assert responses.to_chat({"input": [thought]})["messages"][0]["reasoning"] == "Hm"


def test_truncation_drops_the_oldest_turns_and_leaves_room_to_answer(served):
    talk = []
    for turn in range(10):
        talk.append({"role": "user", "content": f"Q{turn}" + "q" * 90})
        talk.append({"role": "assistant", "content": f"A{turn}" + "a" * 90})
    fields = {"input": talk + ASK, "instructions": "Be brief.", "max_output_tokens": 400}
    assert "too long" in refused(served, RESPONSES, **fields)
    text = prompt(served, RESPONSES, **fields, truncation="auto")
    assert text.startswith("system: Be brief.<end>user: Q7") and "A9" in text
    assert "too long" in refused(served, RESPONSES, input="a" * CONTEXT, truncation="auto")
    assert "truncation" in refused(served, RESPONSES, truncation="middle")


@pytest.mark.parametrize(
    ("most", "kept"), [(11, "suatauattat"), (10, "suattat"), (6, "suat"), (1, "suat")]
)
@pytest.mark.parametrize("system", ["system", "developer"])
def test_truncation_keeps_the_task_and_parts_no_call_from_its_results(most, kept, system):
    roles = {"s": system, "u": "user", "a": "assistant", "t": "tool"}
    talk = [{"role": roles[letter]} for letter in "suatauattat"]
    rest = drop_oldest(talk, lambda some: len(some) <= most)
    assert "".join(message["role"][0] for message in rest) == kept.replace("s", system[0])


@pytest.mark.parametrize(
    ("arguments", "fields", "reason", "kept"),
    [
        ('{"on": true, "room": "attic"}', {"max_tokens": 55}, "max_tokens", '"ro'),
        ('{"on": true, "room": "attic"}', {"stop_sequences": ["tic"]}, "stop_sequence", '"at'),
        ('{"on": maybe so}', {}, "end_turn", "maybe so"),
        ('{"on": NaN}', {}, "end_turn", "NaN"),
        ("[1, 2]", {}, "end_turn", "[1, 2]"),
    ],
)
def test_messages_gives_a_broken_call_as_text(served, claude, arguments, fields, reason, kept):
    request = {"model": MODEL, "messages": ASK, "tools": [CLAUDE_LAMP], "max_tokens": 99} | fields
    script = f'<tool_call>\n{{"name": "lamp", "arguments": {arguments}}}\n</tool_call>'
    with saying(served.engine, script):
        whole = claude.messages.create(**request)
        with claude.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert [block.type for block in message.content] == ["text"]
        assert kept in message.content[0].text and message.stop_reason == reason


@pytest.mark.parametrize(
    ("path", "fields", "budget"),
    [
        (CHAT, {}, None),
        (CHAT, {"reasoning_effort": "low", "max_tokens": 100}, 25),
        (CHAT, {"reasoning_effort": "low", "thinking_token_budget": 7}, 7),
        (CHAT, {"reasoning": {"effort": "medium"}, "max_tokens": 100}, 50),
        (RESPONSES, {"reasoning": {"effort": "high"}, "max_output_tokens": 100}, 80),
        (RESPONSES, {"reasoning": {"effort": "none"}}, 0),
        (MESSAGES, {"output_config": {"effort": "low"}, "max_tokens": 100}, 25),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 16}}, 16),
        (MESSAGES, {"thinking": {"type": "disabled"}}, 0),
    ],
)
def test_efforts_and_budgets_become_the_engines_budget(served, path, fields, budget):
    assert parsed(served, path, **fields).params.thinking_token_budget == budget


def test_each_protocol_counts_the_tokens_of_reasoning(served):
    with saying(served.engine, "<think>Dark</think>Hi"):
        chat = served.answer(CHAT, {"messages": ASK})["usage"]
        response = served.answer(RESPONSES, {"input": "Hi"})["usage"]
        message = served.answer(MESSAGES, {"messages": ASK, "max_tokens": 99})["usage"]
    assert chat["completion_tokens_details"] == {"reasoning_tokens": 4}
    assert response["output_tokens_details"] == {"reasoning_tokens": 4}
    assert message["output_tokens_details"] == {"thinking_tokens": 4}


def test_a_budget_ends_the_reasoning(served, claude):
    thinking = {"type": "enabled", "budget_tokens": 16}
    begun = [*ASK, {"role": "assistant", "content": "<think>"}]
    message = claude.messages.create(
        model=MODEL, messages=begun, max_tokens=40, thinking=thinking, extra_body={"seed": 0}
    )
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= 16


@pytest.mark.parametrize(
    ("path", "fields", "hint"),
    [
        *[(path, {"enable_thinking": False}, "in chat_template_kwargs") for path in PLAIN],
        *[(path, {"repeat_penalty": 1.1}, "use repetition_penalty") for path in PLAIN],
        (CHAT, {"num_predict": 9}, "use max_tokens"),
        (CHAT, {"temprature": 0}, "did you mean temperature?"),
        (CHAT, {"reasoning_effort": "lwo"}, "must be one of"),
        (RESPONSES, {"max_new_tokens": 9}, "use max_output_tokens"),
        (RESPONSES, {"reasoning_effort": "low"}, "set effort in reasoning"),
        (RESPONSES, {"reasoning": {"enabled": False}}, "'enabled'"),
        (RESPONSES, {"skip_special_tokens": False}, "leave it out"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "in a chat completion"),
        (MESSAGES, {"stop": ["a"]}, "use stop_sequences"),
    ],
)
def test_another_engines_field_gets_a_hint_that_names_ours(served, path, fields, hint):
    assert hint in refused(served, path, **fields)


@pytest.mark.parametrize("role", ["assistant", "system"])
def test_many_small_items_after_a_large_one_are_joined_once(served, role):
    """Joined one by one, these would be copied for minutes."""
    items = [{"role": role, "content": "é" * 2**25}] + [{"role": role, "content": "b"}] * 20_000
    with within(megabytes=400):
        (message,) = responses.to_chat({"input": items})["messages"]
        assert message == messages.to_chat({"messages": items, "max_tokens": 1})["messages"][0]
    items = [{"role": role, "content": "a" * 2**20}, *items[1:5001]]
    assert "too long" in refused(served, RESPONSES, input=items + ASK)
    assert "too long" in refused(served, MESSAGES, messages=items + ASK)


def test_a_namespaces_description_is_not_repeated_for_each_tool():
    members = [{"type": "function", "name": f"f{number}"} for number in range(500)]
    body = {"input": "Hi", "tools": [HOME | {"description": "d" * 100_000, "tools": members}]}
    assert len(json.dumps(responses.to_chat(body))) < 2 * len(json.dumps(body))


@pytest.mark.parametrize(
    ("path", "opening", "keep_alive"),
    [
        (CHAT, '"role": "assistant"', ": keep-alive"),
        (RESPONSES, "response.created", "event: response.in_progress"),
        (MESSAGES, "message_start", "event: ping"),
    ],
)
def test_a_waiting_stream_opens_and_is_kept_alive(served, monkeypatch, path, opening, keep_alive):
    monkeypatch.setattr(app, "MAX_SILENCE", 0.01)
    served.wait_until_idle()
    with stepping_only_until(served.engine, 0):
        connection = served.send(path, PLAIN[path] | {"stream": True})
        response = connection.getresponse()
        lines = [response.readline().decode() for _ in range(15)]
    with closing(connection):
        rest = response.read().decode()
    assert opening in lines[0]
    assert lines[6:].count(keep_alive + "\n") >= 3
    assert any(end in rest for end in ("[DONE]", "response.incomplete", "message_stop"))


def test_the_clients_read_through_keep_alives(served, claude, monkeypatch):
    monkeypatch.setattr(app, "MAX_SILENCE", 0)  # one after every step
    with saying(served.engine, "Hello"):
        with served.client.chat.completions.stream(model=MODEL, messages=ASK) as stream:
            assert stream.get_final_completion().choices[0].message.content == "Hello"
        with served.client.responses.stream(model=MODEL, input="Hi") as stream:
            deltas = [event for event in stream if event.type == "response.output_text.delta"]
            assert deltas[-1].snapshot == stream.get_final_response().output_text == "Hello"
        with claude.messages.stream(model=MODEL, messages=ASK, max_tokens=9) as stream:
            assert stream.get_final_text() == "Hello"
