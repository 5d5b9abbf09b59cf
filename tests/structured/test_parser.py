"""Replies are divided alike wherever their text is cut."""

import json
import random
from itertools import chain, count, groupby

import pytest

from nanoserve.structured.formats import HERMES, REASONING_FORMATS, TOOL_FORMATS
from nanoserve.structured.parser import Parser
from nanoserve.structured.tools import Tool, ToolSet
from tests.structured.models import SCHEMAS

FORMATS = [form for form in dict.fromkeys(chain(*TOOL_FORMATS.values())) if not form.channels]
(LLAMA,), (TAGS,) = TOOL_FORMATS["llama3_json"], TOOL_FORMATS["qwen3_coder"]
CALLS = [
    ("weather", {"city": "42", "days": 3, "code": "007"}),
    ("note", {"text": ' "a" \\ } ] <b> </tool_call>\n é\n', "urgent": True}),
    ("lamp", {}),
]


def parse(form, pieces, ending="stop", parallel=True):
    tools = ToolSet(
        {name: Tool(schema, False) for name, schema in SCHEMAS.items()}, False, parallel
    )
    parser = Parser(REASONING_FORMATS["qwen3"], False, (tools, form), map(str, count()))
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
        assert parse(form, [*damaged, ""], ending) == parse(form, [damaged], ending)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "  a < b <tool \n"),
        (HERMES, "Use <tool_call> tags, <think> I"),
        (HERMES, '<tool_call>{"name": 5}</tool_call>'),
        (LLAMA, ' {"name": "Ann", "parameters": {}}'),
        (LLAMA, "[1, 2]"),
        (TAGS, "<tool_call>\n<function=lamp"),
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
