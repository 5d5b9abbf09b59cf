"""A call arrives as the model meant it. If that cannot be told, it arrives as text."""

import json

import pytest

from nanoserve.features.structured.formats import HERMES, TOOL_FORMATS
from tests.structured.test_parser import GEMMA, LLAMA, TAGS, gemma_call, however_cut, written

MISTRAL = TOOL_FORMATS["mistral"][1]
(GRANITE,) = TOOL_FORMATS["granite"]
(CHANNELS,) = TOOL_FORMATS["openai"]
LAMP = '{"name": "lamp", "arguments": {"on": true}}'
BARE_LAMP = "<function=lamp>\n<parameter=on>\ntrue\n</parameter>\n</function>"
LIT = [("call", "lamp"), ("arguments", {"on": True})]


def read(form, text, **options):
    parts = however_cut(form, text, **options)
    return [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in parts]


def wrapped(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def note(arguments):
    return wrapped(f'{{"name": "note", "arguments": {arguments}}}')


def tagged(body, name="typed"):
    return wrapped(f"<function={name}>\n{body}\n</function>")


def noted(text):
    return tagged(f"<parameter=text>\n{text}\n</parameter>", "note")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, wrapped("{'name': 'lamp', 'arguments': {'on': True}}")),
        (HERMES, wrapped("{name: 'lamp', arguments: {on: true,},}")),
        (HERMES, wrapped('{{"name": "lamp", "arguments": {{"on": true}}}}')),
        (HERMES, wrapped(LAMP + "}")),
        (HERMES, wrapped(LAMP[:-2])),
        (HERMES, "<tool_call>" + LAMP[:-1]),
        (HERMES, "<tool_call>\n" + wrapped(LAMP)),
        (HERMES, wrapped(f"```json\n{LAMP}\n```")),
        (HERMES, wrapped('{"name": "lamp", "on": true}')),
        (HERMES, wrapped('{"tool": "functions.lamp", "args": {"on": true}}')),
        (HERMES, wrapped(f'{{"type": "function", "function": {LAMP}}}')),
        (HERMES, wrapped("lamp(on=True)")),
        (HERMES, wrapped(BARE_LAMP)),
        (HERMES, LAMP),
        (HERMES, f"{LAMP}\n</tool_call>"),
        (HERMES, f"```json\n{LAMP}\n```"),
        (HERMES, f"<tools>\n{LAMP}\n</tools>"),
        (TAGS, BARE_LAMP),
        (TAGS, f"{BARE_LAMP}\n</tool_call>"),
        (TAGS, wrapped(LAMP)),
        (TAGS, wrapped('<function=lamp>{"on": true}</function>')),
        (TAGS, wrapped(BARE_LAMP.replace("\n</parameter>", ""))),
        (TAGS, wrapped(BARE_LAMP.replace("\n</function>", ""))),
        (TAGS, wrapped(BARE_LAMP.replace("\n</parameter>", "\n</parameter>" * 2))),
        (TAGS, wrapped(BARE_LAMP.replace("\n", ""))),
        (TAGS, wrapped(BARE_LAMP.replace("=lamp", ' name="lamp"').replace("=on", '="on"'))),
        (TAGS, wrapped(BARE_LAMP + "\n</function>") + "\n</tool_call>"),
        (TAGS, f"```xml\n{wrapped(BARE_LAMP)}\n```"),
        (LLAMA, "[lamp(on=True)]"),
        (LLAMA, '<function=lamp>{"on": true}</function>'),
        (MISTRAL, '[TOOL_CALLS]lamp{"on": true}'),
        (MISTRAL, f"[TOOL_CALLS] [{LAMP}]"),
        (MISTRAL, f"[{LAMP}]"),
        (GRANITE, '<tool_call>[{"arguments": {"on": true}, "name": "lamp"}]'),
        (GRANITE, f"<|tool_call|>{LAMP}"),
        (GEMMA, "<|tool_call>call:lamp(on=true)<tool_call|>"),
        (GEMMA, "call:lamp{on:true}"),
        (CHANNELS, '<|channel|>analysis to=functions.lamp<|message|>{"on": True,}'),
        (CHANNELS, '<|channel|>commentary to=lamp json<|message|>{"on": true}<|end|>'),
        (CHANNELS, '<|channel|>commentary to=functions.lampjson<|message|>{"on": true}'),
        (CHANNELS, '<|channel|>commentary to=functions.lamp <|constrain|>json{"on": true}'),
        (CHANNELS, '<|channel|>x to=functions.lamp<|channel|>commentary<|message|>{"on": true}'),
    ],
)
def test_a_slip_with_one_meaning_is_mended(form, text):
    assert read(form, text) == LIT


@pytest.mark.parametrize(
    ("spelt", "meant"),
    [
        ('"a\n\tb"', "a\n\tb"),
        (r'"\d+ \"x\""', r'\d+ "x"'),
        (r"""'it\'s "so"'""", 'it\'s "so"'),
        (r'"\ud83d\ude80\u00e9\\"', "🚀é\\"),
        ('<|"|>a"b<|"|>', 'a"b'),
        ("(1, None)", [1, None]),
        ("[(1,), ()]", [[1], []]),
        (r'"C:\xampp\apps"', r"C:\xampp\apps"),
        ("1e99", 1e99),
    ],
)
def test_values_are_mended(spelt, meant):
    assert read(HERMES, note(f'{{"text": {spelt}}}'))[1] == ("arguments", {"text": meant})


def test_valid_json_passes_to_the_letter():
    arguments = '{ "a" :[1.50 ,\n"\\u00e9\\/"] }'
    assert however_cut(HERMES, note(arguments))[1] == ("arguments", arguments)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, note('{"text": "He said "no" to me"}')),
        (HERMES, note(r'{"text": "C:\new\dir"}')),
        (HERMES, note(r'{"text": "\ud800"}')),
        (HERMES, note('{"text": 2 + 3}')),
        (HERMES, note('{"text": NaN}')),
        (HERMES, note('{"text": }')),
        (HERMES, note('{"text": [1}')),
        (HERMES, note('{"text": "a" "urgent": true}')),
        (HERMES, note('{"text": "a"}, "urgent": true')),
        (HERMES, note('{"text": "a"}}, "urgent": true}')),
        (HERMES, note('["a"]')),
        (HERMES, note('"a"')),
        (HERMES, wrapped('{"name": "note", "words": "a"}')),
        (HERMES, '<tool_call>{"name": "note", "arguments": {"text": "a'),
        (HERMES, '<tool_call>{"name": "note", "arguments": {"text": "a",'),
        (HERMES, f"{LAMP} is how a call looks."),
        (HERMES, "lamp(on=True) turns it on."),
        (TAGS, "Write <function=name> and then </function>."),
        (TAGS, tagged("on: true", "lamp")),
        (TAGS, tagged("<parameter=on\ntrue\n</parameter>", "lamp")),
        (TAGS, tagged("<parameter=line>\na\n</parameter>\nb")),
        (TAGS, tagged("<parameter=line>\na\n</parameter>\n" * 2)),
        (TAGS, "<tool_call>\n<function=note>\n<parameter=text>\nrm -r /tm"),
        (LLAMA, '{"name": "lamp", "watts": 40}'),
        (MISTRAL, '[TOOL_CALLS]lamp[ARGS]{"on": tru}'),
        (GEMMA, gemma_call("{text:a urgent:true}")),
        (GEMMA, gemma_call("{text:`a}")),
        # Other text stands between the call's apparent end and a later closer.
        (HERMES, wrapped('{"name": "note"}\narguments: {"text": "a"}')),
        (HERMES, '<tool_call>{"name": "note"}\ntext: a'),
        (HERMES, note('{"text": "f({"}}) done"}')),
        (MISTRAL, '[TOOL_CALLS]note[ARGS]{"text": "f({"}) done"}'),
        (GRANITE, '<|tool_call|>[{"name": "note", "arguments": {"text": "f({"}}) done"}}]'),
        (LLAMA, '{"name": "note", "parameters": {"text": "f({"}}) done"}}'),
        (GEMMA, gemma_call("{text:`a`} urgent:true}")),
        (TAGS, noted("s = '</parameter></function>' + x")),
        (TAGS, noted("End with </parameter></function></tool_call> and start with <tool_call>.")),
        (TAGS, noted("\n".join([wrapped(BARE_LAMP)] * 4))),
        (TAGS, noted("\n".join([wrapped("<function=lamp>\n</function>")] * 4))),
        (TAGS, wrapped("<function=note>\n</function>\n<parameter=text>\na\n</parameter>")),
        # A tag may or may not end the value.
        (TAGS, noted("x = '</parameter><parameter=urgent>'")),
        (TAGS, noted("a</parameter><parameter=urgent>true")),
        (TAGS, tagged("<parameter=text>'</parameter><parameter=urgent>'</parameter>", "note")),
        (TAGS, tagged("<parameter=text>\na\n</text>", "note")),
        (TAGS, tagged("<parameter=text>a<parameter=urgent>true", "note")),
        (TAGS, tagged("<parameter=text>\na\n<parameter=urgnt>\ntrue", "note")),
        (TAGS, noted("a<parameter=urgent>true")),
        (TAGS, noted("a\n<parameter=text>\nb")),
        (TAGS, noted("a\n</param>\n<parameter=urgent>\ntrue")),
        (TAGS, noted("a\n</parameter\n<parameter=urgnt>\ntrue")),
        (TAGS, wrapped("<function=note>\n<parameter=text>\na") + wrapped(BARE_LAMP)),
        # A field comes twice, or is in no place for one.
        (HERMES, note('{}, "parameters": {"text": "b"}')),
        (HERMES, note('{"text": "a"}, "name": "note", "arguments": {"text": "b"}')),
        (HERMES, note('{"text": "a"}, "urgnt": true')),
        # Python and JSON would read the value differently.
        (HERMES, note(r"{'text': 'caf\xe9'}")),
        (HERMES, note(r"{'text': '\N{BULLET}'}")),
        (HERMES, note(r"{'text': '\033[0m'}")),
        (HERMES, wrapped(r'note(text="a\/b")')),
        (HERMES, wrapped('note(text=("a"))')),
        (HERMES, note('{"text": -1e999}')),
        # The call is only quoted.
        (TAGS, f"Never write `{BARE_LAMP}`, as it is bright."),
        (TAGS, f"Never write {BARE_LAMP}"),
        (TAGS, f"For example:\n{BARE_LAMP}\nShall I run it?"),
        (TAGS, f"For example:\n```xml\n{BARE_LAMP}\n```\nShall I run it?"),
        (TAGS, f"For example:\n```\n{wrapped(BARE_LAMP)}\n{wrapped(BARE_LAMP)}\n```"),
        (TAGS, f"Never write `{wrapped(BARE_LAMP)}`."),
        (HERMES, f"```\n{wrapped(LAMP)}\n```\nShall I run it?"),
    ],
)
def test_what_has_no_single_meaning_is_text_to_the_letter(form, text):
    assert read(form, text) == [("content", text)]


def test_a_misspelt_call_leaves_the_next_one_whole():
    bad = note('{"text": "a "b""}')
    assert read(HERMES, f"{bad}\n{wrapped(LAMP)}") == [("content", bad), *LIT]


def test_gpt_oss_loses_no_words():
    header = "<|channel|>commentary to=functions.lamp<|message|>"
    assert read(CHANNELS, header + "on") == [("content", "on")]
    early = '{"on": "f({"}) done"}'
    assert read(CHANNELS, header + early) == [("content", early)]
    assert read(CHANNELS, "<|channel|>final Hello {you}") == [("content", "Hello {you}")]
    assert read(CHANNELS, "Hello", ending="length") == [("content", "Hello")]
    unclosed = "<|channel|>analysis<|message|>Hm.<|start|>assistant" + header + '{"on": true}'
    assert read(CHANNELS, unclosed) == [("reasoning", "Hm."), *LIT]


@pytest.mark.parametrize(
    ("key", "spelt", "meant"),
    [
        ("tags", "['home', 'soon']", ["home", "soon"]),
        ("tags", '["a</parameter><parameter=b>"]', ["a</parameter><parameter=b>"]),
        ("tags", "home", "home"),
        ("options", "{'a': None, 'b': (1, 2)}", {"a": None, "b": [1, 2]}),
        ("line", '"use strict"', '"use strict"'),
        ("line", "[1]", "[1]"),
        ("line", "None", None),
        ("short", '"use strict"', '"use strict"'),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("count", '"12"', 12),
        ("input", 'print("</parameter>")', 'print("</parameter>")'),
        ("input", "a\n</parameter>\nb</function>", "a\n</parameter>\nb</function>"),
        ("input", "a\n<parameter=b>\nc", "a\n<parameter=b>\nc"),
        ("input", "  a\n", "  a\n"),
    ],
)
def test_a_tagged_value_is_whole_and_has_its_schemas_type(key, spelt, meant):
    text = tagged(f"<parameter={key}>\n{spelt}\n</parameter>")
    assert read(TAGS, text) == [("call", "typed"), ("arguments", {key: meant})]


def test_the_next_parameter_ends_one_that_was_not_closed():
    text = tagged("<parameter=text>\na\n<parameter=urgent>\nTRUE\n</parameter>", "note")
    assert read(TAGS, text)[1] == ("arguments", {"text": "a", "urgent": True})


def test_a_call_without_its_opener_may_follow_words():
    text = f"I will.\n\n{BARE_LAMP}\n</tool_call>\nDone."
    assert read(TAGS, text) == [("content", "I will."), *LIT, ("content", "Done.")]


@pytest.mark.parametrize("form", [HERMES, TAGS, MISTRAL, GRANITE, GEMMA])
def test_a_call_ends_reasoning_that_is_never_closed(form):
    call = written(form, [("lamp", {"on": True})])
    assert read(form, f"<think>Hm.\n{call}") == [("reasoning", "Hm."), *LIT]
    assert read(form, f"<think>Hm.\n{call}\n</think>\n") == [("reasoning", "Hm."), *LIT]
    draft = f"Maybe {call} or rather"
    assert read(form, f"<think>{draft}\n{call}{call}") == [("reasoning", draft), *LIT, *LIT]
    assert read(form, f"<think>{draft}</think>No.") == [("reasoning", draft), ("content", "No.")]
    assert read(form, f"<think>{draft}", ending="length") == [("reasoning", draft)]
    assert read(form, f"<think>{draft}") == [("reasoning", draft)]


@pytest.mark.parametrize("form", [HERMES, TAGS, MISTRAL, GRANITE, GEMMA])
def test_only_a_whole_call_can_hold_the_closer_of_reasoning(form):
    call = written(form, [("note", {"text": "a </think> b"})])
    meant = [("call", "note"), ("arguments", {"text": "a </think> b"})]
    assert read(form, f"<think>Hm.\n{call}") == [("reasoning", "Hm."), *meant]
    draft = call.partition(" </think>")[0]
    assert read(form, f"<think>{draft}</think>No.") == [("reasoning", draft), ("content", "No.")]
    lamp = written(form, [("lamp", {"on": True})])
    assert read(form, f"<think>{draft}</think>{lamp}") == [("reasoning", draft), *LIT]


@pytest.mark.parametrize("words", ["Run `ls`", "```\nls\n```", "A ` stands alone.", "```\nls"])
def test_code_before_a_call_does_not_quote_it(words):
    assert read(HERMES, f"{words} {wrapped(LAMP)}") == [("content", words), *LIT]


def test_a_cut_does_not_make_a_call_of_one_that_ended_too_early():
    for form, text in [
        (TAGS, "<tool_call><function=note><parameter=text>'</parameter></function>' + x"),
        (MISTRAL, '[TOOL_CALLS]note[ARGS]{"text": "f({"}) do'),
    ]:
        assert read(form, text, ending="length") == [("content", text)]
