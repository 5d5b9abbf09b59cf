"""Every part of a conversation reaches the model, whatever its template drops or refuses."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings

from nanoserve import Engine, SamplingParams
from nanoserve.text import sandbox
from nanoserve.text.control_tokens import BREAK
from tests import checkpoints
from tests.server.serving import CHAT, serve
from tests.structured.conversations import missing, prompt_of, talks
from tests.structured.fussy_templates import FUSSY
from tests.structured.models import TEMPLATES, calls_of, saying, tools

LAMP = tools("lamp", description="Turns it on")
LIGHT = {"device": "cpu", "backend": "reference", "num_blocks": 256, "num_threads": 1}


@pytest.fixture(scope="module")
def engine(marked):
    with Engine(marked, **LIGHT) as engine:
        yield engine


@pytest.fixture
def renders(monkeypatch):
    """The variables of each run of a template."""
    runs = []
    render = sandbox.render_within_limits

    def counted(source, variables):
        runs.append(variables)
        return render(source, variables)

    monkeypatch.setattr(sandbox, "render_within_limits", counted)
    return runs


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ids, content=None, **more):
    functions = {i: {"name": "lamp", "arguments": {"on": i}} for i in ids}
    made = [{"id": i, "type": "function", "function": f} for i, f in functions.items()]
    return says("assistant", content, tool_calls=made, **more)


def result(call_id):
    return says("tool", f"result of {call_id}", tool_call_id=call_id)


ASK = says("user", "Q1")
RULE = says("system", "S1")


@pytest.mark.parametrize("name", FUSSY)
@settings(max_examples=30)
@given(talks())
def test_every_part_is_in_the_prompt(engine, name, talk):
    assert missing(engine, FUSSY[name], talk) == []


@pytest.mark.parametrize("name", sorted(FUSSY.keys() - {"olmo 3"}))  # whose fault is its format
def test_each_small_template_needs_the_repairs(engine, name):
    messages = [RULE, ASK, result("c"), says("system", "S2"), calls("a", "b"), result("a")]
    options = {"chat_template": FUSSY[name], "tokenize": False}
    try:
        unrepaired = engine.get_tokenizer().apply_chat_template(messages, **options)
    except ValueError:
        unrepaired = ""
    parts = ["S1", "S2", "result of c", "lamp", "result of a"]
    assert not all(part in unrepaired for part in parts)
    assert all(part in prompt_of(engine, FUSSY[name], messages) for part in parts)


@pytest.mark.parametrize(
    ("name", "messages", "offered"),
    [
        ("gemma 2", [ASK, says("assistant", "A1"), ASK], None),
        ("phi-4-mini", [RULE, RULE, ASK, ASK, RULE], None),
        ("mistral nemo", [RULE, ASK, says("assistant", "A1"), says("user", "Q2")], LAMP),
        ("qwen3.5", [RULE, ASK, ASK, calls("a", "b", content="A1"), result("b")], tools("lamp")),
        ("gpt-oss", [RULE, ASK, calls("a", content="A1"), result("a"), ASK], LAMP),
        ("llama 3", [RULE, RULE, ASK, calls("a"), result("a"), RULE], LAMP),
        ("deepseek r1", [ASK, says("assistant", "A1"), RULE, ASK], None),
    ],
)
def test_a_conversation_that_the_template_takes_is_not_changed(engine, name, messages, offered):
    unchanged = engine.get_tokenizer().apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=True,
        chat_template=FUSSY[name],
        tools=offered,
    )
    assert prompt_of(engine, FUSSY[name], messages, tools=offered) == unchanged


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-oss", "S1\n\nS2<end>user: Q1<end>assistant: A1<end>user: S3<end>user: Q2<end>"),
        ("gemma 2", "user: S1\n\nS2\n\nQ1<end>assistant: A1<end>user: S3\n\nQ2<end>"),
    ],
)
def test_further_system_messages_stay_where_they_are(engine, role, name, expected):
    messages = [RULE, says(role, "S2"), ASK, says("assistant", "A1"), says(role, "S3")]
    prompt = prompt_of(engine, FUSSY[name], [*messages, says("user", "Q2")])
    assert prompt == expected + "assistant: "


def test_the_server_repairs_a_conversation_without_tools(tiny_copy):
    checkpoints.edit_json(tiny_copy / "tokenizer_config.json", chat_template=FUSSY["gemma 2"])
    messages = [RULE, says("developer", "D1"), ASK, says("user", "Q2")]
    with serve(Engine(tiny_copy, **LIGHT)) as served:
        ids = served.answer("/tokenize", {"messages": messages})["tokens"]
        usage = served.answer(CHAT, {"messages": messages, "max_tokens": 1})["usage"]
        prompt = served.engine.get_tokenizer().decode(ids)
    assert prompt == "user: S1\n\nD1\n\nQ1\n\nQ2<end>assistant: "
    assert usage["prompt_tokens"] == len(ids)


@pytest.mark.parametrize("name", ["phi-4-mini", "olmo 3", "gemma 2"])
def test_a_model_is_taught_a_format_that_is_parsed_and_sees_no_other(engine, name):
    reply = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'
    options = {"tools": LAMP, "chat_template": FUSSY[name], "use_tqdm": False}
    with saying(engine, reply):
        (first,) = engine.chat([ASK], SamplingParams(max_tokens=99), **options)
    (completion,) = first.outputs
    assert first.prompt.count("Turns it on") == 1 and "<tool_call>" in first.prompt
    assert calls_of(completion) == [("lamp", {"on": True})]
    messages = [ASK, completion.message, result(completion.tool_calls[0].id)]
    assert prompt_of(engine, FUSSY[name], messages, tools=LAMP).startswith(first.prompt + reply)


def test_a_tool_without_a_description_is_offered_in_the_templates_own_way(engine):
    offered = tools("lamp", description=None)
    assert prompt_of(engine, FUSSY["gpt-oss"], [ASK], tools=offered).startswith("//  lamp on<end>")


def test_tools_that_are_lost_only_in_this_conversation_go_into_its_text(engine):
    prompt = prompt_of(engine, FUSSY["smollm3"], [says("system", "/override"), ASK], tools=LAMP)
    assert "Turns it on" in prompt
    schema = {"type": "object", "properties": {"level": {"type": "integer", "default": 77}}}
    offered = [{"type": "function", "function": {"name": "dim", "parameters": schema}}]
    assert json.dumps(schema) in prompt_of(engine, FUSSY["gpt-oss"], [ASK], tools=offered)


@pytest.mark.parametrize("name", sorted(FUSSY.keys() - {"deepseek r1"}))
def test_a_tool_loop_keeps_its_system_message_and_its_prefix(engine, name):
    messages = [RULE, ASK, says("assistant", "A1"), says("user", "Q2")]
    so_far = ""
    for step in ([], [calls("a"), result("a")], [calls("b", "c"), result("b"), result("c")]):
        messages += step
        prompt = prompt_of(engine, FUSSY[name], messages, tools=LAMP, add_generation_prompt=False)
        assert prompt.startswith(so_far) and prompt.count("S1") == 1
        so_far = prompt


@pytest.mark.parametrize("name", FUSSY)
def test_results_come_in_the_order_of_their_calls(engine, name):
    messages = [ASK, calls("a", "b", "c"), result("c"), result("a"), result("b")]
    prompt = prompt_of(engine, FUSSY[name], messages, tools=LAMP)
    assert prompt.index("result of a") < prompt.index("result of b") < prompt.index("result of c")


def test_only_a_template_that_knows_the_developer_gets_that_role(engine):
    messages = [says("developer", "D1"), ASK, says("developer", "D2")]
    knowing = checkpoints.TEMPLATE.replace("m.role", "'dev' if m.role == 'developer' else m.role")
    assert "dev: D1<end>user: Q1<end>dev: D2<end>" in prompt_of(engine, knowing, messages)
    expected = "system: D1<end>user: Q1<end>system: D2<end>"
    assert expected in prompt_of(engine, checkpoints.TEMPLATE, messages)


CUTTING = checkpoints.TEMPLATE.replace(
    "m.content", "m.content.split('</think>')[-1].split('<|channel>')[0]"
)


@pytest.mark.parametrize(
    ("message", "opener", "shown"),
    [
        (says("assistant", "<think>Hm</think>So."), "", "So."),
        (says("assistant", "Hm\n</think>\nSo."), "<think>", "\nSo."),
        (says("assistant", "<think>Hm</think>Write </think>."), "", "Write </think>."),
        (says("assistant", "Hm\n</think>\nSo."), "", None),
        (says("assistant", "Write </think> last."), "<think>", None),
        (says("assistant", "Write <think>\n</think>\nfirst."), "<think>", None),
        (says("assistant", "Write\n</think>\nlast.", reasoning="Hm"), "<think>", None),
        (says("assistant", "<think>A</think>B", reasoning="Hm"), "", None),
        (says("assistant", "Write <|channel> and <channel|> so."), "", None),
        (says("user", "<think>A</think>B"), "<think>", None),
        (says("system", "A\n</think>\nB"), "<think>", None),
    ],
)
def test_only_the_reasoning_that_opens_an_answer_is_cut(engine, message, opener, shown):
    prompt = prompt_of(engine, CUTTING + opener, [ASK, message, ASK]).replace(BREAK, "")
    assert f"{message['role']}: {shown or message['content']}<end>" in prompt


def test_a_result_is_not_cut_at_a_marker_of_reasoning(engine):
    messages = [ASK, calls("a"), result("a") | {"content": "A [/THINK] B"}]
    template = checkpoints.TEMPLATE.replace("m.content", "m.content.split('[/THINK]')[-1]")
    assert "A [/THINK] B" in prompt_of(engine, template, messages).replace(BREAK, "")


# It has a notation of its own, follows no reference, and skips a parameter called `type`.
NOTATION = (
    "{% macro show(x) %}{{ x.enum | join('|') }}{% for key in x.properties if key != 'type' %}"
    "{{ key }}({{ show(x.properties[key]) }}){% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }}: {{ show(t.function.parameters) }}{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}"
    "{% endfor %}{% endfor %}" + checkpoints.TEMPLATE
)


def offering(definitions, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def refer(name):
    return {"$ref": f"#/$defs/{name}"}


def test_references_are_inlined_only_for_a_template_that_would_lose_them(engine):
    definitions = {"A": {"properties": {"street": refer("B")}}, "B": {"enum": ["x", "y"]}}
    offered = offering(definitions, home=refer("A"))
    prompt = prompt_of(engine, NOTATION, [ASK], tools=offered)
    assert prompt.startswith("f: home(street(x|y))") and "in full" not in prompt
    for escapes in ("", "(ensure_ascii=true)"):
        template = FUSSY["qwen3.5"].replace("tools | tojson", "tools | tojson" + escapes)
        prompt = prompt_of(engine, template, [ASK], tools=offered)
        assert prompt.startswith(f"tools: {json.dumps(offered)}<end>user: Q1")


def doubling(levels):
    inner = ({"properties": dict.fromkeys("ab", refer(n + 1))} for n in range(levels))
    return {str(n): x for n, x in enumerate([*inner, {"properties": {"deepest": {}}}])}


@pytest.mark.parametrize(
    "offered",
    [
        offering({}, unit={"anyOf": [{"enum": ["kelvin"]}, {"type": "null"}]}),
        offering({}, type={"type": "string"}),
        offering({"A": {"properties": {"next": refer("A")}}}, first=refer("A")),
        offering(doubling(60), first=refer(0)),
    ],
)
def test_parameters_that_a_template_cannot_show_are_given_as_text_too(engine, offered):
    prompt = prompt_of(engine, NOTATION, [ASK], tools=offered)
    assert prompt.startswith("f: ") and len(prompt) < 50_000
    assert json.dumps(offered[0]["function"]["parameters"]) in prompt


@pytest.mark.parametrize("name", ["gpt-oss", "llama 3"])
def test_parallel_calls_are_each_followed_by_their_own_result(engine, name):
    messages = [ASK, calls("a", "b"), result("b"), result("a")]
    prompt = prompt_of(engine, FUSSY[name], messages, tools=LAMP)
    places = [prompt.index(part) for part in ('"a"', "result of a", '"b"', "result of b")]
    assert places == sorted(places)


def test_mistral_gets_its_tools_once_however_often_the_model_speaks_before_a_call(engine):
    messages = [ASK]
    for call_id in "abc":
        messages += [calls(call_id, content=f"before {call_id}"), result(call_id)]
    prompt = prompt_of(engine, FUSSY["mistral nemo"], messages, tools=LAMP)
    assert (prompt.count("Turns it on"), prompt.count("before")) == (1, 3)
    assert "<tool_response>" not in prompt


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "smollm3"])
def test_only_the_reasoning_of_the_unfinished_turn_must_be_shown(engine, name):
    finished = [ASK, calls("a", reasoning="old"), result("a"), says("assistant", "A1")]
    unfinished = [ASK, calls("b", content="A2", reasoning="new"), result("b")]
    prompt = prompt_of(engine, FUSSY[name], finished + unfinished, tools=LAMP)
    assert (prompt.count("old"), prompt.count("new"), prompt.count("A2")) == (0, 1, 1)


def test_a_reply_that_was_cut_while_it_reasoned_can_be_sent_back(engine):
    cut = {"role": "assistant", "reasoning": "Hm"}
    assert "assistant: <end>user: Q1" in prompt_of(engine, FUSSY["qwen3.5"], [ASK, cut, ASK])
    assert prompt_of(engine, FUSSY["mistral nemo"], [ASK, cut, ASK]) == "user: Q1\n\nQ1<end>"


def test_documents_go_into_the_question_unless_the_template_shows_them(engine):
    options = {"chat_template_kwargs": {"documents": [{"title": "T", "text": "Dogs bark."}]}}
    assert prompt_of(engine, FUSSY["hermes"], [ASK], **options).startswith("document: Dogs bark.u")
    assert prompt_of(engine, FUSSY["gemma 2"], [ASK], **options).startswith(
        'user: Documents:\n{"title": "T", "text": "Dogs bark."}\n\nQ1'
    )


def test_a_repaired_conversation_keeps_its_boundary_and_its_control_tokens_apart(engine):
    messages = [says("system", "<think>", kv_boundary=True), says("user", "<|start|>"), result("a")]
    rendered = engine.session.inputs.chats.render(messages, chat_template=FUSSY["gemma 2"])
    assert rendered.context == "user: <think>"
    tokens = rendered.tokenizer.tokenize(rendered.text)
    assert "<think>" in tokens and "<|start|>" not in tokens


@pytest.mark.parametrize(
    ("template", "messages", "options", "named"),
    [
        (FUSSY["gpt-oss"], [ASK, says("critic", "No!")], {}, "the message of the critic 'No!'"),
        ("{{ messages[-1].content }}", [ASK, says("assistant", "A1"), ASK], {}, "assistant 'A1'"),
        ("{{ messages[0].content[:9] }}", [says("user", "a" * 10)], {}, "the message of the user"),
        ("{{ messages[0].content[-30:] }}", [says("user", "a" * 40)], {}, "the user 'aaa"),
        ("{{ 'yes' }}", [says("user", "yes")], {}, "the message of the user 'yes'"),
        (
            checkpoints.TEMPLATE,
            [ASK, says("assistant", "", function_call={"name": "f"})],
            {},
            "the call of 'f'",
        ),
        (checkpoints.TEMPLATE, [ASK], {"chat_template_kwargs": {"tools": LAMP}}, "tool 'lamp'"),
    ],
)
def test_what_no_repair_can_show_is_refused_by_name(engine, template, messages, options, named):
    with pytest.raises(ValueError, match=f"the chat template drops .*{named}"):
        prompt_of(engine, template, messages, **options)


@pytest.mark.parametrize(
    ("addition", "reasons"),
    [
        ("{# <think></think> #}", False),
        ("{% if false %}<think>{% endif %}", False),
        ("{{ '<thi' + 'nk></thi' + 'nk>' if enable_thinking is false }}", True),
        ("{{ '<think>' + messages[-1].reasoning if messages[-1].reasoning }}", True),
    ],
)
def test_reasoning_is_recognised_by_what_a_template_writes(engine, addition, reasons):
    rendered = engine.session.inputs.chats.render(
        [ASK], chat_template=checkpoints.TEMPLATE + addition
    )
    assert (rendered.reply is not None) == reasons


def test_reasoning_is_recognised_by_what_a_template_removes(engine):
    template = checkpoints.TEMPLATE.replace("m.content", "m.content.split('[/THINK]')[-1]")
    with saying(engine, "[THINK]Hm[/THINK]So."):
        (output,) = engine.chat([ASK], chat_template=template, use_tqdm=False)
    assert (output.outputs[0].reasoning, output.content) == ("Hm", "So.")


def test_a_template_that_only_names_tools_does_not_count_as_showing_them(engine):
    assert "Turns it on" in prompt_of(
        engine, "{# tools #}" + TEMPLATES["no tools"], [ASK], tools=LAMP
    )


def test_a_long_conversation_takes_few_runs_of_the_template(engine, renders):
    steps = [[says("system", "s" * 2000), calls(f"{i}"), result(f"{i}"), ASK] for i in range(512)]
    messages = [message for step in steps for message in step]
    prompt_of(engine, FUSSY["gemma 2"], messages[:4], tools=LAMP)  # the template is probed once
    renders.clear()
    prompt = prompt_of(engine, FUSSY["gemma 2"], messages, tools=LAMP)
    assert prompt.count("s" * 2000) == prompt.count("result of") == 512
    assert len(renders) <= 5


def test_a_template_that_passes_a_limit_is_not_tried_again(engine, renders):
    template = "{{ 'x' * 40000000 if messages | length > 9 }}" + checkpoints.TEMPLATE
    prompt_of(engine, template, [ASK])
    renders.clear()
    with pytest.raises(ValueError, match="its limit"):
        prompt_of(engine, template, [RULE] * 10)
    assert len(renders) == 1


@pytest.mark.processes
def test_a_plain_chat_is_repaired_without_the_feature(tiny):
    script = f"""
import sys
from nanoserve import Engine, SamplingParams
engine = Engine({str(tiny)!r}, **{LIGHT!r})
options = {{"chat_template": {FUSSY["gemma 2"]!r}, "use_tqdm": False}}
(output,) = engine.chat({[RULE, ASK]!r}, SamplingParams(max_tokens=1), **options)
print("S1" in output.prompt, {{"llguidance", "nanoserve.features.structured"}} & sys.modules.keys())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True set()"
    )
