"""A grammar holds a call to its tool's whole schema, in every notation."""

import json
from itertools import repeat

import pytest

from nanoserve import SamplingParams
from nanoserve.features.structured.formats import HERMES, TOOL_FORMATS
from nanoserve.features.structured.grammars import GrammarWriter
from nanoserve.features.structured.parser import Layout, Parser
from nanoserve.features.structured.tools import Tool, ToolSet
from tests.structured.walks import STOP, accepts, compiler

(TAGS,) = TOOL_FORMATS["qwen3_coder"]
(GEMMA,) = TOOL_FORMATS["gemma4"]
FLAG = {"type": "boolean"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def having(**properties):
    return {"type": "object", "properties": properties}


def call_matchers(schema, form):
    writer = GrammarWriter(compiler().special_id)
    start = writer.calls(ToolSet({"f": Tool(schema, True)}, True, False), form, None)
    return compiler().matchers(writer.finish(start), frozenset([STOP]))


def arrives(schema, form, text):
    """The arguments that the client gets, or None if the grammar does not allow the text."""
    if not accepts(call_matchers(schema, form), text):
        return None
    layout = Layout(calling=(ToolSet({"f": Tool(schema, True)}, True, False), form))
    _, arguments = Parser(layout, repeat("id"), SamplingParams()).feed(text, "stop")
    return json.loads(arguments.text)


def written(form, arguments):
    return form.write([("id", "f", arguments)])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (having(a={"type": "array", "items": {"$ref": "#"}}), [{"a": []}], [[]]),
        (having(a={"type": "array", "items": {"$ref": "#"}}) | DRAFT_4, [{"a": []}], [[]]),
        (having(a={"$ref": "#"}), {"a": {}}, 1),
        (having(a={"items": {"$ref": "#/properties/b"}}, b=FLAG), [True], [1]),
        (having(a={"$ref": "#x"}) | {"$defs": {"b": FLAG | {"$anchor": "x"}}}, True, 1),
        (having(a={"$ref": "#/$defs/b~1c%20"}) | {"$defs": {"b/c ": {"enum": ["x"]}}}, "x", "y"),
        (having(a={"$ref": "#/$defs/b/anyOf/0"}) | {"$defs": {"b": {"anyOf": [FLAG]}}}, True, 1),
        (having(a={"type": "integer", "enum": ["x", 1]}), 1, "x"),
        ({"required": ["a"], "additionalProperties": FLAG}, True, 1),
    ],
)
def test_a_tagged_value_is_held_to_its_place_in_the_tools_schema(schema, valid, invalid):
    assert arrives(schema, TAGS, written(TAGS, {"a": valid})) == {"a": valid}
    assert arrives(schema, TAGS, written(TAGS, {"a": invalid})) is None


def test_other_keywords_narrow_a_tagged_enum():
    schema = having(**{"a/~%41": {"enum": ["a", "bbb"], "$ref": "#/$defs/long"}})
    schema["$defs"] = {"long": {"minLength": 2}}
    for each, key in [(schema, "a/~%41"), (having(a={"enum": ["a", "bbb"], "minLength": 2}), "a")]:
        assert arrives(each, TAGS, written(TAGS, {key: '"bbb"'})) == {key: "bbb"}
        assert arrives(each, TAGS, written(TAGS, {key: '"a"'})) is None
        assert arrives(each, TAGS, written(TAGS, {key: "a"})) is None


def test_a_forbidden_parameter_has_no_tag():
    assert arrives(having(a=False), TAGS, written(TAGS, {})) == {}
    assert arrives(having(a=False), TAGS, written(TAGS, {"a": 1})) is None
    with pytest.raises(ValueError, match="requires and forbids"):
        call_matchers(having(a=False) | {"required": ["a"]}, TAGS)


@pytest.mark.parametrize("form", [HERMES, TAGS, GEMMA])
def test_a_call_has_the_parameters_that_are_listed_or_required_and_no_others(form):
    def outcome(schema, arguments):
        as_json = f"{GEMMA.opener}call:f{json.dumps(arguments)}{GEMMA.closer}"
        return arrives(schema, form, as_json if form == GEMMA else written(form, arguments))

    for schema in ({}, {"type": "object"}, having()):
        assert outcome(schema, {}) == {}
        assert outcome(schema, {"a": 1}) is None
    for schema in ({"required": ["a"]}, having(b=FLAG) | {"required": ["a"]}):
        assert outcome(schema, {"a": 1}) == {"a": 1}
        assert outcome(schema, {}) is None
        assert outcome(schema, {"a": 1, "c": 1}) is None
