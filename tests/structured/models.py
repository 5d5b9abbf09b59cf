"""A tiny model, a template for each format of tool calls, and a way to script the replies."""

import json
import shutil
from contextlib import contextmanager

import pytest
from tokenizers import AddedToken, Tokenizer

from nanoserve.features.structured.feature import Structured
from nanoserve.prompts import TokenizedPrompt
from nanoserve.request import Request
from nanoserve.step import TokenMask
from tests import checkpoints

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|python_tag|>"]
SPECIAL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def template(calls, opening=""):
    """`calls` is the Jinja for a message's calls."""
    return (
        "{% if tools %}tools: {{ tools | tojson }}<end>{% endif %}{% for m in messages %}"
        "{{ m.role }}: {{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: " + opening + "{% endif %}"
    )


def each(text, between=""):
    separator = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + separator + "{% endfor %}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_TAGS = (
    "<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>"
)
_HERMES = each(f"<tool_call>\n{_JSON}\n</tool_call>", "{{ '\\n' }}")
# As in Gemma 4's template, results belong to the model's turn, which goes on after them, and
# the text of a message comes after the results of its calls.
_GEMMA = (
    "{% macro spell(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k in x | sort %}{{ ',' * (not loop.first) }}{{ k }}:{{ spell(x[k]) }}{% endfor %}}"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    "{% if tools %}tools: {{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or not m.role == loop.previtem.role == 'assistant' %}{{ m.role }}: "
    "{% endif %}{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}{% set _ = c.function.arguments.items() %}"
    "<|tool_call>call:{{ c.function.name }}{{ spell(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{% for c in m.tool_calls or [] %}"
    "{% for r in messages if r.tool_call_id == c.id %}<|tool_response>"
    "response:{{ c.function.name }}{{ spell({'value': r.content}) }}<tool_response|>"
    "{% endfor %}{% endfor %}{{ m.content }}"
    "{% if m.content and (loop.last or not m.role == loop.nextitem.role == 'assistant') %}"
    "<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}assistant: "
    "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"
    "{% elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\\n' }}{% endif %}"
)
TEMPLATES = {
    "hermes": template(_HERMES),
    "tags": template(each(f"<tool_call>\n{_TAGS}\n</tool_call>", "{{ '\\n' }}")),
    "llama": template(each(_JSON.replace('arguments"', 'parameters"'))),
    "mistral list": template("[TOOL_CALLS][" + each(_JSON, ", ") + "]"),
    "mistral": template(each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "mistral ids": template(
        each("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")
    ),
    "channels": "{# <|channel|>analysis<|message|> thinking #}"
    + template(
        each(
            " to=functions.{{ f.name }}<|channel|>commentary json"
            "<|message|>{{ f.arguments | tojson }}"
        )
    ),
    "granite": "{% if tools %}Start with <|tool_call|>.{% endif %}" + template(""),
    "gemma": _GEMMA,
    "no tools": checkpoints.TEMPLATE,
}
THINKING = "{# <think> #}" + template(
    _HERMES, "{% if enable_thinking is false %}<think></think>{% endif %}"
)
REASONS = "<think></think>"  # before a template, it shows that the model reasons
OPENED = template(_HERMES, "<think>\n")

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "São Paulo", "42"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    },
    "required": ["city", "days", "code"],
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}, "urgent": {"type": "boolean"}}}
LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SCHEMAS = {"weather": WEATHER, "note": NOTE, "lamp": LAMP}
ASK = [{"role": "user", "content": "Hi"}]


def tools(*names, **fields):
    functions = ({"name": name, "parameters": SCHEMAS[name], **fields} for name in names)
    return [{"type": "function", "function": function} for function in functions]


def save(folder, tiny):
    """Like `tiny`, with a token for each marker."""
    checkpoints.save(
        folder, vocab_size=280, eos_token_id=checkpoints.END_OF_TURN, max_position_embeddings=4096
    )
    shutil.copy(tiny / "tokenizer_config.json", folder)
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKERS])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=THINKING)
    return folder


@contextmanager
def saying(engine, text):
    """Every completion is this text and then the end of the turn, as far as its grammar allows."""
    script, sample_spec_at = (
        engine.get_tokenizer().encode(text + "<end>", False),
        Request.sample_spec_at,
    )

    def scripted(request, position, drafts=()):
        usual, at = sample_spec_at(request, position, drafts), position - request.prompt_length
        bits = usual.mask.bits if usual.mask else b""
        return usual._replace(mask=TokenMask(script[at : at + 1], (), bits))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Request, "sample_spec_at", scripted)
        yield


def calls_of(completion):
    return [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]


def grammars_for(engine, params, reply, stop_ids=()):
    """What makes the grammar of each completion, for a chat whose reply has this format."""
    (feature,) = [x for x in engine.session.inputs._features if isinstance(x, Structured)]
    prompt = TokenizedPrompt(None, [], reply=reply, stop_ids=frozenset(stop_ids))
    return feature.prepare(prompt, params).new_grammar
