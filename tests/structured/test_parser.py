"""Replies are divided alike wherever their text is cut."""

import json
import random
from itertools import chain, count, groupby

import pytest

from nanoserve import SamplingParams
from nanoserve.features.structured.formats import HERMES, REASONING_FORMATS, TOOL_FORMATS
from nanoserve.features.structured.parser import Layout, Parser
from nanoserve.features.structured.tools import Tool, ToolSet
from tests.structured.models import SCHEMAS

FORMATS = [form for form in dict.fromkeys(chain(*TOOL_FORMATS.values())) if not form.channels]
(LLAMA,), (TAGS,) = TOOL_FORMATS["llama3_json"], TOOL_FORMATS["qwen3_coder"]
(GEMMA,) = TOOL_FORMATS["gemma4"]
CALLS = [
    ("weather", {"city": "42", "days": 3, "code": "007"}),
    ("note", {"text": ' "a" \\ } ] <b> </tool_call>\n é\n', "urgent": True}),
    ("lamp", {}),
]


TYPED = {
    "type": "object",
    "properties": {
        "tags": {"type": "array", "items": {"type": "string"}},
        "options": {"$ref": "#/$defs/options"},
        "line": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "short": {"type": "string", "maxLength": 20},
        "either": {"type": ["string", "integer"]},
        "count": {"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]},
        "input": {"type": "string"},
    },
    "$defs": {"options": {"type": "object"}, "count": {"type": "integer"}},
}


def parse(form, pieces, ending="stop", parallel=True, reasoning="qwen3"):
    by_name = {name: Tool(schema, False) for name, schema in (SCHEMAS | {"typed": TYPED}).items()}
    calling = ToolSet(by_name, False, parallel), form
    parser = Parser(
        Layout(reasoning=REASONING_FORMATS[reasoning], calling=calling),
        map(str, count()),
        SamplingParams(),
    )
    *first, last = pieces
    parts = [*chain(*(parser.feed(piece, None) for piece in first)), *parser.feed(last, ending)]
    runs = groupby(parts, lambda part: (part.kind, part.call_id))
    return [(kind, "".join(part.text for part in run)) for (kind, _), run in runs]


def however_cut(form, text, **options):
    whole = parse(form, [text], **options)
    assert parse(form, [*text, ""], **options) == whole
    for at in range(len(text)):
        assert parse(form, [text[:at], text[at:]], **options) == whole
    return whole


def written(form, calls=CALLS):
    calls = [("abcdefghi", *call) for call in calls]
    return form.write(calls) if form.opener else "; ".join(form.write([call]) for call in calls)


@pytest.mark.parametrize("form", FORMATS)
def test_what_a_format_writes_is_read_back(form):
    content = "Let me see." if form.opener else ""
    parts = however_cut(form, f"<think>\nHm, <tool_call>?\n</think>\n\n{content}\n{written(form)}")
    opening = [("reasoning", "Hm, <tool_call>?"), ("content", content)][: 1 + bool(content)]
    calls = parts[len(opening) :]
    assert parts[: len(opening)] == opening
    assert [(a[1], json.loads(b[1])) for a, b in zip(calls[::2], calls[1::2], strict=True)] == CALLS
    assert parse(form, [written(form)], parallel=False) == calls[:2]


@pytest.mark.parametrize("form", [form for form in FORMATS if form.opener])
def test_a_reply_that_is_cut_leaks_no_markup_and_invents_nothing(form):
    text = "Sure. " + written(form, CALLS[:1] * 2)
    whole = parse(form, [text])
    for end in range(len("Sure. ") + 2, len(text)):
        *done, (kind, last) = parse(form, [text[:end]], "length")
        assert done == whole[: len(done)] and kind == whole[len(done)][0]
        assert whole[len(done)][1].startswith(last.rstrip())


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_damaged_replies_do_not_depend_on_the_cuts(form):
    rng, text = random.Random(0), f"<think>a</think>{written(form)} b"
    for _ in range(300):
        damaged = list(text)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(4)] = rng.choice(
                ['"', "", "\\", "}", "[", " ", "<", "\n"]
            )
        damaged, ending = "".join(damaged)[: rng.randrange(400)], rng.choice(["stop", "length"])
        parts = parse(form, [damaged], ending)
        assert parse(form, [*damaged, ""], ending) == parts
        if ending == "stop":
            arguments = [json.loads(text) for kind, text in parts if kind == "arguments"]
            assert all(isinstance(each, dict) for each in arguments)
            assert len(arguments) == [kind for kind, _ in parts].count("call")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "  a < b <tool \n"),
        (HERMES, "Use <tool_call> tags, <think> I"),
        (HERMES, '<tool_call>{"name": 5}</tool_call>'),
        (LLAMA, ' {"name": "Ann", "parameters": {}}'),
        (LLAMA, "[1, 2]"),
        (TAGS, "<tool_call>\n<function=lamp"),
        (GEMMA, "<|tool_call>call:lamp"),
        (GEMMA, "Use <|tool_call> for {calls}"),
    ],
)
def test_what_is_no_call_stays_content_to_the_letter(form, text):
    assert however_cut(form, text) == [("content", text)]


@pytest.mark.parametrize(
    "call",
    [
        '{"arguments": {"on": true}, "name": "lamp"}',
        '[{"name": "lamp", "parameters": {"on": true}, "id": "x"}]',
        '{"type": "function", "name": "lamp", "arguments": "{\\"on\\": true}"}',
        '{"name": "lamp", "arguments": {"on": true}',
    ],
)
def test_other_spellings_that_models_use(call):
    expected = [("call", "lamp"), ("arguments", '{"on": true}')]
    assert however_cut(HERMES, f"<tool_call>{call}</tool_call>\n") == expected


def test_tagged_values_get_the_types_of_their_schema():
    text = written(TAGS, [("note", {"text": "true", "urgent": "True", "other": "[1]"})])
    assert json.loads(parse(TAGS, [text])[1][1]) == {"text": "true", "urgent": True, "other": [1]}


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.lamp<|channel|>commentary json",
        "<|channel|>commentary to=functions.lamp <|constrain|>json",
    ],
)
def test_the_channels_of_gpt_oss(header):
    (form,), between = TOOL_FORMATS["openai"], "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{between}"
    parts = however_cut(
        form, f"{thought}<|channel|>commentary<|message|>Wait.{between}{header}<|message|>{{}}"
    )
    assert parts == [
        ("reasoning", "Hm."),
        ("content", "Wait."),
        ("call", "lamp"),
        ("arguments", "{}"),
    ]
    assert however_cut(form, f"{thought}<|channel|>final<|message|>No.")[1] == ("content", "No.")
    assert however_cut(form, f"{thought}<|channel|>fin", ending="length") == [("reasoning", "Hm.")]


def gemma_call(arguments):
    """A backtick stands for Gemma's quote."""
    return f"<|tool_call>call:note{arguments}<tool_call|>".replace("`", '<|"|>')


@pytest.mark.parametrize(
    ("spelt", "meant"),
    [
        (
            "{a:{b:[1,-2.5e3,[],{}],c:null},d:false}",
            {"a": {"b": [1, -2500, [], {}], "c": None}, "d": False},
        ),
        ('{a:[`x,y:}`,``,`"\\n\n`],b c:`7`}', {"a": ["x,y:}", "", '"\\n\n'], "b c": "7"}),
        ('{"a:": ["<\\"\\u00e9", {"b": 1}], `c`: 2}', {"a:": ['<"é', {"b": 1}], "c": 2}),
        (
            "{ a : None, b:007, c:New York, d:NaN,}",
            {"a": None, "b": "007", "c": "New York", "d": "NaN"},
        ),
        ("{a:[{b:1", {"a": [{"b": 1}]}),
        ("", {}),
    ],
)
def test_the_arguments_of_gemma_become_json(spelt, meant):
    text = gemma_call(spelt)
    call, (_, arguments) = however_cut(GEMMA, text)
    assert call == ("call", "note") and json.loads(arguments) == meant
    for end in range(1, len(text)):
        parts = dict(parse(GEMMA, [text[:end]], "length"))
        assert "content" not in parts and arguments.startswith(parts.get("arguments", ""))


def test_whatever_gemma_writes_as_arguments_becomes_valid_json_or_stays_text():
    rng = random.Random(0)
    pieces = [*'{}[]:,`"\\< a1', "a:", "true", "\\ud800"]
    kinds = set()
    for _ in range(2000):
        text = gemma_call("{" + "".join(rng.choices(pieces, k=rng.randrange(14))))
        parts = parse(GEMMA, [text])
        kinds.add(parts[0][0])
        if parts[0][0] == "call":
            assert isinstance(json.loads(parts[1][1].encode()), dict)
        else:
            assert parts == [("content", text)]
        assert parse(GEMMA, [*text, ""]) == parts
    assert kinds == {"call", "content"}


def test_the_name_of_gemmas_channel_is_not_reasoning():
    text = "<|channel>thought\nthought so\n<channel|>Paris."
    parts = however_cut(GEMMA, text, reasoning="gemma4")
    assert parts == [("reasoning", "thought so"), ("content", "Paris.")]
    empty = "<|channel>thought\n<channel|>"
    assert however_cut(GEMMA, empty + "Paris.", reasoning="gemma4") == parts[1:]
    for end in range(1, len(empty)):
        assert parse(GEMMA, [empty[:end]], "length", reasoning="gemma4") == []
