"""What only Gemma 4 has: results within the model's turn, and a grammar for its own notation."""

import jsonschema
import pytest

from nanoserve import SamplingParams
from tests.structured.models import ASK, TEMPLATES, calls_of, saying, tools
from tests.structured.test_parser import gemma_call
from tests.structured.test_tools import ENDING, REPLIES, chat

GEMMA = TEMPLATES["gemma"]
TEXT, FLAG = {"type": "string"}, {"type": "boolean"}


def having(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def note(schema):
    return {"type": "function", "function": {"name": "note", "parameters": schema, "strict": True}}


@pytest.mark.parametrize(
    ("thinking", "reply", "reasoning"),
    [(True, "<|channel>thought\nA plan<channel|>Paris.", "A plan"), (False, "Paris.", None)],
)
def test_reasoning_is_recognised_without_tools(engine, thinking, reply, reasoning):
    options = {"chat_template": GEMMA, "chat_template_kwargs": {"enable_thinking": thinking}}
    for form in (None, {"choice": ["Paris."]}):
        with saying(engine, reply):
            output = chat(
                engine, ASK, SamplingParams(max_tokens=99, structured_outputs=form), **options
            )
        assert (output.outputs[0].reasoning, output.content) == (reasoning, "Paris.")


@pytest.mark.parametrize("strict", [False, True])
def test_each_prompt_of_a_tool_loop_goes_on_from_the_last_reply(engine, strict):
    options = {"chat_template": GEMMA, "chat_template_kwargs": {"enable_thinking": True}}
    options["tools"] = tools("lamp", strict=strict) + tools("note")
    turns = [  # after a result, the prompt opens the reasoning
        ("<|channel>thought\n", "Dark.", "", REPLIES["gemma"] + gemma_call("{text:`<a>`}")),
        ("", "thought so", "Once more.", REPLIES["gemma"]),
        ("", "Lit.", "Done.", ""),
    ]
    messages, so_far = list(ASK), ""
    for opener, reasoning, content, calls in turns:
        with saying(engine, f"{opener}{reasoning}\n<channel|>{content}{calls}"):
            output = chat(engine, messages, **options)
        (reply,) = output.outputs
        assert (reply.reasoning, reply.content) == (reasoning, content)
        assert len(reply.tool_calls) == calls.count("call:")
        assert output.prompt.startswith(so_far) and output.prompt.count("<end>") == 2
        so_far = output.prompt + reply.text
        messages.append(reply.message)
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": "OK"} for c in reply.tool_calls
        ]
    assert so_far.count("<|tool_response>") == 3


def test_a_call_that_was_cut_can_be_sent_back(engine):
    options = {"chat_template": GEMMA, "tools": tools("note")}
    with saying(engine, gemma_call("{text:`Hello`}")):
        (cut,) = chat(engine, ASK, SamplingParams(max_tokens=19), **options).outputs
        assert (cut.content, cut.tool_calls[0].arguments) == ("", '{"text": "He')
        assert cut.tool_calls[0].arguments in chat(engine, [*ASK, cut.message], **options).prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "spelt"),
    [
        (having("b", c=FLAG, b=TEXT, a=FLAG), '{b:`"x"\n`,c:true}'),
        (having(a={"type": "array", "items": having(b=TEXT)}, c=True), "{a:[{b:``},{}],c:1}"),
        (having("a", a=TEXT | {"enum": ["", "x", "xy"]}), "{a:`x`}"),
        (having("a", a=TEXT | {"pattern": "^x$"}), '{a:"x"}'),
        (having("a", a={"$ref": "#/$defs/b"}) | {"$defs": {"b": FLAG}}, '{"a": true}'),
        (having("a:b", **{"a:b": FLAG}), '{"a:b": true}'),
        ({}, "{}"),
    ],
)
def test_a_grammar_keeps_the_notation_where_it_can_and_has_json_elsewhere(engine, schema, spelt):
    options = {"chat_template": GEMMA, "tools": [note(schema)], "parallel_tool_calls": False}
    with saying(engine, gemma_call(spelt)):
        (scripted,) = chat(engine, **options).outputs
    assert scripted.text == gemma_call(spelt)
    ends = engine.get_tokenizer().encode('<|"|>]}', False)
    bias = ENDING | dict.fromkeys(ends, 30)
    params = SamplingParams(n=4, seed=0, temperature=9, max_tokens=2000, logit_bias=bias)
    for completion in [
        scripted,
        *chat(engine, ASK, params, tool_choice="required", **options).outputs,
    ]:
        ((_, arguments),) = calls_of(completion)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    "spelt", ["{}", "{a:true}", "{b:1}", "{,b:``}", "{b:``,b:``}", "{b:``,d:1}"]
)
def test_a_strict_call_has_its_required_keys_once_and_no_others(engine, spelt):
    with saying(engine, gemma_call(spelt)), pytest.raises(RuntimeError):  # it has no other token
        chat(engine, chat_template=GEMMA, tools=[note(having("b", a=FLAG, b=TEXT, c=FLAG))])


def test_a_name_that_the_notation_cannot_hold_is_refused(engine):
    with pytest.raises(ValueError, match="in its name"):
        chat(engine, chat_template=GEMMA, tools=[{"name": "a{b"}], tool_choice="required")
