"""Every reply fits its schema, as the jsonschema package judges, and usual ones are possible."""

import json
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoserve.features.structured.formats import TOOL_FORMATS
from nanoserve.features.structured.grammars import GrammarWriter
from nanoserve.features.structured.tools import Tool, ToolSet
from tests.structured.walks import STOP, accepts, compiler, matchers, walk

INTEGER = {"type": "integer"}
STRING = {"type": "string"}
NUMBER = {"type": "number"}
ARRAY = {"type": "array"}


def having(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def set_of(items, **keywords):
    return {"type": "array", "uniqueItems": True, "items": items, **keywords}


def kind(name, **properties):
    return having("kind", *properties, kind={"const": name}, **properties)


def assert_replies_are_valid(schema, new_matcher, walks=12):
    version = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    replies = [reply for seed in range(walks) if (reply := walk(new_matcher, seed)) is not None]
    for reply in replies:
        version(schema, format_checker=version.FORMAT_CHECKER).validate(json.loads(reply))
    return replies


LETTERS = STRING | {"pattern": "^[ab]{1,2}$"}
DIGITS = INTEGER | {"minimum": 0, "maximum": 12}
AB = having(a=INTEGER, b=INTEGER)
TREE = {"oneOf": [kind("leaf"), kind("pair", left={"$ref": "#"}, right={"$ref": "#"})]}
# A schema, values that must be possible, and values that must not be.
CASES = {
    "closed": (having("a", a=INTEGER), [{"a": 1}], [{"a": 1, "b": 1}]),
    "closed inside": (
        {"type": "array", "items": {"$ref": "#/$defs/x"}, "$defs": {"x": AB}},
        [[{"a": 1}, {}]],
        [[{"c": 1}]],
    ),
    "open if it says so": (AB | {"additionalProperties": True}, [{"a": 1, "c": {"d": []}}], []),
    "open if it lists nothing": ({"type": "object", "required": ["a"]}, [{"a": 1, "b": 2}], [{}]),
    "required and not listed": (having("b", a=INTEGER), [{"a": 1, "b": "x"}], [{"b": 1, "c": 1}]),
    "allOf": (
        {"allOf": [{"$ref": "#/$defs/x"}], **having("c", c=STRING), "$defs": {"x": AB}},
        [{"a": 1, "b": 2, "c": ""}],
        [{"c": "", "d": 1}],
    ),
    "allOf inside a property": (
        {"allOf": [having(x=having("a", a=INTEGER)), having(x=having("b", b=INTEGER))]},
        [{"x": {"a": 1, "b": 2}}],
        [{"x": {"a": 1, "b": 2, "c": 3}}],
    ),
    "anyOf": (
        having("c", c=INTEGER) | {"anyOf": [having("a", a=INTEGER), having("b", b=INTEGER)]},
        [{"c": 1, "a": 1}, {"c": 1, "b": 1}],
        [{"c": 1, "a": 1, "d": 1}],
    ),
    "patternProperties": (
        AB | {"patternProperties": {"^x": STRING, "^a": {"minimum": 5}}},
        [{"a": 5, "x1": ""}],
        [{"a": 4}, {"y": ""}, {"x": 1}],
    ),
    "patterns that overlap": (
        {"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}},
        [{"ab": 5}],
        [{"ab": 4}, {"b": 4}],
    ),
    "a property that is named like a keyword": (
        having("properties", "$ref", properties=INTEGER, **{"$ref": {"const": {"properties": 1}}}),
        [{"properties": 1, "$ref": {"properties": 1}}],
        [],
    ),
    "oneOf with a tag": (
        TREE,
        [{"kind": "pair", "left": {"kind": "leaf"}, "right": {"kind": "leaf"}}],
        [{"kind": "pair"}],
    ),
    "oneOf of keys": (
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {}],
    ),
    "oneOf of objects": (
        {"oneOf": [having("a", a=INTEGER), having("b", b=INTEGER)]},
        [{"a": 1}, {"b": 1}],
        [],
    ),
    "oneOf of ranges": (
        INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]},
        [2, 6],
        [3, 4, 5],
    ),
    "oneOf of patterns": (
        STRING | {"oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]},
        ["ax", "bx"],
        ["c"],
    ),
    "not a word": (STRING | {"not": {"enum": ["ab", "a"]}}, ["", "abc", "b"], ["a", "ab"]),
    "not a number": (INTEGER | {"not": {"const": 0}}, [-1, 1], [0]),
    "1 is not true": ({"enum": [1, True, None], "not": {"const": True}}, [1, None], [True]),
    "dependencies": (
        AB | {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "dependentSchemas": (
        AB | {"dependentSchemas": {"a": having("c", c=STRING)}},
        [{"b": 1}, {"a": 1, "c": ""}],
        [{"a": 1}],
    ),
    "if": (
        having("a", a={"enum": ["x", "y"]}, b=INTEGER)
        | {"if": {"properties": {"a": {"const": "x"}}}, "then": {"required": ["b"]}},
        [{"a": "x", "b": 1}, {"a": "y"}, {"a": "y", "b": 1}],
        [{"a": "x"}],
    ),
    "unique values": (
        {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "b", "c"]}},
        [[], ["b"], ["c", "a", "b"]],
        [["a", "a"]],
    ),
    "a set of strings": (
        having(s=set_of(STRING)),
        [{"s": ["b", "", 'a", "b', "bb", "a\\", "a"]}],
        [{"s": ["a", "b", "a"]}, {"s": ["", ""]}, {"s": ["a\\", "a\\"]}, {"s": ["\n", "\n"]}],
    ),
    "a set of integers": (
        having("s", s=set_of(INTEGER, minItems=3)),
        [{"s": [12, 1, 0, 123, -1]}],
        [{"s": [1, 2, 1]}, {"s": [1, 1, 2]}, {"s": [1, 2]}],
    ),
    "a set that takes every value": (
        having("s", "t", s=set_of(LETTERS, minItems=6), t=set_of(DIGITS, minItems=13)),
        [{"s": ["b", "a", "ab", "ba", "aa", "bb"], "t": list(range(12, -1, -1))}],
        [],
    ),
    "a key for a set and for a list": (
        having("s", s=set_of(STRING), x=having("s", s=set_of(INTEGER)), y=having(s=ARRAY)),
        [{"s": ["a", "b"], "x": {"s": [1, 2]}, "y": {"s": ["a", "a"]}}],
        [{"s": ["a", "a"]}, {"s": [], "x": {"s": [1, 1]}}],
    ),
    "an outermost set": (set_of(STRING), [["a", "[", "b"]], [["a", "[", "a"]]),
    "a set of objects": (
        set_of(AB),
        [[{"a": 1}, {}, {"a": 1, "b": 1}, {"b": 1}]],
        [[{}, {}], [{"a": 1, "b": 2}, {}, {"a": 1, "b": 2}]],
    ),
    "a set that takes every object": (
        set_of(having("a", a={"type": "boolean"}, b={"const": 1}), minItems=4),
        [[{"a": True}, {"a": True, "b": 1}, {"a": False, "b": 1}, {"a": False}]],
        [],
    ),
    "a set of lists": (set_of(ARRAY | {"items": DIGITS}), [[[1, 1], [1]]], [[[1, 2], [1, 2]]]),
    "sets in a set": (
        set_of(having("s", s=set_of(STRING))),
        [[{"s": ["a", "b"]}, {"s": ["a"]}]],
        [[{"s": ["a", "a"]}], [{"s": ["a"]}, {"s": ["a"]}]],
    ),
    "sets in a list and in a dict": (
        having(x=ARRAY | {"items": set_of(INTEGER)}, y={"additionalProperties": set_of(STRING)}),
        [{"x": [[1, 2], [1, 2]], "y": {"x": ["a", "b"]}}],
        [{"x": [[1, 1]]}, {"y": {"x": ["a", "a"]}}, {"y": {"k": ["a", "a"]}}],
    ),
    "an optional set of floats": (having(s=set_of(NUMBER)), [{"s": [1]}], [{"s": [1, 1.0]}]),
    "no listed property": (having(a=having()), [{"a": {"any": 1}}], [{"b": 1}]),
    "no listed property at all": (having(), [{"any": 1}], [[]]),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[1, 2]], [[], [2]]),
    "counted keys": (
        having(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 1, "maxProperties": 2},
        [{"c": 1}, {"a": 1, "c": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}],
    ),
    "propertyNames": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [{"a": 1, "b": 2}],
        [{"c": 1}],
    ),
    "unevaluatedProperties": (
        {"allOf": [AB], "unevaluatedProperties": STRING},
        [{"a": 1, "c": ""}],
        [{"c": 1}],
    ),
    "an unknown format": (STRING | {"format": "colour"}, ["red"], [1]),
    "a date": (STRING | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2100-02-29"]),
    "an anchor, and an escaped pointer": (
        having(a={"$ref": "#here"}, b={"$ref": "#/$defs/a~1b%20c"})
        | {"$defs": {"x": INTEGER | {"$anchor": "here"}, "a/b c": STRING}},
        [{"a": 1, "b": ""}],
        [{"a": ""}],
    ),
    "a recursive part that nothing fits": (
        having(a={"$ref": "#/$defs/x"})
        | {"$defs": {"x": having("n", x={"$ref": "#/$defs/x"}, n=INTEGER | {"enum": [""]})}},
        [{}],
        [{"a": {}}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_schema_allows(name):
    schema, possible, impossible = CASES[name]
    new_matcher = matchers(json=schema)
    assert [value for value in possible if not accepts(new_matcher, json.dumps(value))] == []
    assert [value for value in impossible if accepts(new_matcher, json.dumps(value))] == []
    assert assert_replies_are_valid(schema, new_matcher, walks=6)


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"additionalProperties": True},
        {"additionalProperties": STRING},
        {"properties": {}, "patternProperties": {"^a": INTEGER}, "additionalProperties": True},
    ],
)
def test_a_key_cannot_come_again_in_another_spelling(others):
    new_matcher = matchers(json=having("a", a=INTEGER) | others)
    assert accepts(new_matcher, '{"a": 1}')
    assert not accepts(new_matcher, r'{"a": 1, "\u0061": "x"}')


def test_an_item_cannot_come_again_in_another_spelling():
    new_matcher = matchers(json=having(s=set_of({"type": ["string", "integer"]})))
    assert accepts(new_matcher, '{"s": ["a", 0]}')
    for items in (r'"a", "\u0061"', "0, -0", "-0, 0"):
        assert not accepts(new_matcher, f'{{"s": [{items}]}}')


def test_a_zero_within_an_item_has_one_spelling():
    new_matcher = matchers(json=set_of(having(a=INTEGER | {"minimum": -5, "maximum": 5})))
    assert accepts(new_matcher, '[{"a": 0}, {"a": -5}]')
    assert not accepts(new_matcher, '[{"a": 0}, {"a": -0}]')


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({"json": set_of(NUMBER)}, "the outermost array"),
        ({"json": having("s", s=set_of({"type": "object"}))}, '"s"'),
        ({"json": having("s", s=set_of(STRING)), "whitespace_pattern": " ?"}, '"s"'),
        ({"json": {"anyOf": [kind("a", s=set_of(STRING)), kind("b", s=ARRAY)]}}, '"s"'),
        ({"json": set_of({"anyOf": [AB, having(b=INTEGER, a=INTEGER)]})}, "the outermost array"),
    ],
)
def test_a_set_is_refused_rather_than_cut_to_one_item(form, named):
    with pytest.raises(ValueError, match=f"uniqueItems cannot be enforced for {named}"):
        matchers(**form)


def calling(form, parameters):
    writer = GrammarWriter(compiler().special_id)
    tools = ToolSet({"f": Tool(parameters, True)}, required=True, parallel=False)
    grammar = writer.finish(writer.calls(tools, TOOL_FORMATS[form][0], None))
    return compiler().matchers(grammar, frozenset([STOP]))


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (
            "hermes",
            '<tool_call>\n{"name": "f", "arguments": {"a": "[1, 1]", "s": SET}}\n</tool_call>',
        ),
        ("gemma4", '<|tool_call>call:f{a:<|"|>[1, 1] ["<|"|>,s:SET}<tool_call|>'),
        (
            "qwen3_coder",
            '<tool_call>\n<function=f>\n<parameter=a>\n[1, 1] ["\n</parameter>\n'
            "<parameter=s>\nSET\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_set_is_found_in_a_call_and_not_in_its_text(form, call):
    new_matcher = calling(form, having("a", "s", a=STRING, s=set_of(INTEGER)))
    assert accepts(new_matcher, call.replace("SET", "[1, 2]"))
    assert not accepts(new_matcher, call.replace("SET", "[1, 1]"))


def test_a_tool_without_parameters_gets_no_arguments():
    new_matcher = calling("hermes", having())
    call = '<tool_call>\n{"name": "f", "arguments": VALUE}\n</tool_call>'
    assert accepts(new_matcher, call.replace("VALUE", "{}"))
    assert not accepts(new_matcher, call.replace("VALUE", '{"a": 1}'))


def test_a_property_may_say_that_it_is_required():
    properties = {"a": INTEGER | {"required": True}, "b": INTEGER | {"required": False}}
    new_matcher = matchers(json={"type": "object", "required": True, "properties": properties})
    assert accepts(new_matcher, '{"a": 1}')
    assert not accepts(new_matcher, '{"b": 1}')


def test_the_option_closes_even_an_object_that_says_it_is_open():
    schema = AB | {"additionalProperties": True}
    new_matcher = matchers(json=schema, disable_additional_properties=True)
    assert accepts(new_matcher, '{"a": 1}')
    assert not accepts(new_matcher, '{"a": 1, "c": 1}')


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None"


class Record(pydantic.BaseModel):
    tags: set[str]
    numbers: frozenset[int]
    path: Path
    key: pydantic.UUID4
    data: bytes
    packed: pydantic.Base64Bytes
    day: date
    moment: datetime
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    scores: dict[Literal["a", "b"], int]


def test_pydantics_types():
    for reply in assert_replies_are_valid(Record.model_json_schema(), matchers(json=Record)):
        Record.model_validate_json(reply)
        assert list(json.loads(reply)) == list(Record.model_fields)


KEYS = st.sampled_from("abc")
KEY_LISTS = st.lists(KEYS, unique=True, max_size=2)
VALUES = st.sampled_from([None, True, False, 0, 1, 2, 1.5, "", "a", "ab", [], [1], {}, {"a": 1}])
KINDS = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
COUNTS += ["minimum", "maximum", "exclusiveMinimum"]


def keyword(name, values):
    return st.fixed_dictionaries({name: values})


def merged(keywords):
    return st.lists(keywords, min_size=1, max_size=3).map(
        lambda parts: {name: value for part in parts for name, value in part.items()}
    )


PLAIN = st.one_of(
    keyword("type", KINDS | st.lists(KINDS, min_size=1, max_size=3, unique=True)),
    keyword("const", VALUES),
    keyword("enum", st.lists(VALUES, min_size=1, max_size=4)),
    keyword("required", KEY_LISTS),
    keyword("pattern", st.sampled_from(["^a", "b", "^[ab]*$"])),
    keyword("uniqueItems", st.just(True)),
    keyword("dependentRequired", st.dictionaries(KEYS, KEY_LISTS)),
    st.dictionaries(st.sampled_from(COUNTS), st.integers(0, 2), max_size=2),
)


def compound(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    single = ["not", "items", "contains", "additionalProperties", "unevaluatedProperties"]
    return merged(
        st.one_of(
            PLAIN,
            keyword("properties", st.dictionaries(KEYS, inner)),
            keyword("patternProperties", st.dictionaries(st.sampled_from(["^a", "[ab]"]), inner)),
            st.dictionaries(st.sampled_from(single), inner, min_size=1, max_size=1),
            st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner}),
            *(keyword(name, several) for name in ("allOf", "anyOf", "oneOf", "prefixItems")),
        )
    )


SCHEMAS = compound(st.recursive(merged(PLAIN), compound, max_leaves=4))


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(SCHEMAS)
def test_no_schema_gives_an_invalid_reply(schema):
    try:
        new_matcher = matchers(json=schema)
    except ValueError as error:
        assert "no text can satisfy it" in str(error) or "cannot be enforced" in str(error)
    else:
        assert_replies_are_valid(schema, new_matcher, walks=6)
