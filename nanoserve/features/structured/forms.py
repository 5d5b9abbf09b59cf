"""States each form that a request may ask for as one of a request's named grammars.

Only work that is linear in a form's size is done here. Schemas and GBNF are passed on as they were
given, and `trial.py` rewrites them for llguidance in a worker process that has limits.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import grammar_from

from nanoserve.structured_params import StructuredOutputsParams

MAX_DEPTH = 64  # of the lists and objects in a schema
CLOSED = "x-closed"  # in a schema's root: even `additionalProperties` allows no unlisted property

_GBNF_RULE = re.compile(r"(?m)(?:^|\r)[ \t\ufeff]*[\w-]+[ \t]*::=")
_TOKEN_NAME = re.compile(r"<[^<>]+>")


def output_grammar(
    wanted: StructuredOutputsParams, special_id: Callable[[str], int | None]
) -> dict[str, Any]:
    if wanted.regex is not None:
        (grammar,) = json.loads(grammar_from("regex", wanted.regex))["grammars"]
        return {"lark_grammar": grammar["lark_grammar"]}
    if wanted.choice is not None:
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in wanted.choice)
        # JSON leaves the character DEL as it is, and Lark does not take it.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + options.replace("\x7f", r"\u007f")}
    if wanted.grammar is not None:
        if not _GBNF_RULE.search(wanted.grammar):
            return {"lark": wanted.grammar}
        tokens = {name: special_id(name) for name in _TOKEN_NAME.findall(wanted.grammar)}
        return {"gbnf": wanted.grammar.removeprefix("\ufeff"), "tokens": tokens}
    schema = {"type": "object"} if wanted.json_object else json.loads(wanted.json)
    spaces = None if wanted.disable_any_whitespace else wanted.whitespace_pattern
    return json_grammar(schema, wanted.disable_additional_properties, spaces)


def json_grammar(
    schema: dict[str, Any], closed: bool = False, spaces: str | None = None
) -> dict[str, Any]:
    """By default JSON is spaced as `json.dumps` does, so that more of its tokens are forced."""
    check_depth(schema)
    options: dict[str, Any] = {"whitespace_pattern": spaces}
    if spaces is None:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {"json_schema": schema | {"x-guidance": options, CLOSED: bool(closed)}}


def check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, depth + 1)
