"""With tools and a structured output, the model itself chooses between a call and an answer."""

import json

import pytest

from nanoserve import SamplingParams
from tests.structured.models import (
    ASK,
    OPENED,
    REASONS,
    TEMPLATES,
    calls_of,
    grammars_for,
    saying,
    tools,
)
from tests.structured.test_tools import LAMP, REPLIES, chat

SAY = {"type": "object", "properties": {"say": {"type": "string"}}, "required": ["say"]}
LIT = [("lamp", {"on": True})]


def options(name="hermes"):
    offered = tools("lamp", strict=True)
    return {"tools": offered, "chat_template": TEMPLATES[name], "parallel_tool_calls": False}


def token(engine, text):
    (found,) = engine.get_tokenizer().encode(text, False)
    return found


@pytest.mark.parametrize(
    ("name", "opener"),
    [("hermes", "<tool_call>"), ("granite", "<|tool_call|>"), ("mistral", "[TOOL_CALLS]")],
)
@pytest.mark.parametrize(("words", "calls"), [(40, 0), (0, 1)])
def test_a_model_that_wants_words_is_not_pushed_into_a_call(engine, name, opener, words, calls):
    bias = {token(engine, "T"): words, token(engine, opener): 20}
    form = {"choice": ["no"]}
    params = SamplingParams(temperature=0, max_tokens=99, logit_bias=bias, structured_outputs=form)
    (reply,) = chat(engine, ASK, params, **options(name)).outputs
    assert (len(reply.tool_calls), reply.content) == (calls, "" if calls else "no")


@pytest.mark.parametrize(("words", "calls"), [(40, 0), (0, 1)])
def test_the_choice_holds_for_an_opener_of_several_tokens(make_engine, words, calls):
    engine = make_engine(backend="reference")
    bias = {token(engine, "T"): words, token(engine, "<"): 20}
    form = {"choice": ["no"]}
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias=bias, structured_outputs=form)
    assert chat(engine, ASK, params, **options()).text == ("<" if calls else "n")


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.9}])
def test_a_call_starts_exactly_when_the_same_seed_starts_one_without_a_mask(engine, filters):
    opener = token(engine, "<tool_call>")
    shared = {"n": 24, "seed": 0, "logit_bias": {token(engine, "T"): 21, opener: 20}, **filters}
    params = SamplingParams(max_tokens=1, structured_outputs={"choice": ["no"]}, **shared)
    masked = chat(engine, ASK, params, **options())
    (free,) = engine.generate([masked.prompt_token_ids], SamplingParams(max_tokens=1, **shared))
    chosen = [reply.token_ids == [opener] for reply in free.outputs]
    assert [reply.token_ids == [opener] for reply in masked.outputs] == chosen
    assert set(chosen) == {False, True}


@pytest.mark.parametrize("name", TEMPLATES)
def test_both_a_call_and_an_answer_are_possible_and_the_schema_is_shown(engine, name):
    params = SamplingParams(max_tokens=200, structured_outputs={"json": SAY})
    with saying(engine, REPLIES[name]):
        output = chat(engine, ASK, params, **options(name))
    assert calls_of(output.outputs[0]) == LIT
    assert json.dumps(SAY) in output.prompt
    answer = '{"say": "<function=lamp></function>"}'
    with saying(engine, "<|channel|>final<|message|>" * (name == "channels") + answer):
        (reply,) = chat(engine, ASK, params, **options(name)).outputs
    assert (reply.content, reply.tool_calls) == (answer, [])


@pytest.mark.parametrize("answer", [{"say": "hi"}, {"name": "lamp"}, {"name": "lamp", "say": ""}])
def test_an_answer_that_follows_an_opener_is_not_made_a_call(engine, answer):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in answer}}
    params = SamplingParams(max_tokens=200, structured_outputs={"json": schema})
    with saying(engine, f"<tool_call>\n{json.dumps(answer)}"):
        (reply,) = chat(engine, ASK, params, **options()).outputs
    assert (json.loads(reply.content), reply.tool_calls) == (answer, [])
    with saying(engine, REPLIES["hermes"]):
        assert calls_of(chat(engine, ASK, params, **options()).outputs[0]) == LIT


def test_an_example_of_the_answer_is_shown_only_after_results(engine):
    params = SamplingParams(max_tokens=200, structured_outputs={"json": SAY})
    with saying(engine, REPLIES["hermes"]):
        first = chat(engine, ASK, params, **options())
        talk = [*ASK, first.outputs[0].message, {"role": "tool", "content": "Lit."}]
        second = chat(engine, talk, params, **options())
    assert '{"say": ...}' in second.prompt and '{"say": ...}' not in first.prompt


@pytest.mark.parametrize("call", [LAMP, '{"arguments": {"on": true}, "name": "lamp"}'])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_granites_usual_opener_is_allowed_with_either_order_of_keys(engine, call, choice):
    params = SamplingParams(max_tokens=200, structured_outputs={"json": SAY})
    with saying(engine, f"<tool_call>[{call}]"):
        output = chat(engine, ASK, params, tool_choice=choice, **options("granite"))
    assert calls_of(output.outputs[0]) == LIT


def test_either_order_is_possible_with_the_most_tools(engine):
    schemas = ({"properties": {f"p{i}": {"type": "null"}}} for i in range(512))
    many = [{"name": f"f{i}", "parameters": schema} for i, schema in enumerate(schemas)]
    template = "{% if tools %}{{ tools[0].name }}{% endif %}" + TEMPLATES["granite"]
    inputs = engine.session.inputs
    reply = inputs.chats.render(
        ASK, tools=many, tool_choice="required", chat_template=template
    ).reply
    grammar = grammars_for(engine, SamplingParams(), reply)()
    text = '<|tool_call|>[{"arguments": {"p511": null}, "name": "f511"}]'
    *first, last = engine.get_tokenizer().encode(text, False)
    for each in first:
        assert int.from_bytes(grammar.mask((), None).bits, "little") >> each & 1, grammar.error
        grammar.advance(each)
    assert grammar.advance(last)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("hermes", "<think>Use <tool_call> tags.\n" + REPLIES["hermes"]),
        ("hermes", f"<think>{REPLIES['hermes']} Yes.</think>{REPLIES['hermes']}"),
        ("tags", "<think>Hm.\n" + REPLIES["tags"]),
        ("tags", "Sure.\n" + REPLIES["tags"].removeprefix("<tool_call>\n")),
        ("tags", REPLIES["tags"].removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")),
    ],
)
def test_a_grammar_allows_the_usual_slips_and_still_checks_the_call(engine, name, reply):
    chosen = options(name) | {"chat_template": REASONS + TEMPLATES[name]}
    with saying(engine, reply):
        assert calls_of(chat(engine, **chosen).outputs[0]) == LIT
    with saying(engine, reply.replace("true", "7")), pytest.raises(RuntimeError):
        chat(engine, **chosen)


@pytest.mark.parametrize("text", ['print("</parameter>")', '"use strict"', "a\n<parameter=urgent>"])
@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_a_strict_tagged_value_is_whole(engine, text, kind):
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": kind}}}}
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    with saying(engine, call):
        output = chat(engine, tools=[tool], chat_template=TEMPLATES["tags"])
    assert calls_of(output.outputs[0]) == [("f", {"a": text})]


@pytest.mark.parametrize(
    "words",
    [
        "Never write `<function=lamp>` or <function=x>.",
        "Like this:\n```xml\n<function=lamp>\n</function>\n```\nShall I?",
    ],
)
def test_a_grammar_lets_a_reply_quote_a_function_and_still_checks_a_call_after_it(engine, words):
    call = REPLIES["tags"].removeprefix("<tool_call>")
    for reply, calls in [(words, []), (words + call, LIT)]:
        with saying(engine, reply):
            (said,) = chat(engine, **options("tags")).outputs
        assert (said.content, calls_of(said)) == (words, calls)
    with saying(engine, words + call.replace("true", "7")), pytest.raises(RuntimeError):
        chat(engine, **options("tags"))


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [
        (TEMPLATES["hermes"], ""),
        (REASONS + TEMPLATES["hermes"], ""),
        (REASONS + TEMPLATES["hermes"], "<think>a < b</think>"),
        (OPENED, "a < b</think>"),
    ],
)
def test_the_rule_holds_only_where_the_choice_is_made(make_engine, template, reasoning):
    engine = make_engine(backend="reference")  # here `<` starts the opener
    params = SamplingParams(structured_outputs={"choice": ["age <18", "age adult"]})
    inputs = engine.session.inputs
    reply = inputs.chats.render(ASK, tools=tools("lamp"), chat_template=template).reply
    grammar = grammars_for(engine, params, reply)()
    tokens = [token(engine, letter) for letter in reasoning + "\nage <1"]
    drafted = [bool(grammar.mask(tokens[:at], None).only_if_drawn) for at in range(len(tokens))]
    stepped = []
    for each in tokens:
        stepped.append(bool(grammar.mask((), None).only_if_drawn))
        grammar.advance(each)
    assert drafted == stepped and not grammar.error
    assert stepped[len(reasoning) :] == [True, True, False, False, False, False, False]
    assert not any(stepped[1 : len(reasoning)])


@pytest.mark.parametrize("name", ["hermes", "tags"])
def test_after_a_call_a_model_that_wants_words_is_not_pushed_into_another(engine, name):
    params = SamplingParams(structured_outputs={"json": SAY})
    inputs, eos = engine.session.inputs, engine.get_tokenizer().eos_token_id
    reply = inputs.chats.render(ASK, tools=tools("lamp"), chat_template=TEMPLATES[name]).reply
    grammar = grammars_for(engine, params, reply, [eos])()
    for each in engine.get_tokenizer().encode(REPLIES[name] + "\n", False):
        grammar.advance(each)
    mask = grammar.mask((), None)
    allowed = {t for t in range(8 * len(mask.bits)) if mask.bits[t >> 3] >> (t & 7) & 1}
    assert allowed - set(mask.only_if_drawn) == {eos} != allowed


def test_only_a_key_named_arguments_keeps_an_answer_from_following_an_opener(engine):
    schema = {"type": "object", "properties": {"say": {"enum": ["arguments"]}}}
    params = SamplingParams(max_tokens=200, structured_outputs={"json": schema})
    with saying(engine, '<tool_call>\n{"say": "arguments"}'):
        assert chat(engine, ASK, params, **options()).content == '{"say": "arguments"}'
