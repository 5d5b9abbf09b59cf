"""Structured output. The model is random, so nothing but the grammar makes its text valid."""

import json
import pickle
import re
from dataclasses import replace
from typing import Literal

import jsonschema
import pydantic
import pytest

from nanoserve import SamplingParams, StructuredOutputsParams
from nanoserve.cli import main
from tests import checkpoints
from tests.helpers import greedy, run
from tests.structured.models import ASK, OPENED, WEATHER


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=4)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(max_length=2)
    rented: bool | None
    rooms: set[Literal["hall", "bath", "bedroom"]] = pydantic.Field(min_length=2)


def fits(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


CLOSED = WEATHER | {"additionalProperties": False}
FORMS = {
    "dict": ({"json": CLOSED}, fits(CLOSED)),
    "text": ({"json": "\ufeff" + json.dumps(CLOSED, indent=2)}, fits(CLOSED)),
    "closed": ({"json": WEATHER, "disable_additional_properties": True}, fits(CLOSED)),
    "spaced": ({"json": CLOSED, "whitespace_pattern": "\n{1,2}"}, fits(CLOSED)),
    "pydantic": ({"json": Home}, fits(Home.model_json_schema())),
    "regex": ({"regex": r"\d{2}/(é|\/)\n?[a-c]+!"}, re.compile(r"\d{2}/(é|/)\n?[a-c]+!").fullmatch),
    "choice": ({"choice": ["a", "ab", 'q"\n', "🙂"]}, ["a", "ab", 'q"\n', "🙂"].__contains__),
    "spelt": ({"choice": ["<think>", "a<end>\x7f"]}, ["<think>", "a<end>\x7f"].__contains__),
    "constant": ({"json": {"const": "<tool_call>"}}, '"<tool_call>"'.__eq__),
    "lark": ({"grammar": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    "gbnf": ({"grammar": 'root ::= "a" [0-9] "b"'}, re.compile("a[0-9]b").fullmatch),
}


def asking(form, **settings):
    settings = {"seed": 1, "max_tokens": 200} | settings
    return SamplingParams(structured_outputs=StructuredOutputsParams(**form), **settings)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("settings", [{}, {"top_k": 2, "top_p": 0.5}, {"ignore_eos": True}])
def test_every_completion_is_valid(engine, name, settings):
    form, is_valid = FORMS[name]
    params = asking(form, n=6, **settings)
    for completion in run(engine, "Hi", pickle.loads(pickle.dumps(params)))[0].outputs:
        assert completion.finish_reason == "stop" and is_valid(completion.text), completion.text


def test_any_json_object(engine):
    closing = dict.fromkeys(engine.get_tokenizer().encode('"}]', False), 4)
    outputs = run(engine, "Hi", asking({"json_object": True}, n=8, logit_bias=closing))[0].outputs
    assert all(isinstance(json.loads(completion.text), dict) for completion in outputs)


def test_a_completion_that_is_cut_says_so(engine, caplog):
    params = asking({"json": CLOSED}, max_tokens=5)
    (output,) = run(engine, "Hi", params)
    assert (output.text, output.finish_reason) == ('{"cit', "length")
    assert "".join(engine.stream("Hi", params)) == output.text and "unfinished" in caplog.text
    assert run(engine, "Hi", asking({"choice": ["abc"]}, max_tokens=3))[0].finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_blocks": 70, "max_num_batched_tokens": 7},
        {"async_scheduling": True, "num_blocks": 70},
        {"speculative_model": "ngram", "num_speculative_tokens": 3},
        {"speculative_model": "self", "num_speculative_tokens": 4, "num_blocks": 70},
    ],
)
def test_the_same_bits_as_alone_and_without_drafts(make_engine, marked, options):
    params = [asking(form, logprobs=2, n=2) for form, _ in FORMS.values()] + [greedy(30)]
    alone = make_engine(marked, max_num_batched_tokens=1, enable_prefix_caching=False)
    expected = [run(alone, "Hi", each)[0].outputs for each in params]
    assert alone.stats.draft_tokens == 0
    engine = make_engine(
        marked, **{k: str(marked) if v == "self" else v for k, v in options.items()}
    )
    assert [output.outputs for output in run(engine, ["Hi"] * len(params), params)] == expected
    stats = engine.stats
    assert stats.forced_tokens and bool(stats.preemptions) == ("num_blocks" in options)
    assert (stats.draft_tokens > stats.forced_tokens) == ("speculative_model" in options)


def test_forced_tokens_take_no_steps_of_their_own(engine):
    before = engine.stats.steps
    (output,) = run(engine, "Hi", asking({"regex": "the answer is [0-9], and that is all"}))
    assert len(output.token_ids) == 32 and engine.stats.steps - before == 3


def test_stop_tokens_wait_until_the_text_is_valid(engine):
    eager = {"logit_bias": {checkpoints.EOS: 50}}
    assert len(run(engine, "Hi", asking({"regex": "a{3,9}"}, **eager))[0].text) == 3
    assert len(run(engine, "Hi", asking({"regex": "a{3,9}"}, min_tokens=5, **eager))[0].text) == 5


def test_other_masks_narrow_the_grammar_or_fail_their_own_request(engine):
    a, b = engine.get_tokenizer().encode("ab", False)
    narrowed = asking({"regex": "[ab]{5}"}, allowed_token_ids=[b, 0])
    stuck = [replace(narrowed, allowed_token_ids=[0]), asking({"regex": "ba"}, stop_token_ids=[a])]
    good, *bad = run(engine, ["Hi"] * 3, [narrowed, *stuck])
    assert good.text == "bbbbb"
    assert all("ban every token" in output.outputs[0].stop_reason for output in bad)


def test_a_grammar_that_runs_out_of_work_is_an_error_and_not_an_end(engine):
    endings = " | ".join(f'"x" "{number}"' for number in range(2100))
    params = asking({"grammar": f"start: /[ab]/ /[ab]/ ({endings})"})
    bad, good = run(engine, ["Hi"] * 2, [params, greedy(50)])
    assert bad.finish_reason == "error"
    assert bad.outputs[0].stop_reason.startswith("the structured output is too complex")
    assert len(good.token_ids) == 50


CHAIN = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5000)} | {"5000": {}}
RULES = "".join(f"r{i}: r{i + 1}\n" for i in range(8000)) + 'r8000: "a"'


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "need one of"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 10**5}, "nested too deeply"),
        ({"json": [1]}, "must be a JSON object"),
        ({"json": {"const": "x" * 300_000}}, "the limit is 256,000"),
        ({"json": nested(70)}, "64 levels"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"type": "array", "maxContains": 1}}, "maxContains"),
        ({"json": {"pattern": "(?=a)", "x-guidance": {"lenient": True}}}, "look-around"),
        ({"json": {"$ref": "https://example.org/a.json"}}, "example.org"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too long a chain"),
        ({"grammar": "start: r0\n" + RULES}, "too long a chain"),
        ({"json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a)(b"}, "unopened"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"choice": []}, "empty"),
        ({"choice": "yes"}, "must be a list"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: x\nx[stop="."]: /.*/'}, "stop="),
    ],
)
def test_a_bad_form_is_refused_with_its_cause_before_anything_is_queued(engine, form, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run(engine, ["Hi"] * 2, [greedy(), asking(form)])
    assert not engine.has_unfinished_requests()


def test_a_grammar_applies_after_the_reasoning(engine):
    closer = engine.get_tokenizer().convert_tokens_to_ids("</think>")
    params = asking({"json": CLOSED}, n=4, logit_bias={closer: 3})
    outputs = engine.chat(ASK, params, chat_template=OPENED, use_tqdm=False)[0].outputs
    assert all(fits(CLOSED)(c.content) and "</think>" in c.text for c in outputs)
    assert any(completion.reasoning for completion in outputs)


def test_a_sentencepiece_tokenizer(make_engine, tmp_path):
    folder = checkpoints.save(tmp_path, vocab_size=270)
    checkpoints.sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    outputs = run(make_engine(folder), "ab", asking({"choice": [" a b", "ab é"]}, n=8))[0].outputs
    assert {completion.text for completion in outputs} == {" a b", "ab é"}


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (["--choice", "up", "--choice", "down"], "up|down"),
        (["--regex", "[0-9]{4}"], "[0-9]{4}"),
        (["--json", '{"type": "boolean"}'], "true|false"),
    ],
)
def test_the_command_line(marked, capsys, flags, pattern):
    assert main(["generate", "Hi", "-m", str(marked), "--num-threads=1", *flags]) == 0
    assert re.fullmatch(pattern, capsys.readouterr().out.removesuffix("\n"))
