"""Each format's grammar and its parser know one language.

Random walks through the real grammars stand for every model. They favour the pieces of markup that
could mislead a parser, in every place where the grammar allows them.
"""

import json
import random
import re
from itertools import groupby

import jsonschema
import pytest

from nanoserve import Engine, SamplingParams
from nanoserve.features.structured import formats
from tests.checkpoints import END_OF_TURN
from tests.server.serving import OPTIONS
from tests.structured.models import ASK, MARKERS, REASONS, SPECIAL, TEMPLATES, WEATHER, grammars_for

WALKS = 12  # for each case; more are made until some have calls
TEXT = {"type": "string"}
SCHEMAS = {
    "weather": WEATHER,
    "write.file": {
        "type": "object",
        "properties": {
            "text": TEXT,
            "line": {"anyOf": [TEXT, {"type": "null"}]},
            "short": TEXT | {"maxLength": 30},
            "tags": {"type": "array", "items": TEXT},
            "mode": {"enum": ["null", '"a"', "a", "a\nb"]},
            "size": {"type": ["number", "string"]},
        },
        "required": ["text", "tags"],
    },
    "write": {"type": "object", "properties": {}},
}
ANSWER = {"type": "object", "properties": {"say": TEXT}, "required": ["say"]}
TRAPS = [*MARKERS, *SPECIAL, "<function=", "</function>", "<parameter=text>\n", "\n</parameter>\n"]
TRAPS += ["</parameter>", '"', '"', "}", "]", "\\", "\\u", "'", "\n", ", ", " a", "null", "final"]
TRAPS += ["`", "```", "\n```\n", "\n<function=", "1e999"]
CASES = {
    "required": ({"strict": False}, "required", None),
    "strict": ({"strict": True}, "auto", None),
    "one strict": (None, "auto", None),
    "answer": ({"strict": True}, "auto", {"json": ANSWER}),
}
# A template, whether the model reasons in <think> tags, and whether its markers have tokens.
MODELS = [(name, False, True) for name in TEMPLATES if name != "no tools"]
MODELS += [(name, True, True) for name in ("hermes", "tags", "llama", "mistral")]
MODELS += [("hermes", True, False), ("tags", True, False), ("granite", False, False)]


@pytest.fixture(scope="module")
def unmarked(tiny):
    with Engine(tiny, **OPTIONS, num_blocks=8) as engine:
        yield engine


def walk(grammar, phrases, rng):
    """Tokens that the grammar lets end, or None if the walk grows too long."""
    tokens = []
    wish = []
    while len(tokens) < 500:
        bits = int.from_bytes(grammar.mask((), None).bits, "little")
        assert bits, grammar.error
        if bits >> END_OF_TURN & 1 and (
            bits.bit_count() == 1 or rng.random() < (0.5 if len(tokens) > 80 else 0.03)
        ):
            return tokens
        bits &= ~(1 << END_OF_TURN)
        if not (wish and bits >> wish[0] & 1):
            fitting = [phrase for phrase in phrases if bits >> phrase[0] & 1]
            if fitting and rng.random() < 0.8:
                wish = list(rng.choice(fitting))
            else:
                wish = [rng.choice([t for t in range(bits.bit_length()) if bits >> t & 1])]
        tokens.append(wish.pop(0))
        if grammar.advance(tokens[-1]):
            return tokens
    return None


def phrases_of(tokenizer, layout):
    """Each trap as its own token, and spelt letter by letter. Markers that lead on come oftener."""
    form = layout.calling[1]
    leading = [
        *(form.openers or ["{"]) * 3,
        form.closer,
        '"',
        "]",
        "}",
        "</parameter>\n",
        "</function>",
    ]
    leading += ['<|"|>'] * form.bare_keys + ["<|end|>", " to="] * form.channels
    leading += layout.reasoning.markers if layout.reasoning else ()
    whole = [tokenizer.encode(text, False) for text in TRAPS + leading * 6 if text]
    spelt = [[tokenizer.encode(letter, False)[0] for letter in trap] for trap in TRAPS]
    return whole + spelt


def parse(parser, pieces):
    parts = [part for piece in pieces for part in parser.feed(piece, None)]
    parts += parser.feed("", "stop")
    runs = groupby(parts, lambda part: (part.kind, part.call_id))
    return [(kind, "".join(part.text for part in run)) for (kind, _), run in runs]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("name", "reasons", "has_tokens"), MODELS)
def test_whatever_a_grammar_lets_end_parses_into_valid_calls(
    engine, unmarked, name, reasons, has_tokens, case
):
    engine = engine if has_tokens else unmarked
    fields, choice, form = CASES[case]
    tools = [
        {"name": tool, "parameters": schema, **(fields or {"strict": tool == "weather"})}
        for tool, schema in SCHEMAS.items()
    ]
    checked = [tool["name"] for tool in tools if tool["strict"] or choice == "required"]
    template = REASONS * reasons + TEMPLATES[name]
    params = SamplingParams(structured_outputs=form)
    inputs = engine.session.inputs
    prompt = inputs.chats.render(
        ASK,
        tools=[{"type": "function", "function": tool} for tool in tools],
        tool_choice=choice,
        chat_template=template,
    )
    new_grammar = grammars_for(engine, params, prompt.reply, [END_OF_TURN])
    tokenizer = engine.get_tokenizer()
    phrases = phrases_of(tokenizer, prompt.reply.layout)
    rng = random.Random(f"{name} {reasons} {case}")
    lead = tokenizer.get_vocab().get(formats.TOOL_FORMATS["llama3_json"][0].lead)  # never shown
    called = 0
    for done in range(20 * WALKS):
        if done >= WALKS and called >= WALKS // 4:
            break
        if (tokens := walk(new_grammar(), phrases, rng)) is None:
            continue
        text = tokenizer.decode([token for token in tokens if token != lead])
        at = rng.randrange(len(text) + 1)
        cuts = ([text], text, [text[:at], text[at:]])
        parts, *others = (parse(prompt.reply.parser([], 0, params), pieces) for pieces in cuts)
        assert others == [parts, parts], text
        names, arguments, contents = (
            [text for kind, text in parts if kind == wanted]
            for wanted in ("call", "arguments", "content")
        )
        for tool, spelt in zip(names, arguments, strict=True):
            schema = SCHEMAS[tool] | {"additionalProperties": False}
            jsonschema.validate(
                json.loads(spelt), schema if tool in checked else {"type": "object"}
            )
        content = "".join(contents)
        if choice == "required":
            assert names and not content, text
        elif form and not names:
            assert content.startswith("{"), text
            jsonschema.validate(json.loads(content), ANSWER)
        else:
            openers = prompt.reply.layout.calling[1].openers
            assert not any(m in content for m in openers if m != formats.FUNCTION), text
            if formats.FUNCTION in openers:
                unfenced = "fence".join(re.split("`{3,}", content)[::2])
                assert f"\n{formats.FUNCTION}" not in f"\n{unfenced}", text
        called += len(names)
    assert called >= WALKS // 4
