"""Tools and reasoning in `chat`."""

import json
import pickle

import jsonschema
import pytest

from nanoserve import SamplingParams
from tests import checkpoints
from tests.structured import models
from tests.structured.models import ASK, SCHEMAS, TEMPLATES, calls_of, saying, tools

LAMP = '{"name": "lamp", "arguments": {"on": true}}'
HERMES = f"<tool_call>\n{LAMP}\n</tool_call>"
ENDING = {checkpoints.END_OF_TURN: 9}
REPLIES = {
    "hermes": HERMES,
    "tags": "<tool_call>\n<function=lamp>\n<parameter=on>\ntrue\n</parameter>\n"
    "</function>\n</tool_call>",
    "llama": "<|python_tag|>" + LAMP.replace("arguments", "parameters"),
    "mistral list": f"[TOOL_CALLS][{LAMP}]",
    "mistral": '[TOOL_CALLS]lamp[ARGS]{"on": true}',
    "mistral ids": '[TOOL_CALLS]lamp[CALL_ID]abcdefghi[ARGS]{"on": true}',
    "channels": ' to=functions.lamp<|channel|>commentary json<|message|>{"on": true}',
    "granite": f"<|tool_call|>[{LAMP}]",
    "gemma": "<|tool_call>call:lamp{on:true}<tool_call|>",
    "no tools": HERMES,
}


def chat(engine, messages=ASK, params=None, **options):
    params = params or SamplingParams(max_tokens=300)
    return engine.chat(messages, params, use_tqdm=False, **options)[0]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_format_is_recognised_and_a_turn_with_its_call_reaches_the_model(engine, name, strict):
    options = {"tools": tools("lamp", "note", strict=strict), "chat_template": TEMPLATES[name]}
    with saying(engine, REPLIES[name]):
        first = chat(engine, **options)
    (completion,) = pickle.loads(pickle.dumps(first.outputs))
    assert calls_of(completion) == [("lamp", {"on": True})] and completion.content == ""
    assert completion.text == REPLIES[name].removeprefix("<|python_tag|>")
    (call,) = completion.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is lit."}
    with saying(engine, "<|channel|>final<|message|>" * (name == "channels") + "Done."):
        second = chat(engine, [*ASK, completion.message, result], **options)
    assert second.prompt.startswith(first.prompt + completion.text.replace("abcdefghi", call.id))
    assert "It is lit." in second.prompt and "urgent" in first.prompt and len(call.id) == 9
    assert (second.outputs[0].content, second.outputs[0].tool_calls) == ("Done.", [])


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_random_model_makes_valid_calls_when_it_must(engine, name, choice):
    params = SamplingParams(n=8, seed=0, temperature=9, max_tokens=2000, logit_bias=ENDING)
    options = {"tools": tools("lamp", "weather"), "tool_choice": choice}
    outputs = chat(engine, ASK, params, chat_template=TEMPLATES[name], **options).outputs
    calls = [call for completion in outputs for call in calls_of(completion)]
    for tool, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[tool] | {"additionalProperties": False})
    assert all(c.finish_reason == "stop" and c.tool_calls and not c.content for c in outputs)
    assert {tool for tool, _ in calls} == (
        {"lamp", "weather"} if choice == "required" else {"weather"}
    )
    assert len({call.id for c in outputs for call in c.tool_calls}) == len(calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_strict_tool_cannot_be_called_wrongly(engine, name):
    wrong, template = REPLIES[name].replace("true", "7"), TEMPLATES[name]
    with saying(engine, wrong):
        loose = chat(engine, tools=tools("lamp"), chat_template=template)
        assert calls_of(loose.outputs[0]) == [("lamp", {"on": 7})]
        with pytest.raises(RuntimeError):  # the script has no other token
            chat(engine, tools=tools("lamp", strict=True), chat_template=template)


@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_content_and_parallel_calls(engine, strict):
    with saying(engine, f"<think>\nWhy not.\n</think>\n\nSure.\n{HERMES}\n{HERMES}"):
        (completion,) = chat(engine, tools=tools("lamp", strict=strict)).outputs
        assert (completion.reasoning, completion.content) == ("Why not.", "Sure.")
        assert calls_of(completion) == [("lamp", {"on": True})] * 2
        (completion,) = chat(
            engine, tools=tools("lamp", strict=strict), parallel_tool_calls=False
        ).outputs
        assert len(completion.tool_calls) == 1


def test_whether_there_is_reasoning_follows_the_prompt(engine):
    def divided(text, **options):
        with saying(engine, text):
            (completion,) = chat(engine, **options).outputs
        return completion.reasoning, completion.content

    assert divided("a</think>b", chat_template=models.OPENED) == ("a", "b")
    assert divided("a</think>b") == (None, "a</think>b")
    assert divided("<think>a") == ("a", "")
    assert divided("<think>a", chat_template_kwargs={"enable_thinking": False}) == (
        None,
        "<think>a",
    )


def test_options_override_the_template(make_engine, marked):
    engine = make_engine(
        marked, tool_call_parser="granite", reasoning_parser="none", enable_auto_tool_choice=True
    )
    with saying(engine, "<think></think>" + REPLIES["granite"]):
        (completion,) = chat(engine, tools=tools("lamp")).outputs
    assert completion.content == "<think></think>" and len(completion.tool_calls) == 1
    with pytest.raises(ValueError, match="tool_call_parser must be one of hermes"):
        make_engine(marked, tool_call_parser="pythonic")


def test_with_the_choice_none_nothing_is_offered_or_parsed(engine):
    with saying(engine, HERMES):
        output = chat(engine, tools=tools("lamp"), tool_choice="none")
    assert output.outputs[0].content == HERMES and "lamp" not in output.prompt


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{}]}, "the name in each of tools"),
        ({"tools": [{"type": "web_search"}]}, "must describe a function"),
        ({"tools": tools("lamp", "lamp")}, "two tools are named"),
        ({"tools": [{"name": "a>b"}]}, "printable characters"),
        ({"tools": [{"name": str(i)} for i in range(513)]}, "the limit is 512"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": tools("lamp"), "tool_choice": "any"}, "none, auto, required"),
        (
            {"tools": tools("lamp"), "tool_choice": {"function": {"name": "f"}}},
            "not among the tools",
        ),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"not": {}}}]}, "not supported"),
    ],
)
def test_bad_tools_are_refused(engine, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        chat(engine, **{"tool_choice": "auto"} | options)


def test_a_call_that_is_cut_has_unfinished_arguments(engine):
    with saying(engine, HERMES):
        (completion,) = chat(
            engine, ASK, SamplingParams(max_tokens=36), tools=tools("lamp")
        ).outputs
    assert (completion.finish_reason, completion.content) == ("length", "")
    assert completion.tool_calls[0].arguments == '{"on'


@pytest.mark.parametrize(
    "given", [["search"], [{"type": "code_interpreter"}], tools("lamp", "lamp")]
)
def test_tools_that_only_a_template_understands_still_reach_it(engine, given):
    params, start = SamplingParams(max_tokens=1), f"tools: {json.dumps(given)}"
    for options in ({"tools": given}, {"chat_template_kwargs": {"tools": given}}):
        assert chat(engine, ASK, params, **options).prompt.startswith(start)


def test_a_fussy_template_gets_a_conversation_that_it_takes(engine):
    faults = [
        "m.role == 'system' and not loop.first",
        "m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')",
        "m.tool_calls and (m.tool_calls | length > 1 or m.tool_calls[0].id | length != 9)",
        "m.role == 'tool' and m.tool_call_id != loop.previtem.tool_calls[0].id",
        "tools[0].function.description is undefined",
    ]
    refusals = "".join(
        f"{{% if {fault} %}}{{{{ raise_exception('no') }}}}{{% endif %}}" for fault in faults
    )
    fussy = "{% for m in messages %}" + refusals + "{% endfor %}" + TEMPLATES["tags"]
    cut = {"id": "call_123456789abc", "function": {"name": "note", "arguments": '{"text": "he'}}
    messages = [*ASK, *ASK, {"role": "assistant", "tool_calls": [cut]}]
    messages += [
        {"role": "tool", "tool_call_id": cut["id"], "content": "A"},
        {"role": "system", "content": "B"},
    ]
    with saying(engine, REPLIES["tags"] * 2):
        output = chat(engine, messages, tools=tools("lamp"), chat_template=fussy)
    assert "Hi\n\nHi" in output.prompt and "A\n\nB" in output.prompt
    assert len(output.outputs[0].tool_calls) == 1


def test_reasoning_that_a_continued_message_has_begun(engine):
    begun = [*ASK, {"role": "assistant", "content": "<think>Let me"}]
    with saying(engine, " see</think>No."):
        output = chat(engine, begun, continue_final_message=True)
    assert (output.outputs[0].reasoning, output.content) == ("see", "No.")


@pytest.mark.parametrize("strict", [False, True])
def test_granite_3_1_writes_another_opener_than_its_template_asks_for(engine, strict):
    with saying(engine, f"<tool_call>[{LAMP}]"):
        output = chat(
            engine, tools=tools("lamp", strict=strict), chat_template=TEMPLATES["granite"]
        )
    assert calls_of(output.outputs[0]) == [("lamp", {"on": True})] and output.content == ""


def allowed(mode, *names):
    listed = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(engine, name):
    options = {"tools": tools("lamp", "weather"), "chat_template": TEMPLATES[name]}
    with saying(engine, REPLIES[name]):
        usual = chat(engine, **options)
        limited = chat(engine, tool_choice=allowed("auto", "lamp"), **options)
        assert (limited.prompt, limited.outputs[0].message) == (
            usual.prompt,
            usual.outputs[0].message,
        )
        for others in (["weather"], []):
            with pytest.raises(RuntimeError):  # the script has no other token
                chat(engine, tool_choice=allowed("auto", *others), **options)
    params = SamplingParams(seed=0, max_tokens=300, logit_bias=ENDING, thinking_token_budget=4)
    output = chat(engine, ASK, params, tool_choice=allowed("required", "weather"), **options)
    assert {call.name for call in output.outputs[0].tool_calls} == {"weather"}


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (allowed("auto", "note"), "not among the tools"),
        (allowed("required"), "lists no tools"),
        (allowed("any", "lamp"), "auto, required"),
        ({"type": "allowed_tools"}, "needs the object"),
    ],
)
def test_bad_allowed_tools_are_refused(engine, choice, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        chat(engine, tools=tools("lamp"), tool_choice=choice)


def test_calls_are_found_beside_a_built_in_tool(engine):
    built_in = {"type": "code_interpreter"}
    with saying(engine, HERMES):
        output = chat(engine, tools=[built_in, *tools("lamp")])
    assert calls_of(output.outputs[0]) == [("lamp", {"on": True})]
    with pytest.raises(ValueError, match="must describe a function"):
        chat(engine, tools=[built_in, *tools("lamp", strict=True)])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([{"name": "f", "parameters": "{"}], "not valid JSON"),
        ([*tools("lamp"), {"name": "lamp"}], "two tools are named"),
        ([len], "must describe a function"),
    ],
)
def test_tools_that_cannot_be_read_are_refused_without_a_tool_choice_too(engine, given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        chat(engine, tools=given)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["hermes", "tags", "gemma"])
def test_a_call_that_a_stop_string_ends_is_text(engine, name, strict):
    options = {"tools": tools("lamp", strict=strict), "chat_template": TEMPLATES[name]}
    with saying(engine, REPLIES[name]):
        (reply,) = chat(engine, ASK, SamplingParams(stop="true"), **options).outputs
    assert (reply.content, reply.tool_calls) == (REPLIES[name].partition("true")[0], [])


@pytest.mark.parametrize("max_tokens", [3, 99])
@pytest.mark.parametrize("form", [None, {"choice": ["there, you"]}])
def test_a_continued_message_of_gpt_oss_keeps_its_words(engine, max_tokens, form):
    template = (
        "{# <|channel|>analysis<|message|> thinking #}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}"
    )
    begun = [*ASK, {"role": "assistant", "content": "Hello", "reasoning": "Greet."}]
    params = SamplingParams(max_tokens=max_tokens, structured_outputs=form)
    with saying(engine, "there, you"):
        output = chat(engine, begun, params, chat_template=template, continue_final_message=True)
    assert output.content == "there, you"[:max_tokens]
